"""Loads and dequantizes a tile of a weight: packed bytes and one scale a group go in, and float32 comes out."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ...formats import QuantizedWeight
from ...formats.base import FORMATS
from ...formats.blocks import BlockFormat
from ...formats.scaled import has_two_global_scales, rows_per_scale
from ...tensors import as_bytes
from .blocks import Layout, layout_of, load_blocks, row_alignment
from .device import as_float, plus_2_23, target_of

MOST_THREADS = tl.constexpr(256)  # in a program of a GEMM


class Strided(NamedTuple):
    """Holds a pointer and its strides by expert, row and column. `Any` marks a constexpr."""

    start: Tensor | None  # a kernel cannot ask whether a record is None, but can ask of a field
    stride_e: Any
    stride_n: Any
    stride_k: Any

    @classmethod
    def of(cls, tensor: Tensor | None, stacked: bool) -> "Strided":
        """Describe a tensor. An axis that it lacks has stride 0."""
        if tensor is None:
            return cls(None, *map(tl.constexpr, (0, 0, 0)))
        strides = (*(() if stacked else (0,)), *tensor.stride(), 0, 0, 0)[:3]
        return cls(as_bytes(tensor), *map(tl.constexpr, strides))


class Packed(NamedTuple):
    """Holds a `QuantizedWeight` as kernels take it."""

    data: Strided
    scale: Strided
    global_scale: Strided
    zero: Strided
    format: Any
    per_byte: Any
    rows: Any
    columns: Any
    group: Any
    rows_per_scale: Any
    rows_per_global_scale: Any
    fp8: Any  # as in `Gpu`
    in_words: Any  # `load_groups` may read the aligned words that hold its entries.
    layout: Layout | None = None  # Only GGUF's formats have this and the rest.
    up: Strided | None = None  # It holds the rows from `rows` on, if it has a start.
    alignment: Any = None  # bytes, of every row of a pair

    @classmethod
    def of(cls, w: QuantizedWeight, up: QuantizedWeight | None = None) -> "Packed":
        (*stack, rows, columns), spec = w.shape, FORMATS[w.format]
        halves = [w.data] if up is None else [w.data, up.data]
        if up is not None and up.data.stride(-1) != w.data.stride(-1):
            halves = [data.contiguous() for data in halves]
        parts: list[Any] = [Strided.of(part, bool(stack)) for part in (halves[0], w.scale, w.global_scale, w.zero)]
        if isinstance(spec, BlockFormat):
            sharing, second = (w.group_size, 1, rows), Strided.of(None if up is None else halves[1], bool(stack))
            blocks: list[Any] = [layout_of(w.format), second, tl.constexpr(1 if up is None else row_alignment(*halves))]
        else:
            sharing, blocks = (w.group_size, rows_per_scale(w), rows // 2 if has_two_global_scales(w) else rows), []
        target, entries = target_of(w.device), (part for part in (w.scale, w.zero) if part is not None)
        in_words = target.gpu.ptx and all(_lies_in_words(part, stack) for part in entries)
        constants = (w.format, spec.block_columns, rows, columns, *sharing, target.gpu.fp8, in_words)
        return cls(*parts, *map(tl.constexpr, constants), *blocks)


def _lies_in_words(part: Tensor, stack: list[int]) -> bool:
    """Return whether a part starts on a word, its storage ends on one, and offsets within a matrix fit in 32 bits."""
    sizes = zip(part.shape[len(stack) :], part.stride()[len(stack) :], strict=True)
    aligned = part.data_ptr() % 4 == part.untyped_storage().nbytes() % 4 == 0
    return aligned and sum(size * stride for size, stride in sizes) < 2**30


@triton.jit
def load_data(w, expert, row, exists, first, BLOCK_K: tl.constexpr):
    byte = tl.multiple_of(first // w.per_byte, BLOCK_K // w.per_byte) + tl.arange(0, BLOCK_K // w.per_byte)[None, :]
    mask = exists[:, None]
    if w.columns % BLOCK_K != 0:
        mask &= byte < w.columns // w.per_byte
    return load_at(w.data, expert, row[:, None], byte, mask)


@triton.jit
def load_groups(w, expert, row, exists, first, BLOCK_K: tl.constexpr, AHEAD: tl.constexpr = False):
    """Return a scale and any zero point for each run of a tile's columns that lies within one group.

    `AHEAD` suits a loop that Triton pipelines.
    """
    # `x & -x` is the largest power of two that divides x.
    LONGEST: tl.constexpr = BLOCK_K if w.group >= w.columns else (w.group | BLOCK_K) & -(w.group | BLOCK_K)
    # With fewer entries than a program has threads, Triton makes each thread copy many of the same.
    RUN: tl.constexpr = min(LONGEST, max(2, BLOCK_K * row.shape[0] // MOST_THREADS)) if AHEAD else LONGEST
    row, mask, run = row[:, None], exists[:, None], first // RUN + tl.arange(0, BLOCK_K // RUN)[None, :]
    if w.columns % BLOCK_K != 0:
        mask &= run < (w.columns + RUN - 1) // RUN
    group = run * 0 if w.group >= w.columns else run // (w.group // RUN)
    DENSE: tl.constexpr = w.group == RUN and w.group < w.columns
    scale = _load_entries(w.scale, expert, row // w.rows_per_scale, group, mask, w.in_words and AHEAD, DENSE)
    if w.zero.start is None:
        return scale, 8
    else:
        return scale, _load_entries(w.zero, expert, row, group, mask, w.in_words and AHEAD, DENSE)


@triton.jit
def _load_entries(tensor, expert, row, column, mask, IN_WORDS: tl.constexpr, DENSE: tl.constexpr):
    """Load scales or zero points. A loop fetches ahead only what cp.async can copy, which is four bytes or more."""
    BITS: tl.constexpr = tensor.start.dtype.element_ty.primitive_bitwidth
    EACH: tl.constexpr = 32 // BITS
    WHOLE: tl.constexpr = (column.shape[1] | tensor.stride_e | tensor.stride_n) % EACH == 0 and tensor.stride_k == 1
    if not IN_WORDS or EACH == 1 or (DENSE and WHOLE):
        return load_at(tensor, expert, row, column, mask)
    else:
        first = expert.to(tl.int64) * tensor.stride_e
        own = (first % EACH).to(tl.uint32) + (row * tensor.stride_n + column * tensor.stride_k).to(tl.uint32)
        word = tl.load(tensor.start.to(tl.pointer_type(tl.uint32)) + first // EACH + own // EACH, mask, 0)
        entry = (word >> own % EACH * BITS).to(tl.uint8 if BITS == 8 else tl.uint16)
        return entry.to(tensor.start.dtype.element_ty, bitcast=True)


@triton.jit
def global_scale_of(w, expert, row, exists):
    return load_at(w.global_scale, expert, row[:, None] // w.rows_per_global_scale, 0, exists[:, None])


@triton.jit
def load_tile(w, expert, row, exists, first, BLOCK_K: tl.constexpr, AHEAD: tl.constexpr = False):
    """Return float32 `[rows, BLOCK_K]` from column `first`, a multiple of BLOCK_K. What is masked is finite."""
    if w.scale.start is None:
        return load_blocks(_row_starts(w, expert, row), exists, first, w.layout, w.data.stride_k, w.columns, BLOCK_K)
    else:
        whole = 1.0 if w.global_scale.start is None else global_scale_of(w, expert, row, exists)
        return load_scaled(w, expert, row, exists, first, whole, BLOCK_K, AHEAD)


@triton.jit
def _row_starts(w, expert, row):
    starts = address_of(w.data, expert, row, 0)
    if w.up.start is not None:  # As integers: the AMD compiler cannot select between pointers.
        up = address_of(w.up, expert, row - w.rows, 0)
        starts = tl.where(row < w.rows, starts.to(tl.int64), up.to(tl.int64)).to(w.data.start.dtype)
        starts = tl.multiple_of(starts, w.alignment)
    return starts


@triton.jit
def load_scaled(w, expert, row, exists, first, global_scale, BLOCK_K: tl.constexpr, AHEAD: tl.constexpr):
    data = load_data(w, expert, row, exists, first, BLOCK_K)
    scale, zero = load_groups(w, expert, row, exists, first, BLOCK_K, AHEAD)
    RUN: tl.constexpr = BLOCK_K // scale.shape[1]
    if w.format == "fp8":
        values = e4m3(data, w.fp8 == "fn")
    elif w.format == "int8":
        values = as_float(data.to(tl.uint8, bitcast=True) ^ 128, -128)
    elif w.format == "int4":
        zero = 2.0**23 + 8 if w.zero.start is None else spread(plus_2_23(zero), RUN)
        values = tl.interleave(plus_2_23(data & 15), plus_2_23(data >> 4)) - zero
    elif w.format == "nvfp4":
        values, scale = e2m1_over_2_14(data), e4m3(scale, w.fp8 == "fn") * (global_scale * 2.0**14)
    else:
        tl.static_assert(w.format == "mxfp4")
        values, scale = e2m1_over_2_14(data), e8m0(scale) * 2.0**14
    return values * spread(scale.to(tl.float32), RUN)


@triton.jit
def address_of(tensor, expert, row, column):
    start = tensor.start + (expert.to(tl.int64) * tensor.stride_e + row.to(tl.int64) * tensor.stride_n)
    return start + tl.cast(column, tl.int64) * tensor.stride_k


@triton.jit
def load_at(tensor, expert, row, column, mask):
    return tl.load(address_of(tensor, expert, row, column), mask, 0)


@triton.jit
def spread(per_run, RUN: tl.constexpr):
    rows: tl.constexpr = per_run.shape[0]
    runs: tl.constexpr = per_run.shape[1]
    if runs == 1:
        return per_run
    else:
        return per_run[:, :, None].broadcast_to(rows, runs, RUN).reshape(rows, runs * RUN)


@triton.jit
def e2m1_over_2_14(data):
    """Decode e2m1 to its value over 2¹⁴, two at a time, by placing it in a float16's low exponent bits."""
    pair = data.to(tl.uint32) * 0x1001 & 0x000F000F
    pair = (pair << 9 | pair << 12) & 0x8E008E00
    low, high = pair.to(tl.uint16), (pair >> 16).to(tl.uint16)
    return tl.interleave(low, high).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def e4m3(data, NATIVE: tl.constexpr):
    if NATIVE:
        return data.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:  # as for e2m1
        bits = data.to(tl.int8, bitcast=True).to(tl.int16) << 7 & -0x4080  # 0xBF80
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 2.0**8
        return tl.where(data & 127 == 127, float("nan"), values)


@triton.jit
def fp8_operand(pointers, mask, FP8: tl.constexpr):
    """Load e4m3 bytes as the tensor cores take them. As fnuz they mean half their value."""
    if FP8 == "fn":
        return tl.load(pointers.to(tl.pointer_type(tl.float8e4nv)), mask, 0.0)
    elif FP8 == "fnuz":
        return fnuz_bits(tl.load(pointers, mask, 0)).to(tl.float8e4b8, bitcast=True)
    else:
        tl.static_assert(FP8 == "none")
        return e4m3(tl.load(pointers, mask, 0), False).to(tl.float16)


@triton.jit
def fnuz_bits(data):
    """Convert to AMD's e4m3, which has its one NaN where e4m3fn has −0, and 240 where that has NaN."""
    return tl.where(data == 128, 0, tl.where(data & 127 == 127, 128, data)).to(tl.uint8)


@triton.jit
def e8m0(data):
    bits = data.to(tl.int32) << 23
    return tl.where((data == 0) | (data == 255), bits | 1 << 22, bits).to(tl.float32, bitcast=True)  # 2^-127 and NaN
