"""Defines NVFP4: e2m1 values, with an e4m3 scale for each 16 and a float32 scale for each matrix."""

import torch
from torch import Tensor

from . import e2m1, fp8
from .base import register
from .scaled import ScaledFormat, divide, group_maxima, unscale


@register
class Nvfp4(ScaledFormat):
    name = "nvfp4"
    parts = (*ScaledFormat.parts, "global_scale")
    scale_dtypes = (torch.float8_e4m3fn,)
    block_columns = 2
    fixed_group = 16
    activation_formats = ("fp8", "nvfp4")
    folds_scales = True

    def quantize(self, matrix: Tensor, group_size: int, source: torch.dtype) -> dict[str, Tensor]:
        maxima = group_maxima(matrix, group_size)
        global_scale = divide(maxima.max(), e2m1.LARGEST * fp8.LARGEST)
        global_scale = global_scale.masked_fill(global_scale == 0, 1)
        scale = (divide(maxima, e2m1.LARGEST) / global_scale).clamp(2**-9, fp8.LARGEST).masked_fill(maxima == 0, 1)
        scale = scale.to(torch.float8_e4m3fn)
        data = e2m1.encode(unscale(matrix, scale.float() * global_scale, group_size))
        return {"data": data, "scale": scale, "global_scale": global_scale}

    def decode(self, data: Tensor) -> Tensor:
        return e2m1.decode(data)
