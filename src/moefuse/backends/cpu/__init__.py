"""The CPU backend runs the forward and backward passes in C++, and what the kernels cannot run in plain torch."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import reference
from ...problem import Problem, Routed
from ..backward import IN_TORCH, Backward
from ..base import Capabilities, Forward
from ..torch import ReferenceBackend, gemm
from ..torch.experts import routed_experts
from . import extension, heuristics, native, records
from .backward import IN_CPP

NATIVE_SCRATCH_BYTES = 2**29  # A longer chunk gains nothing.

_log = logging.getLogger(__name__)


class CpuBackend(ReferenceBackend):
    """This backend runs the C++ kernels where `prepare` finds that it can. `forward` is the torch path."""

    capabilities = Capabilities(
        formats=records.VALUE_TYPES,
        functions=("silu", "gelu", "gelu_tanh", "relu", "relu2"),
        scorings=("softmax", "sigmoid", "sqrt_softplus"),
        precisions={"a8": records.VALUE_TYPES, "a4": ("nvfp4", "mxfp4")},
        features=(
            "up",
            "scaled up",
            "replayed_ids",
            "bias_on",
            "limit_after",
            "gate_softcap",
            "up_softcap",
        ),
    )

    def unavailable(self, device: torch.device) -> str | None:
        return None if device.type == "cpu" else f"the tensors are on {device.type}, not on the CPU"

    def why_torch(self, problem: Problem) -> str | None:
        """Say why the C++ kernels cannot run this problem, or return None."""
        if (format := problem.activation_formats[0]) not in (None, "int8"):
            return f"the kernels do not quantize activations to {format}"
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

    def saves(self, problem: Problem) -> bool:
        """Gradients pass straight through a8, so they need the pre-activations that it does not compute."""
        in_torch = any(schedule.through_torch for schedule in self.schedules(problem))
        return problem.adapted or not (in_torch or problem.activation_formats[0])

    def backward(self, device: torch.device) -> Backward:
        return IN_TORCH if extension.missing() else IN_CPP

    def layer(self, problem: Problem) -> tuple[Tensor, Routed | None]:
        return reference.layer(problem, routed_experts, lambda rows, w: gemm.linear(rows, w, rows.shape[0]).float())


backend = CpuBackend()
