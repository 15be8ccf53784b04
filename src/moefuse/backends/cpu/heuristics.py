"""Schedules for the CPU kernels."""

from typing import NamedTuple

import torch

from ...problem import Problem

STREAM_ROWS = 6  # up to this many rows for an average expert, dot products beat widening a panel
# A CPU's bfloat16 units, which only torch uses, must have this much to do to make up for torch's steps between GEMMs.
TORCH_ROWS = 64
TORCH_PRODUCTS = 2**28  # rows × hidden size × width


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
    streams = rows <= STREAM_ROWS and not invariant
    first = Schedule(stream_rows=0 if invariant else STREAM_ROWS, task_columns=1024 if streams else 256)
    found = [first, first._replace(task_columns=256 if streams else 1024), first._replace(task_columns=64)]
    if rows > first.task_tokens / 2:
        found += [first._replace(task_tokens=96), first._replace(task_tokens=384)]
    if invariant:
        return found
    if 2 < rows <= 24:
        found.append(Schedule(stream_rows=2) if streams else Schedule(stream_rows=24, task_columns=1024))
    if has_bfloat16_units and p.x.dtype == torch.bfloat16 and not p.quantized and not streams:
        pays = rows >= TORCH_ROWS and rows * p.x.shape[1] * p.width >= TORCH_PRODUCTS
        found.insert(0 if pays else len(found), Schedule(through_torch=True))
    return found
