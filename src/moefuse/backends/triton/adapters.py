"""Lays an adapter's factors out for the grouped GEMMs, and computes its LoRA shrink."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats.activation import Rows
from ..backward import Operand
from ..layout import is_dense
from ..stages import Plan
from .backward_heuristics import copy_block, shrink_tile
from .device import pdl_wait, store_rounded, target_of
from .gemm import grouped_gemm
from .projection import Projection


@triton.jit
def _indices(size: tl.constexpr, block: tl.constexpr, program):
    """Return this program's indices along one axis, and its number among the programs of the other axes."""
    blocks: tl.constexpr = (size + block - 1) // block
    return (program % blocks * block + tl.arange(0, block)).to(tl.int64), program // blocks


@triton.jit
def _copy_kernel(
    source, out, SHAPE: tl.constexpr, STRIDES: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    expert, program = _indices(PADDED[0], BLOCK[0], tl.program_id(0))
    column, program = _indices(PADDED[2], BLOCK[2], program)
    row, _ = _indices(PADDED[1], BLOCK[1], program)
    expert, row, column = expert[:, None, None], row[None, :, None], column[None, None, :]
    pdl_wait(PDL)
    given = (expert < SHAPE[0]) & (row < SHAPE[1]) & (column < SHAPE[2])
    values = tl.load(source + expert * STRIDES[0] + row * STRIDES[1] + column * STRIDES[2], given, 0.0)
    wanted = (expert < PADDED[0]) & (row < PADDED[1]) & (column < PADDED[2])
    store_rounded(out + (expert * PADDED[1] + row) * PADDED[2] + column, values.to(tl.float32), wanted)


def dense_factor(factor: Tensor, dtype: torch.dtype, shape: tuple[int, ...] | None = None) -> Tensor:
    """Return the factor dense, in `dtype`, and padded with zeros to `shape`.

    PEFT keeps the experts along b's last axis, which torch's copy would read an element a sector.
    """
    shape = tuple(shape or factor.shape)
    if shape == factor.shape and factor.dtype == dtype and is_dense(factor):
        return factor
    out, block = factor.new_empty(shape, dtype=dtype), copy_block(shape, factor.stride(0) == 1)
    _copy_kernel[(math.prod(map(triton.cdiv, shape, block)),)](
        factor, out, tuple(factor.shape), factor.stride(), shape, block, **target_of(out.device).launch(warps=4)
    )
    return out


def shrink(operand: Operand, weight: Tensor, plan: Plan, scale: float, dtype: torch.dtype) -> Tensor:
    """Compute `Backward.shrink` as a grouped GEMM."""
    rows, rank, target = operand.rows, weight.shape[1], target_of(weight.device)
    out = rows.new_empty(plan.rows, rank, dtype=dtype)
    tile = shrink_tile(plan.tile_rows, rank, max(rows.itemsize, weight.itemsize), target.gpu)
    projection = Projection.of(Rows(rows), Rows(out), weight)._replace(scale=float(scale))
    grouped_gemm(projection, None, plan, tile, target, slots_per_row=operand.sharing, scatter=False)
    return out
