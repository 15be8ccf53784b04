"""The backward pass's two largest steps on the Hopper kernels. The rest, and what these do not take, is Triton's."""

import torch
from torch import Tensor

from ...activations import Activation
from ...problem import Problem, present
from ...tuning import hopper as tuning
from ..backward import LowRank, Operand
from ..layout import is_dense
from ..staging import Plan
from ..triton.backward import TritonBackward
from . import outer
from .layer import second_gemm
from .limits import unsupported

_MOST_PIECES = 2**31  # of 16 bytes in a buffer: the kernels count them in 32 bits


class HopperBackward(TritonBackward):
    def through_gate_up(
        self, p: Problem, plan: Plan, grad_projected: Tensor, low_rank: LowRank | None, start: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        mirrored = None if low_rank is not None or p.weight_on_input else mirrored_problem(p)
        dense = all(t is None or is_dense(t) for t in (grad_projected, start))
        if mirrored is None or not dense:
            return super().through_gate_up(p, plan, grad_projected, low_rank, start)
        out = torch.empty_like(p.x) if start is None else start
        second_gemm(mirrored, tuning.for_many_tokens(mirrored)[0], plan, grad_projected, out, start is not None)
        return out, None

    def outer(self, left: Operand, right: Operand, plan: Plan, out: Tensor, factors: Tensor | None = None) -> None:
        if factors is None and outer.takes(left, right, plan, out):
            outer.grouped_outer(left, right, plan, out)
        else:
            super().outer(left, right, plan, out, factors)


def mirrored_problem(p: Problem) -> Problem | None:
    """A layer whose second GEMM and sum give the gradient of x, if the kernels take it."""
    if (
        not isinstance(p.gate_up, Tensor)
        or not 0 < present(p.ids).numel() * max(p.gate_up.shape[1:]) < 8 * _MOST_PIECES
    ):
        return None
    mirrored = Problem(p.x, p.gate_up, p.gate_up.mT, weights=p.weights, ids=p.ids, activation=Activation("relu"))
    mirrored = mirrored._replace(weight_on_input=True)  # so that the sum has no weights
    return None if unsupported(mirrored) else mirrored


BACKWARD = HopperBackward()
