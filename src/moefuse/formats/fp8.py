"""Defines FP8: e4m3 values, with a float32 scale for each matrix, 128×128 block or group of a row."""

import torch
from torch import Tensor

from .base import register
from .scaled import BLOCK, ScaledFormat, divide, group_maxima, unscale

LARGEST = 448.0


@register
class Fp8(ScaledFormat):
    name = "fp8"
    data_dtype = torch.float8_e4m3fn
    scale_dtypes = (torch.float32,)
    has_coarse_scales = True

    def quantize(self, matrix: Tensor, group_size: int, source: torch.dtype) -> dict[str, Tensor]:
        scale = by_row = divide(group_maxima(matrix, group_size or BLOCK), LARGEST)
        if not group_size:
            scale = group_maxima(by_row.T, BLOCK).T.contiguous()
            by_row = scale.repeat_interleave(BLOCK, 0)[: len(matrix)]
        data = unscale(matrix, by_row, group_size or BLOCK).clamp_(-LARGEST, LARGEST)
        return {"data": data.to(self.data_dtype), "scale": scale}
