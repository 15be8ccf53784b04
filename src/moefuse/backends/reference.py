"""The specification as a backend: runs anywhere, and waits for the device."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..formats.rows import FORMAT_OF_PRECISION
from ..problem import Problem, Routed, Saved
from ..routing import Routing, choose
from ..torch_compat import disable_autocast
from . import torch_stages
from .backward import IN_TORCH, Backward
from .base import SCRATCH_BYTES, Backend, Forward


class ReferenceBackend(Backend):
    def unavailable(self, device: torch.device) -> str | None:
        return None

    def declines(self, problem: Problem) -> str | None:
        return "it does not keep to max_sms" if problem.options.max_sms is not None and problem.x.is_cuda else None

    def layer(self, problem: Problem) -> tuple[Tensor, Routed | None]:
        return reference.layer(problem)

    def tokens_per_call(self, problem: Problem) -> int:
        p = problem
        if p.options.batch_invariant:
            return 1  # BLAS and vectorised functions round a row differently according to its neighbours
        floats = (p.top_k + 4) * p.x.shape[1] + 6 * max(p.width, p.shared_width) + 8 * p.experts
        return max(1, SCRATCH_BYTES // (8 * floats))

    def prepare(self, problem: Problem, schedule: Any = None) -> Forward:
        return self.forward

    def forward(self, problem: Problem, out: Tensor, routed: Routed | None) -> None:
        options = problem.options
        with disable_autocast():
            if options.partitions > 1 and not options.batch_invariant:  # the stages' sums have another order
                y, decided = reference.layer(problem, torch_stages.routed_experts)
            else:
                y, decided = (reference.layer if options.precision in FORMAT_OF_PRECISION else self.layer)(problem)
        _fill(out, routed, y, decided)

    def route(
        self, logits: Tensor, routing: Routing, selection_bias: Tensor | None, batch_invariant: bool
    ) -> tuple[Tensor, Tensor]:
        if not batch_invariant:
            return choose(logits, routing, selection_bias)
        weights, ids = zip(*(choose(row, routing, selection_bias) for row in logits.split(1)), strict=True)
        return torch.cat(weights), torch.cat(ids)

    def backward(self, device: torch.device) -> Backward:
        return IN_TORCH

    def for_adapters(self) -> Backend:
        return _ADAPTED


class _Adapted(ReferenceBackend):
    """The specification, keeping its pre-activations. Partitions change nothing in it."""

    def saves(self, problem: Problem) -> bool:
        return True

    def forward(self, problem: Problem, out: Tensor, routed: Routed | None, saved: Saved | None = None) -> None:
        with disable_autocast():
            _fill(out, routed, *reference.layer(problem, partial(reference.routed_experts, saved=saved), saved=saved))


def _fill(out: Tensor, routed: Routed | None, y: Tensor, decided: Routed | None) -> None:
    out.copy_(y)
    if routed is not None and decided is not None:
        for kept, value in zip(routed, decided, strict=True):
            kept.copy_(value)


_ADAPTED = _Adapted()
backend = ReferenceBackend()
