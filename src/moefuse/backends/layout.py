"""What the GPU kernels assume about memory."""

from ..problem import Problem

_VECTORS = tuple(
    Problem._fields.index(name)
    for name in (
        *("x", "weights", "ids", "expert_map", "shared_gate"),
        *("gate_up_bias", "down_bias", "router_bias", "selection_bias"),
    )
)


def with_contiguous_vectors(problem: Problem) -> Problem:
    """Everything but the weight matrices, contiguous and 16-byte aligned. Matrices are read where they lie."""
    for index in _VECTORS:
        tensor = problem[index]
        if tensor is not None and (not tensor.is_contiguous() or tensor.data_ptr() % 16):  # type: ignore[attr-defined]
            copy = tensor.new_empty(tensor.shape).copy_(tensor)  # type: ignore[attr-defined]
            problem = problem._replace(**{Problem._fields[index]: copy})
    return problem
