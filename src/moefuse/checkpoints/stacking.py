"""Join quantized matrices into a stack, without changing any weight's value."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..formats import QuantizedWeight, Weight
from ..formats.base import parts_of
from ..formats.scaled import BLOCK, rows_per_scale
from ..formats.weight import replace
from .schemes.base import by_row


def stack_tensors(parts: Sequence[Tensor], device: Any, dtype: torch.dtype | None = None, copy: bool = True) -> Tensor:
    """Stack tensors of one shape. Without `copy`, those that lie end to end in a mapped file stay where they are."""
    first, size = parts[0], parts[0].nbytes
    stays = (
        not copy
        and size
        and first.is_cpu
        and torch.device(device or "cpu").type == "cpu"
        and dtype in (None, first.dtype)
    )
    start = first.data_ptr() if stays else 0
    if stays and all(part.is_contiguous() and part.data_ptr() == start + n * size for n, part in enumerate(parts)):
        # Each part has a storage of its own, so no view of one can reach the next.
        memory: Any = (ctypes.c_char * (size * len(parts))).from_address(start)
        memory.owners = [part.untyped_storage() for part in parts]
        return torch.frombuffer(memory, dtype=first.dtype).view(len(parts), *first.shape)
    stack = first.new_empty(len(parts), *first.shape, device=device, dtype=dtype)
    for slot, part in zip(stack, parts, strict=True):
        slot.copy_(part)
    return stack


def stack_matrices(
    matrices: Sequence[QuantizedWeight], experts: int, device: Any, copy: bool = True
) -> QuantizedWeight:
    """Stack matrices of one layout, given expert by expert. An expert has one, or its gate and then its up."""
    first, halves = matrices[0], len(matrices) // experts
    rows, covered = first.shape[0], rows_per_scale(first)
    scales = [matrix.scale for matrix in matrices]
    # Up's rows must not fall under a scale of the gate's.
    if halves > 1 and (first.scale.dim() == 0 or (covered == BLOCK and rows % BLOCK)):
        scales = [by_row(scale.reshape(1, 1) if scale.dim() == 0 else scale, covered, rows) for scale in scales]

    def joined(parts: Sequence[Any]) -> Tensor:
        stack = stack_tensors(parts, device, copy=copy)
        return stack if halves == 1 else stack.view(experts, -1, *parts[0].shape[1:])

    parts = {name: [getattr(matrix, name) for matrix in matrices] for name in parts_of(first)} | {"scale": scales}
    return replace(first, **{name: joined(each) for name, each in parts.items()})


def join_halves(halves: Sequence[Any]) -> Weight:
    """Join a stack of gates and a stack of ups, which are of one kind."""
    if not isinstance(halves[0], QuantizedWeight):
        return torch.cat(list(halves), 1)
    experts = halves[0].shape[0]
    return stack_matrices([half[expert] for expert in range(experts) for half in halves], experts, halves[0].device)


def layout_of(matrix: QuantizedWeight) -> str:
    """Describe all that matrices of one size must have in common to be stacked."""
    zero = "" if matrix.zero is None else " and zero points"
    scale = f"{matrix.scale.dtype} scales {list(matrix.scale.shape)}"
    return f"{matrix.format} in groups of {matrix.group_size}, with {scale}{zero}"
