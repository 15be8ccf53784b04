"""The two grouped products that gradients are made of, as `Backend` describes them."""

import triton
import triton.language as tl
from torch import Tensor

from ...formats import QuantizedWeight, Weight
from ...formats.rows import Rows
from ...tuning.triton import Gemm, outer_tile, stage_tile, token_tile
from ..staging import Plan
from .device import accumulator, await_inputs, dot, store_rounded, target_of
from .gemm import grouped_gemm
from .plan import fill_plan
from .projection import Projection


@triton.jit
def _outer_kernel(
    left, right, out, plan,
    N: tl.constexpr, K: tl.constexpr, LEFT_SHARING: tl.constexpr, RIGHT_SHARING: tl.constexpr, TILE: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """One program sums one tile of one expert's matrix, over that expert's slots in rising order."""
    k_tiles: tl.constexpr = (K + TILE.columns - 1) // TILE.columns
    n = tl.program_id(0) // k_tiles * TILE.rows + tl.arange(0, TILE.rows)[:, None]
    k = tl.program_id(0) % k_tiles * TILE.columns + tl.arange(0, TILE.columns)[None, :]
    expert = tl.program_id(1)
    total = accumulator(TILE.rows, TILE.columns)
    await_inputs(CHAINED)
    end = tl.load(plan.bounds + expert + 1)
    for start in range(tl.load(plan.bounds + expert), end, TILE.depth):
        row = start + tl.arange(0, TILE.depth)
        slot = tl.load(plan.slots + row, row < end, 0).to(tl.int64)
        lefts = tl.load(left + (slot // LEFT_SHARING * N)[None, :] + n, (row < end)[None, :] & (n < N), 0.0)
        rights = tl.load(right + (slot // RIGHT_SHARING * K)[:, None] + k, (row < end)[:, None] & (k < K), 0.0)
        total = dot(lefts, rights, total)
    store_rounded(out + (expert.to(tl.int64) * N + n) * K + k, total, (n < N) & (k < K))


def _plan(ids: Tensor, experts: int, tile_rows: int) -> Plan:
    """Without padding, so that one expert's rows end where the next one's start."""
    plan = Plan.empty(ids, experts, experts, tile_rows, 1)
    fill_plan(ids.contiguous(), None, plan, 1)
    return plan


def grouped_matmul(rows: Tensor, weight: Weight, ids: Tensor, transposed: bool) -> Tensor:
    experts, target = weight.shape[0], target_of(rows.device)
    out = rows.new_zeros(*ids.shape, weight.shape[2 if transposed else 1])
    height = token_tile(ids.shape[0], ids.shape[1], experts)
    tile = stage_tile(height, Gemm([(None, weight)], rows.itemsize, isinstance(weight, QuantizedWeight)), target.gpu)
    plan = _plan(ids, experts, height)
    projection = Projection.of(Rows(rows.contiguous()), Rows(out), weight, transposed=transposed)
    grouped_gemm(projection, None, plan, tile, target, slots_per_row=ids.shape[1] // rows.shape[1], scatter=True)
    return out


def grouped_outer(left: Tensor, right: Tensor, ids: Tensor, experts: int) -> Tensor:
    n, k, target = left.shape[2], right.shape[2], target_of(left.device)
    out, tile = left.new_empty(experts, n, k), outer_tile(left.itemsize, target.gpu)
    plan = _plan(ids, experts, 128)
    sharing = (ids.shape[1] // operand.shape[1] for operand in (left, right))
    _outer_kernel[triton.cdiv(n, tile.rows) * triton.cdiv(k, tile.columns), experts](
        left.contiguous(), right.contiguous(), out, plan, n, k, *sharing, tile, **target.launch(tile.warps, tile.stages)
    )
    return out
