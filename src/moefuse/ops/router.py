"""Runs the router alone, straight on its backend or as an operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..backends.base import Needs
from ..problem import Routed, RouterProblem
from ..routing import choose_backward
from ..tensors import made_current
from ..torch_compat import disable_autocast
from .codec import SCHEMA, decode, tensor_paths
from .library import define, no_gradients, read_in_backward


def route_directly(p: RouterProblem) -> Routed:
    needs = Needs(routing=p.routing, features=["replayed_ids"] * (p.replayed_ids is not None))
    name = backends.dispatch(p.options.backend, p.x.device, needs=needs).backend
    routed = Routed.empty(p)
    if p.x.shape[0]:
        with made_current(p.x.device), disable_autocast():
            backends.load(name).route(p, routed)
    return routed


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.scalars = inputs[1:]
    ctx.save_for_backward(output[0], output[2], *read_in_backward(inputs[0], inputs[3]))


def _backward(ctx: Any, grad_logits: Tensor, grad_weights: Tensor, _: Tensor) -> tuple[Any, ...]:
    logits, ids, *tensors = ctx.saved_tensors
    p = decode(tensors, *ctx.scalars)
    grad = choose_backward(grad_weights, p.x if p.router is None else logits, ids, p.routing)
    grads = {"x": grad}
    if p.router is not None:
        grad = grad + grad_logits
        with torch.autocast("cpu" if grad.is_meta else grad.device.type, enabled=False):
            grads = {"x": grad @ p.router.float(), "router": grad.T @ p.x.float(), "router_bias": grad.sum(0)}
    named = zip(tensor_paths(ctx.scalars[-1]), tensors, strict=True)
    return [grads[name].to(tensor.dtype) if name in grads else None for name, tensor in named], *no_gradients(ctx)


router_operator = define(
    "router",
    lambda *given: tuple(route_directly(decode(*given))),
    lambda *given: tuple(Routed.empty(decode(*given))),
    SCHEMA,
    3,
)
router_operator.register_autograd(_backward, setup_context=_setup_context)
