"""Run the routed experts alone. This is what `experts_implementation="moefuse"` selects."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, FP8Experts
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, use_experts_implementation

from ...checks import FLOATS
from ...formats.module import onloaded
from ...functional import fused_experts
from .fp8 import fp8_stack
from .gates import gate_of
from .guards import unsupported_weight
from .stack import PackedPair, PackedStack

NAME = "moefuse"
PREVIOUS = "_moefuse_previous"  # on experts that `enable` switched: the implementation that they had
DIFFERS = "_moefuse_differs"  # on experts that failed their probe: the reason

Arguments = dict[str, Any]  # keywords of `fused_experts` or `fused_moe`


def _unknown_flags(decorator: Callable[..., Any]) -> tuple[tuple[str, bool], ...]:
    """List the flags that moefuse does not know, with their defaults. Later releases add steps by such flags."""
    known = ("is_concatenated", "is_transposed", "has_bias", "has_gate", "has_post_expert_norm")
    defaults = ((name, parameter.default) for name, parameter in inspect.signature(decorator).parameters.items())
    return tuple((name, default) for name, default in defaults if isinstance(default, bool) and name not in known)


_UNKNOWN_FLAGS = _unknown_flags(use_experts_implementation)


def takes_implementation(module: nn.Module) -> bool:
    """Tell whether `use_experts_implementation` decorates this module's class."""
    return "is_concatenated" in vars(module) and "has_gate" in vars(module)


def unsupported_storage(experts: nn.Module) -> str | None:
    """Say why the way the module stores its weights rules moefuse out for good, if it does."""
    if isinstance(experts, FP8Experts):
        arguments = experts_arguments(experts)
        return arguments if isinstance(arguments, str) else None
    dtypes = sorted({str(weight.dtype) for weight in experts.parameters() if weight.dtype not in FLOATS})
    return f"they are stored as {' and '.join(dtypes)}" if dtypes else None


def experts_arguments(experts: Any) -> Arguments | str:
    """Return the module's live weights and activation, or the reason why moefuse does not match its maths."""
    for flag, default in _UNKNOWN_FLAGS:
        if getattr(experts, flag, default) != default:
            return f"{type(experts).__name__} sets {flag}, which moefuse does not compute"
    if DIFFERS in vars(experts):
        return vars(experts)[DIFFERS]
    activation, interleaved = gate_of(experts)
    arguments: Arguments = {"activation": activation, "interleaved": interleaved}
    if vars(experts).get("has_post_expert_norm"):
        arguments["expert_norm"] = partial(_expert_norm, experts)
    if isinstance(experts, FP8Experts):
        if not experts.has_gate:
            return "they are FP8 and ungated"
        stacks = {"gate_up": fp8_stack(experts, "gate_up_proj", 2), "down": fp8_stack(experts, "down_proj", 1)}
        for stack in stacks.values():
            if isinstance(stack, str):
                return stack
        return {**arguments, **stacks}
    gate_up, down = experts.gate_up_proj if experts.has_gate else experts.up_proj, experts.down_proj
    arguments["gate_up"], arguments["down"] = (gate_up.mT, down.mT) if experts.is_transposed else (gate_up, down)
    if experts.has_bias:
        arguments["gate_up_bias"] = experts.gate_up_proj_bias if experts.has_gate else experts.up_proj_bias
        arguments["down_bias"] = experts.down_proj_bias
    return arguments


def _expert_norm(experts: Any, outputs: Tensor, ids: Tensor) -> Tensor:
    return experts._apply_post_expert_norm(outputs.flatten(0, 1), ids.flatten().long()).unflatten(0, ids.shape)


def with_cache(experts: nn.Module, arguments: Arguments | str) -> Arguments | str:
    """Add what runs the module's experts, if they are offloaded."""
    offloaded = vars(experts).get("offloaded")
    return arguments if offloaded is None or isinstance(arguments, str) else {**arguments, "offloaded": offloaded}


def device_of(arguments: Arguments) -> torch.device:
    """Return where the experts run, which is not where they are held if they are offloaded."""
    return arguments["offloaded" if "offloaded" in arguments else "down"].device


def if_usable(arguments: Arguments | str) -> Arguments | str:
    """Pass the arguments on, or return the reason why their expert weights cannot be used as they are."""
    if isinstance(arguments, str):
        return arguments
    if isinstance(pair := arguments["gate_up"], PackedPair):
        arguments = {**arguments, "gate_up": pair.halves, "interleaved": False}
    first = arguments["gate_up"]
    reason = unsupported_weight(first[0] if type(first) is tuple else first)
    return reason or unsupported_weight(arguments["down"]) or arguments


def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **adapters: Any
) -> Tensor:
    """Run the experts. Under expert parallelism a remote slot's id is the local count, which is skipped."""
    arguments = with_cache(experts, if_usable(experts_arguments(experts)))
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
