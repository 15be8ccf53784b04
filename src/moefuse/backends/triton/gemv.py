"""The schedule for a few tokens: no sort and no tensor cores. Many small programs keep every SM streaming weights."""

import triton
import triton.language as tl
from torch import Tensor

from ...activations import Activation
from ...formats.activation import Rows
from ...problem import LoRA
from ..backward import LowRank
from .activations import activate
from .backward_heuristics import narrow_streaming_tile
from .device import accumulator, await_inputs, store_rounded, target_of
from .formats import load_at, load_tile
from .heuristics import Tile
from .plan import Choice, expert_of
from .projection import Projection, bias_of, rows_of, save, weight_rows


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
def _narrow_kernel(p, choice, SLOTS_PER_ROW: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr):
    """An adapter's first product. The next kernel starts once this one's inputs are there, which are also its own."""
    column_tile, slot = tl.program_id(0), tl.program_id(1)
    await_inputs(CHAINED)
    expert = expert_of(choice, slot, True)
    if expert >= 0:
        total = _project(p, expert, column_tile, slot // SLOTS_PER_ROW, TILE) * p.scale
        column = column_tile * TILE.columns + tl.arange(0, TILE.columns)
        store_rounded(p.out + slot * p.N + column, total, column < p.N)


@triton.jit
def _low_rank(p, experts, slots, column_tile, TILE: tl.constexpr, CHAINED: tl.constexpr):
    """`[slots, columns]`: an adapter's second product. Only here does a kernel have to wait for the first."""
    index, exists = rows_of(p, column_tile, TILE.columns)
    experts, slots, index = experts[:, None, None], slots[:, None, None], index[None, :, None]
    total = accumulator(experts.shape[0], TILE.columns)
    for done in tl.static_range(0, p.rank, 16):
        r = done + tl.arange(0, 16)[None, None, :]
        mask = (experts >= 0) & (r < p.rank)
        weights = load_at(p.term.weight, experts, index, r, mask & exists[None, :, None])
        await_inputs(CHAINED and done == 0)
        total += tl.sum(weights.to(tl.float32) * tl.load(p.term.rows + slots * p.rank + r, mask, 0.0).to(tl.float32), 2)
    return total


@triton.jit
def _store_activated(p, preact, row, column_tile, ACTIVATION: tl.constexpr):
    if p.saved is not None:
        index, exists = rows_of(p, column_tile, preact.shape[0])
        save(p, preact, row, index, exists)
    h = activate(preact[None, :], ACTIVATION, not p.split)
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
            preact = _project(shared, tl.cast(0, tl.int32), program, token, TILE)
            await_inputs(CHAINED)
            _store_activated(shared, preact, token, program, ACTIVATION)
            return
        program -= shared_tiles

    column_tiles = tl.cdiv(routed.halves * routed.N, TILE.columns)
    slot, column_tile = token * choice.top_k + program // column_tiles, program % column_tiles
    await_inputs(CHAINED and routed.rank == 0)
    expert = expert_of(choice, slot, True)
    if expert < 0:
        await_inputs(CHAINED and routed.rank > 0)
    else:
        total = _project(routed, expert, column_tile, token, TILE)
        if routed.rank > 0:
            own = tl.zeros((1,), tl.int32)
            total += tl.sum(_low_rank(routed, own + expert, own + slot, column_tile, TILE, CHAINED), 0)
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
    await_inputs(CHAINED and routed.rank == 0)
    for step in tl.range(steps * choice.top_k, num_stages=TILE.stages):
        slot = token * choice.top_k + step // steps
        expert = expert_of(choice, slot, True)
        part = _products(routed, expert, column_tile, slot, expert >= 0, step % steps * TILE.depth, TILE)
        products += part * _factor(after_bias, slot, expert)
    total = tl.sum(products, 1)
    if routed.rank > 0:
        turns = tl.arange(0, triton.next_power_of_2(choice.top_k))
        slots = token * choice.top_k + turns
        experts = expert_of(choice, slots, turns < choice.top_k)
        terms = _low_rank(routed, experts, slots, column_tile, TILE, CHAINED)
        total += tl.sum(terms if after_bias is None else terms * _factor(after_bias, slots, experts)[:, None], 0)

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


def stream_low_rank(rows: Tensor, lora: LoRA, choice: Choice, kept: Tensor | None) -> LowRank:
    """`rows` are by token or by slot. The factors are read where they lie: a copy would read every expert's."""
    slots, tile = choice.ids.numel(), narrow_streaming_tile(rows.shape[1])
    out = rows.new_empty(slots, lora.a.shape[1]) if kept is None else kept
    projection = Projection.of(Rows(rows), Rows(out), lora.a)._replace(scale=float(lora.scale))
    launch = target_of(rows.device).launch(tile.warps)
    _narrow_kernel[projection.column_tiles(tile.columns), slots](projection, choice, slots // len(rows), tile, **launch)
    return LowRank(out, lora.b)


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
