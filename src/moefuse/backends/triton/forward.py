"""Launches the forward pass: logits, top-k and the three stages, or two GEMVs for one token."""

from torch import Tensor

from ...formats import Weight
from ...formats.activation import Rows, empty_rows
from ...formats.folding import folds
from ...problem import Problem, Routed, Saved, present
from ..layout import not_dense, with_dense_copies
from ..stages import Down, Up
from .gemv import gemv_experts
from .heuristics import Schedule, in_fp8
from .plan import forward_plan
from .router import route_tokens
from .stages import Shared, gather_gemm_activation, gemm_finalize


def forward(
    problem: Problem, out: Tensor, routed: Routed | None, saved: Saved | None = None, *, tiles: Schedule
) -> None:
    p = with_dense_copies(in_fp8(problem) if tiles.fp8_mma else problem, not_dense(problem))
    if p.routing is None:
        weights, ids, scores = present(p.weights), present(p.ids), None
    else:
        weights, ids, scores = route_tokens(p, routed)
    shared = None
    if p.shared_down is not None:
        h = _empty_h(p.shared_down, p.activation_formats[1], p.x, len(out))
        shared = Shared(present(p.shared_gate_up), p.shared_up, p.shared_down, h, scores, p.activation_formats[1])
    if not tiles.sorts:
        return gemv_experts(p, weights, ids, shared, out, saved, tiles)
    plan = forward_plan(ids, p.expert_map, p.experts, p.global_experts, max(tiles.up.rows, tiles.down.rows))
    h = _empty_h(p.down, p.activation_formats[0], p.x, plan.rows)
    on_input, on_output = (weights, None) if p.weight_on_input else (None, weights)
    partitions = tuple((index, p.options.partitions) for index in range(p.options.partitions))
    up = Up(p.x, p.gate_up, p.gate_up_bias, on_input, plan, h, p.activation, p.interleaved, partitions, p.options)
    gather_gemm_activation(up._replace(up=p.up), tiles.up, shared, p.gate_up_lora, saved)
    down = Down(h, p.down, p.down_bias, on_output, plan, out, partitions, p.options)
    gemm_finalize(down, tiles.down, shared, p.down_lora, saved)


def _empty_h(down: Weight, format: str | None, x: Tensor, rows: int) -> Rows:
    """Allocate what `down` multiplies, in the format that the reference rounds it to. W4A8 does that in a pass."""
    format = None if format == "fp8" and folds(down) else format
    global_scale = getattr(down, "input_scale", None) if format == "nvfp4" else None
    return empty_rows(x, rows, down.shape[-1], format, global_scale, bounded=global_scale is not None)
