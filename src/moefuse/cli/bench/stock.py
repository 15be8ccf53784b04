"""Compute the layer in stock PyTorch, in the three ways that Transformers runs its experts."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...layer import MoE
from ...routing import scores_of
from .timing import Forward

Gemm = Callable[[Tensor, Tensor], Tensor]  # rows, and a stack of weights


def stock_forwards(layer: MoE, tokens: int) -> dict[str, Forward]:
    """Return each baseline that suits this layer and batch, by name."""
    forwards = {"loop": _loop}
    if _has_grouped_mm(layer):
        forwards["grouped_mm"] = _grouped
    if tokens == 1:  # it copies an expert for each slot
        forwards["batched_mm"] = _batched
    return {name: partial(_forward, layer, experts) for name, experts in forwards.items()}


def _has_grouped_mm(layer: MoE) -> bool:
    """Try `grouped_mm`, which needs aligned rows and a recent device."""
    try:
        _grouped(layer, layer.router[:1], *_route(layer, layer.router[:1]))
    except (RuntimeError, ValueError):
        return False
    return True


def _forward(layer: MoE, experts: Callable[..., Tensor], x: Tensor) -> Tensor:
    y = experts(layer, x, *_route(layer, x))
    if layer.shared_gate_up is None or layer.shared_down is None:
        return y
    shared = F.linear(layer.activation(F.linear(x, layer.shared_gate_up)), layer.shared_down)
    return y + (shared if layer.shared_gate is None else shared * F.linear(x, layer.shared_gate[None]).sigmoid())


def _route(layer: MoE, x: Tensor) -> tuple[Tensor, Tensor]:
    routing, bias = layer.routing, layer.selection_bias
    scores = scores_of(F.linear(x, layer.router, layer.router_bias).float(), routing.scoring)
    ranks = scores if bias is None else scores + bias
    if routing.top_groups < routing.groups:
        grouped = ranks.unflatten(-1, (routing.groups, -1))
        merit = grouped.topk(2 if routing.sums_best_two(len(layer.router), bias is not None) else 1).values.sum(-1)
        losers = merit.topk(routing.groups - routing.top_groups, largest=False).indices
        ranks = (grouped + torch.zeros_like(merit).scatter(-1, losers, -torch.inf)[..., None]).flatten(-2)
    ids = ranks.topk(routing.top_k).indices
    weights = scores.gather(-1, ids)
    if routing.renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return (weights if routing.scale == 1 else weights * routing.scale).to(x.dtype), ids


def _mlp(layer: MoE, rows: Tensor, weights: Tensor, experts: Tensor | int, gemm: Gemm) -> Tensor:
    """Run each row through its expert, and apply its routing weight."""
    pre_activation = gemm(rows * weights[:, None] if layer.weight_on_input else rows, layer.gate_up)
    if layer.gate_up_bias is not None:
        pre_activation += layer.gate_up_bias[experts]
    y = gemm(layer.activation(pre_activation, layer.interleaved), layer.down)
    if layer.down_bias is not None:
        y += layer.down_bias[experts]
    return y if layer.weight_on_input else y * weights[:, None]


def _loop(layer: MoE, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    def gemm(expert: int, rows: Tensor, stack: Tensor) -> Tensor:
        return F.linear(rows, stack[expert])

    y = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        tokens, slots = torch.where(ids == expert)
        y.index_add_(0, tokens, _mlp(layer, x[tokens], weights[tokens, slots], expert, partial(gemm, expert)))
    return y


def _grouped(layer: MoE, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    experts, order = ids.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(layer.down), device=x.device), right=True, out_int32=True)

    def gemm(rows: Tensor, stack: Tensor) -> Tensor:
        return F.grouped_mm(rows, stack.mT, offs=ends)

    parts = _mlp(layer, x[order // ids.shape[1]], weights.flatten()[order], experts, gemm)
    back = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return parts[back].unflatten(0, ids.shape).sum(1)


def _batched(layer: MoE, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    experts = ids.flatten()

    def gemm(rows: Tensor, stack: Tensor) -> Tensor:
        return torch.bmm(stack[experts], rows[..., None])[..., 0]

    rows = x[:, None].expand(*ids.shape, -1).flatten(0, 1)
    return _mlp(layer, rows, weights.flatten(), experts, gemm).unflatten(0, ids.shape).sum(1)
