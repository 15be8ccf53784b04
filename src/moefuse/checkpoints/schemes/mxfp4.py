"""Read "mxfp4": gpt-oss's stacks, whose rows come in blocks of 16 bytes."""

import torch

from ...formats import QuantizedWeight
from ..matrix_parts import StoredMatrix
from .base import Scheme, Size

_GROUP = 32


class Mxfp4(Scheme):
    always_out_in = True

    def size(self, stored: StoredMatrix, dims: int) -> Size:
        *leading, groups, _ = stored.shape("blocks", dims + 1)
        return (*leading, groups * _GROUP)

    def read(self, stored: StoredMatrix, size: Size) -> QuantizedWeight:
        groups = (*size[:-1], stored.divided(size[-1], _GROUP))
        data = stored.read("blocks", (*groups, _GROUP // 2), (torch.uint8,)).flatten(-2)
        return QuantizedWeight("mxfp4", data, stored.exponents("scales", groups))
