"""The two headers that are written for each variant: its constants, and wgmma in each of its widths."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...activations import Activation
from ...problem import Problem
from ...routing import Routing
from . import adapters
from .formats import C_TYPES, Coding, codings_of
from .heuristics import ROUTER_TILE, Schedule, few_token_splits
from .matrices import matrices_of, transposed_mask
from .wgmma import wgmma_in

LOGITS_SHARED_BYTES = 6 * 2 * ROUTER_TILE * 128
PTX_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}


def pipeline_bytes(schedule: Schedule) -> int:
    """With few tokens, room is left for the top-k's lists, and for `few_logits` to finish on the same SM."""
    return (217 if schedule.few_tokens else 227) * 1024


def logit_count(p: Problem) -> int:
    return p.experts + (p.shared_gate is not None)


class Role(NamedTuple):
    """What training wants of the kernels."""

    saves: bool = False  # the pre-activations
    first_only: bool = False  # the first GEMM on rows that are given sorted, then back through an activation
    second_only: bool = False  # the second GEMM and the sum, on such rows
    adds_to_out: bool = False

    @property
    def one_gemm(self) -> bool:
        return self.first_only or self.second_only


INFERENCE = Role()


class Variant(NamedTuple):
    """All that the kernels are compiled for. T is no part of it."""

    schedule: Schedule
    routes: bool
    partitions: int
    role: Role
    element: str  # as PTX names it
    codings: tuple[Coding, ...]
    declarations: tuple[str, ...]

    def headers(self) -> dict[str, str]:
        widths = sorted({*range(8, self.schedule.tile_tokens + 1, 8), ROUTER_TILE})
        return as_headers((*self.declarations, *declared(self.role._asdict())), wgmma_in(widths, self.element))


def as_headers(declarations: Iterable[str], wgmma: Iterable[str]) -> dict[str, str]:
    headers = {"variant.cuh": declarations, "wgmma.cuh": wgmma}
    return {name: "\n".join(["#pragma once", *lines, ""]) for name, lines in headers.items()}


def declared(constants: dict[str, Any]) -> list[str]:
    return [f"constexpr {type(v).__name__} {name.upper()} = {str(v).lower()};" for name, v in constants.items()]


def variant_of(
    p: Problem, schedule: Schedule, processors: int, role: Role = INFERENCE, undone: Activation | None = None
) -> Variant:
    """`undone` is the activation that `role.first_only` goes back through."""
    routing, activation, hidden = p.routing or Routing(p.top_k), undone or p.activation, p.x.shape[1]
    matrices, codings = matrices_of(p), codings_of(p, schedule.fp8_products)
    types: dict[str, Tensor | None] = {
        "Element": p.x,
        "GateUpBias": p.gate_up_bias,
        "DownBias": p.down_bias,
        "GivenWeight": p.weights,
        "GivenId": p.ids,
        "MappedId": p.expert_map,
        "RouterBias": p.router_bias,
        "SelectionBias": p.selection_bias,
        "SharedGate": p.shared_gate,
    }
    constants: dict[str, Any] = {
        "hidden": hidden,
        "width": p.width,
        "shared_width": p.shared_width,
        "experts": p.experts,
        "mapped_experts": 0 if p.expert_map is None else len(p.expert_map),
        "top_k": p.top_k,
        "transposed": transposed_mask(p),
        "interleaved": bool(p.interleaved) and activation.gated,
        "weight_on_input": bool(p.weight_on_input),
        "gate_up_rank": adapters.rank_of(p.gate_up_lora, schedule),
        "down_rank": adapters.rank_of(p.down_lora, schedule),
        "gated": p.activation.gated,
        "saved_halves": 1 + activation.gated,
        "limited": activation.limit is not None,
        "limit": float(min(activation.limit or 0, torch.finfo(torch.float32).max)),
        "alpha": float(activation.alpha),
        "up_offset": float(activation.up_offset),
        "renormalize": bool(routing.renormalize),
        "scale": float(routing.scale),
        "groups": routing.groups if routing.top_groups < routing.groups else 1,
        "top_groups": routing.top_groups,
        "best_two": routing.sums_best_two(p.experts, p.selection_bias is not None),
        "processors": processors,
        "partitions": p.options.partitions,
        "few_splits": few_token_splits(hidden, logit_count(p)),
        "logits_shared_bytes": LOGITS_SHARED_BYTES,
        "pipeline_bytes": pipeline_bytes(schedule),
        **schedule._asdict(),
    }
    macros = {
        "ROUTES": int(p.routing is not None),
        "FEW_TOKENS": int(constants.pop("few_tokens")),
        "STREAMS": int(constants.pop("streams")),
        "CLUSTER": constants.pop("cluster"),
        "GATE_UP_STRIDE": matrices[0].strides[0],
        "DOWN_STRIDE": matrices[2].strides[0],
        "RUN_STRIDES": ", ".join(str(matrix.run_stride) for matrix in matrices),
        "FORMATS": ", ".join(coding.format for coding in codings),
        "GRIDS": ", ".join(_braced(coding.grids) for coding in codings),
        "SCORING": routing.scoring,
        "CURVE": activation.function,
        "SLOPE": f"{activation.function}_slope",
        "FACTORS": ", ".join(adapters.factor_types(p)) if schedule.streams else "",
    }
    declarations = (
        *(f"#define {name} {value}" for name, value in macros.items()),
        *(f"using {name} = {'Absent' if like is None else C_TYPES[like.dtype]};" for name, like in types.items()),
        *declared(constants),
    )
    return Variant(
        schedule, p.routing is not None, p.options.partitions, role, PTX_TYPES[p.x.dtype], codings, declarations
    )


def _braced(value: tuple | int) -> str:
    return f"{{{', '.join(map(_braced, value))}}}" if isinstance(value, tuple) else str(value)
