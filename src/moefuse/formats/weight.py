"""A quantised matrix or stack of matrices, and the way to and from one."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ..tensors import check_dense, either
from .base import BLOCK, Format, spread
from .fp8 import Fp8
from .int4 import Int4
from .int8 import Int8
from .mxfp4 import Mxfp4
from .nvfp4 import Nvfp4

FORMATS: dict[str, Format] = {"fp8": Fp8(), "int8": Int8(), "nvfp4": Nvfp4(), "mxfp4": Mxfp4(), "int4": Int4()}
PARTS = ("data", "scale", "global_scale", "zero", "input_scale")
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class QuantizedWeight:
    """A logical `[E, N, K]`, or one matrix `[N, K]`, in groups of `group_size` along K. Shares the tensors' storage.

    Every scale multiplies. Four-bit data is uint8 `[E, N, K/2]`, low nibble first.
    `group_size` may be left out where the scale's shape settles it.
    """

    def __init__(
        self,
        format: str,
        data: Tensor,
        scale: Tensor,
        global_scale: Tensor | None = None,
        *,
        zero: Tensor | None = None,
        group_size: int | None = None,
        input_scale: Tensor | None = None,
    ) -> None:
        self.format, self.data, self.scale, self.global_scale = format, data, scale, global_scale
        self.zero, self.input_scale = zero, input_scale
        self.group_size = checked_group_size(self, group_size)

    @property
    def shape(self) -> torch.Size:
        *leading, stored = self.data.shape
        return torch.Size([*leading, stored * FORMATS[self.format].per_byte])

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in tensors_in(self))

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """The weights, computed in float32 (float64 if `dtype` is) and rounded once."""
        if dtype not in _FLOATS:
            raise TypeError(f"dtype is {dtype!r}; expected {either(_FLOATS)}")
        if self.data.dim() == 2:
            return _widened_matrix(self, torch.promote_types(dtype, torch.float32)).to(dtype)
        stack = self.data.new_empty(self.shape, dtype=dtype)
        for expert in range(len(stack)):
            stack[expert] = self[expert].dequantize(dtype)
        return stack

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "QuantizedWeight":
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device is {device!r}; expected a device, since `dequantize` is what changes the dtype")
        return mapped(self, lambda part: part.to(device, non_blocking=non_blocking))

    def __getitem__(self, experts: Any) -> "QuantizedWeight":
        """One expert's matrix, or a stack of some. `matrix[None]` is a stack of one."""
        if isinstance(experts, tuple) or (experts is None) != (self.data.dim() == 2):
            expected = "None, since one matrix has no experts" if self.data.dim() == 2 else "experts alone"
            raise TypeError(f"the index is {experts!r}; expected {expected}")
        *own, input_scale = parts_of(self)
        if input_scale is not None and input_scale.dim():
            input_scale = input_scale[experts]
        chosen = [None if part is None else part[experts] for part in own]
        return from_parts(self.format, self.group_size, *chosen, input_scale)

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.format}, {list(self.shape)}, group_size={self.group_size}, device={self.device})"


Weight = Tensor | QuantizedWeight


def quantize(weight: Tensor, format: str, *, group_size: int | None = None) -> QuantizedWeight:
    """Round `[E, N, K]` or `[N, K]` to the nearest values of a format, on its device, one expert at a time."""
    spec = _format(format)
    _check_part("weight", weight, _FLOATS)
    _check_matrices("weight", weight)
    _check_group_size(format, group_size)
    if (columns := weight.shape[-1]) % (step := spec.fixed_group or spec.per_byte):
        raise ValueError(f"weight has {columns} columns; expected a multiple of {step} for {format}")
    group_size = group_size or spec.default_group(columns)
    stack, parts = weight.detach() if weight.dim() == 3 else weight.detach()[None], dict[str, Any]()
    for expert, matrix in enumerate(stack):
        matrix = matrix.float()
        if not matrix.is_meta and not matrix.isfinite().all():
            where = f"weight[{expert}]" if weight.dim() == 3 else "weight"
            raise ValueError(f"{where} holds NaN or infinity; expected finite float32 values")
        for name, part in spec.quantize(matrix, group_size, weight.dtype).items():
            if name not in parts:
                parts[name] = part.new_empty(len(stack), *part.shape)
            parts[name][expert] = part
    quantized = QuantizedWeight(format, **parts, group_size=group_size)
    return quantized if weight.dim() == 3 else quantized[0]


def widened(weight: Weight, dtype: torch.dtype) -> Tensor:
    return weight.dequantize(dtype) if isinstance(weight, QuantizedWeight) else weight.to(dtype)


def parts_of(weight: QuantizedWeight) -> tuple[Tensor | None, ...]:
    """In the order of `PARTS`."""
    return weight.data, weight.scale, weight.global_scale, weight.zero, weight.input_scale


def from_parts(format: str, group_size: int, *parts: Any) -> QuantizedWeight:
    data, scale, global_scale, zero, input_scale = parts
    return QuantizedWeight(format, data, scale, global_scale, zero=zero, group_size=group_size, input_scale=input_scale)


def mapped(weight: QuantizedWeight, change: Callable[[Tensor], Tensor]) -> QuantizedWeight:
    parts = [None if part is None else change(part) for part in parts_of(weight)]
    return from_parts(weight.format, weight.group_size, *parts)


def tensors_in(*weights: Weight | None) -> list[Tensor]:
    """Each dense one itself, and the parts that each quantised one has."""
    parts = [part for w in weights for part in (parts_of(w) if isinstance(w, QuantizedWeight) else (w,))]
    return [part for part in parts if part is not None]


def layout_of(weight: QuantizedWeight) -> Hashable:
    """All but its values and addresses."""
    parts = [t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % 16) for t in parts_of(weight)]
    return weight.format, weight.group_size, *parts


def rows_per_scale(weight: QuantizedWeight) -> int:
    rows = weight.data.shape[-2]
    return rows if weight.scale.dim() < weight.data.dim() else 1 if weight.scale.shape[-2] == rows else BLOCK


def has_two_global_scales(weight: QuantizedWeight) -> bool:
    """One for the first half of the rows, and one for the second."""
    return weight.global_scale is not None and weight.global_scale.dim() == weight.data.dim() - 1


def _widened_matrix(w: QuantizedWeight, wide: torch.dtype) -> Tensor:
    spec, (rows, columns) = FORMATS[w.format], w.shape
    scale = torch.atleast_2d(spec.scales(w.scale)).to(wide).repeat_interleave(rows_per_scale(w), 0)[:rows]
    if w.global_scale is not None:
        scale = scale * w.global_scale.reshape(-1, 1).repeat_interleave(rows // w.global_scale.numel(), 0)
    values = spec.values(w.data).to(wide)
    if spec.default_zero is not None:
        values -= spec.default_zero if w.zero is None else spread(w.zero, w.group_size, columns)
    if columns % w.group_size:
        return values.mul_(spread(scale, w.group_size, columns))
    return values.unflatten(1, (-1, w.group_size)).mul_(scale[..., None]).flatten(1)


def checked_group_size(w: QuantizedWeight, group_size: int | None) -> int:
    """Check that the tensors fit the format and each other, and give the group size, inferred if it is None."""
    spec = _format(w.format)
    _check_part(f"{w.format} data", w.data, (spec.data_dtype,))
    _check_matrices("data", w.data)
    _check_group_size(w.format, group_size)
    _check_part(f"{w.format} scale", w.scale, spec.scale_dtypes, w.device)
    group_size = _group_size_of_scale(w, group_size or spec.fixed_group)
    stack = tuple(w.shape[:-2])
    per_matrix = [stack] if w.shape[-2] % 2 else [stack, (*stack, 2)]
    if spec.has_global_scale:
        _check_part(f"{w.format} global_scale", w.global_scale, (torch.float32,), w.device, per_matrix)
    elif w.global_scale is not None:
        raise ValueError(f"global_scale was given; expected None, since {w.format} has none")
    if w.zero is not None:
        if spec.default_zero is None:
            raise ValueError(f"zero was given; expected None, since {w.format} has no zero points")
        _check_part("zero", w.zero, (torch.uint8,), w.device, [tuple(w.scale.shape)])
    if w.input_scale is not None:
        _check_part("input_scale", w.input_scale, (torch.float32,), w.device, [*per_matrix, ()])
    return group_size


def _group_size_of_scale(w: QuantizedWeight, group_size: int | None) -> int:
    spec, shape, (*stack, rows, columns) = FORMATS[w.format], tuple(w.scale.shape), w.shape
    if spec.fixed_group and columns % spec.fixed_group:
        raise ValueError(f"data holds {columns} columns; expected a multiple of {spec.fixed_group} for {w.format}")
    blocks = (*stack, -(-rows // BLOCK), -(-columns // BLOCK))
    if spec.has_coarse_scales and shape == tuple(stack) and group_size in (None, columns):
        return columns
    if spec.has_coarse_scales and shape == blocks and group_size in (None, BLOCK):
        return BLOCK
    if shape[:-1] == (*stack, rows) and shape[-1] > 0:
        if group_size is None:
            return _inferred_group_size(columns, shape[-1])
        if shape[-1] == -(-columns // group_size):
            return group_size
    groups = "groups" if group_size is None else -(-columns // group_size)
    expected = f"[{', '.join(map(str, (*stack, rows, groups)))}]"
    if group_size is not None:
        expected += f" for {columns} columns in groups of {group_size}"
    elif spec.has_coarse_scales:
        expected += f", {list(blocks)} for blocks, or {stack} for whole matrices"
    raise ValueError(f"scale has shape {list(shape)}; expected {expected}")


def _inferred_group_size(columns: int, groups: int) -> int:
    """Groups are all equal, or a power of two with a short last one. Where both readings fit, neither is chosen."""
    least, power = -(-columns // groups), 1
    while power < least:
        power *= 2
    even, short_last = columns % groups == 0, groups > 1 and power * (groups - 1) < columns
    if even and (not short_last or power == least):
        return least
    if short_last and not even:
        return power
    doubt = f"groups of {least} or of {power}" if even else "no equal groups and no power of two"
    raise ValueError(f"scale has {groups} groups for {columns} columns, which fits {doubt}; expected a group_size")


def _format(name: Any) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format is {name!r}; expected one of {', '.join(FORMATS)}")
    return FORMATS[name]


def _check_group_size(format: str, group_size: Any) -> None:
    if group_size is None:
        return
    if isinstance(group_size, bool) or not isinstance(group_size, int | torch.SymInt) or group_size < 1:
        raise ValueError(f"group_size is {group_size!r}; expected a positive int or None")
    if (fixed := FORMATS[format].fixed_group) is not None and group_size != fixed:
        raise ValueError(f"group_size is {group_size}; expected {fixed}, the only one that {format} has")


def _check_matrices(name: str, tensor: Tensor) -> None:
    if tensor.dim() not in (2, 3) or tensor.numel() == 0:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected a stack of matrices or one, not empty")


def _check_part(
    name: str,
    part: Any,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device | None = None,
    shapes: list[tuple[int, ...]] | None = None,
) -> None:
    check_dense(name, part, dtypes)
    if device is not None and part.device != device:
        raise ValueError(f"{name} is on {part.device}; expected {device}, like data")
    if shapes is not None and not any(tuple(part.shape) == shape for shape in shapes):
        raise ValueError(f"{name} has shape {list(part.shape)}; expected {either([list(s) for s in shapes])}")
