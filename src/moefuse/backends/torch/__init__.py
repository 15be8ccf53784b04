"""Runs the specification as the backend "reference": on any device, waiting for it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import reference
from ...formats.activation import ACTIVATION_FORMATS
from ...problem import Problem, Routed, RouterProblem, Saved
from ...routing import choose
from ...torch_compat import disable_autocast
from ..backward import IN_TORCH, Backward
from ..base import SCRATCH_BYTES, Backend, Capabilities, Forward
from ..stages import Stages
from .stages import STAGES


class ReferenceBackend(Backend):
    capabilities: Capabilities | None = None

    def unavailable(self, device: torch.device) -> str | None:
        return None

    def declines(self, problem: Problem) -> str | None:
        return "it does not keep to max_sms" if problem.options.max_sms is not None and problem.x.is_cuda else None

    def layer(self, problem: Problem) -> tuple[Tensor, Routed | None]:
        return reference.layer(problem)

    def tokens_per_call(self, problem: Problem) -> int:
        p = problem
        if p.options.batch_invariant:
            return 1  # BLAS and vectorized functions round a row differently according to its neighbors.
        floats = (p.top_k + 4) * p.x.shape[1] + 6 * max(p.width, p.shared_width) + 8 * p.experts
        return max(1, SCRATCH_BYTES // (8 * floats))

    def prepare(self, problem: Problem, schedule: Any = None) -> Forward:
        return self.forward

    def saves(self, problem: Problem) -> bool:
        return problem.adapted

    def forward(self, problem: Problem, out: Tensor, routed: Routed | None, saved: Saved | None = None) -> None:
        options = problem.options
        with disable_autocast():
            if problem.adapted:
                y, decided = reference.layer(problem, partial(reference.routed_experts, saved=saved), saved=saved)
            else:
                y, decided = (reference.layer if options.precision in ACTIVATION_FORMATS else self.layer)(problem)
        out.copy_(y)
        if routed is not None and decided is not None:
            for kept, value in zip(routed, decided, strict=True):
                kept.copy_(value)

    def route(self, p: RouterProblem, routed: Routed) -> None:
        step = 1 if p.options.batch_invariant else len(p.x)
        for rows in (slice(start, start + step) for start in range(0, len(p.x), step)):
            logits, replayed = p.x[rows], None if p.replayed_ids is None else p.replayed_ids[rows]
            if p.router is not None:
                routed.logits[rows] = logits = reference.router_logits(logits, p.router, p.router_bias)
            routed.weights[rows], routed.ids[rows] = choose(logits, p.routing, p.selection_bias, replayed)

    def backward(self, device: torch.device) -> Backward:
        return IN_TORCH

    def stages(self, device: torch.device) -> Stages:
        return STAGES


backend = ReferenceBackend()
