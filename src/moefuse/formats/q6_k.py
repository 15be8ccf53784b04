"""Defines GGUF's Q6_K: 256 weights of six bits, with a signed byte as the scale of each 16."""

from .base import register
from .blocks import BlockFormat, Field, Half


@register
class Q6_K(BlockFormat):
    name = "q6_k"
    layout = (
        Field("codes", 256, bits=4, run=64),
        Field("codes", 256, bits=2, run=32, shift=4),
        Field("factors", 16, bits=8),
        Half("d"),
    )
    levels = range(-32, 32)
    scale_levels = range(-128, 128)
    group = 16
