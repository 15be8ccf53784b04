"""The schedule for a few tokens: no sort and no tensor cores. Many small programs keep every SM streaming weights."""

import triton
import triton.language as tl
from torch import Tensor

from ...activations import Activation
from ...tuning.triton import Tile
from .activations import activate
from .device import accumulator, await_inputs, store_rounded, target_of
from .formats import load_tile
from .plan import Choice, expert_of
from .projection import Projection, bias_of, rows_of, weight_rows


@triton.jit
def _products(p, expert, column_tile, row, live, done, TILE: tl.constexpr):
    """`[columns, depth]` elementwise products of weights and input row `row`, still to be summed."""
    k = done + tl.arange(0, TILE.depth)[None, :]
    mask = live & (k < p.K)
    if p.weight is not None:
        starts, exists = weight_rows(p, expert, column_tile, TILE.columns)
        weights = tl.load(starts[:, None] + k.to(tl.int64) * p.stride_k, exists[:, None] & mask, 0.0)
        inputs = tl.load(p.rows + row * p.K + k, mask, 0.0)
    else:
        # In this order the compiler moves the one input row between threads, not the whole widened tile.
        inputs = tl.load(p.rows + row * p.K + k, mask, 0.0)
        index, exists = rows_of(p, column_tile, TILE.columns)
        weights = load_tile(p.packed, expert, index, exists & live, done, TILE.depth)
    return weights.to(tl.float32) * inputs.to(tl.float32)


@triton.jit
def _project(p, expert, column_tile, row, TILE: tl.constexpr):
    total = accumulator(TILE.columns, TILE.depth)
    for done in tl.range(0, p.K, TILE.depth, num_stages=TILE.stages):
        total += _products(p, expert, column_tile, row, True, done, TILE)
    return tl.sum(total, 1)


@triton.jit
def _store_activated(p, projected, row, column_tile, ACTIVATION: tl.constexpr):
    h = activate(projected[None, :], ACTIVATION, not p.split)
    column = column_tile * h.shape[1] + tl.arange(0, h.shape[1])[None, :]
    store_rounded(p.out + row * p.N + column, h, column < p.N)


@triton.jit
def _up_kernel(
    routed,
    shared,
    choice,
    before_bias,
    ACTIVATION: tl.constexpr,
    SHARED: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
):
    program, token = tl.program_id(0), tl.program_id(1)
    if SHARED:
        shared_tiles = tl.cdiv(shared.halves * shared.N, TILE.columns)
        if program < shared_tiles:  # needs only x, so it runs while the top-k does
            projected = _project(shared, tl.cast(0, tl.int32), program, token, TILE)
            await_inputs(CHAINED)
            _store_activated(shared, projected, token, program, ACTIVATION)
            return
        program -= shared_tiles

    column_tiles = tl.cdiv(routed.halves * routed.N, TILE.columns)
    slot, column_tile = token * choice.top_k + program // column_tiles, program % column_tiles
    await_inputs(CHAINED)
    expert = expert_of(choice, slot, True)
    if expert >= 0:
        total = _project(routed, expert, column_tile, token, TILE)
        if before_bias is not None:
            total *= tl.load(before_bias + slot).to(tl.float32)
        if routed.bias is not None:
            index, exists = rows_of(routed, column_tile, TILE.columns)
            total += bias_of(routed, expert, index, exists)
        _store_activated(routed, total, slot, column_tile, ACTIVATION)


@triton.jit
def _down_kernel(
    routed, shared, choice, after_bias, shared_scores, SHARED: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr
):
    """One program takes a few output columns through all of a token's experts, so no sum follows."""
    column_tile, token = tl.program_id(0), tl.program_id(1)
    steps = tl.cdiv(routed.K, TILE.depth)
    products = accumulator(TILE.columns, TILE.depth)
    await_inputs(CHAINED)
    for step in tl.range(steps * choice.top_k, num_stages=TILE.stages):
        slot = token * choice.top_k + step // steps
        expert = expert_of(choice, slot, True)
        part = _products(routed, expert, column_tile, slot, expert >= 0, step % steps * TILE.depth, TILE)
        products += part * _factor(after_bias, slot, expert)
    total = tl.sum(products, 1)

    column = column_tile * TILE.columns + tl.arange(0, TILE.columns)
    if routed.bias is not None:
        for turn in tl.static_range(choice.top_k):
            own = token * choice.top_k + turn
            biased = expert_of(choice, own, True)
            mask = (column < routed.N) & (biased >= 0)
            total += bias_of(routed, biased, column, mask) * _factor(after_bias, own, biased)
    if SHARED:
        common = _project(shared, tl.cast(0, tl.int32), column_tile, token, TILE)
        total += common if shared_scores is None else common * tl.load(shared_scores + token)
    store_rounded(routed.out + token * routed.N + column, total, column < routed.N)


@triton.jit
def _factor(weights, slot, expert):
    return 1.0 if weights is None else tl.load(weights + slot, expert >= 0, 0.0).to(tl.float32)


def stream_up(
    routed: Projection,
    shared: Projection | None,
    choice: Choice,
    tile: Tile,
    weights: Tensor | None,
    activation: Activation,
) -> None:
    """Write each slot's activation to the row of its number. `weights` multiply the inputs."""
    tokens, top_k = choice.ids.shape
    programs = top_k * routed.column_tiles(tile.columns) + (0 if shared is None else shared.column_tiles(tile.columns))
    launch = target_of(routed.rows.device).launch(tile.warps)
    _up_kernel[programs, tokens](routed, shared, choice, weights, activation, shared is not None, tile, **launch)


def stream_down(
    routed: Projection,
    shared: Projection | None,
    choice: Choice,
    tile: Tile,
    weights: Tensor | None,
    shared_scores: Tensor | None,
) -> None:
    """Write the layer's output to `routed.out`. `weights` multiply the experts' outputs."""
    launch = target_of(routed.rows.device).launch(tile.warps)
    grid = (routed.column_tiles(tile.columns), len(choice.ids))
    _down_kernel[grid](routed, shared, choice, weights, shared_scores, shared is not None, tile, **launch)
