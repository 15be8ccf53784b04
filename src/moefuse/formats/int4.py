"""INT4: unsigned nibbles less a zero point, with a 16-bit scale for each group of a row."""

import torch
from torch import Tensor

from .base import Format, divided, group_maxima, over, pack_nibbles, unpack_nibbles


class Int4(Format):
    data_dtype = torch.uint8
    scale_dtypes = (torch.bfloat16, torch.float16)
    per_byte = 2
    default_zero = 8

    def default_group(self, columns: int) -> int:
        return 32

    def quantize(self, matrix: Tensor, group_size: int | None, source: torch.dtype) -> dict[str, Tensor]:
        assert group_size is not None
        scale = over(group_maxima(matrix, group_size), 7.5)
        scale = scale.to(source if source in self.scale_dtypes else torch.bfloat16)
        return {"data": pack_nibbles(divided(matrix, scale, group_size).round().clamp(-8, 7) + 8), "scale": scale}

    def values(self, data: Tensor) -> Tensor:
        return unpack_nibbles(data).float()
