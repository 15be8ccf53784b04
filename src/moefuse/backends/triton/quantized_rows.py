"""Quantizes, stores and loads tiles of activations in 8 or 4 bits. `formats/activation.py` is the specification."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from ...formats.activation import GROUPS, Rows, empty_rows
from ...formats.scaled import BLOCK
from ...tensors import as_bytes
from ..stages import Plan
from .device import INTERPRETED, pdl_wait, target_of
from .formats import Strided, e2m1_over_2_14, e4m3, e8m0, spread

FP8_GROUP, NVFP4_GROUP, MXFP4_GROUP = (tl.constexpr(GROUPS[format]) for format in ("fp8", "nvfp4", "mxfp4"))
_PASS_ROWS, _PASS_COLUMNS = tl.constexpr(16), FP8_GROUP  # A program of a pass that only quantizes takes these.
_CVT_E4M3 = tl.constexpr("""{.reg .b16 low, high;
cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; cvt.rn.satfinite.e4m3x2.f32 high, $4, $3; mov.b32 $0, {low, high};}""")


class Scales(NamedTuple):
    """Holds the scales of a `Rows` as kernels take them. `Any` marks a constexpr."""

    start: Tensor | None  # None for plain data that is rounded to nvfp4 as it loads
    global_scale: Strided
    swizzled: Any
    group: Any

    @classmethod
    def of(cls, rows: Rows, stacked: bool) -> "Scales | None":
        if rows.format is None:
            return None
        start = None if rows.scale is None else as_bytes(rows.scale)
        return cls(
            start, Strided.of(rows.global_scale, stacked), *map(tl.constexpr, (rows.swizzled, GROUPS[rows.format]))
        )


@triton.jit
def load_rows(data, scales, expert, row, live, first, K: tl.constexpr, FORMAT: tl.constexpr, BLOCK_K: tl.constexpr):
    """Return float32 `[rows, BLOCK_K]` from column `first`, a multiple of BLOCK_K. What is masked is zero."""
    if FORMAT == "fp8":
        tl.static_assert(BLOCK_K <= FP8_GROUP)
        row, live, column = row.to(tl.int64)[:, None], live[:, None], first + tl.arange(0, BLOCK_K)[None, :]
        scale = tl.load(scales.start + row * tl.cdiv(K, FP8_GROUP) + first // FP8_GROUP, live, 0.0)
        return e4m3(tl.load(data + row * K + column, live & (column < K), 0), False) * scale
    else:
        packed, scale = load_fp4(data, scales, expert, row, live, first, K, BLOCK_K)
        return fp4_values(packed, scale, FORMAT) * rows_scale(scales, expert)


@triton.jit
def load_fp4(data, scales, expert, row, live, first, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """Return a tile's packed codes, and its block scales: as bytes, or in bfloat16 if they are unbounded."""
    row, live = row.to(tl.int64)[:, None], live[:, None]
    if scales.start is None:
        BOUNDED: tl.constexpr = scales.global_scale.start is not None
        column = first + tl.arange(0, BLOCK_K)[None, :]
        values = tl.load(data + row * K + column, live & (column < K), 0.0).to(tl.float32)
        return _to_nvfp4(values, rows_scale(scales, expert), BOUNDED)
    else:
        byte = tl.multiple_of(first // 2, BLOCK_K // 2) + tl.arange(0, BLOCK_K // 2)[None, :]
        COUNT: tl.constexpr = BLOCK_K // scales.group
        group = tl.multiple_of(first // scales.group, COUNT) + tl.arange(0, COUNT)[None, :]
        packed = tl.load(data + row * (K // 2) + byte, live & (byte < K // 2), 0)
        return packed, tl.load(_fp4_scale_at(scales, row, group, K), live & (group < K // scales.group), 0)


@triton.jit
def fp4_values(packed, scale, FORMAT: tl.constexpr):
    """Return codes times block scales, in float32. They have six significant bits, and so are exact in bfloat16."""
    if FORMAT == "mxfp4":
        return e2m1_over_2_14(packed) * 2.0**14 * spread(e8m0(scale), MXFP4_GROUP)
    else:
        tl.static_assert(FORMAT == "nvfp4")
        wide = e4m3(scale, False) if scale.dtype == tl.uint8 else scale.to(tl.float32)
        return e2m1_over_2_14(packed) * 2.0**14 * spread(wide, NVFP4_GROUP)


@triton.jit
def store_rows(
    data, scales, expert, row, live, first, last, values, N: tl.constexpr, FORMAT: tl.constexpr, maxima=None
):
    """Quantize a tile whose columns start at `first`, on the edge of a group, and store those before `last`.

    FP8 takes its scales from `maxima`, if they are given.
    """
    COLUMNS: tl.constexpr = values.shape[1]
    row, live = row.to(tl.int64)[:, None], live[:, None]
    column = first + tl.arange(0, COLUMNS)[None, :]
    values = tl.where(column < last, values, 0.0)
    if FORMAT == "fp8":
        group = first // FP8_GROUP + tl.arange(0, COLUMNS // FP8_GROUP)[None, :]
        scale = _group_maxima(values, FP8_GROUP) if maxima is None else maxima
        scale = tl.div_rn(tl.where(scale < 1e-10, 1e-10, scale), 448.0)
        tl.store(data + row * N + column, _e4m3_quotients(values, scale), live & (column < last))
        tl.store(scales.start + row * tl.cdiv(N, FP8_GROUP) + group, scale, live & (group * FP8_GROUP < last))
    else:
        if FORMAT == "mxfp4":
            packed, scale = _to_mxfp4(values)
        else:
            tl.static_assert(FORMAT == "nvfp4")
            packed, scale = _to_nvfp4(values, rows_scale(scales, expert), scales.start.dtype.element_ty == tl.uint8)
        byte = first // 2 + tl.arange(0, COLUMNS // 2)[None, :]
        group = first // scales.group + tl.arange(0, COLUMNS // scales.group)[None, :]
        tl.store(data + row * (N // 2) + byte, packed, live & (2 * byte < last))
        tl.store(_fp4_scale_at(scales, row, group, N), scale, live & (group * scales.group < last))


@triton.jit
def rows_scale(scales, expert):
    """Return the global scale of an expert's NVFP4 rows."""
    table = scales.global_scale
    if table.start is None:
        return tl.full((), 1.0, tl.float32)
    else:
        own = table.start + expert * table.stride_e
        largest = tl.maximum(tl.load(own), tl.load(own + table.stride_n))
        return tl.where(largest == 0, 1.0, largest)


@triton.jit
def _fp4_scale_at(scales, row, group, COLUMNS: tl.constexpr):
    groups: tl.constexpr = COLUMNS // scales.group
    if scales.swizzled:
        tile = row // 128 * (groups // 4) + group // 4
        return scales.start + (tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + group % 4)
    else:
        return scales.start + (row * groups + group)


@triton.jit
def _group_maxima(values, GROUP: tl.constexpr):
    """Return each group's largest magnitude, or NaN if it is not all finite. A GPU's maximum passes over NaN."""
    sizes = tl.where(values == values, tl.abs(values), float("inf"))
    if values.shape[1] == GROUP:  # After a reshape, Triton would give each thread a whole row to round.
        maxima = tl.max(sizes, 1)[:, None]
    else:
        maxima = tl.max(sizes.reshape(values.shape[0], values.shape[1] // GROUP, GROUP), 2)
    return tl.where(maxima == float("inf"), float("nan"), maxima)


@triton.jit
def _divided(values, scale, GROUP: tl.constexpr):
    """Divide with correct rounding, since quotients of 16-bit values often lie exactly between two codes."""
    return tl.div_rn(values, spread(scale, GROUP).broadcast_to(values.shape))


@triton.jit
def nearest(size, MANTISSA: tl.constexpr, LEAST_EXPONENT: tl.constexpr):
    """Round a magnitude to fewer bits, ties to even: adding a large power of two pushes the others out."""
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23 & 255, 127 + LEAST_EXPONENT)
    large = (tl.minimum(exponent + (23 - MANTISSA), 254) << 23).to(tl.float32, bitcast=True)
    return size + large - large


@triton.jit
def _e4m3_code(values):
    """Encode with saturation, in bit operations, so that GPUs with other FP8 types, or none, give the same bytes."""
    size = nearest(tl.minimum(tl.abs(values), 448.0), 3, -6)
    code = (size * 2.0**-8).to(tl.float16).to(tl.int16, bitcast=True) >> 7
    return tl.where(values == values, code | values.to(tl.int32, bitcast=True) >> 24 & 128, 127).to(tl.uint8)


@triton.jit
def _e4m3_quotients(values, scale):
    """Return the codes of values over their groups' scales. A GEMM's epilogue has no time for the portable way."""
    if not INTERPRETED:  # noqa: SIM102
        if cuda_capability_geq(8, 9):
            inverse = spread(tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale), FP8_GROUP)
            near = values * inverse
            exact = tl.fma(tl.fma(near, spread(scale, FP8_GROUP), -values), -inverse, near)
            return tl.inline_asm_elementwise(_CVT_E4M3, "=r,f,f,f,f", [exact], tl.uint8, is_pure=True, pack=4)
    return _e4m3_code(_divided(values, scale, FP8_GROUP))


@triton.jit
def _to_nvfp4(values, global_scale, BOUNDED: tl.constexpr):
    """Return packed codes and block scales. Those are e4m3 bytes if `BOUNDED`, and else bfloat16."""
    scale = tl.div_rn(_group_maxima(values, NVFP4_GROUP), 6.0)
    if BOUNDED:
        scale = tl.div_rn(scale, global_scale.broadcast_to(scale.shape))
        scale = nearest(tl.where(scale < 2.0**-9, 2.0**-9, tl.where(scale > 448, 448.0, scale)), 3, -6)
    else:
        scale = nearest(tl.where(scale < 2.0**-120, 2.0**-120, scale), 3, -126)
    packed = _e2m1_codes(_divided(values, scale * global_scale, NVFP4_GROUP))
    return packed, _e4m3_code(scale) if BOUNDED else scale.to(tl.bfloat16)


@triton.jit
def _to_mxfp4(values):
    """Return packed codes and exponents, as `mxfp4.fit_exponents` chooses them."""
    maxima = _group_maxima(values, MXFP4_GROUP)
    exponent = ((maxima.to(tl.int32, bitcast=True) + (1 << 21)) >> 23) - 2
    exponent = tl.minimum(tl.maximum(exponent, 0), 252)
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    return _e2m1_codes(values * spread(inverse, MXFP4_GROUP)), tl.where(maxima == maxima, exponent, 255).to(tl.uint8)


@triton.jit
def _e2m1_codes(values):
    """Encode with saturation, and pack in pairs."""
    size = nearest(tl.where(tl.abs(values) < 6, tl.abs(values), 6.0), 1, 0)
    code = (size * 2.0**-14).to(tl.float16).to(tl.int16, bitcast=True) >> 9
    code = (code | values.to(tl.int32, bitcast=True) >> 28 & 8).to(tl.uint8)
    low, high = code.reshape(values.shape[0], values.shape[1] // 2, 2).split()
    return low | high << 4


@triton.jit
def _quantize_tile(source, data, scales, expert, sources, targets, live, first, K: tl.constexpr, FORMAT: tl.constexpr):
    column = first + tl.arange(0, _PASS_COLUMNS)[None, :]
    values = tl.load(source + sources.to(tl.int64)[:, None] * K + column, live[:, None] & (column < K), 0.0)
    store_rows(data, scales, expert, targets, live, first, K, values.to(tl.float32), K, FORMAT)


@triton.jit(do_not_specialize=["rows"])
def _quantize_kernel(source, data, scales, rows, K: tl.constexpr, FORMAT: tl.constexpr, PDL: tl.constexpr):
    column_tiles: tl.constexpr = (K + _PASS_COLUMNS - 1) // _PASS_COLUMNS  # Neighbouring programs read the same rows.
    row = tl.program_id(0) // column_tiles * _PASS_ROWS + tl.arange(0, _PASS_ROWS)
    first = tl.program_id(0) % column_tiles * _PASS_COLUMNS
    pdl_wait(PDL)
    _quantize_tile(source, data, scales, 0, row, row, row < rows, first, K, FORMAT)


@triton.jit(do_not_specialize=["rows"])
def _quantize_whole_rows_kernel(source, data, scales, rows, K: tl.constexpr, PDL: tl.constexpr):
    row, column = tl.program_id(0) * _PASS_ROWS + tl.arange(0, _PASS_ROWS), tl.arange(0, _PASS_COLUMNS)[None, :]
    live, starts = row < rows, source + row.to(tl.int64)[:, None] * K + column
    maxima = tl.zeros((_PASS_ROWS, 1), tl.float32)
    pdl_wait(PDL)
    for first in range(0, K, _PASS_COLUMNS):
        values = tl.load(starts + first, live[:, None] & (column < K - first), 0.0).to(tl.float32)
        maxima = tl.maximum(maxima, _group_maxima(values, FP8_GROUP), tl.PropagateNan.ALL)
    for first in range(0, K, _PASS_COLUMNS):
        values = tl.load(starts + first, live[:, None] & (column < K - first), 0.0).to(tl.float32)
        store_rows(data, scales, 0, row, live, first, K, values, K, "fp8", maxima)


@triton.jit
def _quantize_slots_kernel(
    source, data, scales, plan,
    K: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SUBTILES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    tile, first = tl.program_id(0) // SUBTILES, tl.program_id(1) * _PASS_COLUMNS
    pdl_wait(PDL)
    if tile < tl.load(plan.bounds + EXPERTS + 1):
        entry = plan.tiles + 3 * tile
        row = tl.load(entry + 1) + tl.program_id(0) % SUBTILES * _PASS_ROWS + tl.arange(0, _PASS_ROWS)
        live = row < tl.load(entry + 2)
        token = tl.load(plan.slots + row, live, 0) // TOP_K
        _quantize_tile(source, data, scales, tl.load(entry), token, row, live, first, K, "nvfp4")


def quantize_rows(source: Tensor, format: str, global_scale: Tensor | None = None) -> Rows:
    """Quantize each row, NVFP4 with one matrix's global scale."""
    (rows, columns), launch = source.shape, target_of(source.device).launch(warps=4)
    new = empty_rows(source, rows, columns, format, global_scale, bounded=global_scale is not None)
    grid = (triton.cdiv(rows, _PASS_ROWS.value) * triton.cdiv(columns, BLOCK),)
    _quantize_kernel[grid](source, as_bytes(new.data), Scales.of(new, False), rows, columns, format, **launch)
    return new


def quantize_whole_rows(source: Tensor) -> Rows:
    """Quantize to FP8, with the same scale for all of a row's groups."""
    (rows, columns), launch = source.shape, target_of(source.device).launch(warps=4)
    new, grid = empty_rows(source, rows, columns, "fp8"), (triton.cdiv(rows, _PASS_ROWS.value),)
    _quantize_whole_rows_kernel[grid](source, as_bytes(new.data), Scales.of(new, False), rows, columns, **launch)
    return new


def quantize_slots(tokens: Tensor, plan: Plan, global_scale: Tensor) -> Rows:
    """Gather the plan's rows as NVFP4, each with its own expert's global scale."""
    columns, subtiles = tokens.shape[1], triton.cdiv(plan.tile_rows, _PASS_ROWS.value)
    new = empty_rows(tokens, plan.rows, columns, "nvfp4", global_scale)
    _quantize_slots_kernel[len(plan.tiles) * subtiles, triton.cdiv(columns, BLOCK)](
        *(tokens, new.data, Scales.of(new, True), plan, columns, plan.experts, plan.top_k, subtiles),
        **target_of(tokens.device).launch(warps=4),
    )
    return new
