"""Defines GGUF's Q4_K: 256 weights of four bits, with a six-bit scale and minimum for each 32."""

import torch
from torch import Tensor

from .base import register
from .blocks import BlockFormat, Field, Half


class _SixBitFactors(Field):
    """Holds the first four scales and minimums in the low six bits of eight bytes.

    The other four of each have their high bits above those, and their low bits in the nibbles of four more bytes.
    """

    def unpack(self, data: Tensor) -> Tensor:
        first, nibbles = data[:, :8].unflatten(1, (2, 4)), data[:, 8:]
        last = torch.stack([nibbles & 15, nibbles >> 4], 1) | first >> 6 << 4
        return torch.cat([first & 63, last], 2).flatten(1)

    def pack(self, values: Tensor) -> Tensor:
        first, last = values.unflatten(1, (2, 2, 4)).unbind(2)
        return torch.cat([(first | last >> 4 << 6).flatten(1), last[:, 0] & 15 | last[:, 1] << 4], 1)


SIX_BIT_FACTORS = _SixBitFactors("factors", 16, bits=6)


@register
class Q4_K(BlockFormat):
    name = "q4_k"
    layout = (Half("d"), Half("dmin"), SIX_BIT_FACTORS, Field("codes", 256, bits=4, run=32))
    levels = range(16)
    scale_levels = range(64)
