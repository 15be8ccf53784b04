"""Chooses the fastest of torch's own ways to multiply by a weight."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import reference
from ...formats import QuantizedWeight, Weight
from ...torch_compat import has_avx512_bf16

# Without such instructions, torch's 16-bit GEMM is one GEMV per row: several times slower than upcasting the weight.
HAS_BFLOAT16_UNITS = torch.backends.mkldnn.is_available() and has_avx512_bf16()
HALF_GEMV_ROWS = 6  # up to here, a 16-bit GEMV per row beats upcasting the weight
GEMV_ROWS = 2  # and up to here, a float32 GEMV per row beats a GEMM
UPCAST_PER_THREAD = 2**18  # elements at once: the float32 copy stays in cache, and malloc keeps its pages


def has_half_gemv(weight: Weight) -> bool:
    """Return whether to use torch's 16-bit GEMV, which is ten times slower on `[in, out]` weights."""
    return isinstance(weight, Tensor) and weight.dtype != torch.float32 and weight.stride(-1) == 1


def linear(rows: Tensor, weight: Weight, typical_rows: float) -> Tensor:
    """Return `rows @ weight.T`, accumulated in float32. The result is float32, or rounded to the operands' dtype.

    The method follows `typical_rows`, not their actual number, so that where one token goes does not change how
    another is rounded.
    """
    if isinstance(weight, QuantizedWeight):
        weight = weight.dequantize(torch.float32)
    few, half = typical_rows <= GEMV_ROWS, typical_rows <= HALF_GEMV_ROWS
    if (half and has_half_gemv(weight)) or (HAS_BFLOAT16_UNITS and weight.dtype == torch.bfloat16):
        return F.linear(rows.contiguous(), weight)
    multiply, upcast_rows = (_row_by_row, rows) if few else (F.linear, reference.in_whole_tiles(rows).float())
    if weight.dtype == torch.float32:
        return multiply(upcast_rows, weight)[: rows.shape[0]]
    step = max(128, UPCAST_PER_THREAD * torch.get_num_threads() // weight.shape[1])
    upcast = torch.empty_like(weight[:step], dtype=torch.float32)
    blocks = [multiply(upcast_rows, upcast[: block.shape[0]].copy_(block)) for block in weight.split(step)]
    return torch.cat(blocks, 1)[: rows.shape[0]]


def _row_by_row(rows: Tensor, weight: Tensor) -> Tensor:
    if rows.shape[0] == 1:
        return reference.linear(rows, weight)
    return torch.cat([reference.linear(row, weight) for row in rows.split(1)])
