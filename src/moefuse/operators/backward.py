"""The backward pass of `trainable_layer`: straight on its backend, or as an operator of its own if it is traced."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..execution import backend_for, made_current
from ..gradients import empty_gradient, layer_gradients
from ..problem import TRAINABLE, Problem, Routed
from ..torch_compat import disable_autocast, has_storage, in_dispatch_mode
from .schemas import GENERAL_SCHEMA, define, unflatten_general

_GENERAL_NAMES = [argument.split()[1] for argument in GENERAL_SCHEMA.split(", ")]


def save_for_backward(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    arguments = inputs[1:]
    ctx.places = [place for place, argument in enumerate(arguments) if isinstance(argument, Tensor)]
    ctx.others = [None if isinstance(argument, Tensor) else argument for argument in arguments]
    ctx.mark_non_differentiable(*output[3:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:], *(arguments[place] for place in ctx.places))


def run_backward(ctx: Any, grad_y: Tensor | None, *grad_others: Tensor | None) -> tuple[Tensor | None, ...]:
    arguments, (logits, weights, ids, *saved) = list(ctx.others), ctx.saved_tensors
    for place in reversed(ctx.places):
        arguments[place] = saved.pop()
    problem, needed = unflatten_general(arguments), zip(_GENERAL_NAMES, ctx.needs_input_grad[1:], strict=False)
    wanted = [name for name, needs in needed if needs and name in TRAINABLE]
    grad_outputs = (problem.x.new_zeros(problem.x.shape) if grad_y is None else grad_y, *grad_others[:2])
    if _runs_eagerly((*grad_outputs, problem.x)):
        ctx.maybe_clear_saved_tensors()  # unless the graph is retained, `saved` is now their only holder
        grads = _gradients(problem, Routed(logits, weights, ids), saved, grad_outputs, wanted)
    else:
        every = _backward_op(" ".join(wanted), logits, weights, ids, *saved, *grad_outputs, *arguments)
        grads = {name: grad for name, grad in zip(TRAINABLE, every, strict=True) if name in wanted}
    return None, *(grads.get(name) for name in _GENERAL_NAMES)


def _runs_eagerly(tensors: Sequence[Tensor | None]) -> bool:
    """Whether nothing traces this backward pass, or wants to differentiate it."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or in_dispatch_mode():
        return False
    plain = all(t is None or (type(t) in (Tensor, torch.nn.Parameter) and has_storage(t)) for t in tensors)
    return plain and not any(t is not None and t.is_meta for t in tensors)


def _gradients(
    p: Problem, routed: Routed, saved: list[Tensor], grad_outputs: Any, wanted: list[str]
) -> dict[str, Tensor]:
    tensors, device = p.trainable, p.x.device
    if not len(p.x):
        return {name: empty_gradient(tensors[name]).zero_() for name in wanted}
    with made_current(device), disable_autocast():
        steps = backend_for(p.options.backend, device).backward(device)
        grads = layer_gradients(p, routed, saved, grad_outputs, wanted, steps)
    return {name: grads[name].to(tensors[name].dtype) for name in wanted}


def _every_gradient(wanted: str, *given: Any) -> tuple[Tensor, ...]:
    p = unflatten_general(given[10:])
    grads = _gradients(p, Routed(*given[:3]), list(given[3:7]), given[7:10], wanted.split())
    return tuple(grads[name] if name in grads else p.x.new_empty(0) for name in TRAINABLE)


def _empty_gradients(wanted: str, *given: Any) -> tuple[Tensor, ...]:
    p = unflatten_general(given[10:])
    return tuple(
        empty_gradient(p.trainable[name]) if name in wanted.split() else p.x.new_empty(0) for name in TRAINABLE
    )


_backward_op = define(
    "trainable_layer_backward",
    _every_gradient,
    _empty_gradients,
    "str wanted, Tensor logits, Tensor routed_weights, Tensor routed_ids, Tensor projected, Tensor shared_projected, "
    "Tensor narrowed_x, Tensor narrowed_h, "
    f"Tensor grad_y, Tensor? grad_logits, Tensor? grad_weights, {GENERAL_SCHEMA}",
    len(TRAINABLE),
)
