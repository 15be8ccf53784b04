"""Run a recognized block as one call of `fused_moe`, or as much of it as can be fused at that moment.

A fused block's class becomes a subclass of the same name. Unlike a forward set on the instance, that survives
copying and replication, and makes no reference cycle that would keep the weights alive.
"""

import sys
from functools import cache
from types import MethodType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import FP8Experts
from transformers.utils.output_capturing import _active_collector

from ...activations import Activation
from ...functional import fused_experts, fused_moe
from ...routing import MAX_TOP_K
from .blocks import SCORINGS, Block, block_kind
from .experts import ACT_FN_FORWARDS, Arguments, as_dtype_of, if_usable
from .guards import (
    Forwards,
    logit_recorders,
    own_forwards,
    restored,
    tensor_of,
    unsupported_hooks,
    unsupported_module,
    unsupported_weight,
)
from .lora import unwrapped


class FusedBlock(nn.Module):
    moefuse_stock: ClassVar[Any]
    moefuse_block: ClassVar[Block]
    moefuse_known: ClassVar[Forwards]
    moefuse_on: bool  # a wrapper such as FSDP may subclass this class again, and then `unfuse` cannot remove it

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        experts = experts_part(self) if self.moefuse_on and args else "disabled"
        if not isinstance(experts, str) and args[0].device == experts["down"].device:
            router = router_part(self, experts)
            if not isinstance(router, str):
                return _fused(self, args[0], experts, router)
            if self.moefuse_block.dense_scores:
                return _from_dense_scores(self, args[0], experts)
        return self.moefuse_stock.forward(self, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self.moefuse_stock,), self.__getstate__()


def fuse(block: nn.Module) -> None:
    """Switch a block to its fused class. A block that is not recognized stays as it is."""
    cls: Any = type(block)
    if not isinstance(block, FusedBlock):
        if block_kind(cls) is None or own_forwards([cls])[cls] is None:
            return
        _change_class(block, _fused_class(cls))
    vars(block)["moefuse_on"] = True


def unfuse(block: FusedBlock) -> None:
    if type(block) is _fused_class(block.moefuse_stock):
        _change_class(block, block.moefuse_stock)
        del block.moefuse_on
    else:
        block.moefuse_on = False


@cache
def _fused_class(stock: Any) -> type[FusedBlock]:
    members = vars(sys.modules[stock.__module__]).values()
    parts = [cls for cls in members if isinstance(cls, type) and issubclass(cls, nn.Module)]
    parts = [cls for cls in parts if cls.__module__ == stock.__module__]
    known = ACT_FN_FORWARDS | own_forwards([*parts, *SCORINGS, nn.Linear, nn.Identity])
    known[FP8Experts] = None  # Transformers wraps its forward again for each layer, so it is checked on each call
    fields = {"moefuse_stock": stock, "moefuse_block": block_kind(stock), "moefuse_known": known, "moefuse_on": False}
    return type(stock.__name__, (FusedBlock, stock), fields)


def _blank(stock: Any) -> FusedBlock:
    return object.__new__(_fused_class(stock))


def _change_class(block: nn.Module, cls: type[nn.Module]) -> None:
    """Change the block's class, and the bound forward that Accelerate's hooks keep on the instance."""
    for name in ("forward", "_old_forward"):
        if getattr(vars(block).get(name), "__func__", None) is type(block).forward:
            vars(block)[name] = MethodType(cls.forward, block)
    block.__class__ = cls


# Each part of a block as keywords of `fused_moe`, or the reason why its module has to be called.


def experts_part(block: Any) -> Arguments | str:
    known, stock, experts = block.moefuse_known, block.moefuse_stock, block._modules["experts"]
    if known.get(stock) is not stock.forward and not restored(stock, known):
        return f"{stock.__name__} is patched"
    inside = unwrapped(experts) if "base_layer" in experts._modules else (experts, None)
    if isinstance(inside, str):
        return inside
    experts, adapters = inside
    arguments = (
        unsupported_hooks() or unsupported_module(experts, known) or if_usable(block.moefuse_block.experts(experts))
    )
    return {**arguments, **adapters} if adapters and not isinstance(arguments, str) else arguments


def router_part(block: Any, experts: Arguments) -> Arguments | str:
    kind, known, down = block.moefuse_block, block.moefuse_known, experts["down"]
    router = block._modules[kind.router]
    if reason := unsupported_module(router, known, len(logit_recorders(router)) if router._forward_hooks else 0):
        return reason
    for name in kind.identities:
        if type(block._modules[name]) is not nn.Identity or unsupported_module(block._modules[name], known):
            return f"{name} stands between the router and the experts"
    try:
        routing = kind.routing(block, router)
        if isinstance(routing, str):
            return routing
        routing.check_experts(down.shape[0])
    except (AttributeError, TypeError, ValueError) as error:  # a later Transformers may rename what a row reads
        return str(error)
    projection = router if kind.projection is None else router._modules[kind.projection]
    weight, bias = tensor_of(projection, "weight"), tensor_of(projection, "bias")
    return unsupported_weight(weight, down.device) or {
        "router": weight,
        "router_bias": bias,
        "selection_bias": kind.selection_bias(block, router),
        "routing": routing,
    }


def shared_part(block: Any, experts: Arguments) -> Arguments | str:
    """Return the shared expert's keywords, which are none if the block has no shared expert."""
    kind, known, down = block.moefuse_block, block.moefuse_known, experts["down"]
    mlp = block._modules.get(kind.shared) if kind.shared else None
    if mlp is None:
        return {}
    gate = block._modules[kind.shared_gate] if kind.shared_gate else None
    if reason := unsupported_module(mlp, known) or (None if gate is None else unsupported_module(gate, known)):
        return reason
    if not _same_activation(kind.shared_activation(mlp), experts["activation"]):
        return "its activation is not the routed experts'"
    linears = [mlp._modules.get(name) for name in ("gate_up_proj", "gate_proj", "up_proj", "down_proj")]
    weights = []
    for linear in (*linears, gate):
        if linear is not None:
            if type(linear) is not nn.Linear or tensor_of(linear, "bias") is not None:
                return "it has biases, or a projection that is not a Linear"
            weights.append(tensor_of(linear, "weight"))
            if reason := unsupported_weight(weights[-1], down.device):
                return reason
    shared_gate = None if gate is None else weights.pop()[0]
    *halves, shared_down = weights
    if shared_down.dtype != down.dtype or shared_down.shape[1] == 0:
        return "it is empty, or its dtype is not the routed experts'"
    gate_up = halves[0] if len(halves) == 1 else tuple(halves)
    return {"shared_gate_up": gate_up, "shared_down": shared_down, "shared_gate": shared_gate}


def _same_activation(a: Activation | str, b: Activation) -> bool:
    """Return `a == b`, which `torch.compile` cannot trace once it has made the floats symbolic."""
    if a is b or isinstance(a, str):
        return a is b
    return a.name == b.name and a.limit == b.limit and a.alpha == b.alpha and a.up_offset == b.up_offset


def _fused(block: Any, hidden_states: Tensor, experts: Arguments, router: Arguments) -> Any:
    kind, shared = block.moefuse_block, shared_part(block, experts)
    module = block._modules[kind.router]
    # Recording changes no tensor that autograd saves, so a checkpoint's recomputation may go without it.
    recorders = logit_recorders(module) if module._forward_hooks and _recording_logits() else []
    keep_routing = bool(recorders) or kind.also_returns is not None
    parts = {**experts, **router} if isinstance(shared, str) else {**experts, **router, **shared}
    result: Any = fused_moe(
        as_dtype_of(hidden_states, experts["down"]), return_routing=keep_routing, counts=False, **parts
    )
    y, extra = result, None
    if keep_routing:
        y, (logits, weights, _, _) = result
        for record in recorders:
            record(module, (hidden_states,), logits if kind.float_logits else as_dtype_of(logits, y))
        if kind.also_returns is not None:
            extra = as_dtype_of(logits if kind.also_returns == "logits" else weights, y)
    y = as_dtype_of(y, hidden_states)
    y = kind.finish(block, y + _called_shared(block, hidden_states) if isinstance(shared, str) else y)
    return y if extra is None else (y, extra)


def _recording_logits() -> bool:
    collected = _active_collector.get()
    return collected is not None and "router_logits" in collected


def _called_shared(block: Any, x: Tensor) -> Tensor:
    kind = block.moefuse_block
    rows = x.reshape(-1, x.shape[-1]) if kind.shared_takes_rows else x  # its hooks see the shape that they always did
    y = block._modules[kind.shared](rows)
    return (block._modules[kind.shared_gate](rows).sigmoid() * y if kind.shared_gate else y).reshape(x.shape)


def _from_dense_scores(block: Any, hidden_states: Tensor, experts: Arguments) -> tuple[Tensor, Tensor]:
    """Run Llama 4 behind a router that must be called. A hook may pick more than top-k: any nonzero score counts."""
    x = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(x)
    ids = scores.abs().topk(min(scores.shape[1], MAX_TOP_K)).indices
    weights = scores.gather(1, ids)
    y = fused_experts(
        as_dtype_of(x, experts["down"]), weights=weights, ids=torch.where(weights != 0, ids, -1), **experts
    )
    return block.shared_expert(x) + y, logits
