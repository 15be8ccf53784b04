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

from ...functional import fused_experts, fused_moe, route_tokens
from ...problem import Routed
from ...routing import MAX_TOP_K
from .blocks import SCORINGS, Block, block_kind
from .experts import Arguments, as_dtype_of, device_of
from .gates import ACT_FN_FORWARDS
from .guards import Forwards, logit_recorders, own_forwards
from .parts import experts_part, router_part, shared_part
from .probe import Match

_ELSEWHERE = "its input is on another device than its experts"


class FusedBlock(nn.Module):
    moefuse_stock: ClassVar[Any]
    moefuse_block: ClassVar[Block]
    moefuse_known: ClassVar[Forwards]
    moefuse_match: ClassVar[Match | None]  # what the probe found, if the block has no row in the table
    moefuse_on: bool  # a wrapper such as FSDP may subclass this class again, and then `unfuse` cannot remove it
    moefuse_tape: Any = None  # it is set while the routing is recorded or replayed

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        experts = experts_part(self) if self.moefuse_on and args else "it is disabled, or was called by keyword"
        router: Arguments | str = experts
        if not isinstance(experts, str):
            router = router_part(self, experts) if args[0].device == device_of(experts) else _ELSEWHERE
            if not isinstance(router, str):
                fixed = self.moefuse_block.ids
                return _fused(self, args[0], experts, router, None if fixed is None else fixed(self, *args, **kwargs))
            if self.moefuse_block.dense_scores and router is not _ELSEWHERE and self.moefuse_tape is None:
                return _from_dense_scores(self, args[0], experts)
        if self.moefuse_tape is not None:
            self.moefuse_tape.refuse(router)
        return self.moefuse_stock.forward(self, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self.moefuse_stock, self.moefuse_match), self.__getstate__()


def fuse(block: nn.Module, match: Match | None = None) -> None:
    """Switch a block to its fused class. A block that has neither a row nor a match stays as it is."""
    cls: Any = type(block)
    if not isinstance(block, FusedBlock):
        if (match or block_kind(cls)) is None or own_forwards([cls])[cls] is None:
            return
        _change_class(block, _fused_class(cls, match))
    vars(block)["moefuse_on"] = True


def unfuse(block: FusedBlock) -> None:
    if type(block) is _fused_class(block.moefuse_stock, block.moefuse_match):
        _change_class(block, block.moefuse_stock)
        del block.moefuse_on
    else:
        block.moefuse_on = False


def _new_fused_class(stock: Any, match: Any) -> type[FusedBlock]:
    members = vars(sys.modules[stock.__module__]).values()
    parts = [cls for cls in members if isinstance(cls, type) and issubclass(cls, nn.Module)]
    parts = [cls for cls in parts if cls.__module__ == stock.__module__] if match is None else [stock, *match.classes]
    known = ACT_FN_FORWARDS | own_forwards([*parts, *SCORINGS, nn.Linear, nn.Identity])
    known[FP8Experts] = None  # Transformers wraps its forward again for each layer, so it is checked on each call
    kind = block_kind(stock) if match is None else match.block()
    fields = {"moefuse_stock": stock, "moefuse_block": kind, "moefuse_known": known, "moefuse_match": match}
    fields["moefuse_on"] = False
    return type(stock.__name__, (FusedBlock, stock), fields)


_fused_class: Any = cache(_new_fused_class)  # mypy does not see that a `Match` is hashable.


def _blank(stock: Any, match: Match | None = None) -> FusedBlock:
    return object.__new__(_fused_class(stock, match))


def _change_class(block: nn.Module, cls: type[nn.Module]) -> None:
    """Change the block's class, and the bound forward that Accelerate's hooks keep on the instance."""
    for name in ("forward", "_old_forward"):
        if getattr(vars(block).get(name), "__func__", None) is type(block).forward:
            vars(block)[name] = MethodType(cls.forward, block)
    block.__class__ = cls


def _fused(block: Any, hidden_states: Tensor, experts: Arguments, router: Arguments, ids: Tensor | None) -> Any:
    kind, tape, shared = block.moefuse_block, block.moefuse_tape, shared_part(block, experts)
    module = block._modules[kind.router]
    # Recording changes no tensor that autograd saves, so a checkpoint's recomputation may go without it.
    recorders = logit_recorders(module) if module._forward_hooks and _recording_logits() else []
    x = as_dtype_of(hidden_states, experts["down"])
    x = x.reshape(-1, block.hidden_dim) if kind.flat else x
    if tape is not None:
        top_k = router["routing"].top_k - (module.n_shared_experts if kind.shared_is_routed else 0)
        replayed = tape.ids(hidden_states, top_k, lambda: (_live_ids(x, router) if ids is None else ids)[:, -top_k:])
        ids = ids if replayed is None else replayed
    keep_routing = bool(recorders) or kind.also_returns is not None or (tape is not None and tape.records)
    routed: Any
    if kind.shared_is_routed:
        y, routed = _with_shared_stack(block, x, experts, router, shared, ids)
    else:
        parts = {**experts, **router} if isinstance(shared, str) else {**experts, **router, **shared}
        result = fused_moe(x, return_routing=keep_routing, counts=False, ids=ids, **parts)
        y, routed = result if keep_routing else (result, None)
    extra = None
    if keep_routing:
        for record in recorders:
            record(module, (hidden_states,), routed.logits if kind.float_logits else as_dtype_of(routed.logits, y))
        if tape is not None and tape.records:
            tape.record(hidden_states, routed.ids)
        if kind.also_returns is not None:
            extra = routed.logits if kind.also_returns == "logits" else routed.weights
            extra = extra if kind.float_logits else as_dtype_of(extra, y)
    y = as_dtype_of(y, hidden_states)
    called = isinstance(shared, str) and not kind.shared_is_routed
    y = kind.finish(block, y + _called_shared(block, hidden_states) if called else y)
    if extra is None:
        return y
    return (y.flatten(), extra.flatten()) if kind.flat else (y, extra)


def _route(x: Tensor, router: Arguments, ids: Tensor | None = None) -> Routed:
    biases = router["router_bias"], router["selection_bias"]
    return route_tokens(x.reshape(-1, x.shape[-1]), router["router"], router["routing"], *biases, ids=ids)


@torch.no_grad()
def _live_ids(x: Tensor, router: Arguments) -> Tensor:
    if torch.is_autocast_enabled(x.device.type):  # The layer's router sees x as its GEMMs do.
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return _route(x, router).ids


def _with_shared_stack(
    block: Any, x: Tensor, experts: Arguments, router: Arguments, shared: Arguments | str, ids: Tensor | None
) -> tuple[Tensor, Routed]:
    """Run Inkling, and return its routed experts' decisions. An infinite bias puts the shared experts' slots first."""
    rows, count, first = x.reshape(-1, x.shape[-1]), block.gate.n_shared_experts, block.gate.num_experts
    own = torch.arange(count, dtype=torch.int32, device=x.device).expand(rows.shape[0], -1)
    logits, weights, ids = _route(rows, router, None if ids is None else torch.cat([own + first, ids], 1))
    weights = weights * block.gate.global_scale
    routed = Routed(logits[:, :first], weights[:, count:], ids[:, count:])
    y = fused_experts(rows, weights=routed.weights, ids=routed.ids, **experts).view(x.shape)
    if isinstance(shared, str):
        return y + block.shared_experts(x, gammas=as_dtype_of(weights[:, :count], x)), routed
    rows = as_dtype_of(rows, shared["down"])
    return y + fused_experts(rows, weights=weights[:, :count], ids=own, **shared).view(x.shape), routed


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
