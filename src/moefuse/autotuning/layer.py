"""The whole layer, or its experts with given ids, as an operation to tune."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import backends, reference
from ..problem import QUANTIZABLE, Problem, present
from .operation import Draws, Operation, for_reference


class Layer(Operation):
    def __init__(self, backend: str, problem: Problem, out: Tensor | None = None) -> None:
        self.backend, self.problem, self._out, self.options = backend, problem, out, problem.options
        self.tokens, self.device, self.dtype = problem.x.shape[0], problem.x.device, problem.x.dtype
        self.matrices = {name: matrix for name in QUANTIZABLE if (matrix := getattr(problem, name)) is not None}

    def key_fields(self) -> list[str]:
        p = self.problem
        name = "experts" if p.router is None else "layer"
        return [name, f"top {p.top_k} of {p.global_experts}", *["interleaved"] * p.interleaved]

    def schedules(self) -> Sequence[Any]:
        return backends.load(self.backend).schedules(self.problem)

    def with_own_inputs(self, tokens: int, seed: int = 0) -> "Layer":
        p, draws, hidden = self.problem, Draws(self.device, seed), self.problem.x.shape[1]
        tokens = min(tokens, backends.load(self.backend).tokens_per_call(p))
        # On these grids a logit is exact in float32, so no order of summation routes a token differently.
        own: dict[str, Any] = {"x": _on_grid(draws.skewed(tokens, hidden), 2**-5).to(p.x.dtype)}
        if p.router is not None:
            own["router"] = _on_grid(draws.normal(p.experts, hidden) * hidden**-0.5, 2**-11).to(p.router.dtype)
            for name in ("router_bias", "selection_bias"):
                own[name] = None if (bias := getattr(p, name)) is None else torch.zeros_like(bias)
        else:
            weights, ids = draws.choice(tokens, p.top_k, p.global_experts)
            own["weights"], own["ids"] = weights.to(present(p.weights).dtype), ids.to(present(p.ids).dtype)
            if p.expert_map is not None:
                first = torch.arange(p.global_experts, device=self.device, dtype=p.expert_map.dtype)
                own["expert_map"] = first.masked_fill(first >= p.experts, -1)
        return Layer(self.backend, p.replace(**own))

    def with_new_outputs(self) -> "Layer":
        return Layer(self.backend, self.problem, torch.full_like(self.problem.x, torch.nan))

    def prepare(self, schedule: Any) -> Callable[["Layer"], None]:
        forward = backends.load(self.backend).prepare(self.problem, schedule)
        return lambda layer: forward(layer.problem, layer.result(), None)

    def result(self) -> Tensor:
        return present(self._out)

    def expected(self, tokens: Tensor) -> Tensor:
        p = self.problem.for_tokens(tokens)
        return reference.layer(p.replace(x=for_reference(p.x)))[0]


def _on_grid(values: Tensor, step: float) -> Tensor:
    return values.div_(step).round_().mul_(step)
