"""Run a checked stage: straight on its backend, or through a `torch.library` operator if a compiler is tracing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import autotuning, backends
from ..activations import Activation
from ..autotuning.stages import operation_of
from ..backends.staging import Down, Plan, Up
from ..execution import backend_for, made_current
from ..formats.rows import Rows
from ..formats.weight import PARTS, QuantizedWeight, Weight, from_parts, parts_of
from ..settings import Options
from ..torch_compat import disable_autocast, in_dispatch_mode

ALIGNMENT = 128  # of each expert's first row: a tile of swizzled scales then belongs to one expert


def is_traced() -> bool:
    return torch.compiler.is_compiling() or in_dispatch_mode()


def run_plan(ids: Tensor, expert_map: Tensor | None, plan: Plan, options: Options) -> None:
    (_plan_op if is_traced() else _plan)(ids, expert_map, options.backend, *plan)


def run_up(up: Up) -> None:
    if not is_traced():
        return _run(up, up.h.data, up.h.scale)
    a = up.activation
    with torch.no_grad():
        _up_op(up.x, up.interleaved, a.name, a.limit, a.alpha, a.up_offset, *_flatten(up, up.gate_up))


def run_down(down: Down) -> None:
    if not is_traced():
        return _run(down, down.out)
    with torch.no_grad():
        _down_op(down.out, *_flatten(down, down.down))


def _plan(ids: Tensor, expert_map: Tensor | None, backend: str, *plan: Any) -> None:
    if ids.numel() and not ids.is_meta:
        with _plainly(ids.device):
            backend_for(backend, ids.device).stages(ids.device).plan(ids, expert_map, Plan(*plan), ALIGNMENT)


def _run(stage: Up | Down, *written: Tensor | None) -> None:
    ids = stage.plan.row_of
    if ids.numel() and not ids.is_meta:
        operation = operation_of(backends.dispatch(stage.options.backend, ids.device).backend, stage)
        with _plainly(ids.device):
            operation.prepare(autotuning.schedule_for(operation)[0])(operation)
        torch.autograd.graph.increment_version([tensor for tensor in written if tensor is not None])


@contextmanager
def _plainly(device: torch.device) -> Iterator[None]:
    with made_current(device), torch.no_grad(), disable_autocast():
        yield


# An operator takes only tensors and scalars, so a record crosses it field by field.

_PLAN = "Tensor{} row_of, Tensor{} slots, Tensor{} bounds, Tensor{} tiles, int tile_rows, int global_experts"
_COMMON = (
    "Tensor{} h, Tensor{}? h_scale, str? h_format, Tensor? h_global_scale, bool swizzled, "
    f"{_PLAN.format(*[''] * 4)}, str? format, SymInt group_size, {', '.join(f'Tensor? {part}' for part in PARTS)}, "
    "Tensor? bias, Tensor? weights, int share, int shares, "
    "str backend, str precision, bool batch_invariant, int partitions, int? max_sms"
)


def _flatten(stage: Up | Down, weight: Weight) -> tuple[Any, ...]:
    if isinstance(weight, QuantizedWeight):
        matrix = (weight.format, weight.group_size, *parts_of(weight))
    else:
        matrix = (None, 0, weight, *[None] * (len(PARTS) - 1))  # type: ignore[assignment]
    return *stage.h, *stage.plan, *matrix, stage.bias, stage.weights, *stage.partitions[0], *stage.options


def _unflatten(fields: Sequence[Any]) -> tuple[Weight, dict[str, Any]]:
    """The matrix, and the fields that both stages have."""
    rest = iter(fields)
    counts = (len(Rows._fields), len(Plan._fields), 2 + len(PARTS), 2, 2, len(Options._fields))
    h, plan, matrix, (bias, weights), partition, options = ([next(rest) for _ in range(count)] for count in counts)
    common = {"h": Rows(*h), "plan": Plan(*plan), "bias": bias, "weights": weights, "options": Options(*options)}
    return matrix[2] if matrix[0] is None else from_parts(*matrix), {**common, "partitions": (tuple(partition),)}


def _up(x: Tensor, interleaved: bool, name: str, limit: float | None, alpha: float, offset: float, *rest: Any) -> None:
    (gate_up, common), activation = _unflatten(rest), Activation(name, limit=limit, alpha=alpha, up_offset=offset)
    _run(Up(x=x, gate_up=gate_up, activation=activation, interleaved=interleaved, **common))


def _down(out: Tensor, *rest: Any) -> None:
    down, common = _unflatten(rest)
    _run(Down(down=down, out=out, **common))


_plan_op = torch.library.custom_op(
    "moefuse::plan",
    _plan,
    mutates_args=Plan._fields[:4],
    schema=f"(Tensor ids, Tensor? expert_map, str backend, {_PLAN.format('(a!)', '(b!)', '(c!)', '(d!)')}) -> ()",
)
_up_op = torch.library.custom_op(
    "moefuse::gather_gemm_activation",
    _up,
    mutates_args=("h", "h_scale"),
    schema="(Tensor x, bool interleaved, str activation, float? limit, float alpha, float up_offset, "
    f"{_COMMON.format('(a!)', '(b!)')}) -> ()",
)
_down_op = torch.library.custom_op(
    "moefuse::gemm_finalize", _down, mutates_args=("out",), schema=f"(Tensor(a!) out, {_COMMON.format('', '')}) -> ()"
)
