"""INT8: two's complement values, with a scale for each group of a row."""

import torch
from torch import Tensor

from .base import Format, divided, group_maxima, over


class Int8(Format):
    data_dtype = torch.int8
    scale_dtypes = (torch.float32, torch.bfloat16, torch.float16)

    def default_group(self, columns: int) -> int:
        return columns

    def quantize(self, matrix: Tensor, group_size: int | None, source: torch.dtype) -> dict[str, Tensor]:
        assert group_size is not None
        scale = over(group_maxima(matrix, group_size), 127.5)
        return {"data": divided(matrix, scale, group_size).round().clamp(-128, 127).to(torch.int8), "scale": scale}
