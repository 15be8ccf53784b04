"""The problems that the Hopper kernels do not take."""

import torch

from ...formats import QuantizedWeight
from ...problem import QUANTIZABLE, Problem
from . import formats
from .adapters import MOST_RANK
from .matrices import matrices_of

MOST_EXPERTS = 1024  # a warp holds a token's logits in its registers,
WARP = 32  # and one choice or one group in each lane
MOST_ELEMENTS = 8 * 2**31  # in a buffer: the kernels count its pieces of 8 in an int


def unsupported(p: Problem) -> str | None:
    if p.options.precision == "a8" and not formats.has_fp8_products(p.gate_up, p.down):
        return "precision='a8' needs one scale for each row, or 128 x 128 blocks and a width that is a multiple of 64"
    if p.x.dtype == torch.float32:
        return "x is float32, not bfloat16 or float16"
    if any(tensor is not None and tensor.dtype != p.x.dtype for tensor in (p.router, p.shared_gate)):
        return "the router or the shared gate has another dtype than x"
    step = formats.SIZE_STEP if p.quantized else 8
    if any(size % step for size in (p.x.shape[1], p.width, p.shared_width)):
        return f"the hidden size or an expert's width is no multiple of {step}"
    if p.experts > MOST_EXPERTS or p.top_k > WARP or (p.routing is not None and p.routing.groups > WARP):
        return f"it takes at most {MOST_EXPERTS} experts, {WARP} groups and top-{WARP}"
    if any(lora is not None and lora.a.shape[1] > MOST_RANK for lora in (p.gate_up_lora, p.down_lora)):
        return f"it takes adapters of rank {MOST_RANK} at most"
    if p.adapted and p.options.partitions > 1:
        return "it does not run adapters in partitions"
    for name in QUANTIZABLE:
        if isinstance(weight := getattr(p, name), QuantizedWeight) and (reason := formats.unreadable(weight)):
            return f"{name} {reason}"
    matrices = matrices_of(p)
    for matrix in matrices:
        if matrix.unreadable(getattr(p, matrix.field)):
            return f"{matrix.field} is not dense along one dimension with 16-byte-aligned rows"
    if p.shared_down is not None and matrices[3].transposed != matrices[4].transposed:
        return "only one of the shared expert's gate and up is transposed"
    return None
