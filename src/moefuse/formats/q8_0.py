"""Defines GGUF's Q8_0: 32 signed bytes, with one scale."""

from .base import register
from .blocks import BlockFormat, Field, Half


@register
class Q8_0(BlockFormat):
    name = "q8_0"
    layout = (Half("d"), Field("codes", 32, bits=8))
    levels = range(-128, 128)
