"""The Hopper backend (H100, H200): CUDA C++ kernels that NVRTC builds on first use."""

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch

from ...problem import Problem, Routed, RouterProblem
from .. import torch as reference
from .. import triton
from ..backward import Backward
from ..base import SCRATCH_BYTES, Backend, Capabilities, Forward
from ..stages import Stages
from . import formats, heuristics
from .adapters import MOST_RANK
from .limits import unsupported
from .matrices import transposed_mask


class HopperBackend(Backend):
    capabilities = Capabilities(
        formats=("fp8", "int8", "nvfp4", "mxfp4", "int4"),
        functions=("silu", "gelu", "gelu_tanh", "relu", "relu2"),
        scorings=("softmax", "sigmoid", "sqrt_softplus"),
        precisions={"a8": ("fp8",)},
    )

    def unavailable(self, device: torch.device) -> str | None:
        return _unavailable(device)

    def declines(self, problem: Problem) -> str | None:
        if problem.adapted and not find_spec("triton"):
            return "it needs Triton to lay out an adapter's factors"
        return unsupported(problem)

    def tokens_per_call(self, problem: Problem) -> int:
        codings = formats.codings_of(problem, _allows_fp8_products(problem))
        narrowed = 2 * 2 * MOST_RANK * problem.top_k * problem.adapted
        activations = sum(formats.activation_bytes(problem, codings, False)) + narrowed
        return max(1, min(super().tokens_per_call(problem), SCRATCH_BYTES // activations))

    def schedules(self, problem: Problem) -> Sequence[heuristics.Schedule]:
        fp8_products = formats.has_fp8_products(problem.gate_up, problem.down) and _allows_fp8_products(problem)
        return heuristics.schedules(problem, transposed_mask(problem) != 0, fp8_products)

    def prepare(self, problem: Problem, schedule: Any = None) -> Forward:
        from .forward import Call

        return Call(problem, schedule or self.schedules(problem)[0])

    def saves(self, problem: Problem) -> bool:
        return not any(schedule.fp8_products for schedule in self.schedules(problem))

    def backward(self, device: torch.device) -> Backward:
        if triton.backend.unavailable(device):
            return reference.backend.backward(device)
        from .backward import BACKWARD

        return BACKWARD

    # Routing from given logits and the stages take the portable kernels.

    def route(self, problem: RouterProblem, routed: Routed) -> None:
        _portable(problem.x.device).route(problem, routed)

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
