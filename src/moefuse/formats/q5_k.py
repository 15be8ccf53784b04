"""Defines GGUF's Q5_K: 256 weights of five bits, with a six-bit scale and minimum for each 32."""

from .base import register
from .blocks import BlockFormat, Field, Half
from .q4_k import SIX_BIT_FACTORS


@register
class Q5_K(BlockFormat):
    name = "q5_k"
    layout = (
        Half("d"),
        Half("dmin"),
        SIX_BIT_FACTORS,
        Field("codes", 256, bits=1, run=32, shift=4),
        Field("codes", 256, bits=4, run=32),
    )
    levels = range(32)
    scale_levels = range(64)
