"""Defines INT4: unsigned nibbles less a zero point, with a 16-bit scale for each group of a row."""

import torch
from torch import Tensor

from .base import register
from .scaled import ScaledFormat, divide, group_maxima, pack_nibbles, unpack_nibbles, unscale


@register
class Int4(ScaledFormat):
    name = "int4"
    parts = (*ScaledFormat.parts, "zero")
    scale_dtypes = (torch.bfloat16, torch.float16)
    block_columns = 2
    default_zero = 8
    folds_scales = True

    def default_group(self, columns: int) -> int:
        return 32

    def quantize(self, matrix: Tensor, group_size: int, source: torch.dtype) -> dict[str, Tensor]:
        scale = divide(group_maxima(matrix, group_size), 7.5)
        scale = scale.to(source if source in self.scale_dtypes else torch.bfloat16)
        codes = unscale(matrix, scale, group_size).round_().clamp_(-8, 7).add_(8)
        return {"data": pack_nibbles(codes), "scale": scale}

    def decode(self, data: Tensor) -> Tensor:
        return unpack_nibbles(data).float()
