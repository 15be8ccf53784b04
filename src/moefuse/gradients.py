"""The layer's backward pass, built from a backend's two grouped products. It recomputes the first GEMM."""

from collections.abc import Callable, Container
from typing import NamedTuple

import torch
from torch import Tensor

from .formats import Weight
from .problem import Problem, Routed, present
from .reference import local_ids
from .routing import choose_backward


class Products(NamedTuple):
    """`Backend.grouped_matmul` and `Backend.grouped_outer`."""

    matmul: Callable[[Tensor, Weight, Tensor, bool], Tensor]
    outer: Callable[[Tensor, Tensor, Tensor, int], Tensor]


def layer_gradients(
    p: Problem, routed: Routed, grad_y: Tensor, grad_routed: Routed, wanted: Container[str], products: Products
) -> dict[str, Tensor]:
    """Gradients by field of `Problem`: at least the wanted ones. `routed` is read only if there is a router."""
    if p.routing is None:
        ids = local_ids(present(p.ids), p.expert_map, p.experts).int()
        return _expert_gradients(p._replace(ids=ids), grad_y, wanted, products)
    grads = _expert_gradients(p._replace(weights=routed.weights, ids=routed.ids), grad_y, wanted, products)
    grad_weights = grads.pop("weights") + grad_routed.weights
    grad_logits = choose_backward(grad_weights, routed.logits, routed.ids, p.routing) + grad_routed.logits
    grads["router_bias"] = grad_logits.sum(0)
    if "router" in wanted:
        grads["router"] = grad_logits.T @ p.x.float()
    if "x" in wanted:
        grads["x"] = grads["x"] + grad_logits @ present(p.router).float()
    if p.shared_down is not None:
        shared = _shared_gradients(p, grad_y, wanted, products)
        grads = {**grads, **shared, **({"x": grads["x"] + shared["x"]} if "x" in wanted else {})}
    return grads


def _expert_gradients(p: Problem, grad_y: Tensor, wanted: Container[str], products: Products) -> dict[str, Tensor]:
    ids, dtype, x, grad_y = present(p.ids), p.x.dtype, p.x[:, None], grad_y[:, None]
    weights = present(p.weights).float()[..., None]
    inner, outer = (weights, None) if p.weight_on_input else (None, weights)

    def weighted(rows: Tensor, factor: Tensor | None) -> Tensor:
        return rows if factor is None else rows * factor

    def summed(left: Tensor, right: Tensor) -> Tensor:
        return products.outer(left.to(dtype), right.to(dtype), ids, p.experts)

    product = products.matmul(x, p.gate_up, ids, False)
    projected = weighted(product.float(), inner)
    if p.gate_up_bias is not None:
        projected = projected + p.gate_up_bias[ids]
    h, grad_h = p.activation(projected, p.interleaved), products.matmul(grad_y, p.down, ids, True).float()
    grad_projected = p.activation.backward(weighted(grad_h, outer), projected, p.interleaved)
    grad_product = weighted(grad_projected, inner).to(dtype)

    grad_weights = (grad_projected * product if p.weight_on_input else grad_h * h).sum(-1)
    if p.down_bias is not None and not p.weight_on_input:
        grad_weights = grad_weights + (grad_y.float() * p.down_bias[ids]).sum(-1)
    grads = {"weights": grad_weights.masked_fill(ids < 0, 0)}
    if "x" in wanted:
        grads["x"] = products.matmul(grad_product, p.gate_up, ids, True).sum(1, dtype=torch.float32)
    if "gate_up" in wanted:
        grads["gate_up"] = summed(grad_product, x)
    if "down" in wanted:
        grads["down"] = summed(grad_y, weighted(h, outer))
    if "gate_up_bias" in wanted:
        grads["gate_up_bias"] = summed(grad_projected, torch.ones_like(weights))[..., 0]
    if "down_bias" in wanted:
        grads["down_bias"] = summed(grad_y, weighted(torch.ones_like(weights), outer))[..., 0]
    return grads


def _shared_gradients(p: Problem, grad_y: Tensor, wanted: Container[str], products: Products) -> dict[str, Tensor]:
    """The shared expert is a layer of one expert that every token chooses, weighted by its gate."""
    ids = p.x.new_zeros(p.x.shape[0], 1, dtype=torch.int32)
    gate = None if p.shared_gate is None else p.shared_gate.float()[:, None]
    score = torch.ones_like(ids, dtype=torch.float32) if gate is None else (p.x.float() @ gate).sigmoid()
    gate_up = present(p.shared_activated)
    if isinstance(gate_up, Tensor):
        gate_up = torch.cat([half for half in (gate_up, p.shared_linear) if half is not None])
    alone = Problem(p.x, gate_up[None], present(p.shared_down)[None], weights=score, ids=ids, activation=p.activation)
    renamed = {"x": "x", "shared_activated": "gate_up", "shared_linear": "gate_up", "shared_down": "down"}
    own = _expert_gradients(alone, grad_y, {new for old, new in renamed.items() if old in wanted}, products)

    grads = {"x": own["x"]} if "x" in own else {}
    if "gate_up" in own:
        grads.update(zip(("shared_activated", "shared_linear"), own["gate_up"][0].split(p.shared_width), strict=False))
    if "down" in own:
        grads["shared_down"] = own["down"][0]
    if gate is not None:
        grad_logit = own["weights"] * score * (1 - score)
        grads["shared_gate"] = (grad_logit.T @ p.x.float())[0]
        if "x" in grads:
            grads["x"] = grads["x"] + grad_logit * gate.T
    return grads
