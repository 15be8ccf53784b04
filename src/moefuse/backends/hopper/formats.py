"""A weight's format and scales as the kernels' formats.cuh and weights.cuh name them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...formats import QuantizedWeight, Weight
from ...formats.base import FORMATS
from ...formats.scaled import has_two_global_scales, rows_per_scale
from ...problem import QUANTIZABLE, Problem

INPUT_GROUP = 128  # FP8 activations to a scale
SIZE_STEP = 32  # the sizes of a layer with quantized weights are multiples of it

C_TYPES = {
    torch.bfloat16: "Bfloat16",
    torch.float16: "Float16",
    torch.float32: "float",
    torch.uint8: "u8",
    torch.int32: "int",
    torch.int64: "i64",
}


class Grid(NamedTuple):
    """Where a weight row's entries lie in a tensor of scales or zero points, in bytes."""

    expert_stride: int = 0
    row_stride: int = 0
    rows_sharing: int = 1
    alignment: int = 16


class Coding(NamedTuple):
    """How the kernels read one weight tensor."""

    format: str = "Dense"  # the C++ type
    input_bits: int = 16  # what its activations are ordered for, or 0 if they are FP8
    sides: tuple[str | None, ...] = (None, None, None)  # the part that is each `Side`
    grids: tuple[Grid, ...] = (Grid(), Grid(), Grid())

    @property
    def widened(self) -> bool:
        return self.input_bits in (4, 8)

    def input_row_bytes(self, depth: int) -> int:
        """As inputs.cuh has it."""
        groups = -(-depth // INPUT_GROUP)
        return 2 * depth if self.input_bits else 128 * (groups + -(-4 * groups // 128))


def codings_of(p: Problem, fp8_products: bool) -> tuple[Coding, ...]:
    """One for each of `QUANTIZABLE`. Without a shared expert, the routed ones' stand twice."""
    weights = [getattr(p, name) for name in QUANTIZABLE[: 2 if p.shared_down is None else 4]]
    pairs = [weights[:2], weights[-2:]]
    return tuple(_coding(weight, fp8_products and has_fp8_products(*pair)) for pair in pairs for weight in pair)


def activation_bytes(p: Problem, codings: tuple[Coding, ...], streams: bool) -> tuple[int, ...]:
    """What one token takes of `routed_x`, `shared_x`, `h`, `shared_h` and `parts`."""
    (gate_up, down, shared_gate_up, shared_down), hidden = codings, p.x.shape[1]
    copied = (gate_up.input_bits != 16, shared_gate_up.input_bits not in (16, gate_up.input_bits))
    return (
        gate_up.input_row_bytes(hidden) if copied[0] and not streams else 0,
        shared_gate_up.input_row_bytes(hidden) if copied[1] and not streams else 0,
        p.top_k * down.input_row_bytes(p.width),
        shared_down.input_row_bytes(p.shared_width),
        p.top_k * 2 * hidden,
    )


def has_fp8_products(gate_up: Weight, down: Weight) -> bool:
    """Whether the FP8 tensor cores can take an expert: its scales are for rows, or for blocks that tiles keep to."""

    def fits(w: Weight, whole_blocks: bool) -> bool:
        if not isinstance(w, QuantizedWeight) or w.format != "fp8":
            return False
        return _group(w) == 0 or (rows_per_scale(w) == INPUT_GROUP and whole_blocks)

    return fits(gate_up, down.shape[-1] % 64 == 0) and fits(down, True)


def unreadable(w: QuantizedWeight) -> str | None:
    group = _group(w)
    if FORMATS[w.format].fixed_group is None and group and (group < SIZE_STEP or group & (group - 1)):
        return f"has groups of {group}, which is no power of two from {SIZE_STEP} up"
    if group and w.group_size < w.shape[-1] and any(t is not None and t.stride(-1) != 1 for t in (w.scale, w.zero)):
        return "has scales or zero points that are not dense along a row"
    if w.format == "nvfp4" and _coding(w, False).grids[0].alignment < 2:
        return "has rows of scales that start on odd bytes"
    return None


def _group(w: QuantizedWeight) -> int:
    """0 if a row's one scale can wait for the row's sum. A zero point cannot."""
    if w.group_size < w.shape[-1] or FORMATS[w.format].fixed_group:
        return w.group_size
    return 0 if w.zero is None else max(SIZE_STEP, 1 << (w.shape[-1] - 1).bit_length())


def _coding(w: Weight, fp8_products: bool) -> Coding:
    if not isinstance(w, QuantizedWeight):
        return Coding()
    group, scale, rows = _group(w), C_TYPES.get(w.scale.dtype), w.shape[-2]
    format = {
        "fp8": f"NativeFp8<{int(group > 0)}>" if fp8_products else f"Fp8<{group}>",
        "int8": f"Int8<{group}, {scale}>",
        "int4": f"Int4<{group}, {scale}, {'Absent' if w.zero is None else 'u8'}>",
        "nvfp4": "Nvfp4",
        "mxfp4": "Mxfp4",
    }[w.format]
    factor = "global_scale" if w.global_scale is not None else None if group else "scale"
    sides = ("scale" if group else None, None if w.zero is None else "zero", factor)
    sharing = {"scale": rows_per_scale(w), "zero": 1, "global_scale": rows // 2 if has_two_global_scales(w) else rows}
    grids = (Grid() if side is None else _grid(getattr(w, side), w.data.dim() == 3, sharing[side]) for side in sides)
    return Coding(format, 0 if fp8_products else 8 // FORMATS[w.format].block_columns, sides, tuple(grids))


def _grid(part: Tensor, stacked: bool, rows_sharing: int) -> Grid:
    steps = (stride * part.itemsize if size > 1 else 0 for size, stride in zip(part.shape, part.stride(), strict=True))
    expert_stride, row_stride = (*(() if stacked else (0,)), *steps, 0, 0)[:2]
    return Grid(expert_stride, row_stride, rows_sharing, math.gcd(16, part.data_ptr(), expert_stride, row_stride))
