"""Holds offloading's kernels. One looks experts up, evicts and fetches, so that decoding never waits for the host."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backends.triton.device import pdl_wait, target_of
from . import directory

CLOCK, HITS, MISSES, ARRIVED = map(tl.constexpr, directory.COUNTERS)
PROGRAMS, WORDS = 64, 4096  # Together they keep 1 MiB in flight, which covers the latency of PCIe many times over.


@triton.jit
def _copy(source, target, expert, slot, SIZE: tl.constexpr, FIRST: tl.constexpr, WORDS: tl.constexpr):
    """Copy this program's part of one expert's tensor. Each tensor starts at another program."""
    programs = tl.num_programs(0)
    for start in range((tl.program_id(0) + FIRST) % programs * WORDS, SIZE, programs * WORDS):
        word = tl.multiple_of(start, WORDS) + tl.arange(0, WORDS)
        tl.store(target + slot * SIZE + word, tl.load(source + expert * SIZE + word, word < SIZE), word < SIZE)


@triton.jit(do_not_specialize=["count"])
def _admit_kernel(
    ids, count, state, sources, targets,
    SIZES: tl.constexpr, EXPERTS: tl.constexpr, ENTRIES: tl.constexpr, WORDS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Every program makes the same decisions from the old state. The last one to finish writes the new state."""
    BINS: tl.constexpr = triton.next_power_of_2(max(ENTRIES, 128))
    entry, counters = tl.arange(0, BINS), state + 2 * ENTRIES
    pdl_wait(PDL)
    slot_of = tl.load(state + entry, entry < ENTRIES, -1)
    last_used = tl.load(state + ENTRIES + entry, entry < ENTRIES, 0)
    now = tl.load(counters + CLOCK) + 1
    uses = tl.zeros((BINS,), tl.int32)
    for start in range(0, count, 128):
        place = start + tl.arange(0, 128)
        given = tl.load(ids + place, place < count, -1)
        valid = (given >= 0) & (given < EXPERTS)
        uses += tl.histogram(tl.where(valid, given, 0).to(tl.int32), BINS, valid)
    used = uses > 0
    misses = tl.sum((used & (slot_of < 0)).to(tl.int32))

    for _ in range(misses):
        expert = tl.min(tl.where(used & (slot_of < 0), entry, BINS))
        victim = tl.min(tl.where((slot_of >= 0) & ~used, last_used, now) * BINS + entry) % BINS
        slot = tl.sum(tl.where(entry == victim, slot_of, 0))
        slot_of = tl.where(entry == expert, slot, tl.where(entry == victim, -1, slot_of))
        for part in tl.static_range(len(SIZES)):
            _copy(sources[part], targets[part], expert.to(tl.int64), slot, SIZES[part], 23 * part, WORDS)

    writes = tl.program_id(0) == 0  # Without a miss no program needs what this one changes.
    if misses > 0:
        writes = tl.atomic_add(counters + ARRIVED, 1) == tl.num_programs(0) - 1
    if writes:
        hits, earlier = tl.load(counters + HITS) + tl.sum(used.to(tl.int32)) - misses, tl.load(counters + MISSES)
        tl.debug_barrier()
        tl.store(state + entry, slot_of, entry < ENTRIES)
        tl.store(state + ENTRIES + entry, now, used)
        tl.store(counters + CLOCK, now)
        tl.store(counters + HITS, hits)
        tl.store(counters + MISSES, earlier + misses)
        tl.store(counters + ARRIVED, 0)


class Admit:
    """Brings the experts that some ids name into a layer's slots. They must all fit."""

    def __init__(self, state: Tensor, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
        def words(stacks: Sequence[Tensor]) -> tuple[Tensor, ...]:
            return tuple(stack if stack.shape[1] % 4 else stack.view(torch.int32) for stack in stacks)

        sizes, experts = tuple(stack.shape[1] for stack in words(sources)), len(sources[0])
        self.arguments = state, words(sources), words(targets), sizes, experts, experts + len(targets[0]), WORDS
        self.options = target_of(state.device).launch(warps=4)

    def __call__(self, ids: Tensor) -> None:
        _admit_kernel[(PROGRAMS,)](ids.contiguous(), ids.numel(), *self.arguments, **self.options)


@triton.jit
def _sum_kernel(rows, row_of, out, TOP_K: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr):
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        row = tl.load(row_of + token * TOP_K + choice)
        total += tl.load(rows + row * HIDDEN + column, column < HIDDEN).to(tl.float32)
    tl.store(out + token * HIDDEN + column, total, column < HIDDEN)


def sum_rows(rows: Tensor, row_of: Tensor) -> Tensor:
    """Add each token's contiguous rows, which int64 `row_of` `[T, k]` names."""
    (tokens, top_k), hidden, block = row_of.shape, rows.shape[1], 1024
    out = rows.new_empty(tokens, hidden)
    _sum_kernel[tokens, triton.cdiv(hidden, block)](rows, row_of, out, top_k, hidden, block)
    return out
