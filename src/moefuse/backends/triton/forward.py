"""The forward pass as a chain of launches: logits, top-k and the three stages, or two GEMVs for one token."""

from torch import Tensor

from ...formats.activation import Rows
from ...problem import Problem, Routed, Saved, present
from ..layout import not_dense, with_dense_copies
from ..stages import Plan, activations_for, stages_of
from .gemv import stream_down, stream_low_rank, stream_up
from .heuristics import Schedule
from .plan import Choice, fill_plan
from .projection import Projection
from .router import route_tokens
from .stages import Shared, gather_gemm_activation, gemm_finalize


def forward(
    problem: Problem, out: Tensor, routed: Routed | None, saved: Saved | None = None, *, tiles: Schedule
) -> None:
    p = with_dense_copies(problem, not_dense(problem))
    if p.routing is None:
        weights, ids, scores = present(p.weights), present(p.ids), None
    else:
        weights, ids, scores = route_tokens(p, routed)
    shared = None
    if p.shared_down is not None:
        h = activations_for(p.shared_down, p.activation_formats[1], p.x, len(out))
        shared = Shared(present(p.shared_gate_up), p.shared_up, p.shared_down, h, scores)
    (_in_stages if tiles.sorts else _streamed)(p, weights, ids, shared, out, saved, tiles)


def _in_stages(
    p: Problem, weights: Tensor, ids: Tensor, shared: Shared | None, out: Tensor, saved: Saved | None, tiles: Schedule
) -> None:
    plan = Plan.empty(ids, p.experts, p.global_experts, max(tiles.up.rows, tiles.down.rows), 1)
    fill_plan(ids, p.expert_map, plan, 1)
    up, down = stages_of(p, weights, plan, out)
    gather_gemm_activation(up, tiles.up, shared, p.gate_up_lora, saved)
    gemm_finalize(down, tiles.down, shared, p.down_lora, saved)


def _streamed(
    p: Problem, weights: Tensor, ids: Tensor, shared: Shared | None, out: Tensor, saved: Saved | None, tiles: Schedule
) -> None:
    x, h, y, gated = Rows(p.x), Rows(out.new_empty(ids.numel(), p.width)), Rows(out), p.activation.gated
    up = Projection.of(x, h, p.gate_up, None, p.gate_up_bias, gated, p.interleaved)
    down = Projection.of(h, y, p.down, bias=p.down_bias)
    shared_up = shared_down = scores = None
    if shared is not None:
        shared_up = Projection.of(x, shared.h, shared.activated, shared.linear, gated=gated)
        shared_down, scores = Projection.of(shared.h, y, shared.down), shared.scores
    choice = Choice.of(ids, p.expert_map, p.experts)
    on_input, on_output = (weights, None) if p.weight_on_input else (None, weights)
    if saved is not None:
        up, shared_up = up._replace(saved=saved.preact), shared_up and shared_up._replace(saved=saved.shared)
    if p.gate_up_lora is not None:
        up = up.plus(stream_low_rank(p.x, p.gate_up_lora, choice, saved and saved.lora_x))
    stream_up(up, shared_up, choice, tiles.up, on_input, p.activation)
    if p.down_lora is not None:
        down = down.plus(stream_low_rank(h.data, p.down_lora, choice, saved and saved.lora_h))
    stream_down(down, shared_down, choice, tiles.down, on_output, scores)
