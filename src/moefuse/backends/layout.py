"""What the GPU kernels assume about memory: weight matrices are read where they lie, and all else is dense."""

import torch

from ..problem import Problem

VECTORS = (
    *("x", "weights", "ids", "expert_map", "shared_gate"),
    *("gate_up_bias", "down_bias", "router_bias", "selection_bias"),
)


def not_dense(problem: Problem, names: tuple[str, ...] = VECTORS) -> list[str]:
    """Those of the named tensors that are strided, or not 16-byte aligned."""
    given = ((name, tensor) for name in names if (tensor := getattr(problem, name)) is not None)
    return [name for name, tensor in given if not tensor.is_contiguous() or tensor.data_ptr() % 16]


def with_dense_copies(problem: Problem, names: list[str]) -> Problem:
    copies = {name: getattr(problem, name).clone(memory_format=torch.contiguous_format) for name in names}
    return problem._replace(**copies)
