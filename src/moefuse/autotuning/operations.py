"""Wraps the two kinds of call that can be tuned: a layer, and a GEMM stage. Both have the same members.

`with_own_inputs` gives a call with realistic routing, which keeps only the experts' tensors of the caller's. On such a
call, `with_new_outputs` allocates outputs full of NaN, so that whatever is not written fails the check. `prepare`
returns a function that fills them at those sizes, `result` their values by token, and `expected` the reference's.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import backends, reference
from ..backends.stages import ALIGNMENT, Down, Plan, Up, token_tile
from ..backends.torch.stages import gemm_operands, rows_at
from ..formats.activation import Rows, empty_rows, to_fp8, to_nvfp4, values_of
from ..problem import QUANTIZABLE, Problem, present

SKEW = 0.3  # All tokens' logits share a term of this relative spread, so that some experts are popular.


class Layer:
    """Holds one checked call of the whole layer, or of its experts with given ids, on one backend."""

    h_format = None  # Only the precision quantizes its activations.

    def __init__(self, backend: str, problem: Problem, out: Tensor | None = None) -> None:
        self.backend, self.problem, self._out, self.options = backend, problem, out, problem.options
        self.tokens, self.device, self.dtype = problem.x.shape[0], problem.x.device, problem.x.dtype
        self.matrices = {name: matrix for name in QUANTIZABLE if (matrix := getattr(problem, name)) is not None}

    def key_fields(self) -> list[str]:
        """Return its name and what else changes the work, but nothing that follows from T or a caller's outputs."""
        p = self.problem
        name = "experts" if p.router is None else "layer"
        return [name, f"top {p.top_k} of {p.global_experts}", *["interleaved"] * p.interleaved]

    def schedules(self) -> Sequence[Any]:
        return backends.load(self.backend).schedules(self.problem)

    def with_own_inputs(self, tokens: int, seed: int = 0) -> "Layer":
        p, draws, hidden = self.problem, _Draws(self.device, seed), self.problem.x.shape[1]
        tokens = min(tokens, backends.load(self.backend).tokens_per_call(p))
        # On these multiples a logit is exact in float32, so no order of summation routes a token differently.
        own: dict[str, Any] = {"x": _to_multiples(draws.skewed(tokens, hidden), 2**-5).to(p.x.dtype)}
        if p.router is not None:
            own["router"] = _to_multiples(draws.normal(p.experts, hidden) * hidden**-0.5, 2**-11).to(p.router.dtype)
            for name in ("router_bias", "selection_bias"):
                own[name] = None if (bias := getattr(p, name)) is None else torch.zeros_like(bias)
            if p.replayed_ids is not None:
                own["replayed_ids"] = draws.choice(tokens, p.top_k, p.experts)[1].to(p.replayed_ids.dtype)
        else:
            weights, ids = draws.choice(tokens, p.top_k, p.global_experts)
            own["weights"], own["ids"] = weights.to(present(p.weights).dtype), ids.to(present(p.ids).dtype)
            if p.expert_map is not None:
                first = torch.arange(p.global_experts, device=self.device, dtype=p.expert_map.dtype)
                own["expert_map"] = first.masked_fill(first >= p.experts, -1)
        return Layer(self.backend, p.replace(**own))

    def with_new_outputs(self) -> "Layer":
        return Layer(self.backend, self.problem, torch.full_like(self.problem.x, torch.nan))

    def prepare(self, schedule: Any) -> Callable[[Any], None]:
        forward = backends.load(self.backend).prepare(self.problem, schedule)
        return lambda layer: forward(layer.problem, layer.result(), None)

    def result(self) -> Tensor:
        return present(self._out)

    def expected(self, tokens: Tensor) -> Tensor:
        p = self.problem.for_tokens(tokens)
        return reference.layer(p.replace(x=_for_reference(p.x)))[0]


class Stage:
    """Holds one checked call of a GEMM stage on one backend. A partition is timed with all of its siblings running."""

    def __init__(self, backend: str, stage: Up | Down) -> None:
        name, like = ("gate_up", stage.x) if isinstance(stage, Up) else ("down", stage.out)
        self.backend, self.stage, self.matrices = backend, stage, {name: getattr(stage, name)}
        self.options = stage.options._replace(partitions=stage.partitions[0][1])
        self.tokens, self.device, self.dtype = len(like), like.device, like.dtype
        self.h_format = stage.h.format if isinstance(stage, Up) else None
        self._stages = backends.load(backend).stages(like.device)

    def key_fields(self) -> list[str]:
        s, plan = self.stage, self.stage.plan
        common = [f"top {plan.top_k} of {plan.global_experts}", f"h {s.h.format}", *["swizzled"] * s.h.swizzled]
        if isinstance(s, Down):
            return ["gemm_finalize", *common]
        form = "ungated" if not s.activation.gated else "interleaved" if s.interleaved else "gated"
        return ["gather_gemm_activation", *common, form]

    def schedules(self) -> Sequence[Any]:
        return self._stages.schedules(self.stage)

    def with_own_inputs(self, tokens: int, seed: int = 0) -> "Stage":
        s, like, draws, count = self.stage, self.stage.plan, _Draws(self.device, seed), self.options.partitions
        weights, ids = draws.choice(tokens, like.top_k, like.global_experts)
        height = token_tile(tokens, like.top_k, like.global_experts)
        plan = Plan.empty(ids, like.experts, like.global_experts, height, ALIGNMENT)
        self._stages.plan(ids, None, plan, ALIGNMENT)
        s = s._replace(plan=plan, bias=None, partitions=tuple((index, count) for index in range(count)))
        if isinstance(s, Up):
            x = draws.normal(tokens, s.x.shape[1]).to(self.dtype)
            return Stage(self.backend, s._replace(x=x, weights=None, h=_nan_rows(s, 0)))
        values = draws.normal(plan.rows, s.h.columns)
        if s.h.format == "nvfp4":  # Random scales are as good in either order.
            h = to_nvfp4(values, values.new_ones(()))._replace(global_scale=None, swizzled=s.h.swizzled)
        else:
            h = to_fp8(values) if s.h.format == "fp8" else Rows(values.to(self.dtype))
        return Stage(self.backend, s._replace(h=h, weights=weights, out=s.out.new_empty(tokens, s.out.shape[1])))

    def with_new_outputs(self) -> "Stage":
        if isinstance(s := self.stage, Up):
            return Stage(self.backend, s._replace(h=_nan_rows(s, s.plan.rows)))
        return Stage(self.backend, s._replace(out=torch.full_like(s.out, torch.nan)))

    def prepare(self, schedule: Any) -> Callable[[Any], None]:
        run = self._stages.gather_gemm_activation if isinstance(self.stage, Up) else self._stages.gemm_finalize
        return lambda operation: run(operation.stage, schedule)

    def result(self) -> Tensor:
        if isinstance(self.stage, Down):
            return self.stage.out
        rows = self.stage.plan.row_of.flatten().long()
        values = values_of(rows_at(self.stage.h, 0, rows.clamp(min=0)))
        return values.masked_fill(rows[:, None] < 0, 0).view(self.tokens, -1)

    def expected(self, tokens: Tensor) -> Tensor:
        s, (stack,), rows = self.stage, self.matrices.values(), self.stage.plan.row_of[tokens].flatten().long()
        experts = torch.bucketize(rows, s.plan.bounds[1:-1], right=True).masked_fill(rows < 0, -1)
        parts = rows.new_zeros(len(rows), s.h.columns if isinstance(s, Up) else s.out.shape[1], dtype=torch.float32)
        for expert, slots in reference.slots_by_expert(experts):
            given = Rows(s.x[tokens[slots // s.plan.top_k]]) if isinstance(s, Up) else rows_at(s.h, expert, rows[slots])
            values, matrix = gemm_operands(given, stack[expert], s.options)
            acc = reference.linear(_for_reference(values), matrix)
            parts[slots] = (s.activation(acc, s.interleaved) if isinstance(s, Up) else acc).float()
        parts = parts.unflatten(0, (len(tokens), -1))
        return parts.flatten(1) if isinstance(s, Up) else (parts * present(s.weights)[tokens, :, None]).sum(1)


Operation = Layer | Stage


class _Draws:
    """Draws random float32 tensors from a generator of its own."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self._device, self._generator = device, torch.Generator(device).manual_seed(seed)

    def normal(self, rows: int, columns: int) -> Tensor:
        return torch.randn(rows, columns, generator=self._generator, device=self._device, dtype=torch.float32)

    def skewed(self, tokens: int, columns: int) -> Tensor:
        return self.normal(tokens, columns).add_(self.normal(1, columns), alpha=SKEW)

    def choice(self, tokens: int, top_k: int, experts: int) -> tuple[Tensor, Tensor]:
        """Return weights and int64 ids. Token 0 takes expert 0, so that a rank with the first experts has work."""
        logits = self.skewed(tokens, max(experts, top_k))
        logits[0, 0] = logits.max() + 1
        best, ids = logits.topk(top_k)
        return best.softmax(-1), ids


def _nan_rows(up: Up, rows: int) -> Rows:
    h = empty_rows(up.x, rows, up.h.columns, up.h.format)._replace(swizzled=up.h.swizzled)
    for part in (h.data, h.scale):
        if part is not None:
            part.view(torch.uint8).fill_(255)
    return h


def _to_multiples(values: Tensor, step: float) -> Tensor:
    return values.div_(step).round_().mul_(step)


def _for_reference(rows: Tensor) -> Tensor:
    """Upcast float32 to float64, since torch's own float32 GEMMs may be set to TF32."""
    return rows.double() if rows.dtype == torch.float32 and not rows.is_mps else rows
