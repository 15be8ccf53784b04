"""Defines GGUF's Q2_K: 256 weights of two bits, with a four-bit scale and minimum for each 16."""

from .base import register
from .blocks import BlockFormat, Field, Half


@register
class Q2_K(BlockFormat):
    name = "q2_k"
    layout = (Field("factors", 32, bits=4, run=16), Field("codes", 256, bits=2, run=32), Half("d"), Half("dmin"))
    levels = range(4)
    scale_levels = range(16)
    group = 16
