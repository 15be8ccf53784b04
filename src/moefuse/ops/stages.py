"""Runs a checked stage: straight on its backend, or through a `torch.library` operator if a compiler is tracing."""

from typing import Any

import torch
from torch import Tensor

from .. import autotuning, backends
from ..backends.base import Needs
from ..backends.stages import ALIGNMENT, Down, Plan, Up
from ..backends.streams import backend_context
from ..torch_compat import in_dispatch_mode
from .codec import SCHEMA, decode, encode


def is_traced() -> bool:
    return torch.compiler.is_compiling() or in_dispatch_mode()


def run_plan(ids: Tensor, expert_map: Tensor | None, backend: str, *plan: Any) -> None:
    (_plan_operator if is_traced() else _plan)(ids, expert_map, backend, *plan)


def run_stage(stage: Up | Down) -> None:
    written = [t for t in ((stage.h.data, stage.h.scale) if isinstance(stage, Up) else (stage.out,)) if t is not None]
    if is_traced():
        with torch.no_grad():
            _stage_operator(written, *encode(_with_outputs(stage, [None])))
    else:
        _run(stage)
        torch.autograd.graph.increment_version(written)


def _with_outputs(stage: Up | Down, written: list[Any]) -> Up | Down:
    if isinstance(stage, Down):
        return stage._replace(out=written[0])
    return stage._replace(h=stage.h._replace(data=written[0], scale=written[1] if len(written) > 1 else None))


def _plan(ids: Tensor, expert_map: Tensor | None, backend: str, *plan: Any) -> None:
    if ids.numel() and not ids.is_meta:
        stages = backends.load(backends.dispatch(backend, ids.device).backend).stages(ids.device)
        with backend_context(ids.device):
            stages.plan(ids, expert_map, Plan(*plan), ALIGNMENT)


def _run(stage: Up | Down) -> None:
    ids = stage.plan.row_of
    if ids.numel() and not ids.is_meta:
        needs = Needs((stage.gate_up,), stage.activation) if isinstance(stage, Up) else Needs((stage.down,))
        operation = autotuning.Stage(backends.dispatch(stage.options.backend, ids.device, needs=needs).backend, stage)
        with backend_context(ids.device):
            operation.prepare(autotuning.schedule_for(operation)[0])(operation)


_plan_operator = torch.library.custom_op(
    "moefuse::plan",
    _plan,
    mutates_args=("row_of", "slots", "bounds", "tiles"),
    schema="(Tensor ids, Tensor? expert_map, str backend, Tensor(a!) row_of, Tensor(b!) slots, Tensor(c!) bounds, "
    "Tensor(d!) tiles, int tile_rows, int global_experts) -> ()",
)
_stage_operator = torch.library.custom_op(
    "moefuse::stage",
    lambda written, *encoded: _run(_with_outputs(decode(*encoded), written)),
    mutates_args=("written",),
    schema=f"(Tensor(a!)[] written, {SCHEMA}) -> ()",
)
