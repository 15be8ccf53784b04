"""States what the kernels assume about memory: weight matrices are read where they lie, and all else is dense."""

import torch
from torch import Tensor

from ..problem import Problem

VECTORS = (
    *("x", "weights", "ids", "replayed_ids", "expert_map", "shared_gate"),
    *("gate_up_bias", "down_bias", "router_bias", "selection_bias"),
)


def is_dense(tensor: Tensor) -> bool:
    """Return whether a tensor is contiguous and 16-byte aligned."""
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


def dense_as(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return the tensor dense and in `dtype`, with no copy if it is both."""
    dtype = dtype or tensor.dtype
    if tensor.dtype == dtype and is_dense(tensor):
        return tensor
    return tensor.new_empty(tensor.shape, dtype=dtype).copy_(tensor)


def not_dense(problem: Problem, names: tuple[str, ...] = VECTORS) -> list[str]:
    """Return the names of those tensors that are given and not dense."""
    given = ((name, tensor) for name in names if (tensor := getattr(problem, name)) is not None)
    return [name for name, tensor in given if not is_dense(tensor)]


def with_dense_copies(problem: Problem, names: list[str]) -> Problem:
    copies = {name: getattr(problem, name).clone(memory_format=torch.contiguous_format) for name in names}
    return problem.replace(**copies)
