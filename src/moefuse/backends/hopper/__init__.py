"""The Hopper backend (H100, H200): CUDA C++ kernels that NVRTC builds on first use."""

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ...problem import Problem
from ...routing import Routing
from ...tuning import hopper as tuning
from .. import reference, triton
from ..backward import Backward
from ..base import SCRATCH_BYTES, Backend, Forward
from ..staging import Stages
from . import formats
from .adapters import MOST_RANK
from .limits import unsupported
from .matrices import transposed_mask


class HopperBackend(Backend):
    def unavailable(self, device: torch.device) -> str | None:
        return _unavailable(device)

    def declines(self, problem: Problem) -> str | None:
        return unsupported(problem)

    def tokens_per_call(self, problem: Problem) -> int:
        codings = formats.codings_of(problem, _allows_fp8_products(problem))
        narrowed = 2 * 2 * MOST_RANK * problem.top_k * problem.adapted
        activations = sum(formats.activation_bytes(problem, codings, False)) + narrowed
        return max(1, min(super().tokens_per_call(problem), SCRATCH_BYTES // activations))

    def schedules(self, problem: Problem) -> Sequence[tuning.Schedule]:
        fp8_products = formats.has_fp8_products(problem.gate_up, problem.down) and _allows_fp8_products(problem)
        return tuning.schedules(problem, transposed_mask(problem) != 0, fp8_products)

    def prepare(self, problem: Problem, schedule: Any = None) -> Forward:
        from .layer import Call

        return Call(problem, schedule or self.schedules(problem)[0])

    def saves(self, problem: Problem) -> bool:
        return not any(schedule.fp8_products for schedule in self.schedules(problem))

    def backward(self, device: torch.device) -> Backward:
        if triton.backend.unavailable(device):
            return super().backward(device)
        from .backward import BACKWARD

        return BACKWARD

    def for_adapters(self) -> Backend | None:
        return self if find_spec("triton") else None  # which lays their factors out

    # Routing from given logits and the stages take the portable kernels.

    def route(
        self, logits: Tensor, routing: Routing, selection_bias: Tensor | None, batch_invariant: bool
    ) -> tuple[Tensor, Tensor]:
        return _portable(logits.device).route(logits, routing, selection_bias, batch_invariant)

    def stages(self, device: torch.device) -> Stages:
        return _portable(device).stages(device)


def _allows_fp8_products(problem: Problem) -> bool:
    return problem.options.precision != "a16" and not problem.adapted


def _portable(device: torch.device) -> Backend:
    return reference.backend if triton.backend.unavailable(device) else triton.backend


@cache
def _unavailable(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"the tensors are on {device.type}, not on a GPU"
    if torch.version.hip is not None or torch.cuda.get_device_capability(device) != (9, 0):
        return f"{torch.cuda.get_device_name(device)} is not a Hopper GPU"
    try:
        from .compiler import nvrtc_version

        version = nvrtc_version()
    except (ImportError, RuntimeError, OSError) as error:
        return f"NVRTC could not be loaded: {error}"
    return None if version >= (12, 4) else f"NVRTC {version[0]}.{version[1]} is older than 12.4"


backend = HopperBackend()
