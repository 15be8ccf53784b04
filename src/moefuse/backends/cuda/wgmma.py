"""Generates wgmma's wrappers. N is part of the instruction, which lists each accumulator, so each N is written out."""

from collections.abc import Iterator, Sequence

import torch

PTX_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}
_FP8 = "k32.f32.e4m3.e4m3"
_FROM_MEMORY = '"l"(a)'
_FROM_REGISTERS = ", ".join(f'"r"(a.{field})' for field in "xyzw")


def wrappers(widths: Sequence[int], dtype: torch.dtype) -> Iterator[str]:
    """Yield wrappers of `acc[64 x N] = a · b (+ acc, if `adds`)`, over 32 bytes of K. `TRANSPOSE_*` means MN-major."""
    for name in ("Wgmma", "WgmmaFromRegisters", "WgmmaFp8", "WgmmaFp8FromRegisters"):
        yield f"template <int N> struct {name};"
    halves = f"k16.f32.{PTX_TYPES[dtype]}.{PTX_TYPES[dtype]}"
    for width in widths:
        yield _struct("Wgmma", width, halves, _FROM_MEMORY, ", %{0}, %{1}")
        yield _struct("WgmmaFromRegisters", width, halves, _FROM_REGISTERS, ", %{1}")
        yield _struct("WgmmaFp8FromRegisters", width, _FP8, _FROM_REGISTERS, "")
    yield _struct("WgmmaFp8", 128, _FP8, _FROM_MEMORY, "")


def _struct(name: str, width: int, types: str, a: str, transposes: str) -> str:
    count, in_registers = width // 2, a == _FROM_REGISTERS
    b = count + (4 if in_registers else 1)  # This is that operand's number.
    acc, left = (", ".join(f"%{i}" for i in span) for span in (range(count), range(count, b)))
    left = f"{{{left}}}" if in_registers else left
    outputs = ", ".join(f'"+f"(acc[{i}])' for i in range(count))
    return f"""
template <> struct {name}<{width}> {{
  template <bool TRANSPOSE_A = false, bool TRANSPOSE_B = false>
  static void run(float* acc, {"uint4" if in_registers else "u64"} a, u64 b, int adds) {{
    asm volatile("{{.reg .pred adds; setp.ne.b32 adds, %{b + 1}, 0;"
                 "wgmma.mma_async.sync.aligned.m64n{width}{types} {{{acc}}}, {left},"
                 "%{b}, adds, 1, 1{transposes.format(b + 2, b + 3)};}}"
                 : {outputs} : {a}, "l"(b), "r"(adds), "n"(int(TRANSPOSE_A)), "n"(int(TRANSPOSE_B)));
  }}
}};"""
