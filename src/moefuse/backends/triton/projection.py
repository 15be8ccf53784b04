"""One GEMM's operands, as both schedules take them, and the part of its weights that a program reads."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...formats import QuantizedWeight, Weight
from .formats import Packed


class Projection(NamedTuple):
    """The operands of `rows @ weight[e].T + bias[e]`. Kernels take this record whole; `Any` marks a constexpr."""

    rows: Tensor  # [..., K], contiguous
    out: Tensor  # [..., N], contiguous
    weight: Tensor | None  # [E, N or 2N, K], any strides
    up_weight: Tensor | None  # where the up rows start, if it is `split`; the same strides
    packed: Packed | None  # in place of those two
    bias: Tensor | None  # [E, N or 2N], contiguous
    stride_e: Any
    stride_n: Any
    stride_k: Any
    N: Any
    K: Any
    alignment: Any  # bytes, of both weight pointers
    halves: Any  # weight rows for each output: 2 if gated
    split: Any  # gated and not interleaved
    transposed: Any  # `packed` is [E, K, N]

    @classmethod
    def of(
        cls,
        rows: Tensor,
        out: Tensor,
        weight: Weight,
        up_weight: Tensor | None = None,
        bias: Tensor | None = None,
        gated: bool = False,
        interleaved: bool = False,
        transposed: bool = False,
    ) -> "Projection":
        """A gated `weight` holds the up rows too, unless there is an `up_weight`."""
        sizes, split = (out.shape[-1], rows.shape[-1]), gated and not interleaved
        form = (2 if gated else 1, split, transposed)
        if isinstance(weight, QuantizedWeight):
            return cls(rows, out, None, None, Packed.of(weight), bias, *map(tl.constexpr, (0, 0, 0, *sizes, 0, *form)))
        if split and up_weight is None:
            up_weight = weight[:, sizes[0] :]
        if up_weight is not None and up_weight.stride() != weight.stride():
            weight, up_weight = weight.contiguous(), up_weight.contiguous()
        alignment = math.gcd(16, *(half.data_ptr() for half in (weight, up_weight) if half is not None))
        constants = (*(0, *weight.stride())[-3:], *sizes, alignment, *form)
        return cls(rows, out, weight, up_weight, None, bias, *map(tl.constexpr, constants))

    def column_tiles(self, columns: int) -> int:
        return triton.cdiv(self.N.value * self.halves.value, columns)


@triton.jit
def rows_of(p, tile, COLUMNS: tl.constexpr):
    """For one column tile: each weight row's index, into the expert's bias too, and whether it exists."""
    column = tl.arange(0, COLUMNS)
    if p.split:
        row = tile * (COLUMNS // 2) + column % (COLUMNS // 2)
        return tl.where(column >= COLUMNS // 2, row + p.N, row), row < p.N
    else:
        row = tile * COLUMNS + column
        return row, row < p.halves * p.N


@triton.jit
def weight_rows(p, expert, tile, COLUMNS: tl.constexpr):
    """For one column tile of a dense weight: where each row starts, and whether it exists."""
    base, column = expert.to(tl.int64) * p.stride_e, tl.arange(0, COLUMNS)
    if p.up_weight is None:
        row = tile * COLUMNS + column
        return p.weight + (base + row.to(tl.int64) * p.stride_n), row < p.halves * p.N
    else:
        row, is_up = tile * (COLUMNS // 2) + column % (COLUMNS // 2), column >= COLUMNS // 2
        # As integers: the AMD compiler cannot select between pointers.
        half = tl.where(is_up, p.up_weight.to(tl.int64), p.weight.to(tl.int64)).to(p.weight.dtype)
        half = tl.max_constancy(tl.multiple_of(half, p.alignment), COLUMNS // 2)
        starts = half + (base + row.to(tl.int64) * p.stride_n)
        return starts, row < p.N


@triton.jit
def bias_of(p, expert, index, mask):
    return tl.load(p.bias + expert.to(tl.int64) * (p.halves * p.N) + index, mask, 0.0).to(tl.float32)
