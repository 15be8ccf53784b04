"""Run the routed experts alone. This is what `experts_implementation="moefuse"` selects."""

import inspect
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import activations
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, FP8Experts
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, use_experts_implementation

from ...activations import Activation
from ...checks import FLOATS
from ...formats.module import onloaded
from ...functional import fused_experts
from .fp8 import fp8_stack
from .guards import own_forwards, stock_method, unsupported_module, unsupported_weight
from .stack import PackedStack

NAME = "moefuse"
PREVIOUS = "_moefuse_previous"  # on experts that `enable` switched: the implementation that they had

Arguments = dict[str, Any]  # keywords of `fused_experts` or `fused_moe`

_ACT_FNS: dict[Any, tuple[str | None, str | None]] = {  # its name when gated, and when not
    activations.SiLUActivation: ("swiglu", "silu"),
    nn.SiLU: ("swiglu", "silu"),
    activations.GELUActivation: ("geglu", "gelu"),
    activations.GELUTanh: ("geglu_tanh", None),
    activations.NewGELUActivation: ("geglu_tanh", None),
    nn.ReLU: ("reglu", "relu"),
    activations.ReLUSquaredActivation: (None, "relu2"),
}
ACT_FN_FORWARDS = own_forwards(_ACT_FNS)
_PLAIN = {name: Activation(name) for names in _ACT_FNS.values() for name in names if name}


def activation_of(act_fn: Any, *, gated: bool = True, limit: float | None = None) -> Activation | str:
    """Return what `act_fn(gate) * up` computes, or `act_fn(up)` if ungated, or the reason why moefuse cannot."""
    names = _ACT_FNS.get(nn.SiLU if act_fn is F.silu else type(act_fn), (None, None))
    name = names[0 if gated else 1]
    if name is None:
        return f"moefuse has no {'gated' if gated else 'ungated'} {type(act_fn).__name__}"
    if act_fn is not F.silu and (reason := unsupported_module(act_fn, ACT_FN_FORWARDS)):
        return reason
    return _PLAIN[name] if limit is None else Activation(name, limit=limit)


def offset_swiglu(limit: float, alpha: float) -> Activation:
    return Activation("swiglu", limit=limit, alpha=alpha, up_offset=1.0)


# Each `_apply_gate` that Transformers defines. A config's `hidden_act` is no guide: gpt-oss says "silu".
_GATES: dict[str | None, Callable[[Any], Activation | str]] = {
    "_default_apply_gate": lambda m: activation_of(m.act_fn),
    "DeepseekV4Experts._apply_gate": lambda m: activation_of(m.act_fn, limit=m.limit),
    "Glm5NextTextExperts._apply_gate": lambda m: Activation("swiglu", limit=m.swiglu_limit),
    "HYV4Experts._apply_gate": lambda m: Activation("swiglu", limit=m.swiglu_limit),
    "MiniMaxM3VLExperts._apply_gate": lambda m: offset_swiglu(m.swiglu_limit, m.swiglu_alpha),
    "GptOssExperts._apply_gate": lambda m: offset_swiglu(m.limit, m.alpha),
    "OpenAIPrivacyFilterExperts._apply_gate": lambda m: offset_swiglu(m.limit, m.alpha),
}


def _unknown_flags(decorator: Callable[..., Any]) -> tuple[tuple[str, bool], ...]:
    """List the flags that moefuse does not know, with their defaults. Later releases add steps by such flags."""
    known = ("is_concatenated", "is_transposed", "has_bias", "has_gate")  # and not `has_post_expert_norm`, say
    defaults = ((name, parameter.default) for name, parameter in inspect.signature(decorator).parameters.items())
    return tuple((name, default) for name, default in defaults if isinstance(default, bool) and name not in known)


_UNKNOWN_FLAGS = _unknown_flags(use_experts_implementation)


def takes_implementation(module: nn.Module) -> bool:
    """Tell whether `use_experts_implementation` decorates this module's class."""
    return "is_concatenated" in vars(module) and "has_gate" in vars(module)


def unsupported_storage(experts: nn.Module) -> str | None:
    """Say why the way the module stores its weights rules moefuse out for good, if it does."""
    if isinstance(experts, FP8Experts):
        arguments = experts_arguments(experts) if experts.has_gate else "they are FP8 and ungated"
        return arguments if isinstance(arguments, str) else None
    dtypes = sorted({str(weight.dtype) for weight in experts.parameters() if weight.dtype not in FLOATS})
    return f"they are stored as {' and '.join(dtypes)}" if dtypes else None


def experts_arguments(experts: Any) -> Arguments | str:
    """Return the module's live weights and activation, or the reason why moefuse does not match its maths."""
    for flag, default in _UNKNOWN_FLAGS:
        if getattr(experts, flag, default) != default:
            return f"{type(experts).__name__} sets {flag}, which moefuse does not compute"
    gate = stock_method(experts, "_apply_gate")
    if not experts.has_gate:
        activation = activation_of(experts.act_fn, gated=False)
    elif gate in _GATES:
        activation = _GATES[gate](experts)
    elif gate == "FP8Experts._apply_gate":
        return _fp8_arguments(experts)
    else:
        return f"{type(experts).__name__} has an _apply_gate that moefuse does not know"
    if isinstance(activation, str):
        return activation
    gate_up, down = experts.gate_up_proj if experts.has_gate else experts.up_proj, experts.down_proj
    if experts.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    interleaved = gate == "GptOssExperts._apply_gate"
    arguments = {"gate_up": gate_up, "down": down, "activation": activation, "interleaved": interleaved}
    if experts.has_bias:
        arguments["gate_up_bias"] = experts.gate_up_proj_bias if experts.has_gate else experts.up_proj_bias
        arguments["down_bias"] = experts.down_proj_bias
    return arguments


def _fp8_arguments(experts: Any) -> Arguments | str:
    offset = experts.swiglu_alpha is not None
    arguments = {
        "gate_up": fp8_stack(experts, "gate_up_proj", 2),
        "down": fp8_stack(experts, "down_proj", 1),
        "activation": offset_swiglu(experts.swiglu_limit, experts.swiglu_alpha)
        if offset
        else activation_of(experts.act_fn, limit=experts.limit),
    }
    for value in arguments.values():
        if isinstance(value, str):
            return value
    return arguments


def if_usable(arguments: Arguments | str) -> Arguments | str:
    """Pass the arguments on, or return the reason why their expert weights cannot be used as they are."""
    if isinstance(arguments, str):
        return arguments
    return unsupported_weight(arguments["gate_up"]) or unsupported_weight(arguments["down"]) or arguments


def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **adapters: Any
) -> Tensor:
    """Run the experts. Under expert parallelism a remote slot's id is the local count, which is skipped."""
    arguments = if_usable(experts_arguments(experts))
    if isinstance(arguments, str):
        return _previous_forward(experts, arguments)(experts, hidden_states, top_k_index, top_k_weights)
    x = as_dtype_of(hidden_states, arguments["down"])
    arguments["gate_up"], arguments["down"] = onloaded(arguments["gate_up"]), onloaded(arguments["down"])
    return as_dtype_of(fused_experts(x, weights=top_k_weights, ids=top_k_index, **arguments, **adapters), hidden_states)


def as_dtype_of(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor if tensor.dtype == like.dtype else tensor.to(like.dtype)  # an idle `to` costs over a microsecond


def _previous_forward(experts: Any, reason: str) -> Callable[..., Tensor]:
    """Return the forward that `enable` replaced, to fall back on. Asked for by name, moefuse raises instead."""
    if any(isinstance(child, PackedStack) for child in experts.children()):
        raise ValueError(f"only moefuse can run packed experts, and it cannot run {type(experts).__name__}: {reason}")
    previous = getattr(experts, PREVIOUS, NAME)
    if previous == NAME:
        raise ValueError(f"experts_implementation={NAME!r} cannot run {type(experts).__name__}: {reason}")
    if isinstance(experts, FP8Experts):  # Transformers decorates this class again for each layer
        return ALL_FP8_EXPERTS_FUNCTIONS.get_interface(previous, inspect.unwrap(FP8Experts.forward))
    forwards = [vars(cls)["forward"] for cls in type(experts).__mro__ if "forward" in vars(cls)]
    eager = next(forward.__wrapped__ for forward in forwards if hasattr(forward, "__wrapped__"))
    return ALL_EXPERTS_FUNCTIONS.get_interface(previous, eager)
