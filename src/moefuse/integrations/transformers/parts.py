"""Read each part of a fused block as keywords of `fused_moe`, or give the reason why its module has to be called."""

from typing import Any

import torch
from torch import nn

from ...activations import Activation
from .experts import Arguments, device_of, if_usable, takes_implementation, with_cache
from .guards import logit_recorders, restored, tensor_of, unsupported_hooks, unsupported_module, unsupported_weight
from .lora import unwrapped


def experts_part(block: Any) -> Arguments | str:
    known, stock, experts = block.moefuse_known, block.moefuse_stock, block._modules["experts"]
    if known.get(stock) is not stock.forward and not restored(stock, known):
        return f"{stock.__name__} is patched"
    inside = unwrapped(experts) if "base_layer" in experts._modules else (experts, None)
    if isinstance(inside, str):
        return inside
    experts, adapters = inside
    kind = block.moefuse_block
    if adapters and not (kind.dense_scores or takes_implementation(experts)):
        return "they take no experts_implementation, and have an adapter"
    # Whatever reads the experts checks the submodules that it does not call.
    arguments = (
        unsupported_hooks() or unsupported_module(experts, known, deep=False) or if_usable(kind.experts(experts))
    )
    arguments = with_cache(experts, arguments)
    return {**arguments, **adapters} if adapters and not isinstance(arguments, str) else arguments


def router_part(block: Any, experts: Arguments) -> Arguments | str:
    kind, known = block.moefuse_block, block.moefuse_known
    router = block._modules[kind.router]
    if reason := unsupported_module(router, known, len(logit_recorders(router)) if router._forward_hooks else 0):
        return reason
    projection = router if kind.projection is None else router._modules[kind.projection]
    weight = tensor_of(projection, "weight")
    if reason := unsupported_weight(weight, device_of(experts)):
        return reason
    try:
        routing = kind.routing(block, router)
        if isinstance(routing, str):
            return routing
        routing.check_experts(weight.shape[0])
        arguments = {
            "router": weight,
            "router_bias": tensor_of(projection, "bias"),
            "selection_bias": kind.selection_bias(block, router),
            "routing": routing,
        }
        return arguments if kind.amend is None else kind.amend(block, router, arguments)
    except (AttributeError, TypeError, ValueError) as error:  # a later Transformers may rename what a row reads
        return str(error)


def shared_part(block: Any, experts: Arguments) -> Arguments | str:
    """Return the shared expert's keywords, which are none if the block has no shared expert."""
    kind, known, down = block.moefuse_block, block.moefuse_known, experts["down"]
    mlp = block._modules.get(kind.shared) if kind.shared else None
    if mlp is None:
        return {}
    gate = block._modules[kind.shared_gate] if kind.shared_gate else None
    if reason := unsupported_module(mlp, known) or (None if gate is None else unsupported_module(gate, known)):
        return reason
    activation = kind.shared_activation(mlp)
    if isinstance(activation, str):
        return activation
    if kind.shared_is_routed:
        return _shared_stack(mlp, activation, device_of(experts))
    if not _same_activation(activation, experts["activation"]):
        return "its activation is not the routed experts'"
    linears = [mlp._modules.get(name) for name in ("gate_up_proj", "gate_proj", "up_proj", "down_proj")]
    weights = []
    for linear in (*linears, gate):
        if linear is not None:
            if type(linear) is not nn.Linear or tensor_of(linear, "bias") is not None:
                return "it has biases, or a projection that is not a Linear"
            weights.append(tensor_of(linear, "weight"))
            if reason := unsupported_weight(weights[-1], device_of(experts)):
                return reason
    shared_gate = None if gate is None else weights.pop()[0]
    *halves, shared_down = weights
    if shared_down.dtype != down.dtype or shared_down.shape[1] == 0:
        return "it is empty, or its dtype is not the routed experts'"
    gate_up = halves[0] if len(halves) == 1 else tuple(halves)
    return {"shared_gate_up": gate_up, "shared_down": shared_down, "shared_gate": shared_gate}


def _shared_stack(mlp: nn.Module, activation: Activation, device: torch.device) -> Arguments | str:
    """Return keywords of `fused_experts` instead, for shared experts that are stacked as the routed ones are."""
    gate, up, down = (tensor_of(mlp, name) for name in ("gate_proj", "up_proj", "down_proj"))
    for weight in (gate, up, down):
        if reason := unsupported_weight(weight, device):
            return reason
    return {"gate_up": (gate, up), "down": down, "activation": activation}


def _same_activation(a: Activation, b: Any) -> bool:
    """Return `a == b`, which `torch.compile` cannot trace once it has made the floats symbolic."""
    if a is b or not isinstance(b, Activation):
        return a is b
    same_limit = a.limit == b.limit and a.limit_after == b.limit_after
    same_caps = a.gate_softcap == b.gate_softcap and a.up_softcap == b.up_softcap
    return a.name == b.name and same_limit and same_caps and a.alpha == b.alpha and a.up_offset == b.up_offset
