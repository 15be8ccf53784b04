"""Checks the stages' arguments, and sizes their outputs."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..backends.stages import Plan
from ..checks import FLOATS, check_flag, check_tensor
from ..formats.activation import GROUPS
from ..formats.weight import QuantizedWeight, Weight, tensors_in
from ..ops.stages import is_traced
from ..tensors import span_bytes

_Layout = tuple[tuple[int, ...], torch.dtype]


def device_of(plan: Any) -> torch.device:
    if not isinstance(plan, Plan):
        raise TypeError(f"plan is a {type(plan).__name__}; expected what stages.plan returns")
    return plan.row_of.device


def dtypes_beside(weight: Weight) -> tuple[torch.dtype, ...]:
    return FLOATS if isinstance(weight, QuantizedWeight) else (weight.dtype,)


def parts_of_h(h: Any, down: Weight, device: torch.device) -> tuple[Tensor, Any, str | None]:
    if not isinstance(h, tuple | list):
        check_tensor("h", h, ("M", "I"), dtypes_beside(down), device)
        return h, None, None
    if len(h) != 2:
        raise ValueError(f"h is a tuple of {len(h)}; expected a tensor, or a pair of data and scales")
    check_tensor("h", h[0], ("M", "I"), (torch.uint8, torch.float8_e4m3fn), device)
    return h[0], h[1], "nvfp4" if h[0].dtype == torch.uint8 else "fp8"


def layouts_of_h(
    plan: Plan, width: int, dtype: torch.dtype, format: Any, swizzle: Any, global_scale: Any
) -> tuple[_Layout, _Layout | None]:
    """Return the shapes and dtypes of h's data and scales."""
    check_flag("swizzle", swizzle)
    if format not in (None, "fp8", "nvfp4"):
        raise ValueError(f"out_format is {format!r}; expected None, 'fp8' or 'nvfp4'")
    if format != "nvfp4":
        if swizzle or global_scale is not None:
            raise ValueError(f"{'swizzle' if swizzle else 'global_scale'} was given; expected it only with nvfp4 for h")
        if format is None:
            return ((plan.rows, width), dtype), None
        return ((plan.rows, width), torch.float8_e4m3fn), ((plan.rows, -(-width // GROUPS["fp8"])), torch.float32)
    if width % (step := 64 if swizzle else 16):
        raise ValueError(f"h has {width} columns; expected a multiple of {step} for {'swizzled ' * swizzle}nvfp4")
    if global_scale is not None:
        shape = () if isinstance(global_scale, Tensor) and not global_scale.dim() else (plan.experts,)
        check_tensor("global_scale", global_scale, shape, (torch.float32,), plan.row_of.device)
    return ((plan.rows, width // 2), torch.uint8), ((plan.rows * width // 16,), torch.float8_e4m3fn)


def output(name: str, given: Any, layout: _Layout, device: torch.device, inputs: Iterable[Weight | None]) -> Tensor:
    shape, dtype = layout
    if given is None:
        return torch.empty(shape, dtype=dtype, device=device)
    check_tensor(name, given, shape, (dtype,), device)
    check_no_gradient(**{name: given})
    if not given.is_contiguous():
        raise ValueError(f"{name} has strides {list(given.stride())}; expected a contiguous tensor")
    if not (given.is_meta or is_traced()) and any(_overlap(given, part) for part in tensors_in(*inputs)):
        raise ValueError(f"{name} shares memory with another argument; expected memory of its own")
    return given


def _overlap(*tensors: Tensor) -> bool:
    """Compare the tensors by address, since an engine carves its buffers out of one workspace."""
    if not all(tensor.numel() for tensor in tensors):
        return False
    return max(t.data_ptr() for t in tensors) < min(t.data_ptr() + span_bytes(t) for t in tensors)


def check_common(plan: Plan, partition: Any, weights: Any, bias_name: str, bias: Any, outputs: int) -> None:
    is_pair = isinstance(partition, tuple) and [type(number) for number in partition] == [int, int]
    if not (is_pair and 0 <= partition[0] < partition[1]):
        raise ValueError(f"partition is {partition!r}; expected a pair of ints (p, n) with 0 <= p < n")
    if weights is not None:
        check_tensor("weights", weights, tuple(plan.row_of.shape), FLOATS, plan.row_of.device)
    if bias is not None:
        check_tensor(bias_name, bias, (plan.experts, outputs), FLOATS, plan.row_of.device)


def check_no_gradient(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient; expected torch.no_grad(), since stages have no backward")
