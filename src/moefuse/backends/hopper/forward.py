"""From a problem to the kernels' grids, scratch and arguments."""

from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from ...activations import Activation
from ...problem import QUANTIZABLE, Problem, Routed, Saved, present
from ..layout import VECTORS, not_dense, with_dense_copies
from ..stages import Plan
from . import heuristics, source
from .adapters import adapters_of, arguments_of, partial_sum_bytes, save_padded
from .formats import INPUT_GROUP, activation_bytes
from .launcher import GIVEN_FIELDS, MATRICES, NO_ADAPTERS, NO_SIDES, POINTERS, SIDES, THREADS, Launcher, launcher_for
from .matrices import data_of, matrices_of


class Call:
    """Computes the problems that have this one's sizes, strides and dtypes. Keeps none of its tensors."""

    def __init__(self, p: Problem, schedule: heuristics.Schedule) -> None:
        matrices, all_processors = matrices_of(p), torch.cuda.get_device_properties(p.x.device).multi_processor_count
        processors = min(all_processors, p.options.max_sms or all_processors)
        self.variant = variant = source.variant_of(p, schedule, processors)
        self.matrices, self.device = matrices, p.x.device.index
        self.sides = [  # the place in `Weights::sides`, the field of the problem, and the part
            (MATRICES + SIDES * tensor + index, name, part)
            for tensor, (name, coding) in enumerate(zip(QUANTIZABLE, variant.codings, strict=True))
            for index, part in enumerate(coding.sides)
            if part is not None and getattr(p, name) is not None
        ]
        self.starts = [(matrix.field, 2 * matrix.offset) for matrix in (matrices * 2)[:MATRICES]]
        self.copied, self.adapted = not_dense(p, (*VECTORS, "router")), p.adapted

        (tokens, hidden), logits, side = p.x.shape, source.logit_count(p), heuristics.ROUTER_TILE
        slots, row_bytes = tokens * p.top_k, activation_bytes(p, variant.codings, schedule.streams)
        copying_blocks = -(-tokens * -(-hidden // INPUT_GROUP) // 64) if any(row_bytes[:2]) else 0  # of `copy_tokens`
        if p.routing is None:
            splits, self.grids = 0, [(max(1, copying_blocks), 1, 1, 256)]
        elif schedule.few_tokens:
            splits = heuristics.few_token_splits(hidden, logits)
            self.grids = [(-(-logits // 8) + -(-copying_blocks // splits), splits, 1, 256)]
        else:
            splits = heuristics.router_splits(tokens, hidden, logits, all_processors, p.options.batch_invariant)
            self.grids = [(-(-logits // side), -(-tokens // side), splits, 256)]
        if not schedule.few_tokens:
            warps = heuristics.select_warps(tokens, all_processors)
            self.grids += [(-(-tokens // warps), 1, 1, 32 * warps), (-(-slots // THREADS), 1, 1, THREADS)]
        self.grids.append((processors // schedule.cluster * schedule.cluster, 1, 1, THREADS))

        counter_words, group_words = _table_words(p, schedule)
        words = (counter_words, tokens * splits * logits, slots, slots, tokens, slots, slots, 1, group_words)
        sizes = [4 * count for count in words] + [tokens * size for size in row_bytes]  # of `counters` to `parts`
        if schedule.streams:
            sizes[-1] = partial_sum_bytes(p)
        *self.offsets, total = accumulate((-(-size // 256) * 256 for size in sizes), initial=0)
        self.scratch_elements, self.scalars = total // 2, (tokens, splits, counter_words, 0)

    # Each is built at its first use, since a trainer may need only the second.

    @cached_property
    def launcher(self) -> Launcher:
        return launcher_for(self.variant, self.matrices, self.device)

    @cached_property
    def saving_launcher(self) -> Launcher:
        return launcher_for(self.variant._replace(role=source.Role(saves=True)), self.matrices, self.device)

    def __call__(self, problem: Problem, out: Tensor, routed: Routed | None, saved: Saved | None = None) -> None:
        tensors = vars(with_dense_copies(problem, self.copied) if self.copied else problem)
        aligned = out if out.data_ptr() % 16 == 0 else torch.empty_like(out)
        scratch = out.new_empty(self.scratch_elements)
        base = scratch.data_ptr()
        adapters = adapters_of(problem, self.variant.schedule, saved) if self.adapted else None
        arguments = [
            *[data_of(tensors[field]).data_ptr() + offset for field, offset in self.starts],
            *NO_SIDES,
            aligned.data_ptr(),
            *[0 if tensors[field] is None else tensors[field].data_ptr() for field in GIVEN_FIELDS],
            *((0, 0, 0) if routed is None else [part.data_ptr() for part in routed]),
            *((0, 0) if saved is None else (saved.preact.data_ptr(), saved.shared.data_ptr())),
            *(0, 0, 0),  # the backward pass's
            *[base + offset for offset in self.offsets],
            *(NO_ADAPTERS if adapters is None else arguments_of(problem, adapters)),
            *self.scalars,
        ]
        for place, field, part in self.sides:
            arguments[place] = getattr(tensors[field], part).data_ptr()
        (self.launcher if saved is None else self.saving_launcher).launch(self.grids, arguments)
        if adapters is not None and saved is not None:
            save_padded(adapters, saved)
        if aligned is not out:
            out.copy_(aligned)


def one_gemm(
    p: Problem, plan: Plan, role: source.Role, given: Mapping[str, Tensor | None], undone: Activation | None = None
) -> Tensor | None:
    """Half of a layer of dense weights and local int32 ids, whose slots come sorted. `given` has its `POINTERS`.

    Gives the input's product with that GEMM's `a`, by row, if it has an adapter.
    """
    schedule, matrices, device = heuristics.for_many_tokens(p)[0], matrices_of(p), p.x.device
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    (counter_words, group_words), adapters = _table_words(p, schedule), adapters_of(p, schedule)
    tables = {"counters": counter_words, "groups": group_words, "group_count": 1}
    tensors = {**given, "bounds": plan.bounds, "experts": present(p.ids), "slots": plan.slots}
    tensors |= {name: plan.slots.new_empty(words) for name, words in tables.items()}
    arguments = [
        *[getattr(p, matrix.field).data_ptr() for matrix in matrices * 2],
        *NO_SIDES,
        *[0 if tensor is None else tensor.data_ptr() for tensor in map(tensors.get, POINTERS)],
        *arguments_of(p, adapters),
        *(len(p.x), 0, counter_words, 0),
    ]
    grids = [(1, 1, 1, THREADS), (processors // schedule.cluster * schedule.cluster, 1, 1, THREADS)]
    variant = source.variant_of(p, schedule, processors, role, undone)
    launcher_for(variant, matrices, device.index).launch(grids, arguments)
    adapter, lora = (adapters[0], p.gate_up_lora) if role.first_only else (adapters[1], p.down_lora)
    return None if adapter is None else adapter.narrowed[:, : present(lora).a.shape[1]].contiguous()


def _table_words(p: Problem, schedule: heuristics.Schedule) -> tuple[int, int]:
    """Of `Counters`, and of as many `Group`s as there can be."""
    tokens, slots = p.x.shape[0], p.x.shape[0] * p.top_k
    groups = min(slots, p.experts) + (slots + tokens) // (schedule.group_tiles * schedule.tile_tokens) + 2
    return 96 + 2 * p.options.partitions + p.experts + 3 * groups, 5 * groups
