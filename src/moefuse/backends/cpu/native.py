"""Describe a problem to the C++ kernels, and call them."""

import math
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ...problem import ADAPTERS, Problem, Routed, Saved
from ..base import Forward
from ..layout import VECTORS, not_dense, with_dense_copies
from . import extension, records
from .heuristics import Schedule, typical_rows

_MATRICES = ("gate_up", "up", "down", "shared_gate_up", "shared_up", "shared_down")


def unreadable(problem: Problem) -> str | None:
    """Say why the kernels cannot read this problem's weights where they lie, or return None."""
    return next(filter(None, (records.unreadable(name, getattr(problem, name)) for name in _MATRICES)), None)


def _to_copy(problem: Problem) -> list[str]:
    return not_dense(problem, (*VECTORS, "router") if records.unreadable("router", problem.router) else VECTORS)


def record_of(problem: Problem, schedule: Schedule) -> Any:
    """Return a record with the problem's own addresses, or None if each call would have to copy a tensor."""
    return None if problem.adapted or _to_copy(problem) else _Description(problem, schedule).layer()


def prepare(problem: Problem, schedule: Schedule) -> Forward:
    copied = _to_copy(problem)
    strided = [name for name in ADAPTERS if (lora := getattr(problem, name)) and not records.runs_along(lora.a, -1)]

    def readable(p: Problem) -> Problem:
        adapters = {name: getattr(p, name)._replace(a=getattr(p, name).a.contiguous()) for name in strided}
        return with_dense_copies(p, copied).replace(**adapters)

    description = _Description(readable(problem), schedule)
    run, tensors_of = description.layer().run, attrgetter(*description.paths)
    kernels, address, threads = extension.kernels(), Tensor.data_ptr, torch.get_num_threads

    def forward(problem: Problem, out: Tensor, routed: Routed | None, saved: Saved | None = None) -> None:
        if copied or strided:
            problem = readable(problem)
        decided = (0, 0, 0) if routed is None else map(address, routed)
        kept = () if saved is None else map(address, saved)
        run(kernels, threads(), list(map(address, tensors_of(problem))), address(out), *decided, *kept)

    return forward


class _Description:
    """A description builds the records. `paths` names the tensors whose addresses a call takes, as `down.scale`."""

    def __init__(self, problem: Problem, schedule: Schedule) -> None:
        self.problem, self.schedule, self.native = problem, schedule, extension.module()
        self.paths: dict[str, int] = {}

    def layer(self) -> Any:
        p, native, tokens = self.problem, self.native, self.problem.x.shape[0]
        a, limit = p.activation, math.inf if p.activation.limit is None else p.activation.limit
        caps = (a.limit_after, a.gate_softcap or 0, a.up_softcap or 0)
        return native.Layer(
            *(tokens, p.experts, p.top_k),
            *map(self._array, ("x", "weights", "ids" if p.routing is None else "replayed_ids", "expert_map")),
            p.global_experts,
            *(self._matrix(name, tokens) for name in ("router", "shared_gate")),
            *map(self._array, ("router_bias", "selection_bias")),
            *(self._routing(), self._routed_experts(), self._shared_expert()),
            native.Activation(native.Function[a.function], a.gated, limit, a.alpha, a.up_offset, *caps),
            *(bool(p.weight_on_input), self.schedule.task_tokens, self.schedule.task_columns),
        )

    def _routing(self) -> Any:
        p, r, native = self.problem, self.problem.routing, self.native
        if r is None:
            return native.Routing()
        flags = r.renormalize, r.sums_best_two(p.experts, p.selection_bias is not None), r.bias_on == "logits"
        return native.Routing(native.Scoring[r.scoring], *flags, r.groups, r.top_groups, r.scale)

    def _routed_experts(self) -> Any:
        p, whole = self.problem, self.problem.up is None
        names = ("gate_up", "gate_up" if whole else "up", "down")
        matrices = (self._matrix(name, typical_rows(p), p.activation_formats[0]) for name in names)
        others = *map(self._array, ("gate_up_bias", "down_bias")), *map(self._adapter, ADAPTERS)
        return self.native.Experts(*matrices, p.width if whole else 0, bool(p.interleaved), *others)

    def _shared_expert(self) -> Any:
        p, whole = self.problem, self.problem.shared_up is None
        names = ("shared_gate_up", "shared_gate_up" if whole else "shared_up", "shared_down")
        matrices = (self._matrix(name, p.x.shape[0], p.activation_formats[1]) for name in names)
        others = *[self.native.Array()] * 2, *[self.native.Adapter()] * 2
        return self.native.Experts(*matrices, p.shared_width if whole else 0, False, *others)

    def _adapter(self, name: str) -> Any:
        if (lora := getattr(self.problem, name)) is None:
            return self.native.Adapter()
        return self.native.Adapter(self._matrix(f"{name}.a", 0), self._array(f"{name}.b"), lora.scale)

    def _matrix(self, path: str, expected_rows: float, activation_format: str | None = None) -> Any:
        gemv, a8 = expected_rows <= self.schedule.gemv_rows, activation_format == "int8"
        return records.matrix_of(attrgetter(path)(self.problem), gemv, a8, lambda suffix: self._argument(path + suffix))

    def _array(self, path: str) -> Any:
        tensor = attrgetter(path)(self.problem)
        return records.array_of(tensor, argument=-1 if tensor is None else self._argument(path))

    def _argument(self, path: str) -> int:
        return self.paths.setdefault(path, len(self.paths))
