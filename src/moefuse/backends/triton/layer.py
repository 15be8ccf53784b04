"""The forward pass as a chain of launches: logits, top-k, sort, two GEMMs and a sum, or fewer for a few tokens."""

from torch import Tensor

from ...problem import Problem, Routed, present
from ...tuning.triton import schedule
from ..layout import not_dense, with_dense_copies
from .device import target_of
from .gemm import grouped_gemm, sum_slots
from .gemv import stream_down, stream_up
from .plan import Choice, make_plan
from .projection import Projection
from .router import route_tokens


def forward(problem: Problem, out: Tensor, routed: Routed | None) -> None:
    p = with_dense_copies(problem, not_dense(problem))
    tiles, (tokens, hidden), top_k = schedule(p, target_of(out.device).shared_memory), out.shape, p.top_k
    if p.routing is None:
        weights, ids, shared_scores = present(p.weights), present(p.ids), None
    else:
        weights, ids, shared_scores = route_tokens(p, tiles.router, routed)
    choice = Choice.of(ids, p.expert_map, p.experts)
    on_input, on_output = (weights, None) if p.weight_on_input else (None, weights)

    h = out.new_empty(tokens * top_k, p.width)
    gated = p.activation.gated
    up = Projection.of(p.x, h, p.gate_up, None, p.gate_up_bias, gated, p.interleaved)
    parts = out.new_empty(tokens * top_k, hidden) if tiles.sorts else out
    down = Projection.of(h, parts, p.down, bias=p.down_bias)
    shared_up = shared_down = None
    if p.shared_down is not None:
        shared_h = out.new_empty(tokens, p.shared_width)
        shared_up = Projection.of(p.x, shared_h, present(p.shared_activated), p.shared_linear, gated=gated)
        shared_down = Projection.of(shared_h, out, p.shared_down)

    if tiles.sorts:
        plan = make_plan(choice, tiles.up.rows)
        grouped_gemm(
            up,
            shared_up,
            plan,
            tiles.up,
            slots_per_row=top_k,
            scatter=False,
            activation=p.activation,
            before_bias=on_input,
        )
        grouped_gemm(down, shared_down, plan, tiles.down, slots_per_row=None, scatter=True, after_bias=on_output)
        sum_slots(parts, choice, out, shared=shared_down is not None, shared_scores=shared_scores)
    else:
        stream_up(up, shared_up, choice, tiles.up, on_input, p.activation)
        stream_down(down, shared_down, choice, tiles.down, on_output, shared_scores)
