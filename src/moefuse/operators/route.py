"""`route` on its backend, and as an operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..execution import backend_for, made_current
from ..routing import choose_backward
from .schemas import ROUTING_SCHEMA, define, routing_from


def _empty_choice(logits: Tensor, selection_bias: Tensor | None, top_k: int, *_: Any) -> tuple[Tensor, Tensor]:
    weights = logits.new_empty(logits.shape[0], top_k, dtype=torch.float32)
    return weights, torch.empty_like(weights, dtype=torch.int32)


def route_directly(logits: Tensor, selection_bias: Tensor | None, *scalars: Any) -> tuple[Tensor, Tensor]:
    *fields, forced, batch_invariant = scalars
    backend, routing = backend_for(forced, logits.device), routing_from(fields)
    if logits.shape[0] == 0:
        return _empty_choice(logits, selection_bias, routing.top_k)
    with made_current(logits.device):
        return backend.route(logits, routing, selection_bias, batch_invariant)


def _save_for_backward(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.routing, ctx.arguments = routing_from(inputs[2:-2]), len(inputs)
    ctx.save_for_backward(inputs[0], output[1])


def _backward(ctx: Any, grad_weights: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    logits, ids = ctx.saved_tensors
    return choose_backward(grad_weights, logits, ids, ctx.routing).to(logits.dtype), *[None] * (ctx.arguments - 1)


route_operator = define(
    "route",
    route_directly,
    _empty_choice,
    f"Tensor logits, Tensor? selection_bias, {ROUTING_SCHEMA}, str backend, bool batch_invariant",
    2,
)
route_operator.register_autograd(_backward, setup_context=_save_for_backward)
