"""CUDA C++ kernels that NVRTC builds on first use. Each architecture's module, such as sm90.py, holds a backend."""

from importlib.util import find_spec
from typing import Any

import torch

from ...problem import Problem, Routed, RouterProblem
from .. import torch as reference
from .. import triton
from ..base import SCRATCH_BYTES, Backend, Forward
from ..stages import Stages
from . import formats
from .limits import unsupported
from .lora import MAX_RANK
from .matrices import Gemms
from .variant import Architecture


class CudaBackend(Backend, Architecture):
    """Holds what all architectures do alike. Routing from given logits and the stages take the portable kernels."""

    def declines(self, problem: Problem) -> str | None:
        if problem.adapted and not find_spec("triton"):
            return "it needs Triton to lay out an adapter's factors"
        return unsupported(problem, Gemms.forward(problem))

    def tokens_per_call(self, problem: Problem) -> int:
        layouts = formats.layouts_of(Gemms.forward(problem).weights(problem), formats.allows_fp8_mma(problem))
        shrunk = 2 * 2 * MAX_RANK * problem.top_k * problem.adapted
        activations = sum(formats.activation_bytes(problem, layouts, False).values()) + shrunk
        return max(1, min(super().tokens_per_call(problem), SCRATCH_BYTES // activations))

    def prepare(self, problem: Problem, schedule: Any = None) -> Forward:
        from .forward import Call

        return Call(self, problem, schedule or self.schedules(problem)[0])

    def saves(self, problem: Problem) -> bool:
        return not any(schedule.fp8_mma for schedule in self.schedules(problem))

    def route(self, problem: RouterProblem, routed: Routed) -> None:
        portable(problem.x.device).route(problem, routed)

    def stages(self, device: torch.device) -> Stages:
        return portable(device).stages(device)


def portable(device: torch.device) -> Backend:
    return reference.backend if triton.backend.unavailable(device) else triton.backend
