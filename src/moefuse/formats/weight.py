"""Defines a quantized matrix or stack of matrices, and the way to and from one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..tensors import check_part, either
from .base import FORMATS, Format, Packed, parts_of

NAMED_PARTS = ("data", "scale", "global_scale", "zero", "input_scale")  # Every weight has these attributes.
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class QuantizedWeight(Packed):
    """Holds a logical `[E, N, K]`, or one matrix `[N, K]`, in groups of `group_size` along K, without a copy.

    Every scale multiplies. Four-bit data is uint8 `[E, N, K/2]`, low nibble first.
    `group_size` may be left out where the scale's shape settles it. `parts` takes a format's further tensors.
    """

    def __init__(
        self,
        format: str,
        data: Tensor,
        scale: Tensor | None = None,
        global_scale: Tensor | None = None,
        *,
        zero: Tensor | None = None,
        group_size: int | None = None,
        input_scale: Tensor | None = None,
        **parts: Tensor,
    ) -> None:
        self.format, self.data, self.scale, self.global_scale = format, data, scale, global_scale
        self.zero, self.input_scale = zero, input_scale
        for name in _format(format).parts:
            if name not in NAMED_PARTS:
                setattr(self, name, parts.pop(name, None))
        if parts:
            raise TypeError(f"{format} has no part {next(iter(parts))!r}; expected {either(FORMATS[format].parts)}")
        self.group_size = checked_group_size(self, group_size)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in tensors_in(self))

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """Return the weights, computed in float32 (float64 if `dtype` is) and rounded once."""
        if dtype not in _FLOATS:
            raise TypeError(f"dtype is {dtype!r}; expected {either(_FLOATS)}")
        if self.data.dim() == 2:
            return FORMATS[self.format].dequantize(self, torch.promote_types(dtype, torch.float32)).to(dtype)
        stack = self.data.new_empty(self.shape, dtype=dtype)
        for expert in range(len(stack)):
            stack[expert] = self[expert].dequantize(dtype)
        return stack

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "QuantizedWeight":
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device is {device!r}; expected a device, since `dequantize` is what changes the dtype")
        return map_parts(self, lambda part: part.to(device, non_blocking=non_blocking))

    def __getitem__(self, experts: Any) -> "QuantizedWeight":
        """Return one expert's matrix, or a stack of some. `matrix[None]` is a stack of one."""
        if isinstance(experts, tuple) or (experts is None) != (self.data.dim() == 2):
            expected = "None, since one matrix has no experts" if self.data.dim() == 2 else "experts alone"
            raise TypeError(f"the index is {experts!r}; expected {expected}")
        return map_parts(self, lambda part: part[experts] if part.dim() or experts is None else part)

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.format}, {list(self.shape)}, group_size={self.group_size}, device={self.device})"


Weight = Tensor | QuantizedWeight


def quantize(weight: Tensor, format: str, *, group_size: int | None = None) -> QuantizedWeight:
    """Round `[E, N, K]` or `[N, K]` to the nearest values of a format, on its device, one expert at a time."""
    spec = _format(format)
    check_part("weight", weight, _FLOATS)
    _check_matrices("weight", weight)
    _check_group_size(spec, group_size)
    if (columns := weight.shape[-1]) % (step := spec.fixed_group or spec.block_columns):
        raise ValueError(f"weight has {columns} columns; expected a multiple of {step} for {format}")
    group_size = group_size or spec.default_group(columns)
    stack, parts = weight.detach() if weight.dim() == 3 else weight.detach()[None], dict[str, Any]()
    for expert, matrix in enumerate(stack):
        matrix = matrix.float()
        if not matrix.is_meta and not torch.stack(matrix.aminmax()).isfinite().all():
            where = f"weight[{expert}]" if weight.dim() == 3 else "weight"
            raise ValueError(f"{where} holds NaN or infinity; expected finite float32 values")
        for name, part in spec.quantize(matrix, group_size or 0, weight.dtype).items():
            if name not in parts:
                parts[name] = part.new_empty(len(stack), *part.shape)
            parts[name][expert] = part
    quantized = QuantizedWeight(format, **parts, group_size=group_size)
    return quantized if weight.dim() == 3 else quantized[0]


def dequantized(weight: Weight, dtype: torch.dtype) -> Tensor:
    return weight.dequantize(dtype) if isinstance(weight, QuantizedWeight) else weight.to(dtype)


def replace(weight: QuantizedWeight, **changes: Any) -> QuantizedWeight:
    """Return a weight of the same format, with some other parts or another `group_size`."""
    return QuantizedWeight(weight.format, **{**parts_of(weight), "group_size": weight.group_size, **changes})


def map_parts(weight: QuantizedWeight, change: Callable[[Tensor], Tensor]) -> QuantizedWeight:
    return replace(weight, **{name: change(part) for name, part in parts_of(weight).items()})


def tensors_in(*weights: Weight | None) -> list[Tensor]:
    """Return each dense weight itself, and the parts of each quantized one."""
    parts = [part for w in weights for part in (parts_of(w).values() if isinstance(w, QuantizedWeight) else (w,))]
    return [part for part in parts if part is not None]


def checked_group_size(w: QuantizedWeight, group_size: int | None) -> int:
    """Check that the tensors fit the format and each other, and return the group size, inferred if it is None."""
    spec = _format(w.format)
    check_part(f"{w.format} data", w.data, (spec.data_dtype,))
    _check_matrices("data", w.data)
    if (stored := w.data.shape[-1]) % spec.block_bytes:
        raise ValueError(f"data has rows of {stored} bytes; expected a multiple of {spec.block_bytes} for {w.format}")
    _check_group_size(spec, group_size)
    for name in NAMED_PARTS:
        if name not in spec.parts and getattr(w, name) is not None:
            raise ValueError(f"{name} was given; expected None, since {w.format} has none")
    return spec.check(w, group_size)


def _format(name: Any) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format is {name!r}; expected one of {', '.join(sorted(FORMATS))}")
    return FORMATS[name]


def _check_group_size(spec: Format, group_size: Any) -> None:
    if group_size is None:
        return
    if isinstance(group_size, bool) or not isinstance(group_size, int | torch.SymInt) or group_size < 1:
        raise ValueError(f"group_size is {group_size!r}; expected a positive int or None")
    if spec.fixed_group is not None and group_size != spec.fixed_group:
        raise ValueError(f"group_size is {group_size}; expected {spec.fixed_group}, the only one that {spec.name} has")


def _check_matrices(name: str, tensor: Tensor) -> None:
    if tensor.dim() not in (2, 3) or tensor.numel() == 0:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected a stack of matrices or one, not empty")
