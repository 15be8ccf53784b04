"""Dequantizes a tile of one of GGUF's formats. The format's `layout` says where each field of a block lies."""

import math
from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...formats.base import FORMATS
from ...formats.blocks import BlockFormat
from .device import as_float

RUN = tl.constexpr(16)  # So many columns share their scales in every format, and their codes lie side by side.


class Bits(NamedTuple):
    """Holds a `Field` and its first byte, as constexprs. A field that a format lacks has no bits."""

    at: Any
    bits: Any
    run: Any
    shift: Any
    ones: Any  # It has the lowest `bits` bits set.

    @classmethod
    def of(cls, spec: BlockFormat, name: str, index: int = 0) -> "Bits":
        found = [(at, field.bits, field.run, field.shift) for at, field in spec.placed(name)]
        at, bits, run, shift = found[index] if index < len(found) else (0, 0, 1, 0)
        return cls(*map(tl.constexpr, (at, bits, run, shift, 2**bits - 1)))


class Layout(NamedTuple):
    """Holds a `BlockFormat` as constexprs. Codes and factors may each be spread over two fields."""

    d: Bits
    dmin: Bits
    codes: Bits
    more_codes: Bits
    factors: Bits
    more_factors: Bits
    block_bytes: Any
    block_columns: Any
    group: Any
    first_factor: Any
    first_level: Any
    uneven: Any  # If so, a code picks a byte of these two integers, which counts from `first_level` in its place.
    low_levels: Any
    high_levels: Any


@cache
def layout_of(format: str) -> Layout:
    spec = FORMATS[format]
    assert isinstance(spec, BlockFormat)
    places = ("d", 0), ("dmin", 0), ("codes", 0), ("codes", 1), ("factors", 0), ("factors", 1)
    first_level, low_levels, high_levels = spec.level_table()
    levels = first_level, low_levels != 0, low_levels, high_levels
    sizes = spec.block_bytes, spec.block_columns, spec.group, spec.scale_levels and spec.scale_levels.start
    return Layout._make([*(Bits.of(spec, *place) for place in places), *map(tl.constexpr, (*sizes, *levels))])


def row_alignment(*stacks: Tensor) -> int:
    """Return the bytes, up to 16, to which every row of the stacks is aligned."""
    return math.gcd(16, *(number for data in stacks for number in (data.data_ptr(), *data.stride()[:-1])))


@triton.jit
def load_blocks(starts, exists, first, layout, STRIDE: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_K: tl.constexpr):
    """Return float32 `[rows, BLOCK_K]` from column `first` of the rows at `starts`. What is masked is finite."""
    column = (first // RUN + tl.arange(0, BLOCK_K // RUN)[None, :, None]) * RUN
    mask = exists[:, None, None]
    if COLUMNS % BLOCK_K != 0:
        mask &= column < COLUMNS
    block = starts[:, None, None] + (column // layout.block_columns * layout.block_bytes).to(tl.int64) * STRIDE
    column %= layout.block_columns

    codes = _integers(block, mask, column, layout.codes, layout.more_codes, RUN, STRIDE)
    if layout.uneven:
        table = tl.where(codes < 8, tl.full((), layout.low_levels, tl.int64), tl.full((), layout.high_levels, tl.int64))
        codes = (table >> (codes & 7) * 8).to(tl.int32) & 255

    group = column // layout.group
    weights = as_float(codes, layout.first_level) * _term(block, mask, group, layout.d, layout, STRIDE)
    if layout.dmin.bits > 0:
        bias = _term(block, mask, group + layout.block_columns // layout.group, layout.dmin, layout, STRIDE)
        weights += -bias if layout.factors.bits > 0 else bias
    return weights.reshape(starts.shape[0], BLOCK_K)


@triton.jit
def _term(block, mask, index, unit, layout, STRIDE: tl.constexpr):
    """Return the block's `d` or `dmin`, times its factor of that index if it has factors."""
    low = _byte(block, mask, unit.at, STRIDE)
    if unit.bits == 8:  # It is an exponent, and 0 and 1 give subnormal numbers.
        term = tl.where(low < 2, (low + 1) << 21, (low - 1) << 23).to(tl.float32, bitcast=True)
    else:
        half = low | _byte(block, mask, unit.at + 1, STRIDE) << 8
        term = half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    if layout.factors.bits == 6:
        term *= as_float(_six_bit_factor(block, mask, index, layout.factors.at, STRIDE), layout.first_factor)
    elif layout.factors.bits > 0:
        factor = _integers(block, mask, index, layout.factors, layout.more_factors, 1, STRIDE)
        term *= as_float(factor, layout.first_factor)
    return term


@triton.jit
def _integers(block, mask, first, field, more, COUNT: tl.constexpr, STRIDE: tl.constexpr):
    integers = _unpack(block, mask, first, field, COUNT, STRIDE)
    if more.bits > 0:
        integers |= _unpack(block, mask, first, more, COUNT, STRIDE)
    return integers


@triton.jit
def _unpack(block, mask, first, field, COUNT: tl.constexpr, STRIDE: tl.constexpr):
    """Return COUNT integers from `first`, a multiple of COUNT, as `Field.unpack` does."""
    PER_BYTE: tl.constexpr = 8 // field.bits
    within = tl.arange(0, COUNT)[None, None, :]
    if field.bits == 8:
        return _byte(block, mask, field.at + first // COUNT * COUNT + within, STRIDE) ^ 128
    else:
        if field.run == 1:
            byte, plane = (first + within) // PER_BYTE, (first + within) % PER_BYTE
        else:  # In this form the compiler sees that the bytes are aligned neighbors, and loads them as vectors.
            tl.static_assert(field.run % COUNT == 0)
            byte = first // (field.run * PER_BYTE) * field.run + first % field.run // COUNT * COUNT + within
            plane = first // field.run % PER_BYTE
        return (_byte(block, mask, field.at + byte, STRIDE) >> plane * field.bits & field.ones) << field.shift


@triton.jit
def _six_bit_factor(block, mask, index, AT: tl.constexpr, STRIDE: tl.constexpr):
    """Return Q4_K's scale or, from index 8 on, its minimum. `formats/q4_k.py` has the layout."""
    own = _byte(block, mask, AT + index // 8 * 4 + index % 4, STRIDE)
    nibble = _byte(block, mask, AT + 8 + index % 4, STRIDE) >> index // 8 * 4 & 15
    return tl.where(index % 8 < 4, own & 63, nibble | own >> 6 << 4)


@triton.jit
def _byte(block, mask, at, STRIDE: tl.constexpr):
    return tl.load(block + tl.cast(at, tl.int64) * STRIDE, mask, 0).to(tl.int32)
