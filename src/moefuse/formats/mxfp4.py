"""MXFP4: e2m1 values, with a power of two for each 32. A scale's byte b means 2^(b − 127), and 255 is NaN."""

import torch
from torch import Tensor

from . import e2m1
from .base import Format, divided, group_maxima


class Mxfp4(Format):
    data_dtype = torch.uint8
    scale_dtypes = (torch.uint8,)
    per_byte = 2
    fixed_group = 32

    def quantize(self, matrix: Tensor, group_size: int | None, source: torch.dtype) -> dict[str, Tensor]:
        # The largest weight lands in [3.5, 7), so that saturating at 6 costs no more than rounding does.
        exponents = (group_maxima(matrix, self.fixed_group).view(torch.int32) + (1 << 21)) >> 23
        scale = (exponents - 2).clamp(0, 252).to(torch.uint8)  # 6 × 2^125 is the most that float32 holds
        return {"data": e2m1.encode(divided(matrix, self.scales(scale), self.fixed_group)), "scale": scale}

    def values(self, data: Tensor) -> Tensor:
        return e2m1.decode(data)

    def scales(self, scale: Tensor) -> Tensor:
        return scale.view(torch.float8_e8m0fnu).float()
