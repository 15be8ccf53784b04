"""Runs on every GPU, and on CPU tensors under Triton's interpreter. Triton is imported on first use."""

import os
from collections.abc import Sequence
from functools import cache, partial
from importlib.util import find_spec

import torch

from ...formats.activation import ACTIVATION_FORMATS
from ...problem import Problem, Routed, RouterProblem
from ..backward import Backward
from ..base import GGUF_FORMATS, SCALED_FORMATS, Backend, Capabilities, Forward
from ..stages import Stages
from .heuristics import Schedule, gains_from_fp8, schedules


class TritonBackend(Backend):
    capabilities = Capabilities(
        formats=SCALED_FORMATS + GGUF_FORMATS,
        functions=("silu", "gelu", "gelu_tanh", "relu", "relu2"),
        scorings=("softmax", "sigmoid", "sqrt_softplus"),
        precisions={"a8": SCALED_FORMATS, "a4": ("nvfp4", "mxfp4")},
        features=("up", "replayed_ids", "bias_on", "limit_after", "gate_softcap", "up_softcap"),
    )

    @staticmethod
    @cache
    def unavailable(device: torch.device) -> str | None:
        if find_spec("triton") is None:
            return "the triton package is not installed"
        if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
            return None
        if device.type != "cuda":
            return f"the tensors are on {device.type}, not on a GPU"
        if torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
            return "the GPU is older than compute capability 8.0"
        return None

    def compiler(self, device: torch.device) -> str:
        import triton

        return f"Triton {triton.__version__}"

    def schedules(self, problem: Problem) -> Sequence[Schedule]:
        from .device import target_of

        return list(dict.fromkeys(schedules(problem, target_of(problem.x.device).gpu)))

    def prepare(self, problem: Problem, schedule: Schedule | None = None) -> Forward:
        from .device import target_of
        from .forward import forward

        return partial(forward, tiles=schedule or next(schedules(problem, target_of(problem.x.device).gpu)))

    def stages(self, device: torch.device) -> Stages:
        from .stages import STAGES

        return STAGES

    def route(self, problem: RouterProblem, routed: Routed) -> None:
        from .router import route

        route(problem, routed)

    def saves(self, problem: Problem) -> bool:
        """Save nothing under a8 and a4: gradients pass straight through, and need the unquantized pre-activation."""
        from .device import target_of

        in_fp8 = gains_from_fp8(problem, target_of(problem.x.device).gpu)
        return not in_fp8 and problem.options.precision not in ACTIVATION_FORMATS

    def backward(self, device: torch.device) -> Backward:
        from .backward import BACKWARD

        return BACKWARD


backend = TritonBackend()
