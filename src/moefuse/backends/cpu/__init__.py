"""The CPU backend: the reference's loop over experts, with GEMMs that suit a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import reference
from ...problem import Problem
from ..reference import ReferenceBackend


class CpuBackend(ReferenceBackend):
    def unavailable(self, device: torch.device) -> str | None:
        return None if device.type == "cpu" else f"the tensors are on {device.type}, not on the CPU"

    def linear(self, problem: Problem) -> reference.Linear:
        return _linear


def _linear(rows: Tensor, weight: Tensor) -> Tensor:
    return F.linear(rows.float().contiguous(), weight.float())


backend = CpuBackend()
