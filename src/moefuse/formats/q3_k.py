"""Defines GGUF's Q3_K: 256 weights of three bits, with a six-bit scale for each 16."""

from .base import register
from .blocks import BlockFormat, Field, Half


@register
class Q3_K(BlockFormat):
    name = "q3_k"
    layout = (
        Field("codes", 256, bits=1, run=32, shift=2),
        Field("codes", 256, bits=2, run=32),
        Field("factors", 16, bits=4, run=8),
        Field("factors", 16, bits=2, run=4, shift=4),
        Half("d"),
    )
    levels = range(-4, 4)
    scale_levels = range(-32, 32)
    group = 16
