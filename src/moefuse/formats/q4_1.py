"""Defines GGUF's Q4_1: 32 weights of four bits, with a scale and a minimum."""

from .base import register
from .blocks import BlockFormat, Field, Half


@register
class Q4_1(BlockFormat):
    name = "q4_1"
    layout = (Half("d"), Half("dmin"), Field("codes", 32, bits=4, run=16))
    levels = range(16)
