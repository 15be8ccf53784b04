"""NVFP4: e2m1 values, with an e4m3 scale for each 16 and a float32 scale for each matrix."""

import torch
from torch import Tensor

from . import e2m1, fp8
from .base import Format, divided, group_maxima, over


class Nvfp4(Format):
    data_dtype = torch.uint8
    scale_dtypes = (torch.float8_e4m3fn,)
    per_byte = 2
    fixed_group = 16
    has_global_scale = True

    def quantize(self, matrix: Tensor, group_size: int | None, source: torch.dtype) -> dict[str, Tensor]:
        maxima = group_maxima(matrix, self.fixed_group)
        global_scale = over(maxima.max(), e2m1.LARGEST * fp8.LARGEST)
        global_scale = global_scale.masked_fill(global_scale == 0, 1)
        scale = (over(maxima, e2m1.LARGEST) / global_scale).clamp(2**-9, fp8.LARGEST).masked_fill(maxima == 0, 1)
        scale = scale.to(torch.float8_e4m3fn)
        data = e2m1.encode(divided(matrix, scale.float() * global_scale, self.fixed_group))
        return {"data": data, "scale": scale, "global_scale": global_scale}

    def values(self, data: Tensor) -> Tensor:
        return e2m1.decode(data)
