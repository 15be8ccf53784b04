"""Dequantizes 4-bit weights straight to bfloat16, a byte at a time, with NVIDIA's instructions on packed pairs.

A byte becomes one register of the MMA's operand. Through float32 it takes twice the instructions, which bound a GEMM.
"""

import triton
import triton.language as tl

from .device import INTERPRETED, rounded
from .formats import e4m3, e8m0, load_groups, spread

NVFP4_GAIN = tl.constexpr(2.0**8)  # So much of 2¹²⁶ does not fit in NVFP4's scales, and is left to the caller.
MINUS_ZEROS = tl.constexpr(0x80008000)  # Before sm_90 bfloat16 has only `fma`, so a product adds these.


@triton.jit
def load_pairs(w, expert, row, exists, first, BLOCK_K: tl.constexpr):
    """Return what `load_tile` does, in bfloat16. NVFP4 lacks its global scale and `NVFP4_GAIN`."""
    words = _load_words(w, expert, row, exists, first, BLOCK_K)
    byte = (tl.arange(0, BLOCK_K // 2)[None, :] % 4).to(tl.uint32)
    scale, zero = load_groups(w, expert, row, exists, first, BLOCK_K, True)
    BYTES: tl.constexpr = BLOCK_K // 2 // scale.shape[1]
    if w.format == "int4":
        # A masked code is already a subnormal. These gains make each half its code over 2⁶.
        offsets = 0xBE00BE00 if w.zero.start is None else spread(_twice(zero.to(tl.float32) * -(2.0**-6)), BYTES)
        pair = _fma_x2(_prmt(words, byte * 0x101) & 0x00F0000F, 0x7D007F00, offsets)
        scale = scale.to(tl.float32) * 2.0**6
    else:
        # A code in the sign and the low exponent bits is its value over 2¹²⁶. Each multiply makes two copies of it.
        pair = (_prmt(words, byte | 0x4440) * 0x1001 & 0x000F000F) * 0x1040 & 0x81C081C0
        if w.format == "nvfp4":
            scale = e4m3(scale, w.fp8 == "fn") * (2.0**126 / NVFP4_GAIN)
        else:
            tl.static_assert(w.format == "mxfp4")
            pair, scale = _fma_x2(pair, 0x7E807E80, MINUS_ZEROS), e8m0(scale)
    pair = _fma_x2(pair, spread(_twice(scale), BYTES), MINUS_ZEROS)
    return tl.interleave(pair.to(tl.uint16), (pair >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)


@triton.jit
def _load_words(w, expert, row, exists, first, BLOCK_K: tl.constexpr):
    """Return each byte's word. Loaded as bytes, a tile would pass through shared memory in far narrower pieces."""
    start = w.data.start.to(tl.pointer_type(tl.uint32)) + expert.to(tl.int64) * (w.data.stride_e // 4)
    word, mask = tl.multiple_of(first // 8, BLOCK_K // 8) + tl.arange(0, BLOCK_K // 8)[None, :], exists[:, None]
    if w.columns % BLOCK_K != 0:
        mask &= word < w.columns // 8
    return spread(tl.load(start + row.to(tl.int64)[:, None] * (w.data.stride_n // 4) + word, mask, 0), 4)


@triton.jit
def _twice(wide):
    """Return a pair of bfloat16 that both hold a float32's value, which must be exact."""
    return (wide.to(tl.uint32, bitcast=True) >> 16) * 0x10001


@triton.jit
def _prmt(word, selectors):
    """Return four bytes, each that which a nibble of `selectors` numbers. Number 4 is zero."""
    if INTERPRETED:
        picked = tl.zeros_like(word)
        for i in tl.static_range(4):
            picked |= (word.to(tl.uint64) >> 8 * (selectors >> 4 * i & 7) & 255).to(tl.uint32) << 8 * i
        return picked
    else:
        return tl.inline_asm_elementwise("prmt.b32 $0, $1, 0, $2;", "=r,r,r", [word, selectors], tl.uint32, True, 1)


@triton.jit
def _fma_x2(a, b, c):
    """Return `a * b + c` for pairs of bfloat16, with subnormals."""
    b, c = tl.cast(b, tl.uint32), tl.cast(c, tl.uint32)
    if INTERPRETED:
        return _fma_of_tops(a << 16, b << 16, c << 16) | _fma_of_tops(a, b, c) << 16
    else:
        return tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.uint32, True, 1)


@triton.jit
def _fma_of_tops(a, b, c):
    return rounded(_top(a) * _top(b) + _top(c), tl.bfloat16).to(tl.uint16, bitcast=True).to(tl.uint32)


@triton.jit
def _top(pair):
    return (pair >> 16 << 16).to(tl.float32, bitcast=True)
