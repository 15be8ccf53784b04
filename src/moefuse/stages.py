"""The routed experts as three stages, for engines that schedule the work themselves. They have no gradients.

Shapes: T tokens, H hidden size, I expert width, E experts, k experts per token, M sorted rows.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .activations import Activation, as_activation
from .backends.staging import Down, Partition, Plan, Stages, Up
from .checks import (
    FLOATS,
    INTEGERS,
    check_expert_map,
    check_flag,
    check_global_scales,
    check_precision,
    check_tensor,
    check_weight,
)
from .execution import backend_for, made_current
from .formats.rows import GROUPS, Rows
from .formats.weight import QuantizedWeight, Weight, parts_of
from .routing import MAX_EXPERTS, MAX_TOP_K
from .settings import current_options
from .tuning.triton import token_tile

__all__ = ["gather_gemm_activation", "gemm_finalize", "plan"]

_ALIGNMENT = 128  # rows: a tile of swizzled scales then belongs to one expert
_Layout = tuple[tuple[int, ...], torch.dtype]


def plan(ids: Tensor, experts: int, *, expert_map: Tensor | None = None) -> Plan:
    """Sort the slots `[T, k]` by expert, on their device.

    `plan.rows` is M, which depends on shapes alone. `plan.row_of` is each slot's row, or -1 if its id is out of range,
    before or after `expert_map`. Each expert's rows start at a multiple of 128.
    """
    check_tensor("ids", ids, ("T", "k"), INTEGERS, None)
    tokens, top_k = ids.shape
    if type(experts) is not int or not 1 <= experts <= MAX_EXPERTS:
        raise ValueError(f"experts is {experts!r}; expected an int from 1 to {MAX_EXPERTS}")
    if not 1 <= top_k <= MAX_TOP_K:
        raise ValueError(f"ids has {top_k} columns; expected 1 to {MAX_TOP_K}")
    if tokens * top_k + _ALIGNMENT * experts >= 2**31:
        raise ValueError(f"ids has {tokens} tokens with {top_k} experts each; expected fewer than 2^31 padded rows")
    check_expert_map(expert_map, ids.device)
    height = token_tile(tokens, top_k, experts if expert_map is None else len(expert_map))
    new = Plan.empty(ids, experts, height, _ALIGNMENT)
    _run(new, lambda stages: stages.plan(ids.contiguous(), _dense(expert_map), new, _ALIGNMENT))
    return new


def gather_gemm_activation(
    x: Tensor,
    gate_up: Weight,
    plan: Plan,
    *,
    activation: str | Activation = "swiglu",
    out_format: str | None = None,
    swizzle: bool = False,
    out: Tensor | None = None,
    out_scale: Tensor | None = None,
    partition: Partition = (0, 1),
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    weights: Tensor | None = None,
    global_scale: Tensor | None = None,
) -> Any:
    """`h[plan.row_of[t, j]] = activation(gate_up[e] · x[t] + gate_up_bias[e])`. Other rows are unspecified.

    `h` is `[M, I]` in x's dtype, or a pair of data and scales if `out_format` is "nvfp4" or "fp8".
    `partition=(p, n)` writes only share p of n of the columns. `weights` `[T, k]` multiply the experts' inputs.
    """
    activation, device, options = as_activation(activation), _device_of(plan), current_options()
    check_weight("gate_up", gate_up, (plan.experts, "N", "H"), FLOATS, device)
    (_, projected, hidden), halves = gate_up.shape, 2 if activation.gated else 1
    if projected % halves or not projected or not hidden:
        expected = "an even number of rows, since it is gated, and none" if activation.gated else "none"
        raise ValueError(f"gate_up has shape {list(gate_up.shape)}; expected {expected} of its sizes 0")
    check_tensor("x", x, (len(plan.row_of), hidden), _dtypes_beside(gate_up), device)
    check_global_scales("gate_up", gate_up, activation.gated and not interleaved)
    check_precision(options.precision, "gate_up", gate_up)
    check_flag("interleaved", interleaved)
    _check_common(plan, partition, weights, "gate_up_bias", gate_up_bias, projected)
    _check_no_gradient(x=x, weights=weights)

    data, scale = _layouts(plan, projected // halves, x.dtype, out_format, swizzle, global_scale)
    if scale is None and out_scale is not None:
        raise ValueError("out_scale was given; expected None, since there is no out_format")
    inputs = (x, gate_up, gate_up_bias, weights, global_scale)
    out = _output("out", out, data, device, inputs)
    out_scale = None if scale is None else _output("out_scale", out_scale, scale, device, (*inputs, out))
    h = Rows(out, out_scale, out_format, global_scale, swizzle)
    bias, weights = _dense(gate_up_bias), _dense(weights)
    up = Up(x.contiguous(), gate_up, bias, weights, plan, h, activation, interleaved, (partition,), options)
    _run(plan, lambda stages: stages.gather_gemm_activation(up), out, out_scale)
    return out if out_scale is None else (out, out_scale)


def gemm_finalize(
    h: Tensor | tuple[Tensor, Tensor],
    down: Weight,
    plan: Plan,
    weights: Tensor | None,
    *,
    out: Tensor | None = None,
    partition: Partition = (0, 1),
    swizzle: bool = False,
    down_bias: Tensor | None = None,
    global_scale: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`y[t] = Σ_j weights[t, j] · (down[e] · h[plan.row_of[t, j]] + down_bias[e])`, as `[T, H]`.

    `swizzle` and `global_scale` are those that `h` was made with. `partition=(p, n)` writes only share p of n of the
    columns. `dtype` is y's: by default that of a plain `h`, a dense `down` or `out`, or else bfloat16.
    """
    device, options = _device_of(plan), current_options()
    check_weight("down", down, (plan.experts, "H", "I"), FLOATS, device)
    if 0 in down.shape:
        raise ValueError(f"down has shape {list(down.shape)}; expected none of its sizes 0")
    check_global_scales("down", down, False)
    check_precision(options.precision, "down", down)
    _check_common(plan, partition, weights, "down_bias", down_bias, down.shape[1])

    data, scale, format = _parts_of_h(h, down, device)
    _check_no_gradient(h=data, weights=weights)
    fixed = [t.dtype for t in (data, down) if isinstance(t, Tensor) and t.dtype in FLOATS][:1]
    dtype = dtype or (fixed[0] if fixed else out.dtype if isinstance(out, Tensor) else torch.bfloat16)
    if dtype not in (fixed or FLOATS):
        raise TypeError(f"the output's dtype is {dtype}; expected {' or '.join(map(str, fixed or FLOATS))}")
    layouts = _layouts(plan, down.shape[2], dtype, format, swizzle, global_scale)
    for name, part, layout in zip(("h", "h's scale"), (data, scale), layouts, strict=True):
        if layout is not None:
            check_tensor(name, part, layout[0], (layout[1],), device)
    inputs = (data, scale, down, down_bias, weights, global_scale)
    out = _output("out", out, ((len(plan.row_of), down.shape[1]), dtype), device, inputs)
    rows = Rows(data.contiguous(), _dense(scale), format, global_scale, swizzle)
    stage = Down(rows, down, _dense(down_bias), _dense(weights), plan, out, (partition,), options)
    _run(plan, lambda stages: stages.gemm_finalize(stage), out)
    return out


def _run(plan: Plan, stage: Callable[[Stages], None], *written: Tensor | None) -> None:
    device = plan.row_of.device
    stages = backend_for(current_options().backend, device).stages(device)
    if len(plan.row_of) and device.type != "meta":
        with made_current(device), torch.no_grad(), torch._C._DisableAutocast():
            stage(stages)
        torch.autograd.graph.increment_version([tensor for tensor in written if tensor is not None])


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _device_of(plan: Any) -> torch.device:
    if not isinstance(plan, Plan):
        raise TypeError(f"plan is a {type(plan).__name__}; expected what stages.plan returns")
    return plan.row_of.device


def _dtypes_beside(weight: Weight) -> tuple[torch.dtype, ...]:
    return FLOATS if isinstance(weight, QuantizedWeight) else (weight.dtype,)


def _parts_of_h(h: Any, down: Weight, device: torch.device) -> tuple[Tensor, Any, str | None]:
    if not isinstance(h, tuple | list):
        check_tensor("h", h, ("M", "I"), _dtypes_beside(down), device)
        return h, None, None
    if len(h) != 2:
        raise ValueError(f"h is a tuple of {len(h)}; expected a tensor, or a pair of data and scales")
    check_tensor("h", h[0], ("M", "I"), (torch.uint8, torch.float8_e4m3fn), device)
    return h[0], h[1], "nvfp4" if h[0].dtype == torch.uint8 else "fp8"


def _layouts(
    plan: Plan, width: int, dtype: torch.dtype, format: Any, swizzle: Any, global_scale: Any
) -> tuple[_Layout, _Layout | None]:
    """The shapes and dtypes of h's data and scales."""
    check_flag("swizzle", swizzle)
    if format not in (None, *GROUPS):
        raise ValueError(f"out_format is {format!r}; expected None, {' or '.join(map(repr, GROUPS))}")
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


def _output(name: str, given: Any, layout: _Layout, device: torch.device, inputs: Iterable[Weight | None]) -> Tensor:
    shape, dtype = layout
    if given is None:
        return torch.empty(shape, dtype=dtype, device=device)
    check_tensor(name, given, shape, (dtype,), device)
    _check_no_gradient(**{name: given})
    if not given.is_contiguous():
        raise ValueError(f"{name} has strides {list(given.stride())}; expected a contiguous tensor")
    parts = (part for t in inputs for part in (parts_of(t) if isinstance(t, QuantizedWeight) else (t,)))
    if not given.is_meta and any(part is not None and _overlap(given, part) for part in parts):
        raise ValueError(f"{name} shares memory with another argument; expected memory of its own")
    return given


def _overlap(*tensors: Tensor) -> bool:
    """By address, since an engine carves its buffers out of one workspace."""
    if not all(tensor.numel() for tensor in tensors):
        return False
    spans = [1 + sum((size - 1) * step for size, step in zip(t.shape, t.stride(), strict=True)) for t in tensors]
    ends = (tensor.data_ptr() + span * tensor.itemsize for tensor, span in zip(tensors, spans, strict=True))
    return max(tensor.data_ptr() for tensor in tensors) < min(ends)


def _check_common(plan: Plan, partition: Any, weights: Any, bias_name: str, bias: Any, outputs: int) -> None:
    is_pair = isinstance(partition, tuple) and [type(number) for number in partition] == [int, int]
    if not (is_pair and 0 <= partition[0] < partition[1]):
        raise ValueError(f"partition is {partition!r}; expected a pair of ints (p, n) with 0 <= p < n")
    if weights is not None:
        check_tensor("weights", weights, tuple(plan.row_of.shape), FLOATS, plan.row_of.device)
    if bias is not None:
        check_tensor(bias_name, bias, (plan.experts, outputs), FLOATS, plan.row_of.device)


def _check_no_gradient(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient; expected torch.no_grad(), since stages have no backward")
