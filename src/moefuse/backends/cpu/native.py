"""Describe a problem to the C++ kernels, in the records of csrc/records.h, and call them."""

import math
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ...formats import QuantizedWeight
from ...formats.base import FORMATS
from ...formats.scaled import rows_per_scale
from ...problem import QUANTIZABLE, Problem, Routed
from ...tensors import span_bytes
from ..base import Forward
from ..layout import VECTORS, not_dense, with_dense_copies
from . import extension
from .heuristics import Schedule, typical_rows

VALUE_TYPES = {"fp8": "e4m3", "int8": "int8", "nvfp4": "e2m1", "mxfp4": "e2m1", "int4": "int4"}
_SCALE_TYPES = {"nvfp4": "e4m3", "mxfp4": "e8m0"}  # Any other scale has its dtype's name.
_MATRICES = (*QUANTIZABLE, "shared_up")


def unreadable(problem: Problem) -> str | None:
    """Say why the kernels cannot read this problem's weights where they lie, or return None."""
    for name in _MATRICES:
        weight = getattr(problem, name)
        if isinstance(weight, QuantizedWeight):
            word = 4 * FORMATS[weight.format].block_columns
            if weight.group_size % word and weight.group_size < weight.shape[-1]:
                return f"{name} is in groups of {weight.group_size}, which is no multiple of {word}"
            for part in ("data", "scale", "zero"):
                tensor = getattr(weight, part)
                if tensor is not None and tensor.dim() == weight.data.dim() and not _runs_along(tensor, -1):
                    return f"the rows of {name}.{part} are not contiguous"
        elif weight is not None and not _has_runs(weight):
            return f"neither the rows nor the columns of {name} are contiguous"
    return None


def _runs_along(tensor: Tensor, dimension: int) -> bool:
    return tensor.stride(dimension) == 1 or tensor.shape[dimension] == 1


def _has_runs(matrix: Tensor) -> bool:
    return _runs_along(matrix, -1) or _runs_along(matrix, -2)


def prepare(problem: Problem, schedule: Schedule) -> Forward:
    readable = problem.router is None or _has_runs(problem.router)
    copied = not_dense(problem, VECTORS if readable else (*VECTORS, "router"))
    description = _Description(with_dense_copies(problem, copied), schedule)
    run, tensors_of = description.layer().run, attrgetter(*description.paths)
    kernels = extension.module().instruction_sets()[extension.instruction_set()]
    address, threads = Tensor.data_ptr, torch.get_num_threads

    def forward(problem: Problem, out: Tensor, routed: Routed | None) -> None:
        if copied:
            problem = with_dense_copies(problem, copied)
        decided = (0, 0, 0) if routed is None else map(address, routed)
        run(kernels, threads(), list(map(address, tensors_of(problem))), address(out), *decided)

    return forward


class _Description:
    """A description builds the records. `paths` names the tensors whose addresses a call takes, as `down.scale`."""

    def __init__(self, problem: Problem, schedule: Schedule) -> None:
        self.problem, self.schedule, self.native = problem, schedule, extension.module()
        self.paths: dict[str, int] = {}

    def layer(self) -> Any:
        p, native, tokens = self.problem, self.native, self.problem.x.shape[0]
        gate_up, down = (self._matrix(name, typical_rows(p)) for name in ("gate_up", "down"))
        biases = map(self._array, ("gate_up_bias", "down_bias"))
        a, limit = p.activation, math.inf if p.activation.limit is None else p.activation.limit
        return native.Layer(
            *(tokens, p.experts, p.top_k),
            *map(self._array, ("x", "weights", "ids", "expert_map")),
            p.global_experts,
            *(self._matrix(name, tokens) for name in ("router", "shared_gate")),
            *map(self._array, ("router_bias", "selection_bias")),
            self._routing(),
            native.Experts(gate_up, gate_up, down, p.width, bool(p.interleaved), *biases),
            self._shared_expert(),
            native.Activation(native.Curve[a.function], a.gated, limit, a.alpha, a.up_offset),
            *(bool(p.weight_on_input), self.schedule.task_tokens, self.schedule.task_columns),
        )

    def _routing(self) -> Any:
        p, r, native = self.problem, self.problem.routing, self.native
        if r is None:
            return native.Routing()
        best_two = r.sums_best_two(p.experts, p.selection_bias is not None)
        return native.Routing(native.Scoring[r.scoring], r.renormalize, best_two, r.groups, r.top_groups, r.scale)

    def _shared_expert(self) -> Any:
        p, whole = self.problem, self.problem.shared_up is None
        names = ("shared_gate_up", "shared_gate_up" if whole else "shared_up", "shared_down")
        matrices, no_bias = (self._matrix(name, p.x.shape[0]) for name in names), self.native.Array()
        return self.native.Experts(*matrices, p.shared_width if whole else 0, False, no_bias, no_bias)

    def _matrix(self, name: str, expected_rows: float) -> Any:
        weight, native = getattr(self.problem, name), self.native
        if weight is None:
            return native.Matrix()
        rows, columns = (1, *weight.shape)[-2:]
        gemv = expected_rows <= self.schedule.gemv_rows
        if isinstance(weight, Tensor):
            absent, transposed = [native.Array()] * 3, not _runs_along(weight, -1)
            return native.Matrix(self._array(name), *absent, rows, columns, 0, 1, transposed, gemv)
        stacked = weight.data.dim() == 3
        return native.Matrix(
            self._array(f"{name}.data", VALUE_TYPES[weight.format]),
            self._array(f"{name}.scale", _SCALE_TYPES.get(weight.format), stacked),
            self._array(f"{name}.zero"),
            self._array(f"{name}.global_scale", None, stacked),
            *(rows, columns, min(weight.group_size, columns), rows_per_scale(weight), False, gemv),
        )

    def _array(self, path: str, type: str | None = None, stacked: bool | None = None) -> Any:
        """Describe a tensor as `[expert, row, column]`, with stride 0 for the axes that it lacks.

        By default it lacks the first ones. A scale may lack the last ones, so `stacked` says if it has experts.
        """
        tensor = attrgetter(path)(self.problem)
        if tensor is None:
            return self.native.Array()
        strides = [
            tensor.itemsize * (1 if size == 1 else step)
            for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        ]
        strides = [0, 0, *strides][-3:] if stacked is None else [*[0] * (not stacked), *strides, 0, 0][:3]
        argument = self.paths.setdefault(path, len(self.paths))
        element = self.native.Type[type or str(tensor.dtype).removeprefix("torch.")]
        return self.native.Array(argument, element, *strides, span_bytes(tensor))
