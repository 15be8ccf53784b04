"""Computes dgrad, the activations' half of the backward pass: gradients times the experts' transposed weights."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...formats import QuantizedWeight, Weight
from ...formats.activation import Rows
from ...problem import Problem
from ..backward import LowRank
from ..stages import Plan
from .activations import value_and_gradient
from .device import accumulator, dot, pdl_wait, store_rounded, target_of, tensor_map
from .gemm import locate
from .heuristics import Tile
from .main_loops import lora_expand, main_loop
from .projection import Projection

PART = tl.constexpr(32)  # columns that an epilogue takes at a time: each needs six float32 values a row


class Epilogue(NamedTuple):
    """Holds what the epilogue of `down`'s dgrad reads and writes, but for h. `Any` marks a constexpr."""

    preact: Tensor
    grad_preact: Tensor
    weights: Tensor | None
    grad_weights: Tensor | None  # [T·k, column tiles]: still to be summed
    interleaved: Any
    with_h: Any


@triton.jit
def _dgrad_loop(p, rows_map, weight_map, expert, first, column_tile, sources, live, TILE: tl.constexpr):
    """Return one tile's accumulator. Rows that are not `live` may be read, but reach only rows that are not stored."""
    if weight_map is None:
        return main_loop(p, expert, column_tile, sources, live, TILE)
    else:
        k, column = tl.arange(0, TILE.block_k)[None, :], column_tile * TILE.columns
        rows = p.rows + sources.to(tl.int64)[:, None] * p.K + k
        acc = accumulator(TILE.rows, TILE.columns)
        for done in range(0, p.K, TILE.block_k):
            if rows_map is not None:
                left = rows_map.load([first, done])
            elif p.K % TILE.block_k == 0:
                left = tl.load(rows + done)
            else:
                left = tl.load(rows + done, k < p.K - done, 0.0)
            if p.stride_k == 1:
                right = weight_map.load([expert, column, done]).reshape(TILE.columns, TILE.block_k).T
            else:
                right = weight_map.load([expert, done, column]).reshape(TILE.block_k, TILE.columns)
            acc = dot(left, right, acc)
        return acc


@triton.jit
def _halves(acc):
    return acc.reshape(acc.shape[0], 2, acc.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _activation_backward(p, a, grad_h, first, row, slot, live, weight, ACTIVATION: tl.constexpr):
    """Store h and the pre-activation's gradient from column `first`, and return each row's `grad_h · h`."""
    ROWS: tl.constexpr = grad_h.shape[0]
    COLUMNS: tl.constexpr = grad_h.shape[1]
    if COLUMNS > PART:
        left, right = _halves(grad_h)
        earlier = _activation_backward(p, a, left, first, row, slot, live, weight, ACTIVATION)
        return earlier + _activation_backward(p, a, right, first + COLUMNS // 2, row, slot, live, weight, ACTIVATION)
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
def _scatter(p, acc, first, slot, live):
    if acc.shape[1] > 4 * PART:
        left, right = _halves(acc)
        _scatter(p, left, first, slot, live)
        _scatter(p, right, first + left.shape[1], slot, live)
    else:
        column = first + tl.arange(0, acc.shape[1])[None, :]
        store_rounded(p.out + slot * p.N + column, acc, live & (column < p.N))


@triton.jit
def _dgrad_kernel(
    p, rows_map, weight_map, a, plan,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, ACTIVATION: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Take rows by token to rows in the plan's order if there is an activation, and else those to rows by slot."""
    pdl_wait(PDL)
    tiles = tl.load(plan.bounds + EXPERTS + 1)
    column_tiles: tl.constexpr = (p.N + TILE.columns - 1) // TILE.columns
    programs = tiles * tl.cdiv(p.N, TILE.columns)
    if tl.program_id(0) < programs:
        row_tile, column_tile = locate(tl.program_id(0), tiles, column_tiles)
        entry = plan.tiles + 3 * row_tile
        expert, first, end = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        row = first + tl.arange(0, TILE.rows)
        live = row < end
        slot = tl.load(plan.slots + row, live, 0)
        sources = tl.minimum(row, end - 1) if ACTIVATION is None else slot // TOP_K
        acc = _dgrad_loop(p, rows_map, weight_map, expert, first, column_tile, sources, live, TILE)
        acc = lora_expand(p, acc, expert, column_tile, row, live)
        row64, slot64, start = row.to(tl.int64)[:, None], slot.to(tl.int64)[:, None], column_tile * TILE.columns
        if ACTIVATION is None:
            _scatter(p, acc, start, slot64, live[:, None])
        else:
            weight = 1.0 if a.weights is None else tl.load(a.weights + slot).to(tl.float32)[:, None]
            partial = _activation_backward(p, a, acc, start, row64, slot64, live[:, None], weight, ACTIVATION)
            if a.grad_weights is not None:
                tl.store(a.grad_weights + slot.to(tl.int64) * column_tiles + column_tile, partial, live)


@triton.jit
def weighted_input_kernel(
    parts, row_of, x, weights, grad_weights, HIDDEN: tl.constexpr, TOP_K: tl.constexpr, PDL: tl.constexpr
):
    """Compute the gradient of a routing weight on the input, and multiply the slot's part of x's by that weight."""
    slot, terms = tl.program_id(0).to(tl.int64), tl.zeros((1024,), tl.float32)
    pdl_wait(PDL)
    live, weight = tl.load(row_of + slot) >= 0, tl.load(weights + slot).to(tl.float32)
    for start in range(0, HIDDEN, 1024):
        k = start + tl.arange(0, 1024)
        part = tl.load(parts + slot * HIDDEN + k, live & (k < HIDDEN), 0.0).to(tl.float32)
        terms += part * tl.load(x + slot // TOP_K * HIDDEN + k, live & (k < HIDDEN), 0.0).to(tl.float32)
        store_rounded(parts + slot * HIDDEN + k, part * weight, live & (k < HIDDEN))
    tl.store(grad_weights + slot, tl.sum(terms))


def grouped_dgrad(
    p: Problem,
    rows: Tensor,
    out: Tensor,
    weight: Weight,
    low_rank: LowRank | None,
    epilogue: Epilogue | None,
    plan: Plan,
    tile: Tile,
) -> None:
    target, rows_map, weight_map = target_of(rows.device), None, None
    if isinstance(weight, QuantizedWeight):
        projection = Projection.of(Rows(rows), Rows(out), weight, transposed=True)
    else:
        projection = Projection.of(Rows(rows), Rows(out), weight.mT)
        if tile.tma and weight.stride(1) == 1:
            weight_map = tensor_map(weight.mT, (1, tile.columns, tile.block_k))
        elif tile.tma:
            weight_map = tensor_map(weight, (1, tile.block_k, tile.columns))
        if weight_map is not None and epilogue is None:
            rows_map = tensor_map(rows, (tile.rows, tile.block_k))
    # The compiler would take a few registers too many for two programs to share an SM.
    two_fit = target.nvidia and tile.warps == 8 and tile.rows * tile.columns <= 2**14 and weight_map is not None
    programs = len(plan.tiles) * projection.column_tiles(tile.columns)
    _dgrad_kernel[(programs,)](
        *(projection.plus(low_rank), rows_map, weight_map, epilogue, plan),
        *(plan.experts, p.top_k, None if epilogue is None else p.activation, tile),
        **target.launch(tile.warps, tile.stages),
        **({"maxnreg": 128} if two_fit else {}),
    )
