"""The backward pass's large GEMMs on the Hopper kernels. The rest, and what these do not take, is Triton's."""

from typing import Any

import torch
from torch import Tensor

from ...activations import Activation
from ...problem import LoRA, Problem, present
from ..backward import DownGradients, GateUpGradients, Operand
from ..layout import dense_as, is_dense
from ..stages import Plan
from ..triton.backward import TritonBackward
from . import wgrad
from .forward import one_gemm
from .limits import MOST_ELEMENTS, unsupported
from .source import Role

_CONSUMER_OUTPUTS = 128


class HopperBackward(TritonBackward):
    def describe(self, p: Problem) -> str:
        return "triton" if p.quantized or unsupported(p) else "hopper"

    def down_dgrad(self, p: Problem, plan: Plan, grad_y: Tensor, preact: Tensor, with_h: bool) -> DownGradients:
        mirrored = mirrored_down(p)
        if mirrored is None:
            return super().down_dgrad(p, plan, grad_y, preact, with_h)
        grad_preact = preact.new_empty(preact.shape)
        h = preact.new_empty(len(preact), p.width) if with_h else None
        shape = (-(-p.width // _CONSUMER_OUTPUTS), *plan.row_of.shape)
        partials = None if p.weight_on_input else preact.new_zeros(shape, dtype=torch.float32)
        tensors = {"x": grad_y, "weights": p.weights, "saved": dense_as(preact)}
        tensors |= {"grad_saved": grad_preact, "h": h, "grad_weights": partials}
        grad_lora = one_gemm(mirrored, plan, Role(first_only=True), tensors, p.activation)
        return DownGradients(grad_preact, h, None if partials is None else partials.sum(0), grad_lora)

    def gate_up_dgrad(self, p: Problem, plan: Plan, grad_preact: Tensor, start: Tensor | None) -> GateUpGradients:
        mirrored = mirrored_gate_up(p)
        if mirrored is None or not all(t is None or is_dense(t) for t in (grad_preact, start)):
            return super().gate_up_dgrad(p, plan, grad_preact, start)
        out = torch.empty_like(p.x) if start is None else start
        tensors = {"out": out, "h": grad_preact, "parts": out.new_empty(len(grad_preact), out.shape[1])}
        grad_lora = one_gemm(mirrored, plan, Role(second_only=True, adds_to_out=start is not None), tensors)
        return GateUpGradients(out, None, grad_lora)

    def wgrad(self, left: Operand, right: Operand, plan: Plan, out: Tensor, factors: Tensor | None = None) -> None:
        if factors is None and wgrad.takes(left, right, plan, out):
            wgrad.grouped_wgrad(left, right, plan, out)
        else:
            super().wgrad(left, right, plan, out, factors)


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
    layer = Problem(
        x=p.x, gate_up=up, down=up.mT, weights=p.weights, ids=p.ids, activation=Activation("relu"), **fields
    )
    fits = 0 < present(p.ids).numel() * max(up.shape[1:]) < MOST_ELEMENTS
    return layer if fits and not unsupported(layer) else None


def _transposed(lora: LoRA | None) -> LoRA | None:
    return lora and LoRA(lora.b.mT, lora.a.mT, lora.scale)


BACKWARD = HopperBackward()
