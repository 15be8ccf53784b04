"""Describes one GEMM's operands for both schedules, and locates the part of its weights that a program reads."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...formats import QuantizedWeight, Weight
from ...formats.activation import Rows
from ...formats.folding import folds
from ...tensors import as_bytes
from ..backward import LowRank
from ..stages import Partition, partition_columns
from .device import store_rounded, target_of
from .formats import Packed, Strided
from .heuristics import all_fp4, all_fp8, in_pairs
from .quantized_rows import Scales


class Projection(NamedTuple):
    """Holds the operands of `rows @ weight[e].T + bias[e]`. Kernels take it whole, and `Any` marks a constexpr."""

    rows: Tensor  # [..., K], contiguous
    out: Tensor  # [..., N], contiguous
    rows_scales: Scales | None
    out_scales: Scales | None
    weight: Tensor | None  # [E, N or 2N, K], any strides
    up_weight: Tensor | None  # where the up rows start, if it is `split`; the same strides
    packed: Packed | None  # in place of those two
    bias: Tensor | None  # [E, N or 2N], contiguous
    first: Any  # the output columns to compute, as `window` gives them
    last: Any
    stride_e: Any
    stride_n: Any
    stride_k: Any
    N: Any
    K: Any
    alignment: Any  # bytes, of both weight pointers
    halves: Any  # weight rows for each output: 2 if gated
    split: Any  # gated and not interleaved
    transposed: Any  # `packed` is [E, K, N]
    rows_format: Any  # "plain", "fp8", "nvfp4" or "mxfp4"
    out_format: Any
    all_fp8: Any  # as `heuristics.all_fp8`
    all_fp4: Any  # as `heuristics.all_fp4`
    fp4_cores: Any  # `Gpu.fp4` has the rows' format
    tf32x3: Any  # as for `dot`
    in_pairs: Any  # `load_pairs` dequantizes the weight
    folded: Any  # the weight is rounded as `formats.folding` says
    whole: Any = tl.constexpr(True)  # `first` and `last` span all columns
    saved: Tensor | None = None  # [slots, N or 2N]: where to keep the pre-activation
    scale: float | None = None  # It multiplies the accumulator.
    lora: LowRank | None = None  # Its weight is `Strided`.
    rank: Any = tl.constexpr(0)

    @classmethod
    def of(
        cls,
        rows: Rows,
        out: Rows,
        weight: Weight,
        up_weight: Any = None,
        bias: Tensor | None = None,
        gated: bool = False,
        interleaved: bool = False,
        transposed: bool = False,
        precision: str = "auto",
    ) -> "Projection":
        """Describe a GEMM. A gated `weight` holds the up rows too, unless there is an `up_weight`."""
        width, split, stacked = out.columns, gated and not interleaved, len(weight.shape) == 3
        dense, packed, strides, alignment = None, None, [0, 0, 0], 0
        if isinstance(weight, QuantizedWeight):
            packed, up_weight = Packed.of(weight, up_weight), None
        else:
            if split and up_weight is None:
                up_weight = weight[..., width:, :]
            if up_weight is not None and up_weight.stride() != weight.stride():
                weight, up_weight = weight.contiguous(), up_weight.contiguous()
            dense, strides = weight, [0, *weight.stride()][-3:]
            alignment = math.gcd(16, *(half.data_ptr() for half in (weight, up_weight) if half is not None))
        activations = as_bytes(rows.data), as_bytes(out.data), Scales.of(rows, stacked), Scales.of(out, stacked)
        form = (2 if gated else 1, split, transposed, rows.format or "plain", out.format or "plain")
        target = target_of(rows.data.device)
        cores = (all_fp8(rows.format, weight), all_fp4(rows.format, weight), rows.format in target.gpu.fp4)
        paired = target.gpu.ptx and not transposed and rows.format is None and in_pairs(weight, rows.data.dtype)
        folded = precision == "a8" and rows.format == "fp8" and folds(weight)
        constants = (0, width, *strides, width, rows.columns, alignment, *form, *cores, target.nvidia, paired, folded)
        return cls(*activations, dense, up_weight, packed, bias, *map(_constant, constants))  # type: ignore[call-arg, arg-type]

    def plus(self, low_rank: LowRank | None) -> "Projection":
        if low_rank is None:
            return self
        lora = LowRank(low_rank.rows, Strided.of(low_rank.weight, True))  # type: ignore[arg-type]
        return self._replace(lora=lora, rank=_constant(low_rank.rows.shape[1]))

    def partition(self, partition: Partition) -> "Projection":
        if partition[1] == 1:
            return self
        width, format = self.N.value, self.out_format.value
        first, last = window(partition_columns(partition, width, None if format == "plain" else format), width)
        return self._replace(first=first, last=last, whole=_constant(False))

    def column_tiles(self, columns: int) -> int:
        first, last = (getattr(edge, "value", edge) for edge in (self.first, self.last))
        return -(-(last - first) * self.halves.value // columns)


_constant = lru_cache(maxsize=4096, typed=True)(tl.constexpr)  # making them is most of a record's cost


def window(own: range, columns: int) -> tuple[Any, Any]:
    """Return the first column and the end. Only the whole width is a constexpr, so that partitions share a kernel."""
    return (_constant(0), _constant(columns)) if len(own) == columns else (own.start, own.stop)


@triton.jit
def weight_row_indices(p, tile, COLUMNS: tl.constexpr):
    """Return the index of each weight row of a column tile, into the expert's bias too, and whether it exists."""
    return weight_row_of(p, tile, tl.arange(0, COLUMNS), COLUMNS)


@triton.jit
def weight_row_of(p, tile, column, COLUMNS: tl.constexpr):
    if p.split:
        row = tile * (COLUMNS // 2) + p.first + column % (COLUMNS // 2)
        index, exists = tl.where(column >= COLUMNS // 2, row + p.N, row), row < p.last
    else:
        index = tile * COLUMNS + p.first * p.halves + column
        exists = index < p.last * p.halves
    if p.whole and p.N * p.halves % COLUMNS == 0:  # The loads then need no masks.
        exists = tl.full(exists.shape, True, tl.int1)
    return index, exists


@triton.jit
def weight_row_pointers(p, expert, tile, COLUMNS: tl.constexpr):
    """Return where each row of a dense weight's column tile starts, and whether it exists."""
    base, column = expert.to(tl.int64) * p.stride_e, tl.arange(0, COLUMNS)
    if p.up_weight is None:
        row = tile * COLUMNS + p.first * p.halves + column
        return p.weight + (base + row.to(tl.int64) * p.stride_n), row < p.last * p.halves
    else:
        row, is_up = tile * (COLUMNS // 2) + p.first + column % (COLUMNS // 2), column >= COLUMNS // 2
        # As integers: the AMD compiler cannot select between pointers.
        half = tl.where(is_up, p.up_weight.to(tl.int64), p.weight.to(tl.int64)).to(p.weight.dtype)
        half = tl.max_constancy(tl.multiple_of(half, p.alignment), COLUMNS // 2)
        starts = half + (base + row.to(tl.int64) * p.stride_n)
        return starts, row < p.last


@triton.jit
def save(p, preact, slot, index, mask):
    store_rounded(p.saved + slot.to(tl.int64) * (p.halves * p.N) + index, preact, mask)


@triton.jit
def bias_of(p, expert, index, mask):
    return tl.load(p.bias + expert.to(tl.int64) * (p.halves * p.N) + index, mask, 0.0).to(tl.float32)
