"""The backward pass's steps as launches, as `backends/backward.py` describes them."""

import torch
from torch import Tensor

from ...formats import QuantizedWeight
from ...formats.rows import Rows
from ...problem import Problem
from ...routing import Routing
from ...tuning.triton import Gemm, stage_tile, token_tile
from ..backward import Backward, InputGradients, Operand, SlotGradients
from ..layout import dense_as
from ..staging import Plan
from . import adapters, outer, router, transposed
from .device import target_of
from .gemm import grouped_gemm
from .plan import fill_plan
from .projection import Projection


class TritonBackward(Backward):
    def sort(self, ids: Tensor, experts: int) -> Plan:
        plan = Plan.empty(ids, experts, experts, token_tile(len(ids), ids.shape[1], experts), 1)
        fill_plan(ids, None, plan, 1)
        return plan

    def project(self, p: Problem, plan: Plan, out: Tensor) -> None:
        target, bias = target_of(out.device), None if p.gate_up_bias is None else dense_as(p.gate_up_bias)
        gemm = Gemm([(None, p.gate_up)], out.itemsize, isinstance(p.gate_up, QuantizedWeight))
        grouped_gemm(
            *(Projection.of(Rows(p.x), Rows(out), p.gate_up, bias=bias), None, plan),
            *(stage_tile(plan.tile_rows, gemm, target.gpu), target),
            slots_per_row=p.top_k,
            scatter=True,
            before_bias=p.weights if p.weight_on_input else None,
        )

    def through_down(self, p: Problem, plan: Plan, grad_y: Tensor, projected: Tensor, with_h: bool) -> SlotGradients:
        low_rank = self.low_rank(Operand(grad_y, p.top_k), p.down_lora, plan)
        return transposed.through_down(p, plan, grad_y, dense_as(projected), low_rank, with_h)

    def through_gate_up(self, p: Problem, plan: Plan, grad_projected: Tensor, start: Tensor | None) -> InputGradients:
        low_rank = self.low_rank(Operand(grad_projected), p.gate_up_lora, plan)
        return transposed.through_gate_up(p, plan, grad_projected, low_rank, start)

    def outer(self, left: Operand, right: Operand, plan: Plan, out: Tensor, factors: Tensor | None = None) -> None:
        outer.grouped_outer(left, right, plan, out, factors)

    def laid_out(self, factor: Tensor, dtype: torch.dtype) -> Tensor:
        return adapters.dense_factor(factor, dtype)

    def narrow(self, operand: Operand, weight: Tensor, plan: Plan, scale: float, dtype: torch.dtype) -> Tensor:
        return adapters.narrow(operand, weight, plan, scale, dtype)

    def through_routing(
        self, grad_weights: Tensor, logits: Tensor, ids: Tensor, routing: Routing, dtype: torch.dtype
    ) -> Tensor:
        return router.through_routing(grad_weights, logits, ids, routing, dtype)


BACKWARD = TritonBackward()
