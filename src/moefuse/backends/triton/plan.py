"""Sorts slots by expert on the device, stably, and lists the token tiles that follow from that."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..stages import Plan
from .device import pdl_wait, target_of

CHUNK = tl.constexpr(128)  # slots that one program ranks at a time, each against all the others
MOST_SPANS = 128
FEW_SLOTS = tl.constexpr(256)


class Choice(NamedTuple):
    """Says which expert each slot goes to. Kernels take this record whole."""

    ids: Tensor  # [T, k], contiguous
    expert_map: Tensor | None
    known: Any  # constexpr: ids from 0 to here are looked up
    experts: Any  # constexpr
    top_k: Any  # constexpr

    @classmethod
    def of(cls, ids: Tensor, expert_map: Tensor | None, experts: int) -> "Choice":
        known = experts if expert_map is None else len(expert_map)
        return cls(ids, expert_map, *map(tl.constexpr, (known, experts, ids.shape[1])))


@triton.jit
def expert_of(choice, slot, mask):
    """Return the local expert of each slot, or -1."""
    expert = tl.load(choice.ids + slot, mask, -1)
    if choice.expert_map is not None:
        expert = tl.load(choice.expert_map + expert, (expert >= 0) & (expert < choice.known), -1)
    return tl.where((expert >= 0) & (expert < choice.experts), expert, -1).to(tl.int32)


@triton.jit
def _histogram(expert, BINS: tl.constexpr):
    return tl.histogram(tl.maximum(expert, 0), BINS, expert >= 0)


@triton.jit
def _count_span(choice, first, end, BINS: tl.constexpr):
    counts = tl.zeros((BINS,), tl.int32)
    for start in range(first, end, CHUNK):
        slot = start + tl.arange(0, CHUNK)
        counts += _histogram(expert_of(choice, slot, slot < end), BINS)
    return counts


@triton.jit(do_not_specialize=["slots", "span"])
def _count_kernel(choice, span_counts, slots, span, BINS: tl.constexpr, PDL: tl.constexpr):
    first = tl.program_id(0) * span
    pdl_wait(PDL)
    counts = _count_span(choice, first, tl.minimum(first + span, slots), BINS)
    tl.store(span_counts + tl.program_id(0) * BINS + tl.arange(0, BINS), counts)


@triton.jit(do_not_specialize=["slots", "span"])
def _sort_kernel(
    choice, span_counts, plan, slots, span,
    BINS: tl.constexpr, TILE_ROWS: tl.constexpr, ALIGNMENT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Place one span of slots. Without `span_counts` a program counts the other spans for itself."""
    program, programs, bins = tl.program_id(0), tl.num_programs(0), tl.arange(0, BINS)
    first = program * span
    pdl_wait(PDL)
    if span_counts is None:
        earlier = _count_span(choice, 0, first, BINS)
        counts = earlier + _count_span(choice, first, slots, BINS)
    else:
        at_once: tl.constexpr = min(32, 8192 // BINS)
        earlier, counts = tl.zeros_like(bins), tl.zeros_like(bins)
        for start in range(0, programs, at_once):
            other = start + tl.arange(0, at_once)[:, None]
            block = tl.load(span_counts + other * BINS + bins[None, :], other < programs, 0)
            earlier, counts = earlier + tl.sum(tl.where(other < program, block, 0), 0), counts + tl.sum(block, 0)
    padded = tl.cdiv(counts, ALIGNMENT) * ALIGNMENT
    starts = tl.cumsum(padded, 0) - padded
    ends = starts + counts

    next_rows, lane = starts + earlier, tl.arange(0, CHUNK)
    for start in range(first, tl.minimum(first + span, slots), CHUNK):
        expert = expert_of(choice, start + lane, start + lane < slots)
        ahead = tl.sum(((expert[:, None] == expert[None, :]) & (lane[None, :] < lane[:, None])).to(tl.int32), 1)
        row = tl.gather(next_rows, tl.maximum(expert, 0), 0) + ahead
        tl.store(plan.slots + row, start + lane, expert >= 0)
        tl.store(plan.row_of + start + lane, tl.where(expert >= 0, row, -1), start + lane < slots)
        next_rows += _histogram(expert, BINS)

    tiles = tl.cdiv(counts, TILE_ROWS)
    entries = plan.tiles + 3 * (tl.cumsum(tiles, 0) - tiles)
    for tile in range(program, tl.max(tiles), programs):
        tl.store(entries + 3 * tile, bins, tile < tiles)
        tl.store(entries + 3 * tile + 1, starts + tile * TILE_ROWS, tile < tiles)
        tl.store(entries + 3 * tile + 2, tl.minimum(ends, starts + (tile + 1) * TILE_ROWS), tile < tiles)
    if program == 0:
        tl.store(plan.bounds, 0)
        tl.store(plan.bounds + 1 + bins, ends, bins < choice.experts)
        tl.store(plan.bounds + 1 + choice.experts, tl.sum(tiles))


@triton.jit(do_not_specialize=["slots"])
def _place_kernel(choice, plan, slots, TILE_ROWS: tl.constexpr, PDL: tl.constexpr):
    """Place one slot, by counting those that come before it. The tile of its number is empty unless it starts there."""
    own, other = tl.program_id(0), tl.arange(0, FEW_SLOTS)
    pdl_wait(PDL)
    expert, others = expert_of(choice, own, True), expert_of(choice, other, other < slots)
    start, same = tl.sum(((others >= 0) & (others < expert)).to(tl.int32)), (others == expert).to(tl.int32)
    rank, count = tl.sum(tl.where(other < own, same, 0)), tl.sum(same)
    leads = (expert >= 0) & (rank % TILE_ROWS == 0)
    tl.store(plan.slots + start + rank, own, expert >= 0)
    tl.store(plan.row_of + own, tl.where(expert >= 0, start + rank, -1))
    tl.store(plan.tiles + 3 * own, tl.maximum(expert, 0))
    tl.store(plan.tiles + 3 * own + 1, start + rank)
    tl.store(plan.tiles + 3 * own + 2, start + tl.where(leads, tl.minimum(rank + TILE_ROWS, count), rank))
    tl.store(plan.bounds + 1 + choice.experts, slots, own == 0)


def forward_plan(ids: Tensor, expert_map: Tensor | None, experts: int, global_experts: int, tile_rows: int) -> Plan:
    """Sort for a forward pass, which reads only the last of `bounds`.

    A few slots take a warp each, and so no barrier or scan, unless so many share an expert that most tiles stay empty.
    """
    plan, slots = Plan.empty(ids, experts, global_experts, tile_rows, 1), ids.numel()
    if slots > min(FEW_SLOTS.value, 2 * experts):
        fill_plan(ids, expert_map, plan, 1)
        return plan
    plan, launch = plan._replace(tiles=plan.tiles.new_empty(slots, 3)), target_of(ids.device).launch(warps=1)
    _place_kernel[(slots,)](Choice.of(ids, expert_map, experts), plan, slots, tile_rows, **launch)
    return plan


def fill_plan(ids: Tensor, expert_map: Tensor | None, plan: Plan, alignment: int) -> None:
    choice, slots, chunk = Choice.of(ids, expert_map, plan.experts), ids.numel(), CHUNK.value
    span = chunk * triton.cdiv(slots, chunk * MOST_SPANS)
    spans, bins = triton.cdiv(slots, span), max(64, triton.next_power_of_2(plan.experts))
    launch, span_counts = target_of(ids.device).launch(warps=4), None
    if spans > 2:
        span_counts = plan.slots.new_empty(spans, bins)
        _count_kernel[(spans,)](choice, span_counts, slots, span, bins, **launch)
    _sort_kernel[(spans,)](choice, span_counts, plan, slots, span, bins, plan.tile_rows, alignment, **launch)
