"""Defines GGUF's IQ4_XS: 256 weights with IQ4_NL's levels, and a six-bit scale for each 32."""

from .base import register
from .blocks import BlockFormat, Field, Half
from .iq4_nl import IQ4_NL


@register
class IQ4_XS(BlockFormat):
    name = "iq4_xs"
    layout = (
        Half("d"),
        Field("factors", 8, bits=2, shift=4),
        Field("factors", 8, bits=4),
        Field("codes", 256, bits=4, run=16),
    )
    levels = IQ4_NL.levels
    scale_levels = range(-32, 32)
