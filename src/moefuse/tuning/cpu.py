"""Schedules for the CPU kernels."""

from typing import NamedTuple

import torch

from ..problem import Problem

STREAM_ROWS = 5  # up to this many rows for an average expert, dot products beat widening a panel
TORCH_ROWS = 128  # from this many, a CPU's bfloat16 units make up for torch's steps between the GEMMs


class Schedule(NamedTuple):
    stream_rows: int = STREAM_ROWS  # a matrix that expects no more rows streams, and any other is tiled
    task_tokens: int = 192  # the most that one task takes; neither of these two changes a bit
    task_columns: int = 256  # a multiple of 32
    through_torch: bool = False


def typical_rows(p: Problem) -> float:
    """Of a routed expert. Kernels follow this, so that where one token goes does not change how another is rounded."""
    return p.x.shape[0] * p.top_k / p.global_experts


def schedules(p: Problem, has_bfloat16_units: bool) -> list[Schedule]:
    """The expected best comes first. Under `batch_invariant` all are tiled."""
    rows, invariant = typical_rows(p), p.options.batch_invariant
    first = Schedule(stream_rows=0 if invariant else STREAM_ROWS)
    found = [first, first._replace(task_columns=64), first._replace(task_columns=1024)]
    if rows > first.task_tokens / 2:
        found += [first._replace(task_tokens=96), first._replace(task_tokens=384)]
    if invariant:
        return found
    if 1 < rows <= 16:
        found.append(first._replace(stream_rows=1 if rows <= STREAM_ROWS else 16))
    if has_bfloat16_units and p.x.dtype == torch.bfloat16 and not p.quantized and rows > STREAM_ROWS:
        found.insert(0 if rows >= TORCH_ROWS else len(found), Schedule(through_torch=True))
    return found
