// A decoder reads one block of each lane's row. A block is a whole number of groups of 32 columns, and
// `codes(group, j)` has a byte for each of the group's columns 4j to 4j + 3. A weight is
// `scale(group, half) × (code − kOffset) + bias(group, half)`. src/moefuse/formats/ has each format's layout.
#pragma once

#include "lanes.h"

namespace moefuse {
namespace {

constexpr Size kGroup = 32;

// These are the rows that a decoder reads. Only formats that keep their scales apart have more than `values`.
struct Source {
  Lanes values, scale, zero;
  Type scale_type;
  std::uint64_t reciprocal;  // This is 2^32 over the number of groups that share a scale, rounded up.

  INLINE Source(const Matrix& matrix, Size expert, Size row, Size rows, Size spacing = 1)
      : values(matrix.values, expert, row, rows, spacing),
        scale(matrix.scale, expert, row, rows, spacing),
        zero(matrix.zero, expert, row, rows, spacing),
        scale_type(matrix.scale.type),
        reciprocal(divide_up(Size{1} << 32, divide_up(matrix.group, kGroup))) {}

  INLINE void next_rows(const Matrix& matrix) {
    values.first += matrix.values.row_stride, scale.first += matrix.scale.row_stride,
        zero.first += matrix.zero.row_stride;
  }

  INLINE Size scale_index(Size group) const { return group * reciprocal >> 32; }
};

template <int kBlockBytes, int kBlockGroups, int kCodeOffset> struct Decoder {
  static constexpr int kBytes = kBlockBytes, kGroups = kBlockGroups, kOffset = kCodeOffset;
  static constexpr int kScales = 1;       // With 2, each half of a group has its own.
  static constexpr bool kBiased = false;  // It has `bias`.
  static constexpr bool kSigned =
      false;  // Codes are any signed bytes. Otherwise, less kOffset, kScales × 16 bounds them.
  static constexpr bool kPaired = false;  // `codes` has the even columns of eight, and then the odd ones.
  static constexpr int kScaleBytes = 0;   // A group takes at most so many in a separate tensor.
  static constexpr float kUnit = 1;       // This multiplies every weight.
  INLINE Floats bias(int, int) const { return Floats{}; }
};

// Most blocks of 32 have a float16 scale first, and 16 bytes of nibbles last.
template <int kBytes, int kOffset> struct Nibbles : Decoder<kBytes, 1, kOffset> {
  Words words[4];
  Halves first;
  INLINE Nibbles(const Source& from, Size block) : first(from.values.gather(block * kBytes)) {
    from.values.words<4>(block * kBytes + kBytes - 16, words);
  }
  INLINE Words codes(int, int j) const { return nibbles(words[j % 4], j / 4); }
  INLINE Floats scale(int, int) const { return from_float16(first); }
};

// The four bytes before the nibbles hold a fifth bit for each column.
template <int kBytes> struct FiveBits : Nibbles<kBytes, 16> {
  Words fifth[2];
  INLINE FiveBits(const Source& from, Size block) : Nibbles<kBytes, 16>(from, block) {
    UNROLL for (int half = 0; half < 2; ++half) fifth[half] =
        zero_extended(from.values.gather(block * kBytes + kBytes - 20 + 2 * half));
  }
  INLINE Words codes(int, int j) const {  // The product moves each of four bits into a byte of its own.
    return Nibbles<kBytes, 16>::codes(0, j) | ((fifth[j / 4] >> 4 * (j % 4) & 15) * 0x02040810 & 0x10101010);
  }
};

template <class Base> struct WithMinimum : Base {
  static constexpr bool kBiased = true;
  Floats minimum;
  INLINE WithMinimum(const Source& from, Size block)
      : Base(from, block), minimum(from.values.float16(block * Base::kBytes + 2)) {}
  INLINE Floats bias(int, int) const {
    return Base::kOffset ? minimum + float{Base::kOffset} * this->scale(0, 0) : minimum;
  }
};

using Q4_0 = Nibbles<18, 8>;
using Q4_1 = WithMinimum<Nibbles<20, 0>>;
using Q5_0 = FiveBits<22>;
using Q5_1 = WithMinimum<FiveBits<24>>;

struct Q8_0 : Decoder<34, 1, 0> {
  static constexpr bool kSigned = true;
  Words words[8];
  Floats d;
  INLINE Q8_0(const Source& from, Size block) : d(from.values.float16(block * kBytes)) {
    from.values.words<8>(block * kBytes + 2, words);
  }
  INLINE Words codes(int, int j) const { return words[j]; }
  INLINE Floats scale(int, int) const { return d; }
};

constexpr std::int8_t kIq4Levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

struct Iq4Nl : Nibbles<18, 0> {
  static constexpr bool kSigned = true;
  using Nibbles::Nibbles;
  INLINE Words codes(int, int j) const { return look_up_bytes(kIq4Levels, Nibbles::codes(0, j)); }
};

// Returns 2^(exponent − 128), which is subnormal for 0 and 1.
INLINE Floats halved_power(Words exponent) {
  return (Floats)((Ints)exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
}

struct GgufMxfp4 : Nibbles<17, 12> {
  using Nibbles::Nibbles;
  INLINE Words codes(int, int j) const { return look_up_bytes(kE2m1Codes, Nibbles::codes(0, j)); }
  INLINE Floats scale(int, int) const { return halved_power(zero_extended(first) & 255); }
};

struct Q2_K : Decoder<84, 8, 0> {
  static constexpr int kScales = 2;
  static constexpr bool kBiased = true;
  Words words[20];
  Floats d, dmin;
  INLINE Q2_K(const Source& from, Size block)
      : d(from.values.float16(block * kBytes + 80)), dmin(-from.values.float16(block * kBytes + 82)) {
    from.values.words<20>(block * kBytes, words);
  }
  INLINE Words codes(int g, int j) const { return bits_of_bytes(words[4 + g / 4 * 8 + j], 2, 2 * (g % 4)); }
  INLINE Floats scale(int g, int half) const { return d * byte_of(nibbles(words[g / 2], 0), g % 2 * 2 + half); }
  INLINE Floats bias(int g, int half) const { return dmin * byte_of(nibbles(words[g / 2], 1), g % 2 * 2 + half); }
};

struct Q3_K : Decoder<110, 8, 4> {
  static constexpr int kScales = 2;
  Words words[24], last[4];  // The scales are in the last three.
  Floats d;
  INLINE Q3_K(const Source& from, Size block) : d(from.values.float16(block * kBytes + 108)) {
    from.values.words<24>(block * kBytes, words), from.values.words<4>(block * kBytes + 92, last);
  }
  INLINE Words codes(int g, int j) const {
    return bits_of_bytes(words[8 + g / 4 * 8 + j], 2, 2 * (g % 4)) | bits_of_bytes(words[j], 1, g, 2);
  }
  INLINE Floats scale(int g, int half) const {
    const Words four = nibbles(last[1 + g / 2 % 2], g / 4) | bits_of_bytes(last[3], 2, g / 2 * 2, 4);
    return d * (byte_of(four, g % 2 * 2 + half) - 32);
  }
};

// Q4_K and Q5_K start with `d`, `dmin` and 16 six-bit factors, and end with the nibbles.
template <int kBytes, int kOffset> struct SixBitFactors : Decoder<kBytes, 8, kOffset> {
  static constexpr bool kBiased = true;
  Words words[kBytes / 4];
  Floats d, dmin;
  INLINE SixBitFactors(const Source& from, Size block) {
    from.values.words<kBytes / 4>(block * kBytes, words);
    d = float16_of(words[0], 0), dmin = -float16_of(words[0], 1);
  }
  INLINE Words codes(int g, int j) const { return nibbles(words[kBytes / 4 - 32 + g / 2 * 8 + j], g % 2); }
  INLINE Floats factor(int g, int minimum) const {
    const Words own = words[1 + minimum];
    return byte_of(g < 4 ? own & 0x3f3f3f3f : nibbles(words[3], minimum) | bits_of_bytes(own, 2, 6, 4), g % 4);
  }
  INLINE Floats scale(int g, int) const { return d * factor(g, 0); }
  INLINE Floats bias(int g, int) const {
    return kOffset ? multiply_add(splat(kOffset), scale(g, 0), dmin * factor(g, 1)) : dmin * factor(g, 1);
  }
};

using Q4_K = SixBitFactors<144, 0>;

struct Q5_K : SixBitFactors<176, 16> {
  using SixBitFactors::SixBitFactors;
  INLINE Words codes(int g, int j) const { return SixBitFactors::codes(g, j) | bits_of_bytes(words[4 + j], 1, g, 4); }
};

struct Q6_K : Decoder<210, 8, 32> {
  static constexpr int kScales = 2;
  Words words[52];
  Floats d;
  INLINE Q6_K(const Source& from, Size block) : d(from.values.float16(block * kBytes + 208)) {
    from.values.words<52>(block * kBytes, words);
  }
  INLINE Words codes(int g, int j) const {
    return nibbles(words[g / 4 * 16 + g % 2 * 8 + j], g / 2 % 2) |
           bits_of_bytes(words[32 + g / 4 * 8 + j], 2, 2 * (g % 4), 4);
  }
  INLINE Floats scale(int g, int half) const { return d * signed_byte_of(words[48 + g / 2], g % 2 * 2 + half); }
};

struct Iq4Xs : Decoder<136, 8, 0> {
  static constexpr bool kSigned = true;
  Words first[4], words[32];
  INLINE Iq4Xs(const Source& from, Size block) {
    from.values.words<4>(block * kBytes, first), from.values.words<32>(block * kBytes + 8, words);
  }
  INLINE Words codes(int g, int j) const { return look_up_bytes(kIq4Levels, nibbles(words[4 * g + j % 4], j / 4)); }
  INLINE Floats scale(int g, int) const {
    const Words factor = (first[1] >> 4 * g & 15) | (first[0] >> (12 + 2 * g) & 48);
    return float16_of(first[0], 0) * to_floats((Ints)factor - 32);
  }
};

// The formats that keep their scales apart have neighbouring columns in a byte.
template <int kOffset, int kBytesOfScales> struct Pairs : Decoder<16, 1, kOffset> {
  static constexpr bool kPaired = true;
  static constexpr int kScaleBytes = kBytesOfScales;
  Words words[4];
  INLINE Pairs(const Source& from, Size block) { from.values.words<4>(block * 16, words); }
  INLINE Words codes(int, int j) const { return nibbles(words[j / 2], j % 2); }
};

template <bool kHasZero> struct Int4 : Pairs<kHasZero ? 0 : 8, 2> {
  static constexpr bool kBiased = kHasZero;
  Floats d, zero;
  INLINE Int4(const Source& from, Size block) : Pairs<kHasZero ? 0 : 8, 2>(from, block) {
    const Halves bits = from.scale.gather(2 * from.scale_index(block));
    d = from.scale_type == Type::float16 ? from_float16(bits) : (Floats)(zero_extended(bits) << 16);
    if (kHasZero) zero = to_floats((Ints)zero_extended(from.zero.gather<std::uint8_t>(from.scale_index(block))));
  }
  INLINE Floats scale(int, int) const { return d; }
  INLINE Floats bias(int, int) const { return -d * zero; }
};

struct Mxfp4 : Pairs<12, 1> {
  Words exponent;
  INLINE Mxfp4(const Source& from, Size block)
      : Pairs(from, block), exponent(zero_extended(from.scale.gather<std::uint8_t>(block))) {}
  INLINE Words codes(int, int j) const { return look_up_bytes(kE2m1Codes, Pairs::codes(0, j)); }
  INLINE Floats scale(int, int) const { return (Floats)((Ints)halved_power(exponent) | (exponent == 255)); }
};

struct Nvfp4 : Pairs<12, 2> {
  static constexpr int kScales = 2;
  static constexpr float kUnit = 128;
  Halves pair;
  INLINE Nvfp4(const Source& from, Size block) : Pairs(from, block), pair(from.scale.gather(2 * block)) {}
  INLINE Words codes(int, int j) const { return look_up_bytes(kE2m1Codes, Pairs::codes(0, j)); }
  INLINE Floats scale(int, int half) const {
    return from_float16(e4m3_as_float16((Vector<std::int16_t>)(half ? pair : pair << 8) >> 8));
  }
};

// Calls `body` with the Kind of the matrix's decoder, if it has one.
template <class Body> INLINE void with_decoder(const Matrix& matrix, Body body) {
  const Type type = matrix.values.type;
  if (type == Type::q4_0) return body(Kind<Q4_0>{});
  if (type == Type::q4_1) return body(Kind<Q4_1>{});
  if (type == Type::q5_0) return body(Kind<Q5_0>{});
  if (type == Type::q5_1) return body(Kind<Q5_1>{});
  if (type == Type::q8_0) return body(Kind<Q8_0>{});
  if (type == Type::q2_k) return body(Kind<Q2_K>{});
  if (type == Type::q3_k) return body(Kind<Q3_K>{});
  if (type == Type::q4_k) return body(Kind<Q4_K>{});
  if (type == Type::q5_k) return body(Kind<Q5_K>{});
  if (type == Type::q6_k) return body(Kind<Q6_K>{});
  if (type == Type::iq4_nl) return body(Kind<Iq4Nl>{});
  if (type == Type::iq4_xs) return body(Kind<Iq4Xs>{});
  if (type == Type::gguf_mxfp4) return body(Kind<GgufMxfp4>{});
#if defined(X86) || defined(__ARM_FEATURE_DOTPROD)  // Elsewhere the float kernels run these as fast.
  if (matrix.columns % kGroup || matrix.columns >= kGroup << 16) return;  // `scale_index` is exact below that.
  if (type == Type::e2m1 && matrix.scale.type == Type::e4m3) return body(Kind<Nvfp4>{});
  if (type == Type::e2m1 && matrix.scale.type == Type::e8m0) return body(Kind<Mxfp4>{});
  if (type == Type::int4 && matrix.group % kGroup == 0)
    return matrix.zero.data ? body(Kind<Int4<true>>{}) : body(Kind<Int4<false>>{});
#endif
}

}  // namespace
}  // namespace moefuse
