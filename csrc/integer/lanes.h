// The integer kernels give each lane a row of the matrix. So no sum crosses lanes, and a format's scales are decoded
// for all rows at once.
#pragma once

#include "../kernels/numbers.h"

namespace moefuse {
namespace {

using Bytes = Vector<std::uint8_t, kVectorBytes>;
using Shorts = Vector<std::int16_t, 2 * kLanes>;

// Reads the same bytes of kLanes rows, each `spacing` after the last. Where there are fewer rows, the last one is
// repeated.
struct Lanes {
  const char* first;
  Size offsets[kLanes];

  INLINE Lanes(const Array& array, Size expert, Size row, Size rows, Size spacing) : first(row_of(array, expert, row)) {
    UNROLL for (int lane = 0; lane < kLanes; ++lane) offsets[lane] = min(lane, rows - 1) * spacing * array.row_stride;
  }

  // Reads that many 32-bit words, a multiple of four, from byte `at` on.
  template <int kCount> INLINE void words(Size at, Words* to) const {
    UNROLL for (int done = 0; done < kCount; done += 4) {
      const char* from = first + at + 4 * done;
      Words quads[4];
      UNROLL for (int w = 0; w < 4; ++w) quads[w] = from_fours([&](int quad) __attribute__((always_inline)) {
        return load<Vector<std::uint32_t, 4>>(from + offsets[4 * quad + w]);
      });
      transpose_fours(quads);
      UNROLL for (int w = 0; w < 4; ++w) to[done + w] = quads[w];
    }
  }

  // Reads one unsigned integer of one or two bytes.
  template <class Element = std::uint16_t> INLINE Halves gather(Size at) const {
    const char* from = first + at;
#if defined(X86)  // Each insertion reads memory itself. GCC would go through the general registers.
    const auto eight = [&](const Size* own) __attribute__((always_inline)) {
      Vector<Element, 16 / sizeof(Element)> gathered = {};
      UNROLL for (int lane = 0; lane < 8; ++lane) {
        gathered[lane * 2 / sizeof(Element)] = load<Element>(from + own[lane]);
        gathered = materialized(gathered);
      }
      return (Vector<std::uint16_t, 8>)gathered;
    };
#if defined(__AVX512F__)
    return joined(eight(offsets), eight(offsets + 8), EachLane{});
#else
    return eight(offsets);
#endif
#else
    Halves gathered;
    UNROLL for (int lane = 0; lane < kLanes; ++lane) gathered[lane] = load<Element>(from + offsets[lane]);
    return gathered;
#endif
  }

  INLINE Floats float16(Size at) const { return from_float16(gather(at)); }
};

// Returns `bits` bits of each byte, from bit `from` on, moved to bit `to`.
INLINE Words bits_of_bytes(Words words, int bits, int from, int to = 0) {
  return (from > to ? words >> (from - to) : words << (to - from)) & (((1u << bits) - 1) << to) * 0x01010101u;
}

INLINE Words nibbles(Words words, int high) { return bits_of_bytes(words, 4, 4 * high); }
INLINE Floats byte_of(Words words, int index) { return to_floats((Ints)(words >> 8 * index & 255)); }
INLINE Floats signed_byte_of(Words words, int index) { return to_floats((Ints)(words << (24 - 8 * index)) >> 24); }

INLINE Floats float16_of(Words words, int index) {
  return from_float16(__builtin_convertvector(words >> 16 * index, Halves));
}

// Returns table[index] in each byte, for indices below 16.
INLINE Words look_up_bytes(const std::int8_t (&table)[16], Words indices) {
#if defined(X86)
  const Words repeated = from_fours([&](int) { return load<Vector<std::uint32_t, 4>>(table); });
  return (Words)X86(shuffle_epi8)((Register)repeated, (Register)indices);
#elif defined(__aarch64__)
  return (Words)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)indices);
#else
  Bytes bytes = (Bytes)indices;
  for (int at = 0; at < kVectorBytes; ++at) bytes[at] = table[bytes[at]];
  return (Words)bytes;
#endif
}

}  // namespace
}  // namespace moefuse
