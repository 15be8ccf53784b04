"""Adapters as the kernels take them: for tiles as adapters.cuh says, for one token as stream_adapters.cuh does."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ...problem import LoRA, Problem, Saved
from ..layout import dense_as
from .formats import C_TYPES
from .heuristics import Schedule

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


def partial_sum_bytes(p: Problem) -> int:
    """What the one-token kernel keeps in `parts`. It has no more shares than outputs."""
    return 0 if p.down_lora is None else 4 * p.down_lora.a.shape[1] * p.top_k * (p.width + 1)


def adapters_of(p: Problem, schedule: Schedule, saved: Saved | None = None) -> list[Adapter | None]:
    """One for each GEMM. They must be kept until the launch."""
    loras, kept = (p.gate_up_lora, p.down_lora), (None, None) if saved is None else saved[2:]
    return [lora and _adapter(p, lora, schedule, own) for lora, own in zip(loras, kept, strict=True)]


def save_padded(adapters: list[Adapter | None], saved: Saved) -> None:
    """After the launch: the results of a rank that had to be padded."""
    for adapter, kept in zip(adapters, saved[2:], strict=True):
        if adapter is not None and adapter.narrowed is not kept:
            kept.copy_(adapter.narrowed[:, : kept.shape[1]])


def arguments_of(p: Problem, adapters: list[Adapter | None]) -> list[float]:
    pointers = [0 if adapter is None else adapter[field].data_ptr() for adapter in adapters for field in range(3)]
    return [*pointers, *(0 if lora is None else lora.scale for lora in (p.gate_up_lora, p.down_lora))]


def _adapter(p: Problem, lora: LoRA, schedule: Schedule, kept: Tensor | None) -> Adapter:
    rank, dtype = rank_of(lora, schedule), p.x.dtype
    narrowed = p.x.new_empty(len(p.x) * p.top_k, rank) if kept is None or kept.shape[1] < rank else kept
    if schedule.streams:
        return Adapter(dense_as(lora.a), lora.b, narrowed)
    from ..triton.adapters import dense_factor

    a = dense_factor(lora.a, dtype, (p.experts, rank, lora.a.shape[2]))
    return Adapter(a, dense_factor(lora.b, dtype, (p.experts, lora.b.shape[1], rank)), narrowed)
