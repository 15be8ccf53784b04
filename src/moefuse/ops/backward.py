"""Computes the layer's backward pass from a backend's steps. Each large buffer is freed after its last reader."""

from collections.abc import Collection, Container, Hashable
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..backends.backward import Backward, Operand
from ..backends.layout import dense_as, is_dense
from ..backends.stages import Plan
from ..formats.slicing import join_rows
from ..problem import SHARED, Problem, Routed, Saved, present
from ..reference import local_ids
from ..tensors import made_current
from ..torch_compat import disable_autocast
from .signature import signature_of


class Steps(NamedTuple):
    """Holds what runs the routed experts' backward pass and the shared expert's. Each may keep what it has prepared."""

    routed: Backward
    shared: Backward


_MOST_SIGNATURES = 1024
_steps: dict[Hashable, Steps] = {}


def _steps_for(p: Problem) -> Steps:
    if (steps := _steps.get(signature := signature_of(p))) is None:
        if len(_steps) >= _MOST_SIGNATURES:
            _steps.clear()
        steps = _steps[signature] = Steps(backends.backward_for(p), backends.backward_for(p))
    return steps


def recompute_saved(p: Problem, routed: Routed | None, saved: Saved) -> None:
    """Fill `saved` by running the first GEMM again, after a forward pass that keeps no pre-activations."""
    pairs = [(_routed_experts(p, routed), saved.preact)]
    if p.shared_down is not None:
        pairs.append((_shared_expert(p.replace(shared_gate=None)), saved.shared))
    for steps, (own, out) in zip(_steps_for(p), pairs, strict=False):
        steps.recompute(own, steps.sort(present(own.ids), own.experts), out)


def empty_gradient(tensor: Tensor) -> Tensor:
    """Allocate a contiguous gradient, or one stored `[in, out]` for a stack that is: its parameter wants it so."""
    stored_transposed = tensor.dim() == 3 and tensor.stride(1) == 1 and tensor.stride(2) != 1
    return tensor.new_empty(tensor.mT.shape).mT if stored_transposed else tensor.new_empty(tensor.shape)


def layer_backward(
    p: Problem, routed: Routed, saved: list[Tensor], grad_outputs: Any, wanted: Collection[str]
) -> dict[str, Tensor]:
    """Return exactly the wanted gradients, in their tensors' dtypes, as `layer_gradients` computes them."""
    steps = _steps_for(p)
    if not p.x.shape[0]:
        return {name: empty_gradient(attrgetter(name)(p)).zero_() for name in wanted}
    with made_current(p.x.device), disable_autocast():
        grads = layer_gradients(p, routed, saved, grad_outputs, wanted, steps)
    return {name: _as(grads[name], attrgetter(name)(p).dtype) for name in wanted}


def layer_gradients(
    p: Problem,
    routed: Routed,
    saved: list[Tensor],
    grad_outputs: tuple[Tensor, Tensor | None, Tensor | None],
    wanted: Collection[str],
    steps: Steps,
) -> dict[str, Tensor]:
    """Return at least the wanted gradients by their paths, given those of y, the logits and the weights.

    `saved` holds the fields of a `Saved`. They are taken out of it, so that their memory is free for the weights'.
    """
    grad_y, grad_logits, grad_weights = grad_outputs
    p, grad_y, shared = p if is_dense(p.x) else p.replace(x=dense_as(p.x)), dense_as(grad_y), saved.pop(1)
    grads = {} if p.shared_down is None else _shared_gradients(p, shared, grad_y, wanted, steps.shared)
    del shared
    own = _routed_experts(p, routed)
    routes = p.routing is not None and any(name in wanted for name in ("x", "router", "router_bias"))
    with_weights = routes or "weights" in wanted
    whole = [*wanted, "gate_up"] if "up" in wanted else wanted
    grads |= _expert_gradients(own, saved, grad_y, grads.pop("x", None), whole, with_weights, steps.routed)
    if p.up is not None and "gate_up" in grads:
        for name, half in zip(("gate_up", "up"), grads["gate_up"].chunk(2, 1), strict=True):
            grads[name] = empty_gradient(getattr(p, name)).copy_(half)
    if not routes:
        return grads

    grad_weights = grads["weights"] if grad_weights is None else grads["weights"] + grad_weights
    exact = grad_logits is not None or "router_bias" in wanted
    dtype = torch.float32 if exact else p.x.dtype
    total = steps.routed.routing_backward(grad_weights, routed.logits, routed.ids, present(p.routing), dtype)
    total = total if grad_logits is None else total + grad_logits
    if "router_bias" in wanted:
        grads["router_bias"] = total.sum(0)
    total = _as(total, p.x.dtype)
    if "router" in wanted:
        grads["router"] = _mm(total.T, p.x, present(p.router).dtype)
    if "x" in wanted:
        _addmm_(grads["x"], total, present(p.router))
    return grads


def _routed_experts(p: Problem, routed: Routed | None) -> Problem:
    if p.routing is None:
        weights, ids = present(p.weights), local_ids(present(p.ids), p.expert_map, p.experts).int()
    else:
        _, weights, ids = present(routed)
    return _joined(p.routed_experts(dense_as(weights), dense_as(ids), x=dense_as(p.x), expert_map=None))


def _shared_expert(p: Problem) -> Problem:
    scores = None if p.shared_gate is None else _mm(p.x, p.shared_gate[:, None], torch.float32).sigmoid()
    return _joined((p if is_dense(p.x) else p.replace(x=dense_as(p.x))).shared_expert(scores))


def _joined(p: Problem) -> Problem:
    """Return the problem with gate and up as one stack, which is a copy if it has them in halves."""
    return p if p.up is None else p.replace(gate_up=join_rows(p.gate_up, p.up), up=None)


def _expert_gradients(
    p: Problem,
    saved: list[Tensor],
    grad_y: Tensor,
    start: Tensor | None,
    wanted: Container[str],
    with_weights: bool,
    steps: Backward,
) -> dict[str, Tensor]:
    """Return the routed experts' gradients. `saved` lacks the shared expert's, and `start` is x's gradient so far."""
    plan, dtype, grads = steps.sort(present(p.ids), p.experts), p.x.dtype, {}
    x, grad_out = Operand(p.x, p.top_k), Operand(grad_y, p.top_k)
    on_input, on_output = (p.weights, None) if p.weight_on_input else (None, p.weights)

    def wgrad(name: str, left: Operand, right: Operand, factors: Tensor | None = None) -> None:
        grad = grads[name] = empty_gradient(attrgetter(name)(p))
        if grad.is_contiguous():
            steps.wgrad(left, right, plan, grad if grad.dim() == 3 else grad[..., None], factors)
        else:
            steps.wgrad(right, left, plan, grad.mT, factors)

    def weighted(rows: Tensor, weights: Tensor | None) -> Operand:
        rows = dense_as(rows)
        return Operand(rows if weights is None else torch.mul(rows, weights.view(-1, 1), out=torch.empty_like(rows)), 1)

    def column(values: Tensor | None) -> Operand:
        return Operand(p.x.new_ones(plan.rows, 1) if values is None else values.to(dtype).view(-1, 1), 1)

    lora_x, lora_h = saved[1:]
    with_h = any(name in wanted for name in ("down", "down_lora.a"))
    grad_rows, h, grad_weights, grad_second = steps.down_dgrad(p, plan, grad_y, saved.pop(0), with_h)
    grad_preact, grad_first = Operand(grad_rows), None
    if "x" in wanted or (with_weights and p.weight_on_input):
        grads["x"], grad_on_input, grad_first = steps.gate_up_dgrad(p, plan, grad_rows, start)
        grad_weights = grad_on_input if p.weight_on_input else grad_weights
    elif "gate_up_lora.a" in wanted:
        grad_first = present(steps.low_rank(grad_preact, p.gate_up_lora, plan)).rows
    if with_weights:
        grads["weights"] = present(grad_weights)
        if p.down_bias is not None and not p.weight_on_input:
            grads["weights"] += _by_slot(steps.shrink(grad_out, p.down_bias[:, None], plan, 1.0, torch.float32), plan)

    if "down" in wanted:
        wgrad("down", grad_out, Operand(present(h)))
    if "down_lora.a" in wanted:
        wgrad("down_lora.a", Operand(present(grad_second)), Operand(present(h)))
    if "down_lora.b" in wanted:
        wgrad("down_lora.b", grad_out, weighted(lora_h, on_output))
    if "down_bias" in wanted:
        wgrad("down_bias", grad_out, column(on_output))
    del h
    if "gate_up" in wanted:
        wgrad("gate_up", grad_preact, x, on_input)
    if "gate_up_lora.a" in wanted:
        wgrad("gate_up_lora.a", Operand(present(grad_first)), x, on_input)
    if "gate_up_lora.b" in wanted:
        wgrad("gate_up_lora.b", grad_preact, weighted(lora_x, on_input))
    if "gate_up_bias" in wanted:
        wgrad("gate_up_bias", grad_preact, column(None))
    return grads


def _by_slot(by_row: Tensor, plan: Plan) -> Tensor:
    return by_row.view(-1)[plan.row_of.clamp(min=0)].masked_fill(plan.row_of < 0, 0)


def _shared_gradients(
    p: Problem, preact: Tensor, grad_y: Tensor, wanted: Container[str], steps: Backward
) -> dict[str, Tensor]:
    """Return the shared expert's gradients. Its rows are in the tokens' order, so its wgrads are ordinary GEMMs."""
    if not any(name in wanted for name in ("x", *SHARED)):
        return {}
    own, grads = _shared_expert(p), {}
    plan = steps.sort(present(own.ids), 1)
    grad_preact, h, grad_score, _ = steps.down_dgrad(own, plan, grad_y, preact, "shared_down" in wanted)
    if "x" in wanted:
        grads["x"] = steps.gate_up_dgrad(own, plan, grad_preact, None).grad_x
    if h is not None:
        grads["shared_down"] = _mm(grad_y.T, h, h.dtype)
    halves = (grad_preact,) if p.shared_up is None else grad_preact.chunk(2, 1)
    for name, half in zip(("shared_gate_up", "shared_up"), halves, strict=False):
        if name in wanted:
            grads[name] = _mm(half.T, p.x, half.dtype)
    if p.shared_gate is not None:
        score = present(own.weights)
        grad_logit = (present(grad_score) * score * (1 - score)).to(p.x.dtype)
        if "shared_gate" in wanted:
            grads["shared_gate"] = _mm(grad_logit.T, p.x, p.shared_gate.dtype)[0]
        if "x" in wanted:
            _addmm_(grads["x"], grad_logit, p.shared_gate[None])
    return grads


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # An idle `to` costs over a microsecond.


def _mm(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply into `dtype`. Only a GPU takes 16-bit operands as they are: most CPUs multiply those slowly."""
    if not left.is_cuda:
        return (left.float() @ right.float()).to(dtype)
    if dtype == torch.float32 and left.dtype != dtype and torch.version.hip is None:
        return torch.mm(left, _as(right, left.dtype), out_dtype=dtype)
    return _as(torch.mm(left, _as(right, left.dtype)), dtype)


def _addmm_(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.is_cuda:
        total.addmm_(left, _as(right, left.dtype))
    else:
        total += _mm(left, right, torch.float32)
