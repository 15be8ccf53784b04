"""Choose schedules for the CPU kernels."""

from typing import NamedTuple

import torch

from ...problem import Problem

GEMV_ROWS = 6  # Up to this many rows for an average expert, the GEMV beats dequantizing a panel.
# A CPU's bfloat16 units, which only torch uses, must have this much to do to make up for torch's steps between GEMMs.
TORCH_ROWS = 64
TORCH_FMAS = 2**28  # This is rows × hidden size × width.
LINEAR_TASK = (192, 512)  # A task of a GEMM that stands alone takes at most so many tokens and columns.


class Schedule(NamedTuple):
    gemv_rows: int = GEMV_ROWS  # A matrix that expects no more rows takes the GEMV, and any other the GEMM.
    task_tokens: int = 192  # One task takes at most so many tokens and columns. Neither changes a bit.
    task_columns: int = 256  # This is a multiple of 32.
    through_torch: bool = False


def typical_rows(p: Problem) -> float:
    """Return a routed expert's average rows. Kernels follow this, so one token's route never changes another's bits."""
    return p.x.shape[0] * p.top_k / p.global_experts


def schedules(p: Problem, has_bfloat16_units: bool) -> list[Schedule]:
    """List the schedules, the expected best first. Under `batch_invariant` all take the GEMM."""
    rows, invariant = typical_rows(p), p.options.batch_invariant
    gemv = rows <= GEMV_ROWS and not invariant
    first = Schedule(gemv_rows=0 if invariant else GEMV_ROWS, task_columns=1024 if gemv else 256)
    found = [first, first._replace(task_columns=256 if gemv else 1024), first._replace(task_columns=64)]
    if rows > first.task_tokens / 2:
        found += [first._replace(task_tokens=96), first._replace(task_tokens=384)]
    if invariant:
        return found
    if 2 < rows <= 24:
        found.append(Schedule(gemv_rows=2) if gemv else Schedule(gemv_rows=24, task_columns=1024))
    if has_bfloat16_units and p.x.dtype == torch.bfloat16 and not (p.quantized or p.adapted or gemv):
        pays = rows >= TORCH_ROWS and rows * p.x.shape[1] * p.width >= TORCH_FMAS
        found.insert(0 if pays else len(found), Schedule(through_torch=True))
    return found
