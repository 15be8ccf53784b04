"""Read AWQ's "gemm" layout, which is `[in, out]` with eight outputs in each int32."""

import torch
from torch import Tensor

from ...checks import FLOATS
from ...formats import QuantizedWeight
from ...formats.scaled import pack_nibbles
from ..matrix_parts import StoredMatrix
from .base import Scheme, Size, block_grid, fields_of, int4
from .section import Section


class Awq(Scheme):
    def __init__(self, section: Section) -> None:
        super().__init__(section)
        section.choice("bits", (4,))
        section.choice("zero_point", (True,), True)
        for key in ("version", "format"):
            section.choice(key, ("gemm",), "gemm")

    def size(self, stored: StoredMatrix, dims: int) -> Size:
        columns, words = stored.shape("qweight", 2)
        return 8 * words, columns

    def read(self, stored: StoredMatrix, size: Size) -> QuantizedWeight:
        rows, columns = stored.single(size)
        stored.divided(columns, 2)
        words, group_size = stored.divided(rows, 8), self.section.group_size(columns)
        groups = block_grid(size, (1, group_size))[1]
        data = pack_nibbles(by_output(stored.read("qweight", (columns, words), (torch.int32,))))
        zero = by_output(stored.read("qzeros", (groups, words), (torch.int32,)))
        scale = stored.read("scales", (groups, rows), FLOATS).T
        stored.allow_zeros("bias")
        return int4(stored, data, scale, zero, group_size)


def by_output(words: Tensor) -> Tensor:
    """Unpack int32 `[R, W]` to uint8 `[8W, R]`. A word's nibbles are its outputs 0, 2, 4, 6, 1, 3, 5 and 7."""
    return fields_of(words, 4).unflatten(1, (-1, 2, 4)).mT.flatten(1).T
