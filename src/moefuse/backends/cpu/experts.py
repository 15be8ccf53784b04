"""The routed experts, a few at a time."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...problem import Problem
from .gemm import linear

BATCH_ROWS = 64  # experts with few rows share their elementwise steps, whose cost is then mostly Python's


def routed_experts(p: Problem, weights: Tensor, ids: Tensor) -> Tensor:
    """As `reference.routed_experts`."""
    if ids.shape[0] == 1 and min(chosen := ids.tolist()[0]) >= 0:  # decoding has nothing to sort
        return _terms(p, [p.x] * len(chosen), chosen, ids[0], weights.T).sum(0, keepdim=True)
    ordered, slots = ids.flatten().sort(stable=True)
    tokens, weights = slots // ids.shape[1], weights.flatten()[slots, None]
    y = p.x.new_zeros(p.x.shape, dtype=torch.float32)
    for span, counts in _batches(ordered):
        groups = p.x.index_select(0, tokens[span]).split(list(counts.values()))
        y.index_add_(0, tokens[span], _terms(p, groups, list(counts), ordered[span], weights[span]))
    return y


def _batches(ordered: Tensor) -> Iterator[tuple[slice, dict[int, int]]]:
    """Spans of the sorted ids, each with its number of rows by expert."""
    experts, sizes = (values.tolist() for values in ordered.unique_consecutive(return_counts=True))
    start, end, counts = 0, 0, {}
    for expert, size in zip(experts, sizes, strict=True):
        end += size
        if expert < 0:
            start = end
            continue
        counts[expert] = size
        if end - start >= BATCH_ROWS or expert == experts[-1]:
            yield slice(start, end), counts
            start, counts = end, {}


def _terms(p: Problem, groups: Sequence[Tensor], experts: list[int], ids: Tensor, weights: Tensor) -> Tensor:
    """The weighted float32 outputs for a group of rows per expert. `ids` and `weights` have an entry per row."""
    typical_rows = p.x.shape[0] * p.top_k / (p.experts if p.expert_map is None else p.expert_map.shape[0])

    def by_expert(groups: Sequence[Tensor], weight: Tensor) -> Tensor:
        products = [linear(rows, weight[expert], typical_rows) for rows, expert in zip(groups, experts, strict=True)]
        return (torch.cat(products) if len(products) > 1 else products[0]).float()

    projected = by_expert(groups, p.gate_up)
    if p.weight_on_input:
        projected *= weights
    if p.gate_up_bias is not None:
        projected += p.gate_up_bias[ids]
    h = p.activation(projected, p.interleaved).to(p.x.dtype)
    terms = by_expert(h.split_with_sizes([rows.shape[0] for rows in groups]), p.down)
    if p.down_bias is not None:
        terms += p.down_bias[ids]
    return terms if p.weight_on_input else terms.mul_(weights)
