"""LoRA factors as the kernels take them: see common/lora.cuh for tiles, and common/gemv_lora.cuh for one token."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from ...problem import LoRA, Problem
from ..layout import dense_as
from .formats import C_TYPES

MAX_RANK = 64  # The expand is one K step of 128 bytes.
_RANK_STEP = 16


def rank_of(lora: LoRA | None, gemv: bool) -> int:
    rank = 0 if lora is None else lora.a.shape[1]
    return rank if gemv else -(-rank // _RANK_STEP) * _RANK_STEP


def factor_types(loras: Sequence[LoRA | None]) -> Iterator[str]:
    """Yield the GEMV's `Factor` type for each GEMM's a and b."""
    for lora in loras:
        if lora is None:
            yield from ["Factor<Element, 0, 0, 0>"] * 2
            continue
        _, rank, k = lora.a.shape
        for factor, strides in ((lora.a, (rank * k, k, 1)), (lora.b, lora.b.stride())):
            yield f"Factor<{C_TYPES[factor.dtype]}, {', '.join(map(str, strides))}>"


def partial_sum_bytes(p: Problem) -> int:
    """Return what the GEMV's split-K shrink keeps in `parts`. It has no more work items than outputs."""
    return 0 if p.down_lora is None else 4 * p.down_lora.a.shape[1] * p.top_k * (p.width + 1)


def arguments_of(p: Problem, gemm: int, lora: LoRA, gemv: bool, saved: Tensor | None = None) -> dict:
    """Return one GEMM's LoRA arguments by name. The shrink writes to `saved`, unless its rank has to be padded."""
    rank, dtype = rank_of(lora, gemv), p.x.dtype
    shrunk = p.x.new_empty(len(p.x) * p.top_k, rank) if saved is None or saved.shape[1] < rank else saved
    if gemv:
        a, b = dense_as(lora.a), lora.b
    else:
        from ..triton.adapters import dense_factor

        a = dense_factor(lora.a, dtype, (p.experts, rank, lora.a.shape[2]))
        b = dense_factor(lora.b, dtype, (p.experts, lora.b.shape[1], rank))
    own = f"loras[{gemm}]"
    return {f"{own}.a": a, f"{own}.b": b, f"{own}.shrunk": shrunk, f"lora_scales[{gemm}]": lora.scale}
