"""The layer's backward pass, from a backend's steps. Each large buffer goes as soon as its last reader has run."""

from collections.abc import Container

import torch
from torch import Tensor

from .backends.backward import Backward, Operand
from .backends.layout import dense_as
from .backends.staging import Plan
from .problem import Problem, Routed, Saved, present
from .reference import local_ids

_SHARED = ("shared_activated", "shared_linear", "shared_down", "shared_gate")


def save_again(p: Problem, routed: Routed | None, saved: Saved, steps: Backward) -> None:
    """Fill `saved` after a forward pass that does not."""
    pairs = [(_routed_experts(p, routed), saved.projected)]
    if p.shared_down is not None:
        pairs.append((_shared_expert(p._replace(shared_gate=None)), saved.shared))
    for own, out in pairs:
        steps.project(own, steps.sort(present(own.ids), own.experts), out)


def empty_gradient(tensor: Tensor) -> Tensor:
    """Contiguous, but for a stack that is stored `[in, out]`: that is how its parameter wants it."""
    stored_transposed = tensor.dim() == 3 and tensor.stride(1) == 1 and tensor.stride(2) != 1
    return tensor.new_empty(tensor.mT.shape).mT if stored_transposed else tensor.new_empty(tensor.shape)


def layer_gradients(
    p: Problem,
    routed: Routed,
    saved: list[Tensor],
    grad_outputs: tuple[Tensor, Tensor | None, Tensor | None],
    wanted: Container[str],
    steps: Backward,
) -> dict[str, Tensor]:
    """At least the wanted ones, by their names in `Problem.trainable`, given those of y, the logits and the weights.

    `saved` holds the fields of a `Saved`. They are taken out of it, so that their memory is free for the weights'.
    """
    grad_y, grad_logits, grad_weights = grad_outputs
    p, grad_y, shared = p._replace(x=dense_as(p.x)), dense_as(grad_y), saved.pop(1)
    grads = {} if p.shared_down is None else _shared_gradients(p, shared, grad_y, wanted, steps)
    del shared
    own = _routed_experts(p, routed)
    through_router = p.routing is not None and any(name in wanted for name in ("x", "router", "router_bias"))
    with_weights = through_router or "weights" in wanted
    grads |= _expert_gradients(own, saved, grad_y, grads.pop("x", None), wanted, with_weights, steps)
    if not through_router:
        return grads

    grad_weights = grads["weights"] if grad_weights is None else grads["weights"] + grad_weights
    exact = grad_logits is not None or "router_bias" in wanted
    dtype = torch.float32 if exact else p.x.dtype
    total = steps.through_routing(grad_weights, routed.logits, routed.ids, present(p.routing), dtype)
    total = total if grad_logits is None else total + grad_logits
    if "router_bias" in wanted:
        grads["router_bias"] = total.sum(0)
    total = total.to(p.x.dtype)
    if "router" in wanted:
        grads["router"] = _product(total.T, p.x, present(p.router).dtype)
    if "x" in wanted:
        _add_product(grads["x"], total, present(p.router))
    return grads


def _routed_experts(p: Problem, routed: Routed | None) -> Problem:
    if p.routing is None:
        weights, ids = present(p.weights), local_ids(present(p.ids), p.expert_map, p.experts).int()
    else:
        _, weights, ids = present(routed)
    absent = dict.fromkeys(("expert_map", "routing", "router", "router_bias", "selection_bias", *_SHARED))
    return p._replace(x=dense_as(p.x), weights=dense_as(weights), ids=dense_as(ids), **absent)  # type: ignore[arg-type]


def _shared_expert(p: Problem) -> Problem:
    """As a layer of one expert that every token chooses, weighted by its gate."""
    x, gate_up = dense_as(p.x), present(p.shared_activated)
    ids = x.new_zeros(len(x), 1, dtype=torch.int32)
    if p.shared_gate is None:
        score = torch.ones_like(ids, dtype=torch.float32)
    else:
        score = _product(x, p.shared_gate[:, None], torch.float32).sigmoid()
    if isinstance(gate_up, Tensor) and p.shared_linear is not None:
        gate_up = torch.cat([gate_up, p.shared_linear])
    return Problem(x, gate_up[None], present(p.shared_down)[None], weights=score, ids=ids, activation=p.activation)


def _expert_gradients(
    p: Problem,
    saved: list[Tensor],
    grad_y: Tensor,
    start: Tensor | None,
    wanted: Container[str],
    with_weights: bool,
    steps: Backward,
) -> dict[str, Tensor]:
    """`saved` lacks the shared expert's field. `start` is what the gradient of x holds so far."""
    plan, dtype, grads = steps.sort(present(p.ids), p.experts), p.x.dtype, {}
    x, grad_out, tensors = Operand(p.x, p.top_k), Operand(grad_y, p.top_k), p.trainable
    on_input, on_output = (p.weights, None) if p.weight_on_input else (None, p.weights)

    def outer(name: str, left: Operand, right: Operand, factors: Tensor | None = None) -> None:
        grad = grads[name] = empty_gradient(tensors[name])
        if grad.is_contiguous():
            steps.outer(left, right, plan, grad.view(p.experts, grad.shape[1], -1), factors)
        else:
            steps.outer(right, left, plan, grad.mT, factors)

    def weighted(rows: Tensor, weights: Tensor | None) -> Operand:
        rows = dense_as(rows)
        return Operand(rows if weights is None else torch.mul(rows, weights.view(-1, 1), out=torch.empty_like(rows)), 1)

    def column(values: Tensor | None) -> Operand:
        return Operand(p.x.new_ones(plan.rows, 1) if values is None else values.to(dtype).view(-1, 1), 1)

    narrowed_x, narrowed_h = saved[1:]
    with_h = any(name in wanted for name in ("down", "down_a"))
    grad_rows, h, grad_weights, grad_second = steps.through_down(p, plan, grad_y, saved.pop(0), with_h)
    grad_projected, grad_first = Operand(grad_rows), None
    if "x" in wanted or (with_weights and p.weight_on_input):
        grads["x"], through_input, grad_first = steps.through_gate_up(p, plan, grad_rows, start)
        grad_weights = through_input if p.weight_on_input else grad_weights
    elif "gate_up_a" in wanted:
        grad_first = present(steps.low_rank(grad_projected, p.gate_up_lora, plan)).rows
    if with_weights:
        grads["weights"] = present(grad_weights)
        if p.down_bias is not None and not p.weight_on_input:
            grads["weights"] += _by_slot(steps.narrow(grad_out, p.down_bias[:, None], plan, 1.0, torch.float32), plan)

    if "down" in wanted:
        outer("down", grad_out, Operand(present(h)))
    if "down_a" in wanted:
        outer("down_a", Operand(present(grad_second)), Operand(present(h)))
    if "down_b" in wanted:
        outer("down_b", grad_out, weighted(narrowed_h, on_output))
    if "down_bias" in wanted:
        outer("down_bias", grad_out, column(on_output))
    del h
    if "gate_up" in wanted:
        outer("gate_up", grad_projected, x, on_input)
    if "gate_up_a" in wanted:
        outer("gate_up_a", Operand(present(grad_first)), x, on_input)
    if "gate_up_b" in wanted:
        outer("gate_up_b", grad_projected, weighted(narrowed_x, on_input))
    if "gate_up_bias" in wanted:
        outer("gate_up_bias", grad_projected, column(None))
    return grads


def _by_slot(by_row: Tensor, plan: Plan) -> Tensor:
    return by_row.view(-1)[plan.row_of.clamp(min=0)].masked_fill(plan.row_of < 0, 0)


def _shared_gradients(
    p: Problem, projected: Tensor, grad_y: Tensor, wanted: Container[str], steps: Backward
) -> dict[str, Tensor]:
    """Its rows are in the tokens' order, so its weights' gradients are ordinary products."""
    if not any(name in wanted for name in ("x", *_SHARED)):
        return {}
    own, grads = _shared_expert(p), {}
    plan = steps.sort(present(own.ids), 1)
    grad_projected, h, grad_score, _ = steps.through_down(own, plan, grad_y, projected, "shared_down" in wanted)
    if "x" in wanted:
        grads["x"] = steps.through_gate_up(own, plan, grad_projected, None).grad_x
    if h is not None:
        grads["shared_down"] = _product(grad_y.T, h, h.dtype)
    for name, half in zip(_SHARED, grad_projected.split(p.shared_width, 1), strict=False):
        if name in wanted:
            grads[name] = _product(half.T, p.x, half.dtype)
    if p.shared_gate is not None:
        score = present(own.weights)
        grad_logit = (present(grad_score) * score * (1 - score)).to(p.x.dtype)
        if "shared_gate" in wanted:
            grads["shared_gate"] = _product(grad_logit.T, p.x, p.shared_gate.dtype)[0]
        if "x" in wanted:
            _add_product(grads["x"], grad_logit, p.shared_gate[None])
    return grads


def _product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """In `dtype`. Only a GPU takes 16-bit operands as they are: most CPUs multiply those slowly."""
    if not left.is_cuda:
        return (left.float() @ right.float()).to(dtype)
    if dtype == torch.float32 and left.dtype != dtype and torch.version.hip is None:
        return torch.mm(left, right.to(left.dtype), out_dtype=dtype)
    return (left @ right.to(left.dtype)).to(dtype)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.is_cuda:
        total.addmm_(left, right.to(left.dtype))
    else:
        total += _product(left, right, torch.float32)
