"""Defines GGUF's IQ4_NL: 32 weights of four bits, whose levels are uneven, with one scale."""

from .base import register
from .blocks import BlockFormat, Field, Half


@register
class IQ4_NL(BlockFormat):
    name = "iq4_nl"
    layout = (Half("d"), Field("codes", 32, bits=4, run=16))
    levels = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
