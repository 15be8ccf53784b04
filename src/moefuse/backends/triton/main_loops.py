"""Defines the grouped GEMM's main loops: some rows times one column tile of an expert's weights, in float32."""

import triton
import triton.language as tl

from .device import accumulator, awaited, dot, rounded
from .formats import address_of, fp8_operand, global_scale_of, load_at, load_data, load_groups, load_scaled, load_tile
from .pairs import NVFP4_GAIN, load_pairs
from .projection import weight_row_indices, weight_row_of, weight_row_pointers
from .quantized_rows import FP8_GROUP, fp4_values, load_fp4, load_rows, nearest, rows_scale


@triton.jit
def main_loop(p, expert, column_tile, sources, live, TILE: tl.constexpr):
    if p.all_fp8:
        return _fp8_loop(p, expert, column_tile, sources, live, TILE)
    elif p.all_fp4:
        return _fp4_loop(p, expert, column_tile, sources, live, TILE)
    elif p.rows_format != "plain":
        return _float32_loop(p, expert, column_tile, sources, live, TILE)
    elif p.weight is not None:
        return _dense_loop(p, expert, column_tile, sources, live, TILE)
    else:
        return _dequantizing_loop(p, expert, column_tile, sources, live, TILE)


@triton.jit
def lora_expand(p, acc, expert, column_tile, row, live):
    """Add the projection's LoRA expand, if it has one, as more steps along K."""
    if p.rank > 0:
        BLOCK_K: tl.constexpr = 16 if p.rank <= 16 else 32
        index, exists = weight_row_indices(p, column_tile, acc.shape[1])
        for done in tl.static_range(0, p.rank, BLOCK_K):
            r = done + tl.arange(0, BLOCK_K)
            rows = p.lora.rows + row.to(tl.int64)[:, None] * p.rank + r[None, :]
            mask = exists[None, :] & (r[:, None] < p.rank)
            weights = load_at(p.lora.weight, expert, index[None, :], r[:, None], mask)
            acc = dot(tl.load(rows, live[:, None] & (r[None, :] < p.rank), 0.0), weights, acc)
    return acc


@triton.jit
def _dense_loop(p, expert, column_tile, sources, live, TILE: tl.constexpr):
    starts, exists = weight_row_pointers(p, expert, column_tile, TILE.columns)
    k = tl.arange(0, TILE.block_k)
    rows = p.rows + sources.to(tl.int64)[:, None] * p.K + k[None, :]
    weights = starts[None, :] + k[:, None].to(tl.int64) * p.stride_k
    acc = accumulator(TILE.rows, TILE.columns)
    for done in range(0, p.K, TILE.block_k):
        row_mask, weight_mask = live[:, None], exists[None, :]
        if p.K % TILE.block_k != 0:
            row_mask, weight_mask = row_mask & (k[None, :] < p.K - done), weight_mask & (k[:, None] < p.K - done)
        acc = dot(tl.load(rows, row_mask, 0.0), tl.load(weights, weight_mask, 0.0), acc)
        rows, weights = rows + TILE.block_k, weights + TILE.block_k * p.stride_k
    return acc


@triton.jit
def _dequantizing_loop(p, expert, column_tile, sources, live, TILE: tl.constexpr):
    """Multiply with the dequantized weights as the left operand, which is the one that wgmma takes from registers."""
    index, exists = weight_row_indices(p, column_tile, TILE.columns)
    k = tl.arange(0, TILE.block_k)
    rows = p.rows + sources.to(tl.int64)[None, :] * p.K + k[:, None]
    acc = accumulator(TILE.columns, TILE.rows)
    for done in range(0, p.K, TILE.block_k):
        row_mask = live[None, :]
        if p.K % TILE.block_k != 0:
            row_mask &= k[:, None] < p.K - done
        if p.transposed:
            weights = load_tile(p.packed, expert, done + k, k < p.K - done, column_tile * TILE.columns, TILE.columns).T
            weights = rounded(weights, p.rows.dtype.element_ty)
        elif p.in_pairs:
            weights = load_pairs(p.packed, expert, index, exists, done, TILE.block_k)
        else:
            weights = load_tile(p.packed, expert, index, exists, done, TILE.block_k, True)
            weights = rounded(weights, p.rows.dtype.element_ty)
        acc = awaited(dot(weights, tl.load(rows + done, row_mask, 0.0), acc))
    if p.in_pairs and p.packed.format == "nvfp4":
        acc *= global_scale_of(p.packed, expert, index, exists) * NVFP4_GAIN
    return acc.T


@triton.jit
def _fp8_loop(p, expert, column_tile, sources, live, TILE: tl.constexpr):
    """Multiply FP8 by FP8. A K block lies within one group of both, and an accumulator counts in those two scales.

    Each half of the weight rows has its own accumulator. Triton then lets the second's MMA run during the next loads.
    """
    tl.static_assert(TILE.block_k <= FP8_GROUP)
    HALF: tl.constexpr = TILE.columns // 2
    k, sources = tl.arange(0, TILE.block_k), sources.to(tl.int64)
    rows = p.rows + sources[:, None] * p.K + k[None, :]
    row_scales, of_rows = p.rows_scales.start + sources * tl.cdiv(p.K, FP8_GROUP), _first_unit(sources)
    low, high = _first_half(p, expert, column_tile, 0, TILE), _first_half(p, expert, column_tile, HALF, TILE)
    for done in tl.range(0, p.K, TILE.block_k, num_stages=TILE.stages):
        row_mask = live[:, None]
        if p.K % TILE.block_k != 0:
            row_mask &= k[None, :] < p.K - done
        by_row, of_rows = _change_unit(of_rows, tl.load(row_scales + done // FP8_GROUP, live, 0.0))
        left = fp8_operand(rows + done, row_mask, p.packed.fp8)
        low = _fp8_step(p, low, left, by_row, expert, column_tile, 0, done, TILE)
        high = _fp8_step(p, high, left, by_row, expert, column_tile, HALF, done, TILE)
    by_row = of_rows[0][:, None] * (4.0 if p.packed.fp8 == "fnuz" else 1.0)  # There each operand means half as much.
    both = tl.join(low[0] * (by_row * low[1][0]), high[0] * (by_row * high[1][0]))
    return both.permute(0, 2, 1).reshape(TILE.rows, TILE.columns)


@triton.jit
def _first_half(p, expert, column_tile, FIRST: tl.constexpr, TILE: tl.constexpr):
    """Return a half's accumulator, its unit, and its next scale, which is loaded a step ahead."""
    scale = _weight_scale(p, expert, column_tile, FIRST, 0, TILE)
    return accumulator(TILE.rows, TILE.columns // 2), _first_unit(scale), scale


@triton.jit
def _fp8_step(p, half, left, by_row, expert, column_tile, FIRST: tl.constexpr, done, TILE: tl.constexpr):
    acc, unit, scale = half
    k = done + tl.arange(0, TILE.block_k)[:, None]
    index, mask = weight_row_of(p, column_tile, FIRST + tl.arange(0, TILE.columns // 2)[None, :], TILE.columns)
    if p.K % TILE.block_k != 0:
        mask &= k < p.K
    by_column, unit = _change_unit(unit, scale)
    scale = _weight_scale(p, expert, column_tile, FIRST, tl.minimum(done + TILE.block_k, p.K - 1), TILE)
    right = fp8_operand(address_of(p.packed.data, expert, index, k), mask, p.packed.fp8)
    return tl.dot(left, right, acc * (by_row[:, None] * by_column)), unit, scale


@triton.jit
def _weight_scale(p, expert, column_tile, FIRST: tl.constexpr, column, TILE: tl.constexpr):
    """Return that of half of a tile's weight rows: one number where blocks allow, or else each row's."""
    HALF: tl.constexpr = TILE.columns // 2
    if p.whole and p.packed.rows_per_scale % HALF == 0 and (p.N % HALF == 0 or not p.split):
        own = tl.full((), FIRST, tl.int32)
    else:
        own = FIRST + tl.arange(0, HALF)[None, :]
    index, exists = weight_row_of(p, column_tile, own, TILE.columns)
    return load_at(p.packed.scale, expert, index // p.packed.rows_per_scale, column // p.packed.group, exists)


@triton.jit
def _first_unit(like):
    """Return the scale that an accumulator counts in, and the least that it may change to without overflowing."""
    return tl.zeros(like.shape, tl.float32), tl.full(like.shape, 2.0**-120, tl.float32)


@triton.jit
def _change_unit(unit, scale):
    """Return what a change to `scale` multiplies the accumulator by, and the new unit."""
    least = tl.maximum(unit[1], tl.abs(scale) * 2.0**-40)
    scale = tl.where(tl.abs(scale) < least, least, scale)
    return unit[0] / scale, (scale, least)


@triton.jit
def _fp4_loop(p, expert, column_tile, sources, live, TILE: tl.constexpr):
    """Multiply NVFP4 by NVFP4, or MXFP4 by MXFP4. Any global scales wait for the accumulator."""
    index, exists = weight_row_indices(p, column_tile, TILE.columns)
    acc = accumulator(TILE.columns, TILE.rows)
    for done in range(0, p.K, TILE.block_k):
        weights = load_data(p.packed, expert, index, exists, done, TILE.block_k)
        weight_scales, _ = load_groups(p.packed, expert, index, exists, done, TILE.block_k)
        rows, row_scales = load_fp4(p.rows, p.rows_scales, expert, sources, live, done, p.K, TILE.block_k)
        acc = awaited(_fp4_dot(weights, weight_scales, rows, row_scales, acc, p.rows_format, p.fp4_cores))
    if p.rows_format == "nvfp4":
        acc *= global_scale_of(p.packed, expert, index, exists) * rows_scale(p.rows_scales, expert)
    return acc.T


@triton.jit
def _fp4_dot(left, left_scales, right, right_scales, acc, FORMAT: tl.constexpr, FP4_CORES: tl.constexpr):
    """Return `acc + left @ right.T`. FP4 tensor cores take only 8-bit scales; bfloat16 ones give the same products."""
    if FP4_CORES and right_scales.dtype == tl.uint8:
        if FORMAT == "nvfp4":  # Plain bytes would be taken for exponents.
            left_scales = left_scales.to(tl.float8e4nv, bitcast=True)
            right_scales = right_scales.to(tl.float8e4nv, bitcast=True)
        return tl.dot_scaled(left, left_scales, "e2m1", right.T, right_scales, "e2m1", acc)
    else:
        left, right = fp4_values(left, left_scales, FORMAT), fp4_values(right, right_scales, FORMAT)
        return dot(left.to(tl.bfloat16), right.to(tl.bfloat16).T, acc)


@triton.jit
def _float32_loop(p, expert, column_tile, sources, live, TILE: tl.constexpr):
    """Multiply quantized rows that no MMA takes, in float32, since a rounding would flip codes in the epilogue."""
    acc = accumulator(TILE.columns, TILE.rows)
    for done in range(0, p.K, TILE.block_k):
        if p.weight is not None:
            starts, exists = weight_row_pointers(p, expert, column_tile, TILE.columns)
            k = done + tl.arange(0, TILE.block_k)[None, :]
            weights = tl.load(starts[:, None] + k.to(tl.int64) * p.stride_k, exists[:, None] & (k < p.K), 0.0)
        elif p.folded:
            weights = _load_folded(p, expert, column_tile, done, TILE)
        else:
            index, exists = weight_row_indices(p, column_tile, TILE.columns)
            weights = load_tile(p.packed, expert, index, exists, done, TILE.block_k)
        rows = load_rows(p.rows, p.rows_scales, expert, sources, live, done, p.K, p.rows_format, TILE.block_k)
        acc = awaited(dot(weights.to(tl.float32), rows.T, acc, p.tf32x3))
    return acc.T


@triton.jit
def _load_folded(p, expert, column_tile, done, TILE: tl.constexpr):
    index, exists = weight_row_indices(p, column_tile, TILE.columns)
    values = load_scaled(p.packed, expert, index, exists, done, 1.0, TILE.block_k, False)
    values = tl.where(values < 0, -1.0, 1.0) * nearest(tl.abs(values), 3, -126)
    return values if p.packed.global_scale.start is None else values * global_scale_of(p.packed, expert, index, exists)
