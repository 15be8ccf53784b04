"""The CPU backend runs the forward pass in C++, and gradients and what the kernels cannot run in plain torch."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import reference
from ...formats.activation import ACTIVATION_FORMATS
from ...problem import Problem, Routed
from ..base import Capabilities, Forward
from ..torch import ReferenceBackend, gemm
from ..torch.experts import routed_experts
from . import extension, heuristics, native

NATIVE_SCRATCH_BYTES = 2**29  # A longer chunk gains nothing.

_log = logging.getLogger(__name__)


class CpuBackend(ReferenceBackend):
    """This backend runs the C++ kernels where `prepare` finds that it can. `forward` is the torch path."""

    capabilities = Capabilities(
        formats=native.VALUE_TYPES,
        functions=("silu", "gelu", "gelu_tanh", "relu", "relu2"),
        scorings=("softmax", "sigmoid", "sqrt_softplus"),
        precisions={"a8": native.VALUE_TYPES, "a4": ("nvfp4",)},
    )

    def unavailable(self, device: torch.device) -> str | None:
        return None if device.type == "cpu" else f"the tensors are on {device.type}, not on the CPU"

    def why_torch(self, problem: Problem) -> str | None:
        """Say why the C++ kernels cannot run this problem, or return None."""
        if problem.adapted:
            return "the kernels do not run adapters"
        if problem.options.precision in ACTIVATION_FORMATS:
            return f"the kernels do not round activations to precision={problem.options.precision!r}"
        return extension.missing() or native.unreadable(problem)

    def slow_path(self, problem: Problem) -> str | None:
        return (reason := self.why_torch(problem)) and f"through torch, since {reason}"

    def tokens_per_call(self, problem: Problem) -> int:
        p = problem
        if self.why_torch(p):
            return super().tokens_per_call(p)
        padded = (p.top_k + 2) * (p.x.shape[1] + 64) + p.top_k * (p.width + 64) + p.shared_width + p.experts + 256
        return max(1, NATIVE_SCRATCH_BYTES // (4 * padded))

    def schedules(self, problem: Problem) -> Sequence[heuristics.Schedule]:
        if self.why_torch(problem):
            return [heuristics.Schedule(through_torch=True)]
        return heuristics.schedules(problem, gemm.HAS_BFLOAT16_UNITS)

    def prepare(self, problem: Problem, schedule: Any = None) -> Forward:
        schedule = schedule or self.schedules(problem)[0]
        if reason := self.why_torch(problem) or (schedule.through_torch and "it uses this CPU's bfloat16 units"):
            _log.info("a call of %d tokens runs through torch: %s", problem.x.shape[0], reason)
            return self.forward
        return native.prepare(problem, schedule)

    def layer(self, problem: Problem) -> tuple[Tensor, Routed | None]:
        return reference.layer(problem, routed_experts, lambda rows, w: gemm.linear(rows, w, rows.shape[0]).float())


backend = CpuBackend()
