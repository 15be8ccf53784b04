"""wgmma as C++. A width is part of the instruction and lists each accumulator, so each is written out."""

from collections.abc import Iterator, Sequence

_FROM_MEMORY = '"l"(weights)'
_FROM_REGISTERS = ", ".join(f'"r"(weights.{field})' for field in "xyzw")


def wgmma_in(widths: Sequence[int], element: str) -> Iterator[str]:
    """`sums[64 x TOKENS] = weights · tokens (+ sums, if `adds`)`, over 32 bytes of the reduction."""
    for name in ("Wgmma", "WgmmaFromRegisters", "WgmmaFp8"):
        yield f"template <int TOKENS> struct {name};"
    halves = f"k16.f32.{element}.{element}"
    for width in widths:
        yield _struct("Wgmma", width, halves, _FROM_MEMORY, ", {transposed}, 0")
        yield _struct("WgmmaFromRegisters", width, halves, _FROM_REGISTERS, ", 0")
    yield _struct("WgmmaFp8", 128, "k32.f32.e4m3.e4m3", _FROM_MEMORY, "")


def transposed_wgmma_in(widths: Sequence[int], element: str) -> Iterator[str]:
    """The same, for two operands whose lines run across the reduction."""
    yield "template <int WIDTH> struct WgmmaTransposed;"
    for width in widths:
        yield _struct("WgmmaTransposed", width, f"k16.f32.{element}.{element}", _FROM_MEMORY, ", 1, 1")


def _struct(name: str, width: int, types: str, weights: str, transposes: str) -> str:
    count, in_registers = width // 2, weights == _FROM_REGISTERS
    tokens = count + (4 if in_registers else 1)  # the number of that operand
    sums, left = (", ".join(f"%{i}" for i in span) for span in (range(count), range(count, tokens)))
    left = f"{{{left}}}" if in_registers else left
    outputs = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    return f"""
template <> struct {name}<{width}> {{
  template <bool TRANSPOSE = false>
  static void run(float* sums, {"uint4" if in_registers else "u64"} weights, u64 tokens, int adds) {{
    asm volatile("{{.reg .pred adds; setp.ne.b32 adds, %{tokens + 1}, 0;"
                 "wgmma.mma_async.sync.aligned.m64n{width}{types} {{{sums}}}, {left},"
                 "%{tokens}, adds, 1, 1{transposes.format(transposed=f"%{tokens + 2}")};}}"
                 : {outputs} : {weights}, "l"(tokens), "r"(adds), "n"(int(TRANSPOSE)));
  }}
}};"""
