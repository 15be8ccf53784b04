"""Defines INT8: two's complement values, with a scale for each group of a row."""

import torch
from torch import Tensor

from .base import register
from .scaled import ScaledFormat, divide, group_maxima, unscale


@register
class Int8(ScaledFormat):
    name = "int8"
    data_dtype = torch.int8
    scale_dtypes = (torch.float32, torch.bfloat16, torch.float16)

    def default_group(self, columns: int) -> int:
        return columns

    def quantize(self, matrix: Tensor, group_size: int, source: torch.dtype) -> dict[str, Tensor]:
        scale = divide(group_maxima(matrix, group_size), 127.5)
        return {"data": unscale(matrix, scale, group_size).round_().clamp_(-128, 127).to(torch.int8), "scale": scale}
