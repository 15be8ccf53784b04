"""The CPU backend, in plain torch: the reference's router, with experts and GEMMs that suit a CPU."""

import torch
from torch import Tensor

from ... import reference
from ...formats import Weight
from ...problem import Problem, Routed
from ..reference import ReferenceBackend
from .experts import routed_experts
from .gemm import linear


class CpuBackend(ReferenceBackend):
    def unavailable(self, device: torch.device) -> str | None:
        return None if device.type == "cpu" else f"the tensors are on {device.type}, not on the CPU"

    def layer(self, problem: Problem) -> tuple[Tensor, Routed | None]:
        return reference.layer(problem, routed_experts, self.linear)

    def linear(self, rows: Tensor, weight: Weight) -> Tensor:
        return linear(rows, weight, rows.shape[0]).float()


backend = CpuBackend()
