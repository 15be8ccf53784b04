"""Launches sm90/small_steps.cu: the backward pass's sort, and the router's gradient."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...routing import Routing
from ..stages import Plan, token_tile
from .abi import SMALL_STEP_ARGUMENTS
from .formats import C_TYPES
from .launcher import Launcher
from .nvrtc import cached_binary
from .variant import Architecture, Kernel, declared

_THREADS, _MOST_SPANS = 1024, 128


def header(experts: int, routing: Routing, dtype: torch.dtype) -> str:
    constants = {
        "experts": experts,
        "top_k": routing.top_k,
        "renormalize": routing.renormalize,
        "scale": float(routing.scale),
    }
    lines = f"#define SCORING {routing.scoring}", f"using GradLogit = {C_TYPES[dtype]};", *declared(constants)
    return "\n".join((*lines, SMALL_STEP_ARGUMENTS.declaration()))


@cache
def _launcher(architecture: Architecture, names: Sequence[str], device: int, *variant: Any) -> Launcher:
    binary = cached_binary(architecture, header(*variant), "small_steps.cu")
    return Launcher(architecture, binary, [Kernel(name) for name in names], device, SMALL_STEP_ARGUMENTS)


class Sort:
    """Makes the plans of local ids of one shape, with the tiles that Triton's steps take."""

    def __init__(self, architecture: Architecture, ids: Tensor, experts: int) -> None:
        count, tile_rows = ids.numel(), token_tile(len(ids), ids.shape[1], experts)
        span = _THREADS * -(-count // (_THREADS * _MOST_SPANS))
        variant = experts, Routing(1), torch.float32
        self.launcher = _launcher(architecture, ("count_slots", "sort_slots"), ids.device.index, *variant)
        self.grids, self.scalars = [(-(-count // span), 1, 1, _THREADS)] * 2, (count, span, tile_rows)
        like = Plan.empty(ids, experts, experts, tile_rows, 1)
        self.shapes, self.sizes = [tuple(table.shape) for table in like[:4]], like[4:]
        self.shapes.append((self.grids[0][0], experts))
        self.pack = SMALL_STEP_ARGUMENTS.packer([*Plan._fields[:4], "span_counts", "ids", "count", "span", "tile_rows"])

    def __call__(self, ids: Tensor) -> Plan:
        tables = [ids.new_empty(shape) for shape in self.shapes]
        self.launcher.launch(self.grids, self.pack([*map(Tensor.data_ptr, (*tables, ids)), *self.scalars]))
        return Plan(*tables[:4], *self.sizes)  # type: ignore[call-arg, arg-type]


_pack_routing = SMALL_STEP_ARGUMENTS.packer(["grad_weights", "logits", "ids", "grad_logits", "count"])


def routing_backward(
    architecture: Architecture, grad_weights: Tensor, logits: Tensor, ids: Tensor, routing: Routing, dtype: torch.dtype
) -> Tensor:
    """Compute `Backward.routing_backward` from dense tensors."""
    (tokens, experts), out = logits.shape, torch.empty_like(logits, dtype=dtype)
    launcher = _launcher(architecture, ("routing_backward",), logits.device.index, experts, routing, dtype)
    addresses = map(Tensor.data_ptr, (grad_weights, logits, ids, out))
    launcher.launch([(-(-tokens // 8), 1, 1, 256)], _pack_routing([*addresses, tokens]))
    return out
