"""Launches the steps of the backward pass that `backends/backward.py` describes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...formats import QuantizedWeight, Weight
from ...formats.activation import Rows
from ...problem import Problem, present
from ..backward import Backward, DownGradients, GateUpGradients, Operand
from ..layout import dense_as
from ..stages import Plan, token_tile
from . import adapters, router
from .backward_heuristics import DOWN_DGRAD, GATE_UP_DGRAD, dgrad_tile
from .device import target_of
from .dgrad import Epilogue, grouped_dgrad, weighted_input_kernel
from .gemm import grouped_gemm, sum_slots
from .heuristics import Gemm, stage_tile, stage_tiles
from .plan import fill_plan
from .projection import Projection
from .wgrad import grouped_wgrad


class TritonBackward(Backward):
    dense_factor = staticmethod(adapters.dense_factor)
    wgrad = staticmethod(grouped_wgrad)
    shrink = staticmethod(adapters.shrink)
    routing_backward = staticmethod(router.routing_backward)

    def describe(self, p: Problem) -> str:
        return "triton"

    def sort(self, ids: Tensor, experts: int) -> Plan:
        plan = Plan.empty(ids, experts, experts, token_tile(len(ids), ids.shape[1], experts), 1)
        fill_plan(ids, None, plan, 1)
        return plan

    def recompute(self, p: Problem, plan: Plan, out: Tensor) -> None:
        target, bias = target_of(out.device), None if p.gate_up_bias is None else dense_as(p.gate_up_bias)
        gemm = Gemm([(None, p.gate_up)], out.itemsize, isinstance(p.gate_up, QuantizedWeight))
        grouped_gemm(
            *(Projection.of(Rows(p.x), Rows(out), p.gate_up, bias=bias), None, plan),
            *(stage_tile(plan.tile_rows, gemm, target.gpu), target),
            slots_per_row=p.top_k,
            scatter=True,
            before_bias=p.weights if p.weight_on_input else None,
        )

    def linear(self, rows: Operand, weight: Weight, plan: Plan, out: Tensor, transposed: bool, invariant: bool) -> None:
        target, packed = target_of(out.device), isinstance(weight, QuantizedWeight)
        if isinstance(weight, Tensor) and transposed:
            weight, transposed = weight.mT, False
        tile = next(stage_tiles(plan.tile_rows, Gemm([(None, weight)], out.itemsize, packed), target.gpu, invariant))
        projection = Projection.of(Rows(rows.rows), Rows(out), weight, transposed=transposed)
        grouped_gemm(projection, None, plan, tile, target, slots_per_row=rows.sharing, scatter=True)

    def down_dgrad(self, p: Problem, plan: Plan, grad_y: Tensor, preact: Tensor, with_h: bool) -> DownGradients:
        low_rank = self.low_rank(Operand(grad_y, p.top_k), p.down_lora, plan)
        tile = dgrad_tile(DOWN_DGRAD, plan.tile_rows, p.down, grad_y.itemsize, target_of(grad_y.device).gpu)
        grad_preact, weights, partials = preact.new_empty(preact.shape), None, None
        h = preact.new_empty(len(preact), p.width) if with_h else None
        if not p.weight_on_input:
            shape = (*plan.row_of.shape, triton.cdiv(p.width, tile.columns))
            weights, partials = p.weights, preact.new_zeros(shape, dtype=torch.float32)
        flags = map(tl.constexpr, (p.interleaved and p.activation.gated, with_h))
        epilogue = Epilogue(dense_as(preact), grad_preact, weights, partials, *flags)
        grouped_dgrad(p, grad_y, grad_preact[:, : p.width] if h is None else h, p.down, low_rank, epilogue, plan, tile)
        return DownGradients(grad_preact, h, None if partials is None else partials.sum(2), low_rank and low_rank.rows)

    def gate_up_dgrad(self, p: Problem, plan: Plan, grad_preact: Tensor, start: Tensor | None) -> GateUpGradients:
        low_rank = self.low_rank(Operand(grad_preact), p.gate_up_lora, plan)
        hidden, target, grad_weights = p.x.shape[1], target_of(p.x.device), None
        tile = dgrad_tile(GATE_UP_DGRAD, plan.tile_rows, p.gate_up, p.x.itemsize, target.gpu)
        parts, grad_x = p.x.new_empty(plan.row_of.numel(), hidden), torch.empty_like(p.x) if start is None else start
        grouped_dgrad(p, grad_preact, parts, p.gate_up, low_rank, None, plan, tile)
        if p.weight_on_input:
            grad_weights = torch.empty_like(present(p.weights), dtype=torch.float32)
            weighted_input_kernel[(len(parts),)](
                parts, plan.row_of, p.x, p.weights, grad_weights, hidden, p.top_k, **target.launch(warps=4)
            )
        sum_slots(parts, plan, grad_x, range(hidden), target, shared=start is not None, shared_scores=None)
        return GateUpGradients(grad_x, grad_weights, low_rank and low_rank.rows)


BACKWARD = TritonBackward()
