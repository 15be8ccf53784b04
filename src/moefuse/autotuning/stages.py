"""The two GEMM stages as operations to tune. A partition's schedule is timed with all of its siblings running."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from .. import backends, reference
from ..backends.stages import Down, Plan, Up
from ..backends.torch.stages import gemm_input, rows_at
from ..backends.triton.heuristics import token_tile
from ..formats import Weight
from ..formats.activation import Rows, empty_rows, to_fp8, to_nvfp4, values_of
from .operation import Draws, Operation, for_reference


class _Stage(Operation):
    def __init__(self, backend: str, stage: Any, name: str, like: Tensor) -> None:
        self.backend, self.stage, self.matrices = backend, stage, {name: getattr(stage, name)}
        self.options = stage.options._replace(partitions=stage.partitions[0][1])
        self.tokens, self.device, self.dtype = len(like), like.device, like.dtype
        self._stages = backends.load(backend).stages(like.device)

    def schedules(self) -> Sequence[Any]:
        return self._stages.schedules(self.stage)

    def _key_fields(self, name: str) -> list[str]:
        plan, h = self.stage.plan, self.stage.h
        return [
            name,
            f"top {plan.row_of.shape[1]} of {plan.global_experts}",
            f"h {h.format}",
            *["swizzled"] * h.swizzled,
        ]

    def _with(self, **fields: Any) -> Self:
        return type(self)(self.backend, self.stage._replace(**fields))  # type: ignore[call-arg]

    def _with_own_routing(self, tokens: int, draws: Draws) -> tuple[Tensor, dict[str, Any]]:
        """Routing weights, and new values for the fields that both stages have."""
        like, shares = self.stage.plan, self.options.partitions
        weights, ids = draws.choice(tokens, like.row_of.shape[1], like.global_experts)
        height = token_tile(tokens, ids.shape[1], like.global_experts)
        plan = Plan.empty(ids, like.experts, like.global_experts, height, 128)
        self._stages.plan(ids, None, plan, 128)
        return weights, {"plan": plan, "bias": None, "partitions": tuple((share, shares) for share in range(shares))}

    def _slots(self, tokens: Tensor) -> Iterator[tuple[int, Weight, Tensor, Tensor]]:
        """Each expert and its matrix, with its places among those tokens' slots, and their rows."""
        plan, (stack,) = self.stage.plan, self.matrices.values()
        rows = plan.row_of[tokens].flatten()
        experts = torch.bucketize(rows, plan.bounds[1:-1], right=True).masked_fill(rows < 0, -1)
        for expert, places in reference.slots_by_expert(experts):
            yield expert, stack[expert], places, rows[places].long()


class _GatherGemmActivation(_Stage):
    def __init__(self, backend: str, stage: Up) -> None:
        super().__init__(backend, stage, "gate_up", stage.x)

    def key_fields(self) -> list[str]:
        form = "ungated" if not self.stage.activation.gated else "interleaved" if self.stage.interleaved else "gated"
        return [*self._key_fields("gather_gemm_activation"), form]

    def rounded_to(self) -> list[str]:
        return [self.stage.h.format] if self.stage.h.format else []

    def with_own_inputs(self, tokens: int, seed: int = 0) -> Self:
        draws = Draws(self.device, seed)
        x = draws.normal(tokens, self.stage.x.shape[1]).to(self.dtype)
        _, common = self._with_own_routing(tokens, draws)
        return self._with(x=x, weights=None, h=self._empty_h(0), **common)

    def with_new_outputs(self) -> Self:
        new = self._empty_h(self.stage.plan.rows)
        for part in (new.data, new.scale):
            if part is not None:
                part.view(torch.uint8).fill_(255)
        return self._with(h=new)

    def _empty_h(self, rows: int) -> Rows:
        like = self.stage.h
        return empty_rows(self.stage.x, rows, like.columns, like.format)._replace(swizzled=like.swizzled)

    def prepare(self, schedule: Any) -> Callable[[Self], None]:
        return lambda operation: self._stages.gather_gemm_activation(operation.stage, schedule)

    def result(self) -> Tensor:
        rows = self.stage.plan.row_of.flatten().long()
        values = values_of(rows_at(self.stage.h, 0, rows.clamp(min=0)))
        return values.masked_fill(rows[:, None] < 0, 0).view(self.tokens, -1)

    def expected(self, tokens: Tensor) -> Tensor:
        up, top_k = self.stage, self.stage.plan.row_of.shape[1]
        h = up.x.new_zeros(len(tokens) * top_k, up.h.columns, dtype=torch.float32)
        for _, matrix, places, _ in self._slots(tokens):
            x = gemm_input(Rows(for_reference(up.x[tokens[places // top_k]])), matrix, up.options)
            h[places] = up.activation(reference.linear(x, matrix), up.interleaved).float()
        return h.view(len(tokens), -1)


class _GemmFinalize(_Stage):
    def __init__(self, backend: str, stage: Down) -> None:
        super().__init__(backend, stage, "down", stage.out)

    def key_fields(self) -> list[str]:
        return self._key_fields("gemm_finalize")

    def with_own_inputs(self, tokens: int, seed: int = 0) -> Self:
        draws, like, out = Draws(self.device, seed), self.stage.h, self.stage.out
        weights, common = self._with_own_routing(tokens, draws)
        values = draws.normal(common["plan"].rows, like.columns)
        if like.format == "nvfp4":  # random scales are as good in either order
            h = to_nvfp4(values, values.new_ones(()))._replace(global_scale=None, swizzled=like.swizzled)
        else:
            h = to_fp8(values) if like.format else Rows(values.to(self.dtype))
        return self._with(h=h, weights=weights, out=out.new_empty(tokens, out.shape[1]), **common)

    def with_new_outputs(self) -> Self:
        return self._with(out=torch.full_like(self.stage.out, torch.nan))

    def prepare(self, schedule: Any) -> Callable[[Self], None]:
        return lambda operation: self._stages.gemm_finalize(operation.stage, schedule)

    def result(self) -> Tensor:
        return self.stage.out

    def expected(self, tokens: Tensor) -> Tensor:
        down, weights = self.stage, self.stage.weights[tokens]
        parts = weights.new_zeros(weights.numel(), down.out.shape[1])
        for expert, matrix, places, rows in self._slots(tokens):
            h = gemm_input(rows_at(down.h, expert, rows), matrix, down.options)
            parts[places] = reference.linear(for_reference(h), matrix).float()
        return (parts.unflatten(0, weights.shape) * weights[..., None]).sum(1)


def operation_of(backend: str, stage: Up | Down) -> Operation:
    return _GatherGemmActivation(backend, stage) if isinstance(stage, Up) else _GemmFinalize(backend, stage)
