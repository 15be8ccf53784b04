"""Describe tensors and weights to the C++ kernels, in the records of csrc/records.h."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...formats import QuantizedWeight, Weight
from ...formats.base import FORMATS, parts_of
from ...formats.scaled import has_two_global_scales, rows_per_scale
from ...tensors import span_bytes
from . import extension

GGUF_TYPES = (
    "q4_0",
    "q4_1",
    "q5_0",
    "q5_1",
    "q8_0",
    "q2_k",
    "q3_k",
    "q4_k",
    "q5_k",
    "q6_k",
    "iq4_nl",
    "iq4_xs",
    "gguf_mxfp4",
)
VALUE_TYPES = {"fp8": "e4m3", "int8": "int8", "nvfp4": "e2m1", "mxfp4": "e2m1", "int4": "int4"} | {
    name: name for name in GGUF_TYPES
}
_SCALE_TYPES = {"nvfp4": "e4m3", "mxfp4": "e8m0"}  # Any other scale has its dtype's name.


def type_of(dtype: torch.dtype) -> Any:
    """Return the kernels' `Type` for a dtype."""
    return extension.module().Type[str(dtype).removeprefix("torch.")]


def runs_along(tensor: Tensor, dimension: int) -> bool:
    return tensor.stride(dimension) == 1 or tensor.shape[dimension] == 1


def unreadable(name: str, weight: Weight | None) -> str | None:
    """Say why the kernels cannot read a weight where it lies, or return None."""
    if isinstance(weight, QuantizedWeight):
        if weight.format not in VALUE_TYPES:
            return f"the kernels do not implement the format {weight.format}"
        word = 1 if weight.format in GGUF_TYPES else 4 * FORMATS[weight.format].block_columns
        if weight.group_size % word and weight.group_size < weight.shape[-1]:
            return f"{name} is in groups of {weight.group_size}, which is no multiple of {word}"
        for part, tensor in parts_of(weight).items():
            if tensor.dim() == weight.data.dim() and not runs_along(tensor, -1):
                return f"the rows of {name}.{part} are not contiguous"
    elif weight is not None and not (runs_along(weight, -1) or runs_along(weight, -2)):
        return f"neither the rows nor the columns of {name} are contiguous"
    return None


def array_of(tensor: Tensor | None, type: str | None = None, stacked: bool | None = None, argument: int = -1) -> Any:
    """Describe a tensor as `[expert, row, column]`, with stride 0 for the axes that it lacks.

    By default it lacks the first ones. A scale may lack the last ones, so `stacked` says if it has experts.
    The record has the tensor's address, but does not keep it alive. With an `argument`, each call gives another.
    """
    native = extension.module()
    if tensor is None:
        return native.Array()
    strides = [
        tensor.itemsize * (1 if size == 1 else step) for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    strides = [0, 0, *strides][-3:] if stacked is None else [*[0] * (not stacked), *strides, 0, 0][:3]
    element = native.Type[type] if type else type_of(tensor.dtype)
    return native.Array(argument, element, *strides, span_bytes(tensor), tensor.data_ptr())


def matrix_of(
    weight: Weight | None, gemv: bool = False, a8: bool = False, argument_of: Callable[[str], int] = lambda suffix: -1
) -> Any:
    """Describe a weight. `argument_of` numbers its tensors, given "" for a dense one or a suffix such as ".scale"."""
    native = extension.module()
    if weight is None:
        return native.Matrix()
    rows, columns = (1, *weight.shape)[-2:]
    if isinstance(weight, Tensor):
        arrays = array_of(weight, argument=argument_of("")), *[native.Array()] * 3
        return native.Matrix(
            *arrays, rows, columns, columns * weight.itemsize, 0, 1, not runs_along(weight, -1), gemv, a8
        )

    def part(name: str, type: str | None = None, stacked: bool | None = None) -> Any:
        tensor = getattr(weight, name)
        return array_of(tensor, type, stacked, -1 if tensor is None else argument_of(f".{name}"))

    stacked = weight.data.dim() == 3
    return native.Matrix(
        *(part("data", VALUE_TYPES[weight.format]), part("scale", _SCALE_TYPES.get(weight.format), stacked)),
        *(part("zero"), part("global_scale", None, stacked)),
        *(rows, columns, weight.data.shape[-1], min(weight.group_size, columns)),
        *(1 if weight.scale is None else rows_per_scale(weight), False, gemv, a8),
    )


def projections_of(weight: Weight, bias: Tensor | None = None, column: int = 0, a8: bool = False) -> list[Any]:
    """Describe a weight whose outputs start at that column, in halves if each has its own global scale."""
    matrix, rows = matrix_of(weight, a8=a8), weight.shape[-2]
    count = rows // 2 if isinstance(weight, QuantizedWeight) and has_two_global_scales(weight) else rows
    return [
        extension.module().Projection(matrix, array_of(bias), first, count, column + first)
        for first in range(0, rows, count)
    ]
