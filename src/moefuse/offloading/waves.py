"""Streams more experts than the cache holds through it, forward and backward.

The slots form two banks: one is filled while the other is multiplied. Each slot of the batch runs as a token of its
own, under `batch_invariant`, and a token's slots are added at the end. So no bit depends on which wave had an expert.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..functional import fused_experts
from ..problem import ADAPTERS, LoRA, Problem, present
from ..routing import count_tokens
from ..settings import options
from .store import Store


class Wave(NamedTuple):
    """Describes the rows whose experts are in one bank. They are padded with other waves', which its map leaves out."""

    rows: slice
    filled: int  # So many of the rows are its own.
    bank: slice
    expert_map: Tensor
    places: dict[int, int]  # This is that map on the host, for the wave's experts.


def run_cached(
    p: Problem, stacks: dict[str, Any], expert_map: Tensor, function: Any, out: Tensor | None = None
) -> Tensor:
    """Run a problem's experts from other stacks. Adapters are on the device whole, and are gathered to match."""
    keywords = {name: stack for name, stack in stacks.items() if name != "up"}
    if "up" in stacks:
        keywords["gate_up"] = stacks["gate_up"], stacks["up"]
    if p.adapted:
        slots = torch.arange(stacks["down"].shape[0], device=expert_map.device)
        holders = (expert_map == slots[:, None]).int().argmax(1)
        for name in ADAPTERS:
            keywords[name] = (lora := getattr(p, name)) and LoRA(lora.a[holders], lora.b[holders], lora.scale)
    return fused_experts(
        p.x,
        weights=present(p.weights),
        ids=present(p.ids),
        expert_map=expert_map,
        activation=function or p.activation,
        interleaved=p.interleaved,
        weight_on_input=p.weight_on_input,
        out=out,
        **keywords,
    )


class Schedule:
    """Sorts a batch's slots by wave. Making it waits for the device."""

    def __init__(self, store: Store, ids: Tensor) -> None:
        self.store, experts, half = store, store.experts, -(-store.slots // 2)
        ids = ids.flatten().masked_fill((ids.flatten() < 0) | (ids.flatten() >= experts), experts)
        counts = count_tokens(ids, experts + 1).tolist()
        self.directory = directory = store.directory(expert for expert, count in enumerate(counts) if count)
        banks, waiting = [bank for bank in (range(half), range(half, store.slots)) if bank], directory.misses
        self.steps: list[tuple[range, list[tuple[int, int]], dict[int, int]]] = []
        while len(self.steps) < len(banks) or waiting:
            bank = banks[len(self.steps) % len(banks)]
            hits = [e for e in directory.hits if directory.slot_of[e] in bank] if len(self.steps) < len(banks) else []
            copies = directory.admit(waiting, bank, hits)
            own, waiting = [*hits, *waiting[: len(copies)]], waiting[len(copies) :]
            self.steps.append((bank, copies, {expert: directory.slot_of[expert] - bank.start for expert in own}))
        self.counts = [sum(counts[expert] for expert in places) for *_, places in self.steps]
        wave_of = {expert: index for index, (*_, places) in enumerate(self.steps) for expert in places}
        tables = [[places.get(expert, -1) for expert in range(experts + 1)] for *_, places in self.steps]
        tables.append([wave_of.get(expert, len(self.steps)) for expert in range(experts + 1)])
        self.tables = torch.tensor(tables, dtype=torch.int32, device="cpu").to(ids.device, non_blocking=True)
        self.ids, self.banks = ids, len(banks)

    def order(self) -> Tensor:
        """Return each row's slot, and more of them for the last wave's padding."""
        order = self.tables[-1][self.ids].argsort(stable=True)
        return F.pad(order, (0, max(_padded(count) - count for count in self.counts)))

    def waves(self) -> Iterator[Wave]:
        """Yield each wave once its copies are enqueued. The caller enqueues its work before it asks for the next."""
        overlaps = self.store.device.type == "cuda"
        if overlaps:
            compute, copying = torch.cuda.current_stream(), torch.cuda.Stream(priority=-1)
            free = [compute.record_event()] * self.banks
        try:
            for index, ((bank, copies, places), start) in enumerate(
                zip(self.steps, accumulate(self.counts, initial=0), strict=False)
            ):
                if overlaps and copies:
                    copying.wait_event(free[index % self.banks])
                    with torch.cuda.stream(copying):
                        self.store.copy(copies)
                    compute.wait_stream(copying)
                else:
                    self.store.copy(copies)
                if count := self.counts[index]:
                    yield Wave(
                        slice(start, start + _padded(count)),
                        count,
                        slice(bank.start, bank.stop),
                        self.tables[index],
                        places,
                    )
                if overlaps:
                    free[index % self.banks] = compute.record_event()
        except BaseException:
            self.directory.clear()  # Some of the copies that it records have not been made.
            raise
        finally:
            self.directory.write()


def _padded(count: int) -> int:
    """Round up to one of four sizes an octave, so that waves share their prepared calls."""
    step = 1 << max(count.bit_length() - 3, 0)
    return -(-count // step) * step


def _rows_of(p: Problem, schedule: Schedule) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    order = schedule.order()
    ids = schedule.ids[order, None]
    ids[len(schedule.ids) :] = -1
    return order, order // p.top_k, present(p.weights).flatten()[order, None], ids


def _by_slot(order: Tensor, p: Problem) -> Tensor:
    """Return each slot's row, as `[T, k]`."""
    rows = torch.arange(present(p.ids).numel(), device=order.device)
    return torch.empty_like(rows).scatter_(0, order[: len(rows)], rows).view(-1, p.top_k)


def sum_rows(rows: Tensor, row_of: Tensor) -> Tensor:
    """Add each token's rows in slot order, with float32 accumulators."""
    if rows.is_cuda:
        return F.embedding_bag(row_of, rows, mode="sum")
    return sum((rows[own].float() for own in row_of.unbind(1)[1:]), rows[row_of[:, 0]].float()).to(rows.dtype)


def forward(store: Store, p: Problem, function: Any) -> Tensor:
    schedule = Schedule(store, present(p.ids))
    order, tokens, weights, ids = _rows_of(p, schedule)
    parts = p.x.new_empty(len(order), p.x.shape[1])
    with options(batch_invariant=True):
        for wave in schedule.waves():
            own = p.replace(x=p.x.index_select(0, tokens[wave.rows]), weights=weights[wave.rows], ids=ids[wave.rows])
            stacks = {name: stack[wave.bank] for name, stack in store.stacks.items()}
            run_cached(own, stacks, wave.expert_map, function, parts[wave.rows])
    parts[sum(schedule.counts) :] = 0
    return sum_rows(parts, _by_slot(order, p))


def backward(store: Store, p: Problem, grad_y: Tensor, wanted: list[str]) -> dict[str, Tensor]:
    """Return the wanted gradients by their paths. Each wave's forward pass runs again, hidden by the copies."""
    schedule, given = Schedule(store, present(p.ids)), p.trainable
    order, tokens, weights, ids = _rows_of(p, schedule)
    by_row = {"x": p.x, "weights": weights}
    grads = {
        n: by_row[n].new_zeros(len(order), by_row[n].shape[1]) if n in by_row else torch.zeros_like(given[n])
        for n in wanted
    }
    for wave in schedule.waves():
        leaves = {"x": p.x[tokens[wave.rows]], "weights": weights[wave.rows], **p.factors}
        leaves |= {name: stack[wave.bank] for name, stack in store.stacks.items()}
        leaves |= {name: leaves[name].detach().requires_grad_() for name in wanted}
        loras = {n: LoRA(leaves[f"{n}.a"], leaves[f"{n}.b"], lora.scale) for n in ADAPTERS if (lora := getattr(p, n))}
        own = p.replace(x=leaves["x"], weights=leaves["weights"], ids=ids[wave.rows], **loras)
        with torch.enable_grad(), options(**p.options._replace(batch_invariant=True)._asdict()):
            y = run_cached(own, {name: leaves[name] for name in store.stacks}, wave.expert_map, None)
        found = torch.autograd.grad(y, [leaves[name] for name in wanted], grad_y[tokens[wave.rows]])
        for name, grad in zip(wanted, found, strict=True):
            if name in by_row:
                grads[name][wave.rows][: wave.filled] = grad[: wave.filled]
            elif name in store.stacks:
                grads[name][list(wave.places)] = grad[list(wave.places.values())].cpu()
            else:
                grads[name] += grad  # It is zero but for this wave's experts.
    row_of = _by_slot(order, p)
    for name in by_row.keys() & grads.keys():
        grads[name] = sum_rows(grads[name], row_of) if name == "x" else grads[name][row_of, 0]
    return grads
