"""The specification, in plain differentiable torch, for any device.

Sums are in float32 (float64 if x is). Between the two GEMMs the activation is rounded to x's dtype.
Quantised weights are widened to the dtype of the sums, one expert at a time.
"""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .formats.weight import Weight, widened
from .problem import Problem, Routed, present
from .routing import choose

Linear = Callable[[Tensor, Weight], Tensor]
RoutedExperts = Callable[[Problem, Tensor, Tensor], Tensor]


def linear(rows: Tensor, weight: Weight) -> Tensor:
    """`rows @ weight.T` in float32 or wider."""
    wide = torch.promote_types(rows.dtype, torch.float32)
    # Always a copy: BLAS rounds differently according to its operands' alignment.
    return rows.to(wide, copy=True, memory_format=torch.contiguous_format) @ widened(weight, wide).T


def in_whole_tiles(rows: Tensor) -> Tensor:
    """Padded with zeros. BLAS rounds a ragged last tile differently, tying a row's bits to the size of its group."""
    return F.pad(rows, (0, 0, 0, -rows.shape[0] % 4))


def local_ids(ids: Tensor, expert_map: Tensor | None, experts: int) -> Tensor:
    """Each slot's index into the stack of experts, or -1 where it contributes nothing."""
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = expert_map[ids.masked_fill(~known, 0)].masked_fill(~known, -1)
    return ids.masked_fill((ids < 0) | (ids >= experts), -1)


def slots_by_expert(ids: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each expert that has work, in rising order, with its positions in the flattened local `ids`."""
    ordered, slots = ids.flatten().sort(stable=True)
    experts, counts = ordered.unique_consecutive(return_counts=True)
    groups = zip(experts.tolist(), slots.split(counts.tolist()), strict=True) if len(slots) else ()
    return ((expert, own) for expert, own in groups if expert >= 0)


def routed_experts(p: Problem, weights: Tensor, ids: Tensor) -> Tensor:
    """The weighted sum in float32 or wider, given local ids."""
    (tokens, top_k), wide = ids.shape, torch.promote_types(p.x.dtype, torch.float32)
    weights = weights.reshape(-1, 1).to(wide)
    parts = p.x.new_zeros(tokens * top_k, p.x.shape[1], dtype=wide)
    for expert, slots in slots_by_expert(ids):
        projected = linear(in_whole_tiles(p.x[slots // top_k]), p.gate_up[expert])[: len(slots)]
        if p.weight_on_input:
            projected = projected * weights[slots]
        if p.gate_up_bias is not None:
            projected = projected + p.gate_up_bias[expert]
        h = p.activation(projected, p.interleaved).to(p.x.dtype)
        part = linear(in_whole_tiles(h), p.down[expert])[: len(slots)]
        if p.down_bias is not None:
            part = part + p.down_bias[expert]
        parts[slots] = part if p.weight_on_input else part * weights[slots]
    return parts.unflatten(0, (tokens, top_k)).sum(1)


def layer(
    p: Problem, routed_experts: RoutedExperts = routed_experts, shared_linear: Linear = linear
) -> tuple[Tensor, Routed | None]:
    """The output in x's dtype, and the router's decisions if the problem has a router."""
    routed = None
    if p.routing is None:
        y = routed_experts(p, present(p.weights), local_ids(present(p.ids), p.expert_map, p.experts))
    else:
        logits = linear(p.x, present(p.router))
        logits = logits if p.router_bias is None else logits + p.router_bias
        routed = Routed(logits, *choose(logits, p.routing, p.selection_bias))
        y = routed_experts(p, routed.weights, routed.ids)
    if p.shared_down is not None:
        y = y + _shared_expert(p, shared_linear)
    return y.to(p.x.dtype), routed


def _shared_expert(p: Problem, product: Linear) -> Tensor:
    halves = [product(p.x, half) for half in (p.shared_activated, p.shared_linear) if half is not None]
    y = product(p.activation(torch.cat(halves, -1)).to(p.x.dtype), present(p.shared_down))
    return y if p.shared_gate is None else y * linear(p.x, p.shared_gate[None]).sigmoid()
