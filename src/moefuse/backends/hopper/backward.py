"""The backward pass's large GEMMs on the Hopper kernels. The rest, and what these do not take, is Triton's."""

from typing import Any

import torch
from torch import Tensor

from ...activations import Activation
from ...problem import LoRA, Problem, present
from ..backward import InputGradients, Operand, SlotGradients
from ..layout import dense_as, is_dense
from ..staging import Plan
from ..triton.backward import TritonBackward
from . import outer
from .layer import one_gemm
from .limits import MOST_ELEMENTS, unsupported
from .source import Role

_CONSUMER_OUTPUTS = 128


class HopperBackward(TritonBackward):
    def through_down(self, p: Problem, plan: Plan, grad_y: Tensor, projected: Tensor, with_h: bool) -> SlotGradients:
        mirrored = mirrored_down(p)
        if mirrored is None:
            return super().through_down(p, plan, grad_y, projected, with_h)
        grad_projected = projected.new_empty(projected.shape)
        h = projected.new_empty(len(projected), p.width) if with_h else None
        shape = (-(-p.width // _CONSUMER_OUTPUTS), *plan.row_of.shape)
        partials = None if p.weight_on_input else projected.new_zeros(shape, dtype=torch.float32)
        tensors = {"x": grad_y, "weights": p.weights, "saved": dense_as(projected)}
        tensors |= {"grad_saved": grad_projected, "h": h, "grad_weights": partials}
        grad_narrow = one_gemm(mirrored, plan, Role(first_only=True), tensors, p.activation)
        return SlotGradients(grad_projected, h, None if partials is None else partials.sum(0), grad_narrow)

    def through_gate_up(self, p: Problem, plan: Plan, grad_projected: Tensor, start: Tensor | None) -> InputGradients:
        mirrored = mirrored_gate_up(p)
        if mirrored is None or not all(t is None or is_dense(t) for t in (grad_projected, start)):
            return super().through_gate_up(p, plan, grad_projected, start)
        out = torch.empty_like(p.x) if start is None else start
        tensors = {"out": out, "h": grad_projected, "parts": out.new_empty(len(grad_projected), out.shape[1])}
        grad_narrow = one_gemm(mirrored, plan, Role(second_only=True, adds_to_out=start is not None), tensors)
        return InputGradients(out, None, grad_narrow)

    def outer(self, left: Operand, right: Operand, plan: Plan, out: Tensor, factors: Tensor | None = None) -> None:
        if factors is None and outer.takes(left, right, plan, out):
            outer.grouped_outer(left, right, plan, out)
        else:
            super().outer(left, right, plan, out, factors)


def mirrored_down(p: Problem) -> Problem | None:
    """A layer whose first GEMM gives the gradient of h, if the kernels take it."""
    if not isinstance(p.down, Tensor):
        return None
    options = {"interleaved": p.interleaved, "weight_on_input": p.weight_on_input}
    return _ungated_layer(p, p.down.mT, gate_up_lora=_transposed(p.down_lora), **options)


def mirrored_gate_up(p: Problem) -> Problem | None:
    """A layer whose second GEMM and sum give the gradient of x, if the kernels take it."""
    if not isinstance(p.gate_up, Tensor) or p.weight_on_input:
        return None
    # With `weight_on_input` the sum has no weights.
    return _ungated_layer(p, p.gate_up, down_lora=_transposed(p.gate_up_lora), weight_on_input=True)


def _ungated_layer(p: Problem, up: Tensor, **fields: Any) -> Problem | None:
    layer = Problem(p.x, up, up.mT, weights=p.weights, ids=p.ids, activation=Activation("relu"), **fields)
    fits = 0 < present(p.ids).numel() * max(up.shape[1:]) < MOST_ELEMENTS
    return layer if fits and not unsupported(layer) else None


def _transposed(lora: LoRA | None) -> LoRA | None:
    return lora and LoRA(lora.b.mT, lora.a.mT, lora.scale)


BACKWARD = HopperBackward()
