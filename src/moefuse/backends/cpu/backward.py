"""Run the backward pass's GEMMs in C++, each for all experts at once, and the steps between them in torch."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...formats import QuantizedWeight, Weight
from ...problem import Problem, present
from ..backward import Backward, DownGradients, GateUpGradients, LowRank, Operand
from ..stages import Plan
from . import extension, heuristics, native, records

CHUNK_FLOATS = 2**22  # A float32 temporary between two steps holds about so many.


class CpuBackward(Backward):
    def describe(self, p: Problem) -> str:
        reason = native.unreadable(p)
        return "cpu" if reason is None else f"torch, since {reason}"

    def sort(self, ids: Tensor, experts: int) -> Plan:
        """The kernels make their own tasks, so the plan has no tiles."""
        keys, slots = ids.flatten().masked_fill(ids.flatten() < 0, experts).sort(stable=True)
        bounds = torch.searchsorted(keys, torch.arange(experts + 2, dtype=keys.dtype), out_int32=True)
        bounds[-1] = 0
        row_of = (
            torch.empty_like(slots)
            .index_copy_(0, slots, torch.arange(len(slots)))
            .view_as(ids)
            .masked_fill_(ids < 0, -1)
        )
        return Plan(row_of.int(), slots.int(), bounds, bounds.new_empty(0, 3), 0, experts)

    def recompute(self, p: Problem, plan: Plan, out: Tensor) -> None:
        if native.unreadable(p):
            return super().recompute(p, plan, out)
        for rows, slots in _chunks(plan, out.shape[1]):
            total = out.new_empty(len(rows), out.shape[1], dtype=torch.float32)
            for weight, part in zip((p.gate_up, p.up), total.split(p.gate_up.shape[1], 1), strict=False):
                _multiply(Operand(p.x, p.top_k), present(weight), plan, rows, Operand(part), False)
            if p.weight_on_input:
                total *= present(p.weights).view(-1, 1)[slots]
            if p.gate_up_bias is not None:
                total += p.gate_up_bias[present(p.ids).view(-1)[slots]]
            out[slots] = total.to(out.dtype)

    def linear(self, rows: Operand, weight: Weight, plan: Plan, out: Tensor, transposed: bool, invariant: bool) -> None:
        if records.unreadable("weight", weight):
            return super().linear(rows, weight, plan, out, transposed, invariant)
        _multiply(rows, weight, plan, range(plan.rows), Operand(out, 1), transposed, invariant=invariant)

    def down_dgrad(self, p: Problem, plan: Plan, grad_y: Tensor, preact: Tensor, with_h: bool) -> DownGradients:
        if native.unreadable(p):
            return super().down_dgrad(p, plan, grad_y, preact, with_h)
        grad_out = Operand(grad_y, p.top_k)
        low_rank, grad_preact = self.low_rank(grad_out, p.down_lora, plan), torch.empty_like(preact)
        weighted = preact.new_empty(len(preact), p.width) if with_h else None
        grad_weights = None if p.weight_on_input else torch.zeros_like(present(p.ids), dtype=torch.float32)
        for rows, slots in _chunks(plan, preact.shape[1]):
            grad_h = _dgrad(grad_out, p.down, plan, rows, low_rank)
            own = preact.index_select(0, slots).float()
            h = p.activation(own, p.interleaved)
            if grad_weights is not None:
                grad_weights.view(-1)[slots] = torch.linalg.vecdot(grad_h, h)
                weights = present(p.weights).view(-1, 1)[slots].float()
                grad_h, h = grad_h.mul_(weights), h * weights if with_h else h
            grad_preact[rows.start : rows.stop] = p.activation.backward(grad_h, own, p.interleaved)
            if weighted is not None:
                weighted[rows.start : rows.stop] = h
        return DownGradients(grad_preact, weighted, grad_weights, low_rank and low_rank.rows)

    def gate_up_dgrad(self, p: Problem, plan: Plan, grad_preact: Tensor, start: Tensor | None) -> GateUpGradients:
        if native.unreadable(p):
            return super().gate_up_dgrad(p, plan, grad_preact, start)
        low_rank = self.low_rank(Operand(grad_preact), p.gate_up_lora, plan)
        grad_x = torch.zeros_like(p.x, dtype=torch.float32) if start is None else start.float()
        grad_weights = torch.zeros_like(present(p.ids), dtype=torch.float32) if p.weight_on_input else None
        for rows, slots in _chunks(plan, p.x.shape[1]):
            part = _dgrad(Operand(grad_preact[:, : p.gate_up.shape[1]]), p.gate_up, plan, rows, low_rank)
            if p.up is not None:
                part += _dgrad(Operand(grad_preact[:, p.width :]), p.up, plan, rows, None)
            if grad_weights is not None:
                grad_weights.view(-1)[slots] = (part * p.x[slots // p.top_k]).sum(1)
                part *= present(p.weights).view(-1, 1)[slots]
            grad_x.index_add_(0, slots // p.top_k, part)
        return GateUpGradients(grad_x.to(p.x.dtype), grad_weights, low_rank and low_rank.rows)

    def wgrad(self, left: Operand, right: Operand, plan: Plan, out: Tensor, factors: Tensor | None = None) -> None:
        factors = None if factors is None else factors.float().contiguous()
        arguments = _operand(left), _operand(right), _sorted(plan, range(plan.rows))
        address = 0 if factors is None else factors.data_ptr()
        extension.module().wgrad(
            extension.kernels(), torch.get_num_threads(), *arguments, address, records.array_of(out)
        )

    def shrink(self, operand: Operand, weight: Tensor, plan: Plan, scale: float, dtype: torch.dtype) -> Tensor:
        out = operand.rows.new_empty(plan.rows, weight.shape[1], dtype=dtype)
        _multiply(operand, weight.contiguous(), plan, range(plan.rows), Operand(out), False, scale=scale)
        return out

    def laid_out(self, factor: Tensor, dtype: torch.dtype) -> Tensor:
        return factor


def _chunks(plan: Plan, columns: int) -> Iterator[tuple[range, Tensor]]:
    """Yield runs of the rows that have an expert, with their slots."""
    end, step = int(plan.bounds[-2]), max(1, CHUNK_FLOATS // columns)
    for first in range(0, end, step):
        rows = range(first, min(first + step, end))
        yield rows, plan.slots[first : rows.stop].long()


def _dgrad(grad: Operand, weight: Weight, plan: Plan, rows: range, low_rank: LowRank | None) -> Tensor:
    out = grad.rows.new_empty(len(rows), weight.shape[2], dtype=torch.float32)
    _multiply(grad, weight, plan, rows, Operand(out), True, low_rank)
    return out


def _multiply(
    x: Operand,
    weight: Weight,
    plan: Plan,
    rows: range,
    out: Operand,
    transposed: bool,
    low_rank: LowRank | None = None,
    *,
    scale: float = 1.0,
    invariant: bool = False,
) -> None:
    """Write `scale · x @ weight[e].T`, or without the `.T`, for those rows. If `out` is by row, it starts at them."""
    module, dgrad = extension.module(), transposed and isinstance(weight, QuantizedWeight)
    projections: Sequence[Any]
    if dgrad:
        projections = [module.Projection(records.matrix_of(weight), module.Array(), 0, weight.shape[2], 0)]
    else:
        projections = records.projections_of(weight.mT if transposed and isinstance(weight, Tensor) else weight)
    linear = module.Linear(projections, dgrad, 0 if invariant else heuristics.GEMV_ROWS, *heuristics.LINEAR_TASK)
    term = module.LowRank()
    if low_rank is not None:
        term = module.LowRank(_operand(Operand(low_rank.rows), rows.start), records.array_of(low_rank.weight))
    linear.run_grouped(
        *(extension.kernels(), torch.get_num_threads(), _operand(x, rows.start), _sorted(plan, rows)),
        *(-(-plan.rows // plan.global_experts), term, scale, _operand(out)),
    )


def _operand(operand: Operand, first_row: int = 0) -> Any:
    rows = operand.rows[first_row:] if first_row and operand.sharing is None else operand.rows
    return extension.module().Operand(records.array_of(rows), rows.shape[1], operand.sharing or 0)


def _sorted(plan: Plan, rows: range) -> Any:
    return extension.module().Sorted(plan.slots.data_ptr(), plan.bounds.data_ptr(), plan.experts, rows.start, rows.stop)


IN_CPP = CpuBackward()
