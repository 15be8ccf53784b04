"""Dequantizes 4-bit weights straight to bfloat16, a byte at a time, with NVIDIA's instructions on packed pairs.

A byte is one register of the MMA's operand. Through float32 it takes twice the instructions, which then bound a GEMM.
"""

import torch
import triton
import triton.language as tl

from ...formats import QuantizedWeight, Weight
from .formats import e4m3, e8m0, load_groups, spread

# Each takes a word, a `prmt` selector of one of its bytes, and pairs of scales and offsets. Before sm_90 bfloat16 has
# only `fma`, so a product adds −0.
# A masked code is already a subnormal. The gains make each half its code over 2⁶.
_INT4 = tl.constexpr("""{.reg .b32 t, gains, zero; mov.b32 gains, 0x7D007F00; mov.b32 zero, 0x80008000;
prmt.b32 t, $1, 0, $2; and.b32 t, t, 0x00F0000F; fma.rn.bf16x2 t, t, gains, $4; fma.rn.bf16x2 $0, t, $3, zero;}""")
# A code in the sign and the low exponent bits is its value over 2¹²⁶.
_E2M1 = """{.reg .b32 t, gain, zero; mov.b32 gain, 0x7E807E80; mov.b32 zero, 0x80008000;
prmt.b32 t, $1, 0, $2; mul.lo.u32 t, t, 0x1001; and.b32 t, t, 0x000F000F; mul.lo.u32 t, t, 0x1040;
and.b32 t, t, 0x81C081C0; %s fma.rn.bf16x2 $0, t, $3, zero;}"""
_NVFP4, _MXFP4 = tl.constexpr(_E2M1 % ""), tl.constexpr(_E2M1 % "fma.rn.bf16x2 t, t, gain, zero;")
NVFP4_GAIN = tl.constexpr(2.0**8)  # So much of 2¹²⁶ does not fit in NVFP4's scales, and is left to the caller.


def takes(weight: Weight, dtype: torch.dtype) -> bool:
    """Return whether `load_pairs` can read a weight for rows of that dtype. Its scales must be exact in bfloat16."""
    if not isinstance(weight, QuantizedWeight) or dtype != torch.bfloat16:
        return False
    exact = weight.format in ("nvfp4", "mxfp4") or (weight.format == "int4" and weight.scale.dtype == dtype)
    *outer, inner = weight.data.stride()
    in_words = inner == 1 and not any(size % 4 for size in (*outer, weight.data.shape[-1], weight.data.data_ptr()))
    return exact and in_words and weight.group_size % 2 == 0


@triton.jit
def load_pairs(w, expert, row, exists, first, BLOCK_K: tl.constexpr):
    """Return what `load_tile` does, in bfloat16. NVFP4 lacks its global scale and `NVFP4_GAIN`."""
    words, byte = _load_words(w, expert, row, exists, first, BLOCK_K), tl.arange(0, BLOCK_K // 2)[None, :] % 4
    scale, zero = load_groups(w, expert, row, exists, first, BLOCK_K)
    BYTES: tl.constexpr = BLOCK_K // 2 // scale.shape[1]
    if w.format == "int4":
        scales = spread(_twice(scale.to(tl.float32) * 2.0**6), BYTES)
        offsets = 0xBE00BE00 if w.zero.start is None else spread(_twice(zero.to(tl.float32) * -(2.0**-6)), BYTES)
        pair = tl.inline_asm_elementwise(
            _INT4, "=r,r,r,r,r", [words, byte * 0x101, scales, offsets], tl.uint32, True, 1
        )
    elif w.format == "nvfp4":
        scales = spread(_twice(e4m3(scale, w.fp8 == "fn") * (2.0**126 / NVFP4_GAIN)), BYTES)
        pair = tl.inline_asm_elementwise(_NVFP4, "=r,r,r,r", [words, byte | 0x4440, scales], tl.uint32, True, 1)
    else:
        tl.static_assert(w.format == "mxfp4")
        scales = spread(_twice(e8m0(scale)), BYTES)
        pair = tl.inline_asm_elementwise(_MXFP4, "=r,r,r,r", [words, byte | 0x4440, scales], tl.uint32, True, 1)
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
