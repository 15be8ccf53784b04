"""Join quantized matrices into a stack, without changing any weight's value."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..formats import QuantizedWeight
from ..formats.base import parts_of
from ..formats.scaled import BLOCK, rows_per_scale
from ..formats.weight import replace
from .schemes.base import by_row


def stack_matrices(matrices: Sequence[QuantizedWeight], experts: int, device: Any) -> QuantizedWeight:
    """Stack matrices of one layout, given expert by expert. An expert has one, or its gate and then its up."""
    first, halves = matrices[0], len(matrices) // experts
    rows, covered = first.shape[0], rows_per_scale(first)
    scales = [matrix.scale for matrix in matrices]
    # Up's rows must not fall under a scale of the gate's.
    if halves > 1 and (first.scale.dim() == 0 or (covered == BLOCK and rows % BLOCK)):
        scales = [by_row(scale.reshape(1, 1) if scale.dim() == 0 else scale, covered, rows) for scale in scales]

    def joined(parts: Sequence[Any]) -> Tensor:
        stack = parts[0].new_empty(len(parts), *parts[0].shape, device=device)
        for slot, part in zip(stack, parts, strict=True):
            slot.copy_(part)
        return stack if halves == 1 else stack.view(experts, -1, *parts[0].shape[1:])

    parts = {name: [getattr(matrix, name) for matrix in matrices] for name in parts_of(first)} | {"scale": scales}
    return replace(first, **{name: joined(each) for name, each in parts.items()})


def layout_of(matrix: QuantizedWeight) -> str:
    """Describe all that matrices of one size must have in common to be stacked."""
    zero = "" if matrix.zero is None else " and zero points"
    scale = f"{matrix.scale.dtype} scales {list(matrix.scale.shape)}"
    return f"{matrix.format} in groups of {matrix.group_size}, with {scale}{zero}"
