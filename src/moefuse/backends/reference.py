"""The specification as a backend: runs anywhere, and waits for the device."""

import torch
from torch import Tensor

from .. import reference
from ..formats.rows import FORMAT_OF_PRECISION
from ..formats.weight import Weight, widened
from ..problem import Problem, Routed
from ..routing import Routing, choose
from . import torch_stages
from .base import SCRATCH_BYTES, Backend


class ReferenceBackend(Backend):
    def unavailable(self, device: torch.device) -> str | None:
        return None

    def declines(self, problem: Problem) -> str | None:
        return super().declines(problem._replace(options=problem.options._replace(precision="a16", partitions=1)))

    def layer(self, problem: Problem) -> tuple[Tensor, Routed | None]:
        return reference.layer(problem)

    def linear(self, rows: Tensor, weight: Weight) -> Tensor:
        return reference.linear(rows, weight)

    def tokens_per_call(self, problem: Problem) -> int:
        p = problem
        if p.options.batch_invariant:
            return 1  # BLAS and vectorised functions round a row differently according to its neighbours
        floats = (p.top_k + 4) * p.x.shape[1] + 6 * max(p.width, p.shared_width) + 8 * p.experts
        return max(1, SCRATCH_BYTES // (8 * floats))

    def forward(self, problem: Problem, out: Tensor, routed: Routed | None) -> None:
        options = problem.options
        with torch._C._DisableAutocast():
            if options.partitions > 1 and not options.batch_invariant:  # the stages' sums have another order
                y, decided = reference.layer(problem, torch_stages.routed_experts)
            else:
                y, decided = (reference.layer if options.precision in FORMAT_OF_PRECISION else self.layer)(problem)
        out.copy_(y)
        if routed is not None and decided is not None:
            for kept, value in zip(routed, decided, strict=True):
                kept.copy_(value)

    def route(
        self, logits: Tensor, routing: Routing, selection_bias: Tensor | None, batch_invariant: bool
    ) -> tuple[Tensor, Tensor]:
        if not batch_invariant:
            return choose(logits, routing, selection_bias)
        weights, ids = zip(*(choose(row, routing, selection_bias) for row in logits.split(1)), strict=True)
        return torch.cat(weights), torch.cat(ids)

    def grouped_matmul(self, rows: Tensor, weight: Weight, ids: Tensor, transposed: bool = False) -> Tensor:
        out = rows.new_zeros(*ids.shape, weight.shape[2 if transposed else 1])
        for expert, slots in reference.slots_by_expert(ids):
            matrix = widened(weight[expert], torch.float32).T if transposed else weight[expert]
            out.flatten(0, 1)[slots] = self.linear(_rows_at(rows, slots, ids), matrix).to(out.dtype)
        return out

    def grouped_outer(self, left: Tensor, right: Tensor, ids: Tensor, experts: int) -> Tensor:
        out = left.new_zeros(experts, left.shape[2], right.shape[2])
        for expert, slots in reference.slots_by_expert(ids):
            out[expert] = _rows_at(left, slots, ids).float().T @ _rows_at(right, slots, ids).float()
        return out


def _rows_at(operand: Tensor, slots: Tensor, ids: Tensor) -> Tensor:
    return operand.expand(*ids.shape, -1)[slots // ids.shape[1], slots % ids.shape[1]]


backend = ReferenceBackend()
