"""A weight's format and scales as the kernels' dequantize.cuh and weights.cuh name them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...formats import QuantizedWeight, Weight
from ...formats.activation import shared_activation_format
from ...formats.base import FORMATS
from ...formats.folding import folds
from ...formats.scaled import has_two_global_scales, rows_per_scale
from ...problem import Problem
from . import gguf

INPUT_GROUP = 128  # So many FP8 activations share a scale.
SIZE_STEP = 32  # The sizes of a layer with quantized weights are multiples of it.

C_TYPES = {
    torch.bfloat16: "Bfloat16",
    torch.float16: "Float16",
    torch.float32: "float",
    torch.uint8: "u8",
    torch.int32: "int",
    torch.int64: "i64",
}


class ParamStrides(NamedTuple):
    """Says where a weight row's entries lie in a tensor of scales or zero points, in bytes."""

    expert_stride: int = 0
    row_stride: int = 0
    rows_sharing: int = 1
    alignment: int = 16


class WeightLayout(NamedTuple):
    """Says how the kernels read one weight tensor."""

    format: str = "Dense"  # This is the C++ type.
    input_bits: int = 16  # Its activations are permuted for weights of so many bits. With 0 they are FP8.
    params: tuple[str | None, ...] = (None, None, None)  # These name the weight's part for each `Param`.
    strides: tuple[ParamStrides, ...] = (ParamStrides(), ParamStrides(), ParamStrides())
    transposed_bits: int = 0  # A dgrad multiplies by the transpose of weights of so many bits.
    gathered: bool = False  # The weights are loaded with the activations, and have no tensor map.
    folded: bool = False  # They are 4-bit weights that FP8 MMA takes, with their scales folded in (W4A8).

    def input_row_bytes(self, k: int) -> int:
        """Return the bytes of a row of activations, as inputs.cuh lays it out."""
        if self.folded:
            return -(-max(k, 128) // 64) * 128
        groups = -(-k // INPUT_GROUP)
        return 2 * k if self.input_bits else 128 * (groups + -(-4 * groups // 128))


def layouts_of(weights: Sequence[Weight], fp8_mma: bool, dgrad: bool = False) -> tuple[WeightLayout, ...]:
    """Return the layouts of the four weight tensors. Without a shared expert, the routed experts' stand twice."""
    routed, shared = weights[:2], weights[-2:]
    rounded = shared_activation_format("a8", tuple(routed), *shared) is not None and has_fp8_mma(*shared)
    pairs = (routed, fp8_mma and has_fp8_mma(*routed)), (shared, fp8_mma and rounded)
    return tuple(_layout(weight, own, dgrad) for pair, own in pairs for weight in pair)


def activation_bytes(p: Problem, layouts: tuple[WeightLayout, ...], gemv: bool) -> dict[str, int]:
    """Return what one token takes of each scratch buffer of activations, by argument."""
    (gate_up, down, shared_gate_up, shared_down), hidden = layouts, p.x.shape[1]
    copied = (gate_up.input_bits != 16, shared_gate_up.input_bits not in (16, gate_up.input_bits))
    return {
        "routed_x": gate_up.input_row_bytes(hidden) if copied[0] and not gemv else 0,
        "shared_x": shared_gate_up.input_row_bytes(hidden) if copied[1] and not gemv else 0,
        "h": p.top_k * down.input_row_bytes(p.width),
        "shared_h": shared_down.input_row_bytes(p.shared_width),
        "parts": p.top_k * 2 * hidden,
    }


def allows_fp8_mma(p: Problem) -> bool:
    """Return whether the precision allows FP8 MMA. On 4-bit weights it must be asked for."""
    return p.options.precision == "a8" or (p.options.precision == "auto" and not (p.adapted or folds(p.gate_up)))


def has_fp8_mma(gate_up: Weight, down: Weight) -> bool:
    """Return whether FP8 MMA can take an expert: in 4 bits, or in FP8 by rows or by blocks that no tile straddles."""

    def fits(w: Weight, whole_blocks: bool) -> bool:
        if not isinstance(w, QuantizedWeight) or w.format != "fp8":
            return False
        return _group(w) == 0 or (rows_per_scale(w) == INPUT_GROUP and whole_blocks)

    return (folds(gate_up) and folds(down)) or (fits(gate_up, down.shape[-1] % 64 == 0) and fits(down, True))


def unreadable(w: QuantizedWeight) -> str | None:
    if gguf.holds(w):
        return None
    group = _group(w)
    if FORMATS[w.format].fixed_group is None and group and (group < SIZE_STEP or group & (group - 1)):
        return f"has groups of {group}, which is no power of two from {SIZE_STEP} up"
    if group and w.group_size < w.shape[-1] and any(t is not None and t.stride(-1) != 1 for t in (w.scale, w.zero)):
        return "has scales or zero points that are not dense along a row"
    if w.format == "nvfp4" and _layout(w, False).strides[0].alignment < 2:
        return "has rows of scales that start on odd bytes"
    return None


def _group(w: QuantizedWeight, in_loop: bool = False) -> int:
    """Return the group size, or 0 if a row's one scale can be applied to its accumulator.

    A zero point cannot. Nor can a scale that is wanted `in_loop`: by W4A8, or by a dgrad, which adds up many rows.
    """
    if w.group_size < w.shape[-1] or FORMATS[w.format].fixed_group:
        return w.group_size
    return 0 if w.zero is None and not in_loop else max(SIZE_STEP, 1 << (w.shape[-1] - 1).bit_length())


def _layout(w: Weight, fp8_mma: bool, dgrad: bool = False) -> WeightLayout:
    if not isinstance(w, QuantizedWeight):
        return WeightLayout()
    if gguf.holds(w):
        return WeightLayout(gguf.type_of(w.format), 8, gathered=True)
    folded = fp8_mma and folds(w)
    group, scale, rows = _group(w, dgrad or folded), C_TYPES.get(w.scale.dtype), w.shape[-2]
    format = {
        "fp8": f"NativeFp8<{int(group > 0)}>" if fp8_mma else f"Fp8<{group}>",
        "int8": f"Int8<{group}, {scale}>",
        "int4": f"Int4<{group}, {scale}, {'Absent' if w.zero is None else 'u8'}>",
        "nvfp4": "Nvfp4",
        "mxfp4": "Mxfp4",
    }[w.format]
    factor = "global_scale" if w.global_scale is not None else None if group else "scale"
    params = ("scale" if group else None, None if w.zero is None else "zero", factor)
    sharing = {"scale": rows_per_scale(w), "zero": 1, "global_scale": rows // 2 if has_two_global_scales(w) else rows}
    strides = (
        ParamStrides() if part is None else _param_strides(getattr(w, part), w.data.dim() == 3, sharing[part])
        for part in params
    )
    bits = 8 // FORMATS[w.format].block_columns
    if dgrad:
        return WeightLayout(f"Transposed<{format}, {int(has_two_global_scales(w))}>", 16, params, tuple(strides), bits)
    if folded:
        return WeightLayout(f"Folded<{format}>", 0, params, tuple(strides), folded=True)
    return WeightLayout(format, 0 if fp8_mma else bits, params, tuple(strides))


def _param_strides(part: Tensor, stacked: bool, rows_sharing: int) -> ParamStrides:
    steps = (stride * part.itemsize if size > 1 else 0 for size, stride in zip(part.shape, part.stride(), strict=True))
    expert_stride, row_stride = (*(() if stacked else (0,)), *steps, 0, 0)[:2]
    return ParamStrides(
        expert_stride, row_stride, rows_sharing, math.gcd(16, part.data_ptr(), expert_stride, row_stride)
    )
