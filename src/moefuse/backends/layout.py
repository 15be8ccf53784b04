"""What the GPU kernels assume about memory: weight matrices are read where they lie, and all else is dense."""

import torch
from torch import Tensor

from ..problem import Problem

VECTORS = (
    *("x", "weights", "ids", "expert_map", "shared_gate"),
    *("gate_up_bias", "down_bias", "router_bias", "selection_bias"),
)


def dense_as(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Contiguous, 16-byte aligned and in `dtype`: itself if it is all that."""
    dtype = dtype or tensor.dtype
    if tensor.dtype == dtype and tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)


def not_dense(problem: Problem, names: tuple[str, ...] = VECTORS) -> list[str]:
    """Those of the named tensors that are strided, or not 16-byte aligned."""
    given = ((name, tensor) for name in names if (tensor := getattr(problem, name)) is not None)
    return [name for name, tensor in given if not tensor.is_contiguous() or tensor.data_ptr() % 16]


def with_dense_copies(problem: Problem, names: list[str]) -> Problem:
    copies = {name: getattr(problem, name).clone(memory_format=torch.contiguous_format) for name in names}
    return problem._replace(**copies)
