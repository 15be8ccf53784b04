"""Defines GGUF's Q5_0: 32 weights of five bits, with one scale."""

from .base import register
from .blocks import BlockFormat, Field, Half


@register
class Q5_0(BlockFormat):
    name = "q5_0"
    layout = (Half("d"), Field("codes", 32, bits=1, shift=4), Field("codes", 32, bits=4, run=16))
    levels = range(-16, 16)
