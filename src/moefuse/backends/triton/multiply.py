"""The main loops of the grouped GEMM: some rows times one column tile of an expert's weights, in float32."""

import triton
import triton.language as tl

from .device import accumulator, dot, rounded
from .formats import address_of, fp8_operand, load_at, load_tile
from .projection import rows_of, weight_rows
from .rows import FP8_GROUP, load_rows


@triton.jit
def product(p, expert, column_tile, sources, live, TILE: tl.constexpr):
    if p.all_fp8:
        return _fp8_product(p, expert, column_tile, sources, live, TILE)
    elif p.rows_format != "plain":
        return _widened_product(p, expert, column_tile, sources, live, TILE)
    elif p.weight is not None:
        return _dense_product(p, expert, column_tile, sources, live, TILE)
    else:
        return _packed_product(p, expert, column_tile, sources, live, TILE)


@triton.jit
def plus_low_rank(p, total, expert, column_tile, row, live):
    """With the projection's low-rank term, if it has one, as more steps of the reduction."""
    if p.rank > 0:
        DEPTH: tl.constexpr = 16 if p.rank <= 16 else 32
        index, exists = rows_of(p, column_tile, total.shape[1])
        for done in tl.static_range(0, p.rank, DEPTH):
            r = done + tl.arange(0, DEPTH)
            rows = p.term.rows + row.to(tl.int64)[:, None] * p.rank + r[None, :]
            weights = load_at(
                p.term.weight, expert, index[None, :], r[:, None], exists[None, :] & (r[:, None] < p.rank)
            )
            total = dot(tl.load(rows, live[:, None] & (r[None, :] < p.rank), 0.0), weights, total)
    return total


@triton.jit
def _dense_product(p, expert, column_tile, sources, live, TILE: tl.constexpr):
    starts, exists = weight_rows(p, expert, column_tile, TILE.columns)
    k = tl.arange(0, TILE.depth)
    rows = p.rows + sources.to(tl.int64)[:, None] * p.K + k[None, :]
    weights = starts[None, :] + k[:, None].to(tl.int64) * p.stride_k
    total = accumulator(TILE.rows, TILE.columns)
    for done in range(0, p.K, TILE.depth):
        row_mask, weight_mask = live[:, None], exists[None, :]
        if p.K % TILE.depth != 0:
            row_mask, weight_mask = row_mask & (k[None, :] < p.K - done), weight_mask & (k[:, None] < p.K - done)
        total = dot(tl.load(rows, row_mask, 0.0), tl.load(weights, weight_mask, 0.0), total)
        rows, weights = rows + TILE.depth, weights + TILE.depth * p.stride_k
    return total


@triton.jit
def _packed_product(p, expert, column_tile, sources, live, TILE: tl.constexpr):
    """The weights are the left operand, which is the one that Hopper's tensor cores take from registers."""
    index, exists = rows_of(p, column_tile, TILE.columns)
    k = tl.arange(0, TILE.depth)
    rows = p.rows + sources.to(tl.int64)[None, :] * p.K + k[:, None]
    total = accumulator(TILE.columns, TILE.rows)
    for done in range(0, p.K, TILE.depth):
        row_mask = live[None, :]
        if p.K % TILE.depth != 0:
            row_mask &= k[:, None] < p.K - done
        if p.transposed:
            weights = load_tile(p.packed, expert, done + k, k < p.K - done, column_tile * TILE.columns, TILE.columns).T
        else:
            weights = load_tile(p.packed, expert, index, exists, done, TILE.depth)
        total = dot(rounded(weights, p.rows.dtype.element_ty), tl.load(rows, row_mask, 0.0), total)
        rows += TILE.depth
    return total.T


@triton.jit
def _fp8_product(p, expert, column_tile, sources, live, TILE: tl.constexpr):
    """A step lies within one group of both operands. Its product is scaled, then added in full float32."""
    tl.static_assert(TILE.depth <= FP8_GROUP)
    k, sources = tl.arange(0, TILE.depth), sources.to(tl.int64)
    index, exists = rows_of(p, column_tile, TILE.columns)
    weights = address_of(p.packed.data, expert, index[:, None], k[None, :])
    rows = p.rows + sources[None, :] * p.K + k[:, None]
    row_scales = p.rows_scales.start + sources * tl.cdiv(p.K, FP8_GROUP)
    total = accumulator(TILE.columns, TILE.rows)
    for done in range(0, p.K, TILE.depth):
        row_mask, weight_mask = live[None, :], exists[:, None]
        if p.K % TILE.depth != 0:
            row_mask, weight_mask = row_mask & (k[:, None] < p.K - done), weight_mask & (k[None, :] < p.K - done)
        part = tl.dot(fp8_operand(weights, weight_mask, p.packed.fp8), fp8_operand(rows, row_mask, p.packed.fp8))
        scale = load_at(p.packed.scale, expert, index // p.packed.rows_per_scale, done // p.packed.group, exists)
        if p.packed.fp8 == "fnuz":  # each operand's bits mean half as much
            scale *= 4
        total += part * scale[:, None] * tl.load(row_scales + done // FP8_GROUP, live, 0.0)[None, :]
        rows, weights = rows + TILE.depth, weights + TILE.depth * p.packed.data.stride_k
    return total.T


@triton.jit
def _widened_product(p, expert, column_tile, sources, live, TILE: tl.constexpr):
    """Quantized rows that no tensor core takes. In float32, since a rounding here would flip codes in the epilogue."""
    total = accumulator(TILE.columns, TILE.rows)
    for done in range(0, p.K, TILE.depth):
        if p.weight is not None:
            starts, exists = weight_rows(p, expert, column_tile, TILE.columns)
            k = done + tl.arange(0, TILE.depth)[None, :]
            weights = tl.load(starts[:, None] + k.to(tl.int64) * p.stride_k, exists[:, None] & (k < p.K), 0.0)
        else:
            index, exists = rows_of(p, column_tile, TILE.columns)
            weights = load_tile(p.packed, expert, index, exists, done, TILE.depth)
        rows = load_rows(p.rows, p.rows_scales, expert, sources, live, done, p.K, p.rows_format, TILE.depth)
        total = dot(weights.to(tl.float32), rows.T, total, p.tf32x3)
    return total.T
