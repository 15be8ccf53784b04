"""The backward pass's steps as launches, as `backends/backward.py` describes them."""

import torch
from torch import Tensor

from ...formats import QuantizedWeight
from ...formats.activation import Rows
from ...problem import Problem
from ...routing import Routing
from ..backward import Backward, DownGradients, GateUpGradients, Operand
from ..layout import dense_as
from ..stages import Plan
from . import adapters, dgrad, router, wgrad
from .device import target_of
from .gemm import grouped_gemm
from .heuristics import Gemm, stage_tile, token_tile
from .plan import fill_plan
from .projection import Projection


class TritonBackward(Backward):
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

    def down_dgrad(self, p: Problem, plan: Plan, grad_y: Tensor, preact: Tensor, with_h: bool) -> DownGradients:
        low_rank = self.low_rank(Operand(grad_y, p.top_k), p.down_lora, plan)
        return dgrad.down_dgrad(p, plan, grad_y, dense_as(preact), low_rank, with_h)

    def gate_up_dgrad(self, p: Problem, plan: Plan, grad_preact: Tensor, start: Tensor | None) -> GateUpGradients:
        low_rank = self.low_rank(Operand(grad_preact), p.gate_up_lora, plan)
        return dgrad.gate_up_dgrad(p, plan, grad_preact, low_rank, start)

    def wgrad(self, left: Operand, right: Operand, plan: Plan, out: Tensor, factors: Tensor | None = None) -> None:
        wgrad.grouped_wgrad(left, right, plan, out, factors)

    def laid_out(self, factor: Tensor, dtype: torch.dtype) -> Tensor:
        return adapters.dense_factor(factor, dtype)

    def shrink(self, operand: Operand, weight: Tensor, plan: Plan, scale: float, dtype: torch.dtype) -> Tensor:
        return adapters.shrink(operand, weight, plan, scale, dtype)

    def routing_backward(
        self, grad_weights: Tensor, logits: Tensor, ids: Tensor, routing: Routing, dtype: torch.dtype
    ) -> Tensor:
        return router.routing_backward(grad_weights, logits, ids, routing, dtype)


BACKWARD = TritonBackward()
