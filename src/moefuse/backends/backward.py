"""Defines the backward pass's steps in plain torch, an expert at a time. A backend overrides those it has kernels for.

Every `Problem` here has `weights` and local int32 `ids`, contiguous, with -1 for a slot that has no expert. It has no
router and no shared expert: `ops/backward.py` runs the shared expert as a problem of its own.
All steps share one `Plan`, without padding. A tensor *by row* is in its order; rows that no slot owns are unspecified.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..formats.weight import Weight, dequantized
from ..problem import LoRA, Problem, present
from ..reference import in_whole_tiles
from ..routing import Routing, choose_backward
from .layout import dense_as
from .stages import Plan, fill_plan


class Operand(NamedTuple):
    """Holds a contiguous matrix that has a row for each slot."""

    rows: Tensor
    sharing: int | None = None  # slot s has row `s // sharing`: k for a tensor by token. None if it is by row.


class LowRank(NamedTuple):
    """Holds a LoRA expand, `rows @ weight[e].T`, which joins a GEMM's accumulator."""

    rows: Tensor  # [T·k, r], by row
    weight: Tensor  # [E, N, r]


class DownGradients(NamedTuple):
    grad_preact: Tensor  # [T·k, 2I] by row, in x's dtype: of the pre-activation, in its column order
    h: Tensor | None  # [T·k, I] by row, in x's dtype: times the routing weight, unless that is on the input
    grad_weights: Tensor | None  # float32 [T, k]: `h · (grad_y @ down)` before any weight; 0 where there is no expert
    grad_lora: Tensor | None  # the `rows` of `Backward.low_rank`, if `down` has an adapter


class GateUpGradients(NamedTuple):
    grad_x: Tensor  # in its dtype
    grad_weights: Tensor | None  # float32 [T, k], with `weight_on_input`
    grad_lora: Tensor | None  # the `rows` of `Backward.low_rank`, if `gate_up` has an adapter


class Backward:
    def describe(self, p: Problem) -> str:
        """Name what runs this problem's large GEMMs, and why if that is not the fastest that the device has."""
        return "torch"

    def sort(self, ids: Tensor, experts: int) -> Plan:
        plan = Plan.empty(ids, experts, experts, 128, 1)
        fill_plan(ids, None, plan, 1)
        return plan

    def recompute(self, p: Problem, plan: Plan, out: Tensor) -> None:
        """Compute `Saved.preact` again, for a forward pass that does not fill it."""
        for expert, _, slots in _groups(plan):
            acc = p.x[slots // p.top_k].float() @ dequantized(p.gate_up[expert], torch.float32).T
            if p.weight_on_input:
                acc *= _weights_at(p, slots)
            out[slots] = (acc if p.gate_up_bias is None else acc + p.gate_up_bias[expert]).to(out.dtype)

    def linear(self, rows: Operand, weight: Weight, plan: Plan, out: Tensor, transposed: bool, invariant: bool) -> None:
        """Write `rows @ weight[e].T`, or `rows @ weight[e]` if `transposed`, to each slot's row of `out`."""
        for expert, _, slots in _groups(plan):
            matrix = dequantized(weight[expert], torch.float32)
            for own in slots.split(1 if invariant else len(slots)):
                padded = in_whole_tiles(rows.rows[own // present(rows.sharing)]).float()
                out[own] = (padded @ (matrix if transposed else matrix.T))[: len(own)].to(out.dtype)

    # The activations' half.

    def down_dgrad(self, p: Problem, plan: Plan, grad_y: Tensor, preact: Tensor, with_h: bool) -> DownGradients:
        """Gather `grad_y`, multiply by `down` and go back through the activation.

        With `weight_on_input` no routing weight is read, and `grad_weights` is left to `gate_up_dgrad`.
        """
        low_rank = self.low_rank(Operand(grad_y, p.top_k), p.down_lora, plan)
        grad_preact = torch.empty_like(preact)
        weighted = preact.new_empty(len(preact), p.width) if with_h else None
        grad_weights = None if p.weight_on_input else torch.zeros_like(present(p.ids), dtype=torch.float32)
        for expert, rows, slots in _groups(plan):
            grad_h = _dgrad(grad_y[slots // p.top_k], p.down, low_rank, expert, rows)
            own = preact[slots].float()
            h = p.activation(own, p.interleaved)
            if grad_weights is not None:
                grad_weights.view(-1)[slots] = (grad_h * h).sum(1)
                grad_h, h = grad_h * _weights_at(p, slots), h * _weights_at(p, slots)
            grad_preact[rows] = p.activation.backward(grad_h, own, p.interleaved)
            if weighted is not None:
                weighted[rows] = h
        return DownGradients(grad_preact, weighted, grad_weights, low_rank and low_rank.rows)

    def gate_up_dgrad(self, p: Problem, plan: Plan, grad_preact: Tensor, start: Tensor | None) -> GateUpGradients:
        """Multiply by `gate_up` and add each token's slots, in a fixed order, to `start`, which may be overwritten."""
        low_rank = self.low_rank(Operand(grad_preact), p.gate_up_lora, plan)
        grad_x = torch.zeros_like(p.x, dtype=torch.float32) if start is None else start.float()
        grad_weights = torch.zeros_like(present(p.ids), dtype=torch.float32) if p.weight_on_input else None
        for expert, rows, slots in _groups(plan):
            part, tokens = _dgrad(grad_preact[rows], p.gate_up, low_rank, expert, rows), slots // p.top_k
            if grad_weights is not None:
                grad_weights.view(-1)[slots] = (part * p.x[tokens]).sum(1)
                part *= _weights_at(p, slots)
            if part.is_cpu:
                grad_x.index_add_(0, tokens, part)
            else:  # there `index_add_` uses atomics, and an id may repeat in a row
                grad_x.index_put_((tokens,), part, accumulate=True)
        return GateUpGradients(grad_x.to(p.x.dtype), grad_weights, low_rank and low_rank.rows)

    # The weights' half.

    def wgrad(self, left: Operand, right: Operand, plan: Plan, out: Tensor, factors: Tensor | None = None) -> None:
        """Compute `out[e] = Σ factors[slot] · outer(left, right)` over the expert's slots, in rising order.

        `out` is `[E, N, K]`, contiguous, in any float dtype. An expert without slots gets zeros.
        """
        out[(plan.bounds[1:-1] == plan.bounds[:-2]).nonzero()[:, 0]] = 0
        for expert, rows, slots in _groups(plan):
            lefts, rights = (_gather(operand, rows, slots) for operand in (left, right))
            lefts = lefts if factors is None else lefts * factors.view(-1, 1)[slots]
            if out.dtype == torch.float32:
                torch.mm(lefts.T, rights, out=out[expert])
            else:
                out[expert] = lefts.T @ rights

    # The small steps, of adapters, biases and the router.

    def dense_factor(self, factor: Tensor, dtype: torch.dtype) -> Tensor:
        """Return an adapter's factor as the other steps take it, for x of that dtype."""
        return dense_as(factor, torch.float32)

    def low_rank(self, grad: Operand, lora: LoRA | None, plan: Plan) -> LowRank | None:
        """Return an adapter's term in the gradient of a GEMM's input, given that of its output."""
        if lora is None:
            return None
        dtype = grad.rows.dtype
        rows = self.shrink(grad, self.dense_factor(lora.b, dtype).mT, plan, lora.scale, dtype)
        return LowRank(rows, self.dense_factor(lora.a, dtype).mT)

    def shrink(self, operand: Operand, weight: Tensor, plan: Plan, scale: float, dtype: torch.dtype) -> Tensor:
        """Compute the LoRA shrink `scale · operand @ weight[e].T` by row, for a weight `[E, r, K]`."""
        out = operand.rows.new_empty(plan.rows, weight.shape[1], dtype=dtype)
        for expert, rows, slots in _groups(plan):
            out[rows] = scale * (_gather(operand, rows, slots) @ weight[expert].float().T)
        return out

    def routing_backward(
        self, grad_weights: Tensor, logits: Tensor, ids: Tensor, routing: Routing, dtype: torch.dtype
    ) -> Tensor:
        """Return `routing.choose_backward`, rounded to `dtype`."""
        return choose_backward(grad_weights, logits, ids, routing).to(dtype)


def _groups(plan: Plan) -> Iterator[tuple[int, slice, Tensor]]:
    """Yield each expert that has work, with its rows and their slots."""
    slots = plan.slots.long()
    for expert, (first, end) in enumerate(pairwise(plan.bounds[:-1].tolist())):
        if first < end:
            yield expert, slice(first, end), slots[first:end]


def _gather(operand: Operand, rows: slice, slots: Tensor) -> Tensor:
    return operand.rows[rows if operand.sharing is None else slots // operand.sharing].float()


def _weights_at(p: Problem, slots: Tensor) -> Tensor:
    return present(p.weights).view(-1, 1)[slots].float()


def _dgrad(own: Tensor, weight: Weight, low_rank: LowRank | None, expert: int, rows: slice) -> Tensor:
    acc = own.float() @ dequantized(weight[expert], torch.float32)
    return acc if low_rank is None else acc.addmm_(low_rank.rows[rows].float(), low_rank.weight[expert].float().T)


IN_TORCH = Backward()
