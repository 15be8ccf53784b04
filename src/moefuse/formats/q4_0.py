"""Defines GGUF's Q4_0: 32 weights of four bits, with one scale."""

from .base import register
from .blocks import BlockFormat, Field, Half


@register
class Q4_0(BlockFormat):
    name = "q4_0"
    layout = (Half("d"), Field("codes", 32, bits=4, run=16))
    levels = range(-8, 8)
