"""The tuner's own inputs. Of a caller's problem they keep only the experts, which are only read."""

from typing import Any

import torch
from torch import Tensor

from ..problem import Problem, present

SKEW = 0.3  # the spread of what all tokens' logits have in common, over that of the rest: some experts are popular


def own_inputs(problem: Problem, tokens: int, seed: int = 0) -> Problem:
    p, device, hidden = problem, problem.x.device, problem.x.shape[1]
    generator = torch.Generator(device).manual_seed(seed)

    def normal(rows: int, columns: int) -> Tensor:
        return torch.randn(rows, columns, generator=generator, device=device, dtype=torch.float32)

    def skewed(columns: int) -> Tensor:
        return normal(tokens, columns).add_(normal(1, columns), alpha=SKEW)

    # On these grids a logit is exact in float32, so no order of summation routes a token differently.
    own: dict[str, Any] = {"x": _on_grid(skewed(hidden), 2**-5).to(p.x.dtype)}
    if p.router is not None:
        own["router"] = _on_grid(normal(p.experts, hidden) * hidden**-0.5, 2**-11).to(p.router.dtype)
        for name in ("router_bias", "selection_bias"):
            own[name] = None if (bias := getattr(p, name)) is None else torch.zeros_like(bias)
    else:
        logits = skewed(max(p.global_experts, p.top_k))
        logits[0, 0] = logits.max() + 1  # even one token has a local expert
        best, ids = logits.topk(p.top_k)
        own["weights"], own["ids"] = best.softmax(-1).to(present(p.weights).dtype), ids.to(present(p.ids).dtype)
        if p.expert_map is not None:
            first = torch.arange(p.global_experts, device=device, dtype=p.expert_map.dtype)
            own["expert_map"] = first.masked_fill(first >= p.experts, -1)
    return p._replace(**own)


def _on_grid(values: Tensor, step: float) -> Tensor:
    return values.div_(step).round_().mul_(step)
