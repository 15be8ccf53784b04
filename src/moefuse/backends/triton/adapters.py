"""An adapter's factors as the grouped GEMMs take them, and its first product."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats.rows import Rows
from ...problem import LoRA
from ...tuning.triton_backward import narrow_tile
from ..backward import Operand
from ..layout import dense_as
from ..staging import Plan
from .device import await_inputs, store_rounded, target_of
from .gemm import grouped_gemm
from .projection import Projection

SIDE = tl.constexpr(64)


@triton.jit
def _transpose_kernel(source, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHAINED: tl.constexpr):
    row = (tl.program_id(0) * SIDE + tl.arange(0, SIDE)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * SIDE + tl.arange(0, SIDE)).to(tl.int64)[None, :]
    mask = (row < ROWS) & (column < COLUMNS)
    await_inputs(CHAINED)
    store_rounded(out + column * ROWS + row, tl.load(source + row * COLUMNS + column, mask).to(tl.float32), mask)


def dense_factor(factor: Tensor, dtype: torch.dtype) -> Tensor:
    """As `dense_as`. PEFT keeps the experts along b's last axis, which torch's copy would read an element a sector."""
    if factor.is_contiguous() or not factor.permute(1, 2, 0).is_contiguous():
        return dense_as(factor, dtype)
    out, rows, experts = factor.new_empty(factor.shape, dtype=dtype), factor[0].numel(), len(factor)
    grid = (triton.cdiv(rows, SIDE.value), triton.cdiv(experts, SIDE.value))
    _transpose_kernel[grid](factor, out, rows, experts, **target_of(out.device).launch(warps=4))
    return out


def dense_lora(lora: LoRA, dtype: torch.dtype) -> LoRA:
    return LoRA(dense_factor(lora.a, dtype), dense_factor(lora.b, dtype), lora.scale)


def narrow(operand: Operand, weight: Tensor, plan: Plan, scale: float, dtype: torch.dtype) -> Tensor:
    """As `Backward.narrow`."""
    rows, rank, target = operand.rows, weight.shape[1], target_of(weight.device)
    out = rows.new_empty(plan.rows, rank, dtype=dtype)
    tile = narrow_tile(plan.tile_rows, rank, max(rows.itemsize, weight.itemsize), target.gpu)
    projection = Projection.of(Rows(rows), Rows(out), weight)._replace(scale=float(scale))
    grouped_gemm(projection, None, plan, tile, target, slots_per_row=operand.sharing, scatter=False)
    return out
