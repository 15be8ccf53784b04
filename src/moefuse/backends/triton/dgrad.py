"""The activations' half of the backward pass: gradients times the experts' transposed weights."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats import QuantizedWeight, Weight
from ...formats.activation import Rows
from ...problem import Problem, present
from ..backward import DownGradients, GateUpGradients, LowRank
from ..stages import Plan
from . import backward_heuristics as heuristics
from .activations import value_and_gradient
from .device import accumulator, await_inputs, dot, store_rounded, target_of, tensor_map
from .gemm import locate, sum_slots
from .multiply import plus_low_rank, product
from .projection import Projection

PART = tl.constexpr(32)  # columns that an epilogue takes at a time: each needs six float32 values a row


class Activated(NamedTuple):
    """What the epilogue after `down` reads and writes, but for h. `Any` marks a constexpr."""

    preact: Tensor
    grad_preact: Tensor
    weights: Tensor | None
    grad_weights: Tensor | None  # [T·k, column tiles]: still to be summed
    interleaved: Any
    with_h: Any


@triton.jit
def _product(p, rows_map, weight_map, expert, first, column_tile, sources, live, TILE: tl.constexpr):
    """Rows that are not `live` are read all the same. They change only rows of the result that nobody stores."""
    if weight_map is None:
        return product(p, expert, column_tile, sources, live, TILE)
    else:
        k, column = tl.arange(0, TILE.depth)[None, :], column_tile * TILE.columns
        rows = p.rows + sources.to(tl.int64)[:, None] * p.K + k
        total = accumulator(TILE.rows, TILE.columns)
        for done in range(0, p.K, TILE.depth):
            if rows_map is not None:
                left = rows_map.load([first, done])
            elif p.K % TILE.depth == 0:
                left = tl.load(rows + done)
            else:
                left = tl.load(rows + done, k < p.K - done, 0.0)
            if p.stride_k == 1:
                right = weight_map.load([expert, column, done]).reshape(TILE.columns, TILE.depth).T
            else:
                right = weight_map.load([expert, done, column]).reshape(TILE.depth, TILE.columns)
            total = dot(left, right, total)
        return total


@triton.jit
def _halves(total):
    return total.reshape(total.shape[0], 2, total.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _through_activation(p, a, grad_h, first, row, slot, live, weight, ACTIVATION: tl.constexpr):
    """Store the gradient of the pre-activation, and h, from column `first`. Gives each row's `grad_h · h`."""
    ROWS: tl.constexpr = grad_h.shape[0]
    COLUMNS: tl.constexpr = grad_h.shape[1]
    if COLUMNS > PART:
        left, right = _halves(grad_h)
        earlier = _through_activation(p, a, left, first, row, slot, live, weight, ACTIVATION)
        return earlier + _through_activation(p, a, right, first + COLUMNS // 2, row, slot, live, weight, ACTIVATION)
    else:
        width: tl.constexpr = 2 * p.N if ACTIVATION.gated else p.N
        column = first + tl.arange(0, COLUMNS)[None, :]
        source, target, mask = a.preact + slot * width, a.grad_preact + row * width, live & (column < p.N)
        if a.interleaved:
            pair = 2 * first + tl.arange(0, 2 * COLUMNS)[None, :]
            gate, up = tl.load(source + pair, live & (pair < width), 0.0).reshape(ROWS, COLUMNS, 2).split()
        else:
            gate = tl.load(source + column, mask, 0.0)
            up = tl.load(source + p.N + column, mask, 0.0) if ACTIVATION.gated else gate
        h, grad_gate, grad_up = value_and_gradient(gate.to(tl.float32), up.to(tl.float32), grad_h * weight, ACTIVATION)
        if a.interleaved:
            store_rounded(target + pair, tl.interleave(grad_gate, grad_up), live & (pair < width))
        else:
            store_rounded(target + column, grad_gate, mask)
            if ACTIVATION.gated:
                store_rounded(target + p.N + column, grad_up, mask)
        if a.with_h:
            store_rounded(p.out + row * p.N + column, h * weight, mask)
        return tl.sum(grad_h * h, 1)  # h is 0 beyond the last column


@triton.jit
def _scatter(p, total, first, slot, live):
    if total.shape[1] > 4 * PART:
        left, right = _halves(total)
        _scatter(p, left, first, slot, live)
        _scatter(p, right, first + left.shape[1], slot, live)
    else:
        column = first + tl.arange(0, total.shape[1])[None, :]
        store_rounded(p.out + slot * p.N + column, total, live & (column < p.N))


@triton.jit
def _tile(
    turn, tiles, p, rows_map, weight_map, a, plan, TOP_K: tl.constexpr, ACTIVATION: tl.constexpr, TILE: tl.constexpr
):  # fmt: skip
    column_tiles: tl.constexpr = (p.N + TILE.columns - 1) // TILE.columns
    row_tile, column_tile = locate(turn, tiles, column_tiles)
    entry = plan.tiles + 3 * row_tile
    expert, first, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    row = first + tl.arange(0, TILE.rows)
    live = row < end
    slot = tl.load(plan.slots + row, live, 0)
    sources = tl.minimum(row, end - 1) if ACTIVATION is None else slot // TOP_K
    total = _product(p, rows_map, weight_map, expert, first, column_tile, sources, live, TILE)
    total = plus_low_rank(p, total, expert, column_tile, row, live)
    wide_row, wide_slot, start = row.to(tl.int64)[:, None], slot.to(tl.int64)[:, None], column_tile * TILE.columns
    if ACTIVATION is None:
        _scatter(p, total, start, wide_slot, live[:, None])
    else:
        weight = 1.0 if a.weights is None else tl.load(a.weights + slot).to(tl.float32)[:, None]
        partial = _through_activation(p, a, total, start, wide_row, wide_slot, live[:, None], weight, ACTIVATION)
        if a.grad_weights is not None:
            tl.store(a.grad_weights + slot.to(tl.int64) * column_tiles + column_tile, partial, live)


@triton.jit
def _transposed_kernel(
    p, rows_map, weight_map, a, plan,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, ACTIVATION: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """With an activation, from rows by token to rows in the plan's order. Without, from those to rows by slot."""
    await_inputs(CHAINED)
    tiles = tl.load(plan.bounds + EXPERTS + 1)
    turns = tiles * tl.cdiv(p.N, TILE.columns)
    if TILE.sweep > 1:  # one loop over all of a program's tiles, so that the next one loads while this one is stored
        for turn in tl.range(tl.program_id(0), turns, tl.num_programs(0), flatten=True):
            _tile(turn, tiles, p, rows_map, weight_map, a, plan, TOP_K, ACTIVATION, TILE)
    elif tl.program_id(0) < turns:
        _tile(tl.program_id(0), tiles, p, rows_map, weight_map, a, plan, TOP_K, ACTIVATION, TILE)


@triton.jit
def _weighted_input_kernel(
    parts, row_of, x, weights, grad_weights, HIDDEN: tl.constexpr, TOP_K: tl.constexpr, CHAINED: tl.constexpr
):
    """Where the routing weight is on the input: its gradient, and the slot's part of x's times that weight."""
    slot, products = tl.program_id(0).to(tl.int64), tl.zeros((1024,), tl.float32)
    await_inputs(CHAINED)
    live, weight = tl.load(row_of + slot) >= 0, tl.load(weights + slot).to(tl.float32)
    for start in range(0, HIDDEN, 1024):
        k = start + tl.arange(0, 1024)
        part = tl.load(parts + slot * HIDDEN + k, live & (k < HIDDEN), 0.0).to(tl.float32)
        products += part * tl.load(x + slot // TOP_K * HIDDEN + k, live & (k < HIDDEN), 0.0).to(tl.float32)
        store_rounded(parts + slot * HIDDEN + k, part * weight, live & (k < HIDDEN))
    tl.store(grad_weights + slot, tl.sum(products))


def down_dgrad(
    p: Problem, plan: Plan, grad_y: Tensor, preact: Tensor, low_rank: LowRank | None, with_h: bool
) -> DownGradients:
    tile = heuristics.down_tile(plan.tile_rows, p.down, grad_y.itemsize, target_of(grad_y.device).gpu)
    grad_preact, weights, partials = torch.empty_like(preact), None, None
    h = preact.new_empty(len(preact), p.width) if with_h else None
    if not p.weight_on_input:
        shape = (*plan.row_of.shape, triton.cdiv(p.width, tile.columns))
        weights, partials = p.weights, preact.new_zeros(shape, dtype=torch.float32)
    flags = map(tl.constexpr, (p.interleaved and p.activation.gated, with_h))
    epilogue = Activated(preact, grad_preact, weights, partials, *flags)
    _launch(p, grad_y, grad_preact[:, : p.width] if h is None else h, p.down, low_rank, epilogue, plan, tile)
    return DownGradients(grad_preact, h, None if partials is None else partials.sum(2), low_rank and low_rank.rows)


def gate_up_dgrad(
    p: Problem, plan: Plan, grad_preact: Tensor, low_rank: LowRank | None, start: Tensor | None
) -> GateUpGradients:
    hidden, target, grad_weights = p.x.shape[1], target_of(p.x.device), None
    tile = heuristics.gate_up_tile(plan.tile_rows, p.gate_up, p.x.itemsize, target.gpu)
    parts, grad_x = p.x.new_empty(plan.row_of.numel(), hidden), torch.empty_like(p.x) if start is None else start
    _launch(p, grad_preact, parts, p.gate_up, low_rank, None, plan, tile)
    if p.weight_on_input:
        grad_weights = torch.empty_like(present(p.weights), dtype=torch.float32)
        _weighted_input_kernel[(len(parts),)](
            parts, plan.row_of, p.x, p.weights, grad_weights, hidden, p.top_k, **target.launch(warps=4)
        )
    sum_slots(parts, plan, grad_x, range(hidden), target, shared=start is not None, shared_scores=None)
    return GateUpGradients(grad_x, grad_weights, low_rank and low_rank.rows)


def _launch(
    p: Problem,
    rows: Tensor,
    out: Tensor,
    weight: Weight,
    low_rank: LowRank | None,
    epilogue: Activated | None,
    plan: Plan,
    tile: heuristics.BackwardTile,
) -> None:
    target, rows_map, weight_map = target_of(rows.device), None, None
    if isinstance(weight, QuantizedWeight):
        projection = Projection.of(Rows(rows), Rows(out), weight, transposed=True)
    else:
        projection = Projection.of(Rows(rows), Rows(out), weight.mT)
        if tile.tma and weight.stride(1) == 1:
            weight_map = tensor_map(weight.mT, (1, tile.columns, tile.depth))
        elif tile.tma:
            weight_map = tensor_map(weight, (1, tile.depth, tile.columns))
        if weight_map is not None and epilogue is None:
            rows_map = tensor_map(rows, (tile.rows, tile.depth))
    # The compiler would take a few registers too many for two programs to share an SM.
    two_fit = target.nvidia and tile.warps == 8 and tile.rows * tile.columns <= 2**14 and weight_map is not None
    programs = len(plan.tiles) * projection.column_tiles(tile.columns)
    _transposed_kernel[(programs if tile.sweep == 1 else min(programs, target.sms * (1 + two_fit)),)](
        *(projection.plus(low_rank), rows_map, weight_map, epilogue, plan),
        *(plan.experts, p.top_k, None if epilogue is None else p.activation, tile),
        **target.launch(tile.warps, tile.stages),
        **({"maxnreg": 128} if two_fit else {}),
    )
