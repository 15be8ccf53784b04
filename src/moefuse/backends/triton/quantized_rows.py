"""Quantizes, stores and loads tiles of activations in 8 or 4 bits. `formats/activation.py` is the specification."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...formats.activation import Rows, empty_rows
from ...formats.scaled import BLOCK
from ...tensors import as_bytes
from .device import pdl_wait, target_of
from .formats import Strided, e2m1_over_2_14, e4m3, spread

FP8_GROUP, FP4_GROUP = tl.constexpr(BLOCK), tl.constexpr(16)


class Scales(NamedTuple):
    """Holds the scales of a `Rows` as kernels take them. `Any` marks a constexpr."""

    start: Tensor | None  # None for plain data that is rounded to nvfp4 as it loads
    global_scale: Strided
    swizzled: Any

    @classmethod
    def of(cls, rows: Rows, stacked: bool) -> "Scales | None":
        if rows.format is None:
            return None
        start = None if rows.scale is None else as_bytes(rows.scale)
        return cls(start, Strided.of(rows.global_scale, stacked), tl.constexpr(rows.swizzled))


@triton.jit
def load_rows(data, scales, expert, row, live, first, K: tl.constexpr, FORMAT: tl.constexpr, BLOCK_K: tl.constexpr):
    """Return float32 `[rows, BLOCK_K]` from column `first`, a multiple of BLOCK_K. What is masked is zero."""
    row, live = row.to(tl.int64)[:, None], live[:, None]
    column = first + tl.arange(0, BLOCK_K)[None, :]
    if FORMAT == "fp8":
        tl.static_assert(BLOCK_K <= FP8_GROUP)
        scale = tl.load(scales.start + row * tl.cdiv(K, FP8_GROUP) + first // FP8_GROUP, live, 0.0)
        return e4m3(tl.load(data + row * K + column, live & (column < K), 0), False) * scale
    else:
        tl.static_assert(FORMAT == "nvfp4")
        whole = _global_scale(scales, expert)
        if scales.start is None:
            values = tl.load(data + row * K + column, live & (column < K), 0.0).to(tl.float32)
            packed, scale = _to_nvfp4(values, whole, scales.global_scale.start is not None)
        else:
            byte = first // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
            group = first // FP4_GROUP + tl.arange(0, BLOCK_K // FP4_GROUP)[None, :]
            packed = tl.load(data + row * (K // 2) + byte, live & (byte < K // 2), 0)
            scale = tl.load(_fp4_scale_at(scales, row, group, K), live & (group < K // FP4_GROUP), 0)
            scale = e4m3(scale, False) if scale.dtype == tl.uint8 else scale.to(tl.float32)
        return e2m1_over_2_14(packed) * 2.0**14 * spread(scale * whole, FP4_GROUP)


@triton.jit
def store_rows(data, scales, expert, row, live, first, last, values, N: tl.constexpr, FORMAT: tl.constexpr):
    """Quantize a tile whose columns start at `first`, on the edge of a group, and store those before `last`."""
    COLUMNS: tl.constexpr = values.shape[1]
    row, live = row.to(tl.int64)[:, None], live[:, None]
    column = first + tl.arange(0, COLUMNS)[None, :]
    values = tl.where(column < last, values, 0.0)
    if FORMAT == "fp8":
        group = first // FP8_GROUP + tl.arange(0, COLUMNS // FP8_GROUP)[None, :]
        scale = _group_maxima(values, FP8_GROUP)
        scale = tl.div_rn(tl.where(scale < 1e-10, 1e-10, scale), 448.0)
        tl.store(data + row * N + column, _e4m3_code(_divided(values, scale, FP8_GROUP)), live & (column < last))
        tl.store(scales.start + row * tl.cdiv(N, FP8_GROUP) + group, scale, live & (group * FP8_GROUP < last))
    else:
        tl.static_assert(FORMAT == "nvfp4")
        BOUNDED: tl.constexpr = scales.start.dtype.element_ty == tl.uint8
        packed, scale = _to_nvfp4(values, _global_scale(scales, expert), BOUNDED)
        byte = first // 2 + tl.arange(0, COLUMNS // 2)[None, :]
        group = first // FP4_GROUP + tl.arange(0, COLUMNS // FP4_GROUP)[None, :]
        tl.store(data + row * (N // 2) + byte, packed, live & (2 * byte < last))
        stored = _e4m3_code(scale) if BOUNDED else scale.to(tl.bfloat16)
        tl.store(_fp4_scale_at(scales, row, group, N), stored, live & (group * FP4_GROUP < last))


@triton.jit
def _global_scale(scales, expert):
    table = scales.global_scale
    if table.start is None:
        return tl.full((), 1.0, tl.float32)
    else:
        own = table.start + expert * table.stride_e
        largest = tl.maximum(tl.load(own), tl.load(own + table.stride_n))
        return tl.where(largest == 0, 1.0, largest)


@triton.jit
def _fp4_scale_at(scales, row, group, COLUMNS: tl.constexpr):
    groups: tl.constexpr = COLUMNS // FP4_GROUP
    if scales.swizzled:
        tile = row // 128 * (groups // 4) + group // 4
        return scales.start + (tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + group % 4)
    else:
        return scales.start + (row * groups + group)


@triton.jit
def _group_maxima(values, GROUP: tl.constexpr):
    """Return each group's largest magnitude, or NaN if it is not all finite. A GPU's maximum passes over NaN."""
    sizes = tl.where(values == values, tl.abs(values), float("inf"))
    maxima = tl.max(sizes.reshape(values.shape[0], values.shape[1] // GROUP, GROUP), 2)
    return tl.where(maxima == float("inf"), float("nan"), maxima)


@triton.jit
def _divided(values, scale, GROUP: tl.constexpr):
    """Divide with correct rounding, since quotients of 16-bit values often lie exactly between two codes."""
    return tl.div_rn(values, spread(scale, GROUP).broadcast_to(values.shape))


@triton.jit
def _nearest(size, MANTISSA: tl.constexpr, LEAST_EXPONENT: tl.constexpr):
    """Round a magnitude to fewer bits, ties to even: adding a large power of two pushes the others out."""
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23 & 255, 127 + LEAST_EXPONENT)
    large = (tl.minimum(exponent + (23 - MANTISSA), 254) << 23).to(tl.float32, bitcast=True)
    return size + large - large


@triton.jit
def _e4m3_code(values):
    """Encode with saturation, in bit operations, so that GPUs with other FP8 types, or none, give the same bytes."""
    size = _nearest(tl.minimum(tl.abs(values), 448.0), 3, -6)
    code = (size * 2.0**-8).to(tl.float16).to(tl.int16, bitcast=True) >> 7
    return tl.where(values == values, code | values.to(tl.int32, bitcast=True) >> 24 & 128, 127).to(tl.uint8)


@triton.jit
def _to_nvfp4(values, global_scale, BOUNDED: tl.constexpr):
    """Return packed codes and float32 block scales. `BOUNDED` keeps those within e4m3's range."""
    scale = tl.div_rn(_group_maxima(values, FP4_GROUP), 6.0)
    if BOUNDED:
        scale = tl.div_rn(scale, global_scale.broadcast_to(scale.shape))
        scale = _nearest(tl.where(scale < 2.0**-9, 2.0**-9, tl.where(scale > 448, 448.0, scale)), 3, -6)
    else:
        scale = _nearest(tl.where(scale < 2.0**-120, 2.0**-120, scale), 3, -126)
    values = _divided(values, scale * global_scale, FP4_GROUP)
    size = _nearest(tl.where(tl.abs(values) < 6, tl.abs(values), 6.0), 1, 0)
    code = (size * 2.0**-14).to(tl.float16).to(tl.int16, bitcast=True) >> 9
    code = (code | values.to(tl.int32, bitcast=True) >> 28 & 8).to(tl.uint8)
    low, high = code.reshape(values.shape[0], values.shape[1] // 2, 2).split()
    return low | high << 4, scale


@triton.jit(do_not_specialize=["rows"])
def _quantize_kernel(source, data, scales, rows, K: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr):
    groups = tl.cdiv(K, FP8_GROUP)
    row, first = tl.program_id(0) // groups * ROWS + tl.arange(0, ROWS), tl.program_id(0) % groups * FP8_GROUP
    column = first + tl.arange(0, FP8_GROUP)[None, :]
    pdl_wait(PDL)
    values = tl.load(source + row.to(tl.int64)[:, None] * K + column, (row < rows)[:, None] & (column < K), 0.0)
    store_rows(data, scales, 0, row, row < rows, first, K, values.to(tl.float32), K, "fp8")


def to_fp8(source: Tensor) -> Rows:
    (rows, columns), height = source.shape, 16
    new = empty_rows(source, rows, columns, "fp8")
    grid, launch = (triton.cdiv(rows, height) * triton.cdiv(columns, BLOCK),), target_of(source.device).launch(warps=4)
    _quantize_kernel[grid](source, as_bytes(new.data), Scales.of(new, False), rows, columns, height, **launch)
    return new
