"""Offers the routed experts as three stages, for engines that schedule the work themselves. They have no gradients.

Shapes: T tokens, H hidden size, I expert width, E experts, k experts per token, M sorted rows.
"""

from typing import Any

import torch
from torch import Tensor

from ..activations import Activation, as_activation
from ..backends.stages import ALIGNMENT, INVARIANT_ROWS, Down, Partition, Plan, Up, token_tile
from ..checks import (
    FLOATS,
    INTEGERS,
    check_expert_map,
    check_flag,
    check_global_scales,
    check_precision,
    check_tensor,
    check_weight,
)
from ..formats.activation import Rows
from ..formats.weight import Weight
from ..ops.stages import run_plan, run_stage
from ..routing import MAX_EXPERTS, MAX_TOP_K
from ..settings import current_options
from ..tensors import either
from .arguments import check_common, check_no_gradient, device_of, dtypes_beside, layouts_of_h, output, parts_of_h

__all__ = ["gather_gemm_activation", "gemm_finalize", "plan"]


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
    if not torch.compiler.is_compiling() and tokens * top_k + ALIGNMENT * experts >= 2**31:
        raise ValueError(f"ids has {tokens} tokens with {top_k} experts each; expected fewer than 2^31 padded rows")
    check_expert_map(expert_map, ids.device)
    spread = experts if expert_map is None else expert_map.shape[0]
    # Any height of tile is right. A compiled graph serves every T, so it takes the middle one.
    height = INVARIANT_ROWS if torch.compiler.is_compiling() else token_tile(tokens, top_k, spread)
    new = Plan.empty(ids, experts, spread, height, ALIGNMENT)
    run_plan(ids.contiguous(), _contiguous(expert_map), current_options().backend, *new)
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
    """Compute `h[plan.row_of[t, j]] = activation(gate_up[e] · x[t] + gate_up_bias[e])`. Other rows are unspecified.

    `h` is `[M, I]` in x's dtype, or a pair of data and scales if `out_format` is "nvfp4" or "fp8".
    `partition=(p, n)` writes only part p of n of the columns. `weights` `[T, k]` multiply the experts' inputs.
    """
    activation, device, options = as_activation(activation), device_of(plan), current_options()
    check_weight("gate_up", gate_up, (plan.experts, "N", "H"), FLOATS, device)
    (_, preact, hidden), halves = gate_up.shape, 2 if activation.gated else 1
    if preact % halves or not preact or not hidden:
        expected = "an even number of rows, since it is gated, and none" if activation.gated else "none"
        raise ValueError(f"gate_up has shape {list(gate_up.shape)}; expected {expected} of its sizes 0")
    check_tensor("x", x, (plan.row_of.shape[0], hidden), dtypes_beside(gate_up), device)
    check_global_scales("gate_up", gate_up, activation.gated and not interleaved)
    check_precision(options.precision, "gate_up", gate_up)
    check_flag("interleaved", interleaved)
    check_common(plan, partition, weights, "gate_up_bias", gate_up_bias, preact)
    check_no_gradient(x=x, weights=weights)

    data, scale = layouts_of_h(plan, preact // halves, x.dtype, out_format, swizzle, global_scale)
    if scale is None and out_scale is not None:
        raise ValueError("out_scale was given; expected None, since there is no out_format")
    inputs = (x, gate_up, gate_up_bias, weights, global_scale)
    out = output("out", out, data, device, inputs)
    out_scale = None if scale is None else output("out_scale", out_scale, scale, device, (*inputs, out))
    h = Rows(out, out_scale, out_format, global_scale, swizzle)
    bias, weights = _contiguous(gate_up_bias), _contiguous(weights)
    up = Up(x.contiguous(), gate_up, bias, weights, plan, h, activation, interleaved, (partition,), options)
    run_stage(up)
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
    """Return `y[t] = Σ_j weights[t, j] · (down[e] · h[plan.row_of[t, j]] + down_bias[e])`, as `[T, H]`.

    `swizzle` and `global_scale` are those that `h` was made with. `partition=(p, n)` writes only part p of n of the
    columns. `dtype` is y's: by default that of a plain `h`, a dense `down` or `out`, or else bfloat16.
    """
    device, options = device_of(plan), current_options()
    check_weight("down", down, (plan.experts, "H", "I"), FLOATS, device)
    if 0 in down.shape:
        raise ValueError(f"down has shape {list(down.shape)}; expected none of its sizes 0")
    check_global_scales("down", down, False)
    check_precision(options.precision, "down", down)
    check_common(plan, partition, weights, "down_bias", down_bias, down.shape[1])

    data, scale, format = parts_of_h(h, down, device)
    check_no_gradient(h=data, weights=weights)
    fixed = [t.dtype for t in (data, down) if isinstance(t, Tensor) and t.dtype in FLOATS][:1]
    dtype = dtype or (fixed[0] if fixed else out.dtype if isinstance(out, Tensor) else torch.bfloat16)
    if dtype not in (fixed or FLOATS):
        raise TypeError(f"the output's dtype is {dtype}; expected {either(fixed or FLOATS)}")
    layouts = layouts_of_h(plan, down.shape[2], dtype, format, swizzle, global_scale)
    for name, part, layout in zip(("h", "h's scale"), (data, scale), layouts, strict=True):
        if layout is not None:
            check_tensor(name, part, layout[0], (layout[1],), device)
    inputs = (data, scale, down, down_bias, weights, global_scale)
    out = output("out", out, ((plan.row_of.shape[0], down.shape[1]), dtype), device, inputs)
    rows = Rows(data.contiguous(), _contiguous(scale), format, global_scale, swizzle)
    run_stage(Down(rows, down, _contiguous(down_bias), _contiguous(weights), plan, out, (partition,), options))
    return out


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
