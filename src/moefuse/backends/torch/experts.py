"""Computes the routed experts in torch, a few at a time, for a CPU."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from ...formats import Weight
from ...problem import Problem
from .gemm import has_half_gemv, linear

BATCH_ROWS = 64  # experts with few rows share their elementwise steps, whose cost is then mostly Python's


def routed_experts(p: Problem, weights: Tensor, ids: Tensor) -> Tensor:
    """Compute what `reference.routed_experts` does, with torch's fastest GEMMs."""
    top_k = ids.shape[1]
    decoding = ids.shape[0] == 1 and all(has_half_gemv(w) for w in (p.gate_up, p.up, p.down) if w is not None)
    if decoding and min(chosen := ids.tolist()[0]) >= 0:  # there is nothing to sort
        rows = p.x.contiguous().expand(top_k, -1)
        return _terms(p, rows, ids[0], weights.T, partial(_by_row, chosen)).sum(0, keepdim=True)
    typical_rows = ids.numel() / p.global_experts
    ordered, slots = ids.flatten().sort(stable=True)
    tokens, weights = slots // top_k, weights.flatten()[slots, None]
    y = p.x.new_zeros(p.x.shape, dtype=torch.float32)
    for span, counts in _batches(ordered):
        rows, gemm = p.x.index_select(0, tokens[span]), partial(_by_group, counts, typical_rows)
        y.index_add_(0, tokens[span], _terms(p, rows, ordered[span], weights[span], gemm))
    return y


def _batches(ordered: Tensor) -> Iterator[tuple[slice, dict[int, int]]]:
    """Yield spans of the sorted ids, each with its number of rows by expert."""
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


def _terms(p: Problem, x: Tensor, ids: Tensor, weights: Tensor, gemm: Callable[[Tensor, Weight], Tensor]) -> Tensor:
    """Return each row's weighted float32 output. `gemm` multiplies each row by its own expert of a stack."""
    preact = gemm(x, p.gate_up).float()
    if p.up is not None:
        preact = torch.cat([preact, gemm(x, p.up).float()], 1)
    if p.weight_on_input:
        preact *= weights
    if p.gate_up_bias is not None:
        preact += p.gate_up_bias[ids]
    terms = gemm(p.activation(preact, p.interleaved).to(x.dtype), p.down).float()
    if p.down_bias is not None:
        terms += p.down_bias[ids]
    return terms if p.weight_on_input else terms.mul_(weights)


def _by_row(experts: list[int], rows: Tensor, weight: Tensor) -> Tensor:
    return torch.stack([torch.mv(weight[expert], row) for expert, row in zip(experts, rows.unbind(), strict=True)])


def _by_group(counts: dict[int, int], typical_rows: float, rows: Tensor, weight: Weight) -> Tensor:
    groups = zip(counts, rows.split_with_sizes(list(counts.values())), strict=True)
    outputs = [linear(own, weight[expert], typical_rows) for expert, own in groups]
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]
