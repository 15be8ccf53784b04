"""The Hopper backend (H100, H200): CUDA C++ kernels that NVRTC builds on first use."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...formats import Weight
from ...problem import Problem, Routed, present
from ...routing import Routing
from .. import reference, triton
from ..base import Backend, Forward
from ..staging import Stages
from .matrices import matrices_of

MOST_EXPERTS = 1024  # a warp holds a token's logits in its registers,
WARP = 32  # and one choice or one group in each lane


class HopperBackend(Backend):
    def unavailable(self, device: torch.device) -> str | None:
        return _unavailable(device)

    def declines(self, problem: Problem) -> str | None:
        return super().declines(problem) or _unsupported(problem)

    def prepare(self, problem: Problem, schedule: Any = None) -> Forward:
        from .layer import Call

        return Call(problem)

    def forward(self, problem: Problem, out: Tensor, routed: Routed | None) -> None:
        self.prepare(problem)(problem, out, routed)

    # Routing from given logits, gradients and stages take the portable kernels.

    def route(
        self, logits: Tensor, routing: Routing, selection_bias: Tensor | None, batch_invariant: bool
    ) -> tuple[Tensor, Tensor]:
        return _portable(logits.device).route(logits, routing, selection_bias, batch_invariant)

    def grouped_matmul(self, rows: Tensor, weight: Weight, ids: Tensor, transposed: bool = False) -> Tensor:
        return _portable(rows.device).grouped_matmul(rows, weight, ids, transposed)

    def grouped_outer(self, left: Tensor, right: Tensor, ids: Tensor, experts: int) -> Tensor:
        return _portable(left.device).grouped_outer(left, right, ids, experts)

    def stages(self, device: torch.device) -> Stages:
        return _portable(device).stages(device)


def _portable(device: torch.device) -> Backend:
    return reference.backend if triton.backend.unavailable(device) else triton.backend


def _unsupported(p: Problem) -> str | None:
    if p.quantized:
        return "it does not read quantised weights"
    if p.x.dtype == torch.float32:
        return "x is float32, not bfloat16 or float16"
    if any(tensor is not None and tensor.dtype != p.x.dtype for tensor in (p.router, p.shared_gate)):
        return "the router or the shared gate has another dtype than x"
    if any(size % 8 for size in (p.x.shape[1], p.width, p.shared_width)):
        return "the hidden size or an expert's width is no multiple of 8"
    if p.experts > MOST_EXPERTS or p.top_k > WARP or (p.routing is not None and p.routing.groups > WARP):
        return f"it takes at most {MOST_EXPERTS} experts, {WARP} groups and top-{WARP}"
    matrices = matrices_of(p)
    for matrix in matrices:
        if matrix.unreadable(present(p.tensors[matrix.field])):
            return f"{Problem._fields[matrix.field]} is not dense along one dimension with 16-byte-aligned rows"
    if p.shared_down is not None and matrices[3].transposed != matrices[4].transposed:
        return "only one of the shared expert's gate and up is transposed"
    return None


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
