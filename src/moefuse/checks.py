"""Refuses what cannot be computed, before any kernel runs."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .activations import Activation
from .formats.activation import ACTIVATION_FORMATS, activation_format
from .formats.base import FORMATS
from .formats.scaled import has_two_global_scales
from .formats.slicing import kind_of
from .formats.weight import QuantizedWeight, Weight, checked_group_size
from .problem import LoRA, Problem, RouterProblem, present
from .routing import MAX_EXPERTS, MAX_TOP_K, Routing
from .tensors import check_dense, either
from .torch_compat import in_forward_ad

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.int32, torch.int64)
MAX_WIDTH = 2**20  # This bounds a hidden size or an expert's width,
MAX_STACK = 2**40  # and this the weights of one stack.


def check_tensor(
    name: str, tensor: Any, shape: tuple[int | str, ...], dtypes: tuple[torch.dtype, ...], device: torch.device | None
) -> None:
    """Check a tensor's type, dtype, shape and device. A string in `shape` names a size that is free."""
    check_dense(name, tensor, dtypes)
    if in_forward_ad() and forward_ad.unpack_dual(tensor).tangent is not None:
        raise ValueError(f"{name} has a forward-mode tangent; expected none, since only backward is implemented")
    actual = tensor.shape
    if actual != shape and not _fits(actual, shape):
        raise ValueError(f"{name} has shape {list(actual)}; expected [{', '.join(str(size) for size in shape)}]")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; expected {device}, like the other tensors")


def check_weight(
    name: str, weight: Any, shape: tuple[int | str, ...], dtypes: tuple[torch.dtype, ...], device: torch.device | None
) -> None:
    """Check a matrix that may be quantized, as `check_tensor` does."""
    if not isinstance(weight, QuantizedWeight):
        return check_tensor(name, weight, shape, dtypes, device)
    checked_group_size(weight, weight.group_size)  # Its tensors can be replaced after it is made.
    if not _fits(weight.shape, shape):
        expected = ", ".join(str(size) for size in shape)
        raise ValueError(f"{name} has shape {list(weight.shape)} once unpacked; expected [{expected}]")
    if device is not None and weight.device != device:
        raise ValueError(f"{name} is on {weight.device}; expected {device}, like the other tensors")


def _fits(actual: tuple[int, ...], shape: tuple[int | str, ...]) -> bool:
    if len(actual) != len(shape):
        return False
    for size, wanted in zip(actual, shape):  # noqa: B905, SIM110 (on every call's path: all() is twice as slow)
        if not isinstance(wanted, str) and size != wanted:
            return False
    return True


def check_routing(routing: Routing, experts: int, selection_bias: Tensor | None, device: torch.device) -> None:
    if not isinstance(routing, Routing):
        raise TypeError(f"routing is a {type(routing).__name__}; expected a Routing")
    routing.check_experts(experts)
    if selection_bias is not None:
        check_tensor("selection_bias", selection_bias, (experts,), FLOATS, device)


def check_problem(problem: Problem) -> None:
    p = problem
    check_weight("down", p.down, ("E", "H", "I"), FLOATS, None)
    (experts, hidden, width), device = p.down.shape, p.down.device
    if isinstance(p.down, QuantizedWeight):
        check_tensor("x", p.x, ("T", hidden), FLOATS, device)
    like_down = (p.x.dtype if isinstance(p.down, QuantizedWeight) else p.down.dtype,)
    if not 1 <= experts <= MAX_EXPERTS or hidden == 0 or width == 0:
        raise ValueError(f"down has shape {list(p.down.shape)}; expected 1 to {MAX_EXPERTS} experts, none empty")
    preact = 2 * width if p.activation.gated else width
    _check_first_matrix("gate_up", p.gate_up, p.up, p.activation, (experts, width, hidden), like_down, device)
    if p.up is not None and p.interleaved:
        raise ValueError("gate_up is a pair; expected one tensor, since it is interleaved")
    check_tensor("x", p.x, ("T", hidden), like_down, device)
    if p.gate_up_bias is not None:
        check_tensor("gate_up_bias", p.gate_up_bias, (experts, preact), FLOATS, device)
    if p.down_bias is not None:
        check_tensor("down_bias", p.down_bias, (experts, hidden), FLOATS, device)
    if p.routing is None:
        _check_choice(p, device)
    else:
        check_router(p, experts)
    check_shared(p, like_down)
    if p.adapted:
        _check_adapters(p, device)
    if p.quantized:
        _check_global_scales(p)
    check_precision(p.options.precision, "gate_up", p.gate_up)
    check_precision(p.options.precision, "down", p.down)
    if p.options.precision in ACTIVATION_FORMATS and p.activation_formats[0] is None:
        held = " and ".join(weight.format for weight in p.quantized[:2])
        raise ValueError(
            f"the experts are {held}; expected formats that take the same {p.options.precision} activations"
        )
    check_pairs("x", p.x.shape[0], p.top_k)
    check_flag("interleaved", p.interleaved)
    check_flag("weight_on_input", p.weight_on_input)


def check_router(p: Problem | RouterProblem, experts: int) -> None:
    """Check the router's arguments, given that x is `[T, H]`."""
    (tokens, hidden), device = p.x.shape, p.x.device
    check_tensor("router", p.router, (experts, hidden), FLOATS, device)
    check_routing(present(p.routing), experts, p.selection_bias, device)
    if p.router_bias is not None:
        check_tensor("router_bias", p.router_bias, (experts,), FLOATS, device)
    if p.replayed_ids is not None:
        check_tensor("ids", p.replayed_ids, (tokens, present(p.routing).top_k), INTEGERS, device)


def _check_first_matrix(
    name: str, gate_up: Any, up: Any, activation: Activation, half: tuple[int, ...], *rest: Any
) -> None:
    """Check an expert's gate and up rows, whole or as a pair. `half` is the shape of either."""
    if up is None:
        check_weight(name, gate_up, (*half[:-2], half[-2] * (2 if activation.gated else 1), half[-1]), *rest)
    elif not activation.gated:
        raise ValueError(f"{name} is a pair; expected one tensor, since {activation.name} is ungated")
    else:
        check_weight(f"{name}'s gate half", gate_up, half, *rest)
        check_weight(f"{name}'s up half", up, half, *rest)
        if kind_of(gate_up) != kind_of(up):
            raise ValueError(
                f"{name}'s gate half is {kind_of(gate_up)}, and its up half {kind_of(up)}; expected one kind"
            )


def check_lora_types(p: Problem) -> None:
    for name, lora in (("gate_up_lora", p.gate_up_lora), ("down_lora", p.down_lora)):
        if lora is not None and not isinstance(lora, LoRA):
            raise TypeError(f"{name} is a {type(lora).__name__}; expected a LoRA or None")


def _check_adapters(p: Problem, device: torch.device) -> None:
    check_lora_types(p)
    for name, lora, weight in (("gate_up_lora", p.gate_up_lora, p.gate_up), ("down_lora", p.down_lora, p.down)):
        if lora is None:
            continue
        experts, rows, columns = weight.shape
        rows *= 2 if name == "gate_up_lora" and p.up is not None else 1
        check_tensor(f"{name}.a", lora.a, (experts, "r", columns), FLOATS, device)
        if lora.a.shape[1] == 0:
            raise ValueError(f"{name}.a has rank 0; expected None where there is no adapter")
        check_tensor(f"{name}.b", lora.b, (experts, rows, lora.a.shape[1]), FLOATS, device)
        if not isinstance(lora.scale, int | float):
            raise TypeError(f"{name}.scale is {lora.scale!r}; expected a float")
        if not abs(lora.scale) < math.inf:
            raise ValueError(f"{name}.scale is {lora.scale}; expected a finite number")
    if p.options.precision in ACTIVATION_FORMATS:
        raise ValueError(f"precision is {p.options.precision!r}; expected 'auto' or 'a16' with an adapter")


def checked_device(device: Any) -> torch.device:
    """Return the device with its index. None is the CPU."""
    try:
        return torch.empty(0, device="cpu" if device is None else device).device
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"device is {device!r}; expected one device of this machine. {reason}") from error


def check_flag(name: str, flag: Any) -> None:
    if flag not in (False, True):
        raise TypeError(f"{name} is {flag!r}; expected True or False")


def check_precision(precision: str, name: str, weight: Weight) -> None:
    if precision in ACTIVATION_FORMATS and activation_format(precision, weight) is None:
        held = weight.format if isinstance(weight, QuantizedWeight) else weight.dtype
        offered = set(ACTIVATION_FORMATS[precision])
        fitting = [format for format, spec in FORMATS.items() if offered.intersection(spec.activation_formats)]
        raise ValueError(f"{name} is {held}; expected {either(fitting)}, for precision={precision!r}")


def check_out(out: Tensor | None, x: Tensor) -> None:
    if out is not None:
        check_tensor("out", out, tuple(x.shape), (x.dtype,), x.device)
        if any(stride == 0 and size > 1 for size, stride in zip(out.shape, out.stride(), strict=True)):
            raise ValueError(f"out has strides {list(out.stride())}; expected memory of its own for each element")


def check_pairs(name: str, tokens: int, top_k: int) -> None:
    if not torch.compiler.is_compiling() and tokens * top_k >= 2**31:
        raise ValueError(f"{name} has {tokens} tokens with {top_k} experts each; expected fewer than 2^31 pairs")


def _check_global_scales(p: Problem) -> None:
    gated = p.activation.gated
    matrices = (
        ("gate_up", p.gate_up, gated and not p.interleaved and p.up is None),
        ("gate_up", p.up, False),
        ("down", p.down, False),
        ("shared_gate_up", p.shared_gate_up, gated and p.shared_up is None),
        ("shared_gate_up", p.shared_up, False),
        ("shared_down", p.shared_down, False),
    )
    for name, weight, in_halves in matrices:
        check_global_scales(name, weight, in_halves)


def check_global_scales(name: str, weight: Weight | None, in_halves: bool) -> None:
    if isinstance(weight, QuantizedWeight) and has_two_global_scales(weight) and not in_halves:
        raise ValueError(f"{name} has two global scales; expected one, since it is not gate rows, then up rows")


def _check_choice(p: Problem, device: torch.device) -> None:
    check_tensor("ids", p.ids, (p.x.shape[0], "k"), INTEGERS, device)
    if not 1 <= p.top_k <= MAX_TOP_K:
        raise ValueError(f"ids has {p.top_k} columns; expected 1 to {MAX_TOP_K}")
    check_tensor("weights", p.weights, (p.x.shape[0], p.top_k), FLOATS, device)
    check_expert_map(p.expert_map, device)


def check_expert_map(expert_map: Tensor | None, device: torch.device) -> None:
    if expert_map is not None:
        check_tensor("expert_map", expert_map, ("global experts",), INTEGERS, device)
        if expert_map.shape[0] == 0:
            raise ValueError("expert_map is empty; expected an entry for each global expert")


def check_shared(p: Problem, dtypes: tuple[torch.dtype, ...]) -> None:
    hidden, device = p.x.shape[1], p.x.device
    if p.shared_gate_up is None and p.shared_down is None:
        if p.shared_gate is not None:
            raise ValueError("shared_gate came without a shared expert; expected shared_gate_up and shared_down too")
        return
    check_weight("shared_down", p.shared_down, (hidden, "Is"), dtypes, device)
    shape = (p.shared_width, hidden)
    if shape[0] == 0:
        raise ValueError("shared_down has no columns; expected None where there is no shared expert")
    _check_first_matrix("shared_gate_up", p.shared_gate_up, p.shared_up, p.activation, shape, dtypes, device)
    if p.shared_gate is not None:
        check_tensor("shared_gate", p.shared_gate, (hidden,), FLOATS, device)
