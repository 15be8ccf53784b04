"""Defines GGUF's Q5_1: 32 weights of five bits, with a scale and a minimum."""

from .base import register
from .blocks import BlockFormat, Field, Half


@register
class Q5_1(BlockFormat):
    name = "q5_1"
    layout = (Half("d"), Half("dmin"), Field("codes", 32, bits=1, shift=4), Field("codes", 32, bits=4, run=16))
    levels = range(32)
