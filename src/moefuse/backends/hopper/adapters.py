"""Adapters as the kernels take them: for tiles as adapters.cuh says, for one token as stream_adapters.cuh does."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...problem import LoRA, Problem
from ...tuning.hopper import Schedule
from ..layout import dense_as
from .formats import C_TYPES

MOST_RANK = 64  # one line of a stage
_RANK_STEP = 16


def rank_of(lora: LoRA | None, schedule: Schedule) -> int:
    rank = 0 if lora is None else lora.a.shape[1]
    return rank if schedule.streams else -(-rank // _RANK_STEP) * _RANK_STEP


def factor_types(p: Problem) -> Iterator[str]:
    """The one-token kernel's `Factor` for each of `Problem.factors`."""
    for lora in (p.gate_up_lora, p.down_lora):
        if lora is None:
            yield from ["Factor<Element, 0, 0, 0>"] * 2
            continue
        _, rank, depth = lora.a.shape
        for factor, strides in ((lora.a, (rank * depth, depth, 1)), (lora.b, lora.b.stride())):
            yield f"Factor<{C_TYPES[factor.dtype]}, {', '.join(map(str, strides))}>"


class Adapter(NamedTuple):
    a: Tensor
    b: Tensor
    narrowed: Tensor


def adapters_of(p: Problem, schedule: Schedule) -> list[Adapter | None]:
    """One for each GEMM. They must be kept until the launch."""
    return [None if lora is None else _adapter(p, lora, schedule) for lora in (p.gate_up_lora, p.down_lora)]


def arguments_of(p: Problem, adapters: list[Adapter | None]) -> list[float]:
    pointers = [0 if adapter is None else adapter[field].data_ptr() for adapter in adapters for field in range(3)]
    return [*pointers, *(0 if lora is None else lora.scale for lora in (p.gate_up_lora, p.down_lora))]


def _adapter(p: Problem, lora: LoRA, schedule: Schedule) -> Adapter:
    rank, dtype = rank_of(lora, schedule), p.x.dtype
    if schedule.streams:  # there are no more shares than outputs
        return Adapter(dense_as(lora.a), lora.b, p.x.new_empty(rank * p.top_k * (p.width + 1), dtype=torch.float32))
    from ..triton.adapters import dense_factor

    a = dense_factor(lora.a, dtype, (p.experts, rank, lora.a.shape[2]))
    b = dense_factor(lora.b, dtype, (p.experts, lora.b.shape[1], rank))
    return Adapter(a, b, p.x.new_empty(len(p.x) * p.top_k, rank))
