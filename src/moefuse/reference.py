"""Specifies the layer, in plain differentiable torch, for any device.

Accumulators are float32 (float64 if x is), and weights are dequantized to that, one expert at a time.
Between the two GEMMs the activation is rounded to x's dtype.
Under a8 and a4 each GEMM's input is quantized instead, the activation straight from float32. W4A8 alone rounds it to
x's dtype first, and rounds the weights too.
"""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .formats.activation import fake_quantize
from .formats.folding import folded, folds
from .formats.weight import Weight, dequantized
from .problem import LoRA, Problem, Routed, Saved, present
from .routing import choose

Linear = Callable[[Tensor, Weight], Tensor]
RoutedExperts = Callable[[Problem, Tensor, Tensor], Tensor]


def linear(rows: Tensor, weight: Weight) -> Tensor:
    """Return `rows @ weight.T` in float32 or wider."""
    wide = torch.promote_types(rows.dtype, torch.float32)
    # The rows are always copied, since BLAS rounds differently according to its operands' alignment.
    return rows.to(wide, copy=True, memory_format=torch.contiguous_format) @ dequantized(weight, wide).T


def router_logits(x: Tensor, router: Tensor, bias: Tensor | None) -> Tensor:
    return linear(x, router) if bias is None else linear(x, router) + bias


def gemm_input(rows: Tensor, weight: Weight, format: str | None, dtype: torch.dtype) -> Tensor:
    """Round rows as the GEMM with one matrix takes them: to `format`, or without one to `dtype`."""
    if format is None:
        return rows.to(dtype)
    return fake_quantize(rows.to(dtype).to(rows.dtype) if format == "fp8" and folds(weight) else rows, format, weight)


def gemm_weight(weight: Weight, format: str | None) -> Weight:
    """Return one matrix as a GEMM takes it whose input is in `format`."""
    return folded(weight) if format == "fp8" else weight


def in_whole_tiles(rows: Tensor) -> Tensor:
    """Pad rows with zeros. BLAS rounds a ragged last tile differently, which ties a row's bits to its group's size."""
    return F.pad(rows, (0, 0, 0, -rows.shape[0] % 4))


def local_ids(ids: Tensor, expert_map: Tensor | None, experts: int) -> Tensor:
    """Return each slot's index into the stack of experts, or -1 where it contributes nothing."""
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = expert_map[ids.masked_fill(~known, 0)].masked_fill(~known, -1)
    return ids.masked_fill((ids < 0) | (ids >= experts), -1)


def slots_by_expert(ids: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Yield each expert that has work, in rising order, with its positions in the flattened local `ids`."""
    ordered, slots = ids.flatten().sort(stable=True)
    experts, counts = ordered.unique_consecutive(return_counts=True)
    groups = zip(experts.tolist(), slots.split(counts.tolist()), strict=True) if len(slots) else ()
    return ((expert, own) for expert, own in groups if expert >= 0)


def gate_up_of(p: Problem, expert: int, format: str | None = None) -> Weight:
    """Return one expert's first matrix, joined if the problem has it in halves."""
    if p.up is None:
        return gemm_weight(p.gate_up[expert], format)
    wide = torch.promote_types(p.x.dtype, torch.float32)
    return torch.cat([dequantized(gemm_weight(half[expert], format), wide) for half in (p.gate_up, p.up)])


def routed_experts(p: Problem, weights: Tensor, ids: Tensor, saved: Saved | None = None) -> Tensor:
    """Return the weighted sum in float32 or wider, given local ids."""
    (tokens, top_k), wide = ids.shape, torch.promote_types(p.x.dtype, torch.float32)
    weights = weights.reshape(-1, 1).to(wide)
    parts = p.x.new_zeros(tokens * top_k, p.x.shape[1], dtype=wide)
    format = p.activation_formats[0]
    for expert, slots in slots_by_expert(ids):
        gate_up, down = gate_up_of(p, expert, format), p.down[expert]
        x = gemm_input(p.x[slots // top_k], p.gate_up[expert], format, p.x.dtype)
        preact = _adapted(x, gate_up, p.gate_up_lora, expert, slots, saved and saved.lora_x)
        if p.weight_on_input:
            preact = preact * weights[slots]
        if p.gate_up_bias is not None:
            preact = preact + p.gate_up_bias[expert]
        if saved is not None:
            saved.preact[slots] = preact.to(p.x.dtype)
        h = gemm_input(p.activation(preact, p.interleaved), down, format, p.x.dtype)
        part = _adapted(h, gemm_weight(down, format), p.down_lora, expert, slots, saved and saved.lora_h)
        if p.down_bias is not None:
            part = part + p.down_bias[expert]
        parts[slots] = part if p.weight_on_input else part * weights[slots]
    return parts.unflatten(0, (tokens, top_k)).sum(1)


def _adapted(
    rows: Tensor, weight: Weight, lora: LoRA | None, expert: int, slots: Tensor, kept: Tensor | None
) -> Tensor:
    """Run one GEMM. Its adapter's shrink is scaled, rounded to x's dtype, and put in its slots of `kept`."""
    rows = in_whole_tiles(rows)
    total = linear(rows, weight)
    if lora is not None:
        shrunk = (lora.scale * linear(rows, lora.a[expert])).to(rows.dtype)
        total = total + linear(shrunk, lora.b[expert])
        if kept is not None:
            kept[slots] = shrunk[: len(slots)]
    return total[: len(slots)]


def layer(
    p: Problem,
    routed_experts: RoutedExperts = routed_experts,
    shared_linear: Linear = linear,
    saved: Saved | None = None,
) -> tuple[Tensor, Routed | None]:
    """Return the output in x's dtype, and the router's decisions if the problem has a router."""
    routed = None
    if p.routing is None:
        y = routed_experts(p, present(p.weights), local_ids(present(p.ids), p.expert_map, p.experts))
    else:
        logits = router_logits(p.x, present(p.router), p.router_bias)
        routed = Routed(logits, *choose(logits, p.routing, p.selection_bias, p.replayed_ids))
        y = routed_experts(p, routed.weights, routed.ids)
    if p.shared_down is not None:
        y = y + _shared_expert(p, shared_linear, saved)
    return y.to(p.x.dtype), routed


def _shared_expert(p: Problem, matmul: Linear, saved: Saved | None) -> Tensor:
    gate_up, down = present(p.shared_gate_up), present(p.shared_down)
    format = p.activation_formats[1]
    x = gemm_input(p.x, gate_up, format, p.x.dtype)
    halves = (gemm_weight(half, format) for half in (gate_up, p.shared_up) if half is not None)
    preact = torch.cat([matmul(x, half) for half in halves], -1)
    if saved is not None:
        saved.shared.copy_(preact)
    y = matmul(gemm_input(p.activation(preact), down, format, p.x.dtype), gemm_weight(down, format))
    return y if p.shared_gate is None else y * linear(p.x, p.shared_gate[None]).sigmoid()
