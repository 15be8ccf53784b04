"""The Hopper backend (H100, H200): CUDA C++ kernels that NVRTC builds on first use."""

from collections.abc import Hashable
from functools import cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...problem import TENSOR_FIELDS, Problem, Routed, present
from ...routing import Routing
from ...tuning import hopper as tuning
from .. import reference, triton
from ..base import Backend
from .matrices import matrices_of, transposed_mask

if TYPE_CHECKING:
    from .layer import Variant

MOST_EXPERTS = 1024  # a warp holds a token's logits in its registers,
WARP = 32  # and one choice or one group in each lane
_MATRIX_FIELDS = [Problem._fields.index(name) for name in ("gate_up", "down")]
_SHARED_FIELDS = [Problem._fields.index(f"shared_{name}") for name in ("activated", "linear", "down")]


class HopperBackend(Backend):
    def __init__(self) -> None:
        self.verdicts: dict[Hashable, str | None] = {}
        self.variants: dict[Hashable, Variant] = {}

    def unavailable(self, device: torch.device) -> str | None:
        return _unavailable(device)

    def declines(self, problem: Problem) -> str | None:
        layout = _layout_of(problem)
        if layout not in self.verdicts:
            self.verdicts[layout] = super().declines(problem) or _unsupported(problem)
        return self.verdicts[layout]

    def forward(self, problem: Problem, out: Tensor, routed: Routed | None) -> None:
        p = problem
        experts = p.experts if p.expert_map is None else p.expert_map.shape[0]
        schedule = tuning.schedule(out.shape[0], p.top_k, experts, p.options.batch_invariant, p.routing is not None, transposed_mask(p) != 0)
        key = (_layout_of(p), schedule)
        variant = self.variants.get(key)
        if variant is None:
            from .layer import Variant

            variant = self.variants[key] = Variant(p, schedule)
        variant.run(p, out, routed)

    # Routing from given logits, and gradients, take the portable kernels.

    def route(
        self, logits: Tensor, routing: Routing, selection_bias: Tensor | None, batch_invariant: bool
    ) -> tuple[Tensor, Tensor]:
        return _portable(logits.device).route(logits, routing, selection_bias, batch_invariant)

    def grouped_matmul(self, rows: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
        return _portable(rows.device).grouped_matmul(rows, weight, ids)

    def grouped_outer(self, left: Tensor, right: Tensor, ids: Tensor, experts: int) -> Tensor:
        return _portable(left.device).grouped_outer(left, right, ids, experts)


def _portable(device: torch.device) -> Backend:
    return reference.backend if triton.backend.unavailable(device) else triton.backend


def _layout_of(p: Problem) -> Hashable:
    """All that the kernels are built for. Neither T nor an address is part of it."""
    tensors = p.tensors
    fields = _MATRIX_FIELDS if p.shared_down is None else _MATRIX_FIELDS + _SHARED_FIELDS
    matrices = [(m.shape, m.stride(), m.data_ptr() % 16) for field in fields if (m := tensors[field]) is not None]
    dtypes = [None if tensor is None else tensor.dtype for tensor in tensors]
    mapped = None if p.expert_map is None else p.expert_map.shape
    return (*matrices, *dtypes, *p[TENSOR_FIELDS:], p.top_k, mapped, p.x.get_device())


def _unsupported(p: Problem) -> str | None:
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
