"""Runs one token as GEMVs, with no sort and no tensor cores. Many small programs keep every SM loading weights."""

import triton
import triton.language as tl
from torch import Tensor

from ...formats.activation import Rows
from ...problem import LoRA, Problem, Saved
from ..backward import LowRank
from .activations import activate
from .backward_heuristics import shrink_gemv_tile
from .device import accumulator, pdl_wait, store_rounded, target_of
from .formats import load_at, load_tile
from .heuristics import Schedule
from .plan import Choice, expert_of
from .projection import Projection, bias_of, save, weight_row_indices, weight_row_pointers
from .stages import Shared


@triton.jit
def _terms(p, expert, column_tile, row, live, done, TILE: tl.constexpr):
    """Return the weights `[columns, block_k]` times input row `row`, elementwise, still to be summed."""
    k = done + tl.arange(0, TILE.block_k)[None, :]
    mask = live & (k < p.K)
    if p.weight is not None:
        starts, exists = weight_row_pointers(p, expert, column_tile, TILE.columns)
        weights = tl.load(starts[:, None] + k.to(tl.int64) * p.stride_k, exists[:, None] & mask, 0.0)
        inputs = tl.load(p.rows + row * p.K + k, mask, 0.0)
    else:
        # In this order the compiler moves the one input row between threads, not the whole dequantized tile.
        inputs = tl.load(p.rows + row * p.K + k, mask, 0.0)
        index, exists = weight_row_indices(p, column_tile, TILE.columns)
        weights = load_tile(p.packed, expert, index, exists & live, done, TILE.block_k)
    return weights.to(tl.float32) * inputs.to(tl.float32)


@triton.jit
def _project(p, expert, column_tile, row, TILE: tl.constexpr):
    acc = accumulator(TILE.columns, TILE.block_k)
    for done in tl.range(0, p.K, TILE.block_k, num_stages=TILE.stages):
        acc += _terms(p, expert, column_tile, row, True, done, TILE)
    return tl.sum(acc, 1)


@triton.jit
def _shrink_kernel(p, choice, SLOTS_PER_ROW: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr):
    """Compute the LoRA shrink. The next kernel starts once this one's inputs are there, which are also its own."""
    column_tile, slot = tl.program_id(0), tl.program_id(1)
    pdl_wait(PDL)
    expert = expert_of(choice, slot, True)
    if expert >= 0:
        acc = _project(p, expert, column_tile, slot // SLOTS_PER_ROW, TILE) * p.scale
        column = column_tile * TILE.columns + tl.arange(0, TILE.columns)
        store_rounded(p.out + slot * p.N + column, acc, column < p.N)


@triton.jit
def _expand(p, experts, slots, column_tile, TILE: tl.constexpr, PDL: tl.constexpr):
    """Return the LoRA expand `[slots, columns]`. Only here does a kernel have to wait for the shrink."""
    index, exists = weight_row_indices(p, column_tile, TILE.columns)
    experts, slots, index = experts[:, None, None], slots[:, None, None], index[None, :, None]
    acc = accumulator(experts.shape[0], TILE.columns)
    for done in tl.static_range(0, p.rank, 16):
        r = done + tl.arange(0, 16)[None, None, :]
        mask = (experts >= 0) & (r < p.rank)
        weights = load_at(p.lora.weight, experts, index, r, mask & exists[None, :, None])
        pdl_wait(PDL and done == 0)
        acc += tl.sum(weights.to(tl.float32) * tl.load(p.lora.rows + slots * p.rank + r, mask, 0.0).to(tl.float32), 2)
    return acc


@triton.jit
def _store_activated(p, preact, row, column_tile, ACTIVATION: tl.constexpr):
    if p.saved is not None:
        index, exists = weight_row_indices(p, column_tile, preact.shape[0])
        save(p, preact, row, index, exists)
    h = activate(preact[None, :], ACTIVATION, not p.split)
    column = column_tile * h.shape[1] + tl.arange(0, h.shape[1])[None, :]
    store_rounded(p.out + row * p.N + column, h, column < p.N)


@triton.jit
def _up_kernel(
    routed, shared, choice, before_bias,
    ACTIVATION: tl.constexpr, SHARED: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    program, token = tl.program_id(0), tl.program_id(1)
    if SHARED:
        shared_tiles = tl.cdiv(shared.halves * shared.N, TILE.columns)
        if program < shared_tiles:  # needs only x, so it runs while the top-k does
            preact = _project(shared, tl.cast(0, tl.int32), program, token, TILE)
            pdl_wait(PDL)
            _store_activated(shared, preact, token, program, ACTIVATION)
            return
        program -= shared_tiles

    column_tiles = tl.cdiv(routed.halves * routed.N, TILE.columns)
    slot, column_tile = token * choice.top_k + program // column_tiles, program % column_tiles
    pdl_wait(PDL and routed.rank == 0)
    expert = expert_of(choice, slot, True)
    if expert < 0:
        pdl_wait(PDL and routed.rank > 0)
    else:
        acc = _project(routed, expert, column_tile, token, TILE)
        if routed.rank > 0:
            own = tl.zeros((1,), tl.int32)
            acc += tl.sum(_expand(routed, own + expert, own + slot, column_tile, TILE, PDL), 0)
        if before_bias is not None:
            acc *= tl.load(before_bias + slot).to(tl.float32)
        if routed.bias is not None:
            index, exists = weight_row_indices(routed, column_tile, TILE.columns)
            acc += bias_of(routed, expert, index, exists)
        _store_activated(routed, acc, slot, column_tile, ACTIVATION)


@triton.jit
def _down_kernel(
    routed, shared, choice, after_bias, shared_scores, SHARED: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr
):
    """Take a few output columns through all of a token's experts, so that no sum follows."""
    column_tile, token = tl.program_id(0), tl.program_id(1)
    steps = tl.cdiv(routed.K, TILE.block_k)
    partials = accumulator(TILE.columns, TILE.block_k)
    pdl_wait(PDL and routed.rank == 0)
    for step in tl.range(steps * choice.top_k, num_stages=TILE.stages):
        slot = token * choice.top_k + step // steps
        expert = expert_of(choice, slot, True)
        part = _terms(routed, expert, column_tile, slot, expert >= 0, step % steps * TILE.block_k, TILE)
        partials += part * _factor(after_bias, slot, expert)
    acc = tl.sum(partials, 1)
    if routed.rank > 0:
        turns = tl.arange(0, triton.next_power_of_2(choice.top_k))
        slots = token * choice.top_k + turns
        experts = expert_of(choice, slots, turns < choice.top_k)
        terms = _expand(routed, experts, slots, column_tile, TILE, PDL)
        acc += tl.sum(terms if after_bias is None else terms * _factor(after_bias, slots, experts)[:, None], 0)

    column = column_tile * TILE.columns + tl.arange(0, TILE.columns)
    if routed.bias is not None:
        for turn in tl.static_range(choice.top_k):
            own = token * choice.top_k + turn
            biased = expert_of(choice, own, True)
            mask = (column < routed.N) & (biased >= 0)
            acc += bias_of(routed, biased, column, mask) * _factor(after_bias, own, biased)
    if SHARED:
        common = _project(shared, tl.cast(0, tl.int32), column_tile, token, TILE)
        acc += common if shared_scores is None else common * tl.load(shared_scores + token)
    store_rounded(routed.out + token * routed.N + column, acc, column < routed.N)


@triton.jit
def _factor(weights, slot, expert):
    return 1.0 if weights is None else tl.load(weights + slot, expert >= 0, 0.0).to(tl.float32)


def _shrink(rows: Tensor, lora: LoRA, choice: Choice, kept: Tensor | None) -> LowRank:
    """Shrink rows by token or by slot. The factors are read where they lie, since a copy would read every expert's."""
    slots, tile = choice.ids.numel(), shrink_gemv_tile(rows.shape[1])
    out = rows.new_empty(slots, lora.a.shape[1]) if kept is None else kept
    projection = Projection.of(Rows(rows), Rows(out), lora.a)._replace(scale=float(lora.scale))
    launch = target_of(rows.device).launch(tile.warps)
    _shrink_kernel[projection.column_tiles(tile.columns), slots](projection, choice, slots // len(rows), tile, **launch)
    return LowRank(out, lora.b)


def gemv_experts(
    p: Problem, weights: Tensor, ids: Tensor, shared: Shared | None, out: Tensor, saved: Saved | None, tiles: Schedule
) -> None:
    """Run the experts as two GEMVs. The first writes each slot's activation to the row of its number."""
    x, h, y, gated = Rows(p.x), Rows(out.new_empty(ids.numel(), p.width)), Rows(out), p.activation.gated
    up = Projection.of(x, h, p.gate_up, p.up, p.gate_up_bias, gated, p.interleaved)
    down = Projection.of(h, y, p.down, bias=p.down_bias)
    shared_up = shared_down = scores = None
    if shared is not None:
        shared_up = Projection.of(x, shared.h, shared.gate_up, shared.up, gated=gated)
        shared_down, scores = Projection.of(shared.h, y, shared.down), shared.scores
    choice, launch = Choice.of(ids, p.expert_map, p.experts), target_of(out.device).launch
    on_input, on_output = (weights, None) if p.weight_on_input else (None, weights)
    if saved is not None:
        up, shared_up = up._replace(saved=saved.preact), shared_up and shared_up._replace(saved=saved.shared)
    if p.gate_up_lora is not None:
        up = up.plus(_shrink(p.x, p.gate_up_lora, choice, saved and saved.lora_x))
    programs = p.top_k * up.column_tiles(tiles.up.columns)
    programs += 0 if shared_up is None else shared_up.column_tiles(tiles.up.columns)
    _up_kernel[programs, len(ids)](
        up, shared_up, choice, on_input, p.activation, shared is not None, tiles.up, **launch(tiles.up.warps)
    )
    if p.down_lora is not None:
        down = down.plus(_shrink(h.data, p.down_lora, choice, saved and saved.lora_h))
    _down_kernel[down.column_tiles(tiles.down.columns), len(ids)](
        down, shared_down, choice, on_output, scores, shared is not None, tiles.down, **launch(tiles.down.warps)
    )
