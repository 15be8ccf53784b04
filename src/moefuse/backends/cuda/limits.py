"""The problems that the CUDA kernels do not take."""

import torch

from ...formats import QuantizedWeight
from ...problem import Problem
from . import formats, gguf
from .lora import MAX_RANK
from .matrices import Gemms, Role

MAX_EXPERTS = 1024  # A warp holds a token's logits in its registers.
WARP = 32  # Each lane holds one choice or one group.
MAX_ELEMENTS = 8 * 2**31  # The kernels count a buffer's vectors of 8 elements in an int.


def unsupported(p: Problem, gemms: Gemms) -> str | None:
    forward, matrices, weights = not gemms.role.dgrad, gemms.matrices, gemms.weights(p)
    if forward and p.options.precision == "a8" and not formats.has_fp8_mma(p.gate_up, p.down):
        return (
            "precision='a8' needs both matrices in 4 bits, or both in FP8 with one scale for each row, "
            "or with 128 x 128 blocks and a width that is a multiple of 64"
        )
    if p.x.dtype == torch.float32:
        return "x is float32, not bfloat16 or float16"
    step = formats.SIZE_STEP if any(isinstance(weight, QuantizedWeight) for weight in weights) else 8
    if any(size % step for size in (p.x.shape[1], gemms.width, p.shared_width)):
        return f"the hidden size or an expert's width is no multiple of {step}"
    if p.experts > MAX_EXPERTS or p.top_k > WARP or (p.routing is not None and p.routing.groups > WARP):
        return f"it takes at most {MAX_EXPERTS} experts, {WARP} groups and top-{WARP}"
    if any(lora is not None and lora.a.shape[1] > MAX_RANK for lora in gemms.loras):
        return f"it takes adapters of rank {MAX_RANK} at most"
    if forward and p.adapted and p.options.partitions > 1:
        return "it does not run adapters in partitions"
    for name, weight in zip(gemms.fields, weights, strict=True):
        if isinstance(weight, QuantizedWeight) and (reason := formats.unreadable(weight)):
            return f"{name} {reason}"
    for matrix in matrices:
        if matrix.unreadable(getattr(p, matrix.field)):
            return f"{matrix.field} is not dense along one dimension with 16-byte-aligned rows"
    if matrices[0].transposed != matrices[1].transposed or matrices[0].strides[0] != matrices[1].strides[0]:
        return "gate and up are not laid out alike"
    for gate, up in zip(matrices[::3], matrices[1::3], strict=True):
        if gguf.holds(getattr(p, gate.field)) and gate.strides != up.strides:
            return "gate and up are not laid out alike"
    if p.shared_down is not None and matrices[3].transposed != matrices[4].transposed:
        return "only one of the shared expert's gate and up is transposed"
    return None


def unsupported_dgrad(p: Problem, role: Role) -> str | None:
    if role is Role.GATE_UP_DGRAD and p.weight_on_input:
        return "the routing weights are on the input"
    gemms = Gemms.dgrad(p, role)
    if gguf.holds(gemms.weights(p)[0]):
        return "the weights are in one of GGUF's formats"
    fits = 0 < len(p.x) * p.top_k * max(gemms.width, p.x.shape[1]) < MAX_ELEMENTS
    return unsupported(p, gemms) if fits else "there are no slots, or too many"
