"""The two headers that are written for each variant: its constants, and wgmma in each width."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...problem import Problem
from ...routing import Routing
from ...tuning.hopper import ROUTER_TILE, Schedule, few_token_splits
from .matrices import matrices_of, transposed_mask

LOGITS_SHARED_BYTES = 6 * 2 * ROUTER_TILE * 128

_C_TYPES = {
    torch.bfloat16: "Bfloat16",
    torch.float16: "Float16",
    torch.float32: "float",
    torch.int32: "int",
    torch.int64: "i64",
}


def pipeline_bytes(schedule: Schedule) -> int:
    """With few tokens, room is left for the top-k's lists, and for `few_logits` to finish on the same SM."""
    return (217 if schedule.few_tokens else 227) * 1024


def logit_count(p: Problem) -> int:
    return p.experts + (p.shared_gate is not None)


class Variant(NamedTuple):
    """All that the kernels are compiled for. T is no part of it."""

    schedule: Schedule
    routes: bool
    element: str  # as PTX names it
    declarations: tuple[str, ...]

    def headers(self) -> dict[str, str]:
        widths = sorted({*range(8, self.schedule.tile_tokens + 1, 8), ROUTER_TILE})
        wgmma = ("template <int TOKENS> struct Wgmma;", *(_wgmma(width, self.element) for width in widths))
        headers = {"variant.cuh": self.declarations, "wgmma.cuh": wgmma}
        return {name: "\n".join(["#pragma once", *lines, ""]) for name, lines in headers.items()}


def variant_of(p: Problem, schedule: Schedule, processors: int) -> Variant:
    routing, activation, hidden = p.routing or Routing(p.top_k), p.activation, p.x.shape[1]
    matrices = matrices_of(p)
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
        "interleaved": bool(p.interleaved),
        "weight_on_input": bool(p.weight_on_input),
        "gated": activation.gated,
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
        "SCORING": routing.scoring,
        "CURVE": activation.curve,
    }
    declarations = (
        *(f"#define {name} {value}" for name, value in macros.items()),
        *(f"using {name} = {'Absent' if like is None else _C_TYPES[like.dtype]};" for name, like in types.items()),
        *(f"constexpr {type(v).__name__} {name.upper()} = {str(v).lower()};" for name, v in constants.items()),
    )
    return Variant(schedule, p.routing is not None, "bf16" if p.x.dtype == torch.bfloat16 else "f16", declarations)


def _wgmma(tokens: int, element: str) -> str:
    """`sums[64 x tokens] = weights · tokens (+ sums, if `adds`)`, over 16 of the reduction."""
    count = tokens // 2
    registers = ", ".join(f"%{i}" for i in range(count))
    operands = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    return f"""
template <> struct Wgmma<{tokens}> {{
  template <bool TRANSPOSE> static void run(float* sums, u64 weights, u64 tokens, int adds) {{
    asm volatile("{{.reg .pred adds; setp.ne.b32 adds, %{count + 2}, 0;"
                 "wgmma.mma_async.sync.aligned.m64n{tokens}k16.f32.{element}.{element} {{{registers}}},"
                 "%{count}, %{count + 1}, adds, 1, 1, %{count + 3}, 0;}}"
                 : {operands} : "l"(weights), "l"(tokens), "r"(adds), "n"(int(TRANSPOSE)));
  }}
}};"""
