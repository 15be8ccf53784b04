"""A whole format in one file, unlike any that ships: 21-bit fixed point, with a tensor for each bit."""

import torch

from moefuse.formats.base import Format, register

BITS, STEP = 21, 2.0**-18


@register
class BitPlanes(Format):
    name = "bit_planes"
    parts = ("data", *(f"plane_{bit}" for bit in range(1, BITS)))
    block_columns = 8

    def quantize(self, matrix, group_size, source):
        codes = (matrix / STEP).round().long().add(2 ** (BITS - 1)).clamp(0, 2**BITS - 1).unflatten(1, (-1, 8))
        shifts = torch.arange(8, device=matrix.device)
        return {name: ((codes >> bit & 1) << shifts).sum(2).byte() for bit, name in enumerate(self.parts)}

    def dequantize(self, matrix, dtype):
        shifts = torch.arange(8, device=matrix.device)
        codes = sum((getattr(matrix, name)[..., None] >> shifts & 1) << bit for bit, name in enumerate(self.parts))
        return (codes.flatten(1) - 2 ** (BITS - 1)).to(dtype) * STEP
