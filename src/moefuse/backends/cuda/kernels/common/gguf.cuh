// Dequantizes GGUF's formats, as their blocks lie in the file. formats/blocks.py defines them, and gguf.py names them.
//
// Four neighbouring codes become the bytes of a word, so the activations are laid out as for 8-bit weights.
#include "common/dequantize.cuh"

constexpr u32 EACH_BYTE = 0x01010101;

// Loads a word that is aligned to ALIGNMENT bytes.
template <int ALIGNMENT> u32 load_word(const char* at) {
  const auto byte = [&](int i) { return u32(u8(at[i])); };
  const auto half = [&](int i) { return u32(reinterpret_cast<const unsigned short*>(at)[i]); };
  if constexpr (ALIGNMENT >= 4) return *reinterpret_cast<const u32*>(at);
  else if constexpr (ALIGNMENT == 2) return half(0) | half(1) << 16;
  else return byte(0) | byte(1) << 8 | byte(2) << 16 | byte(3) << 24;
}

// Some bits of each of a block's integers, from byte AT. A field that a format lacks has no bits.
template <int AT_ = 0, int BITS_ = 0, int RUN_ = 1, int SHIFT = 0> struct Field {
  static constexpr int AT = AT_, BITS = BITS_, RUN = RUN_, PER_BYTE = BITS > 0 && BITS < 8 ? 8 / BITS : 1;
  static constexpr u32 ONES = (1 << BITS) - 1;
  static constexpr bool BITMAP = BITS == 1 && RUN == 1;  // Neighbouring codes share a byte.

  // These two give an integer's byte within the field, and its lowest bit there.
  static u32 byte_of(u32 index) { return index / (RUN * PER_BYTE) * RUN + index % RUN; }
  static u32 place_of(u32 index) { return index / RUN % PER_BYTE * BITS; }

  static u32 load(const char* field, u32 index) {
    if constexpr (BITS == 0) return 0;
    const u32 byte = u8(field[byte_of(index)]);
    return BITS == 8 ? byte ^ 128 : (byte >> place_of(index) & ONES) << SHIFT;
  }
  // Loads what holds the four integers from `index`, a multiple of 4.
  template <int ALIGNMENT> static u32 load_four(const char* field, u32 index) {
    if constexpr (BITS == 0) return 0;
    else if constexpr (BITMAP) return u8(field[byte_of(index)]);
    else return load_word<lowest_bit(ALIGNMENT | AT)>(field + byte_of(index));
  }
  // Returns them as a word's bytes.
  static u32 four(u32 loaded, u32 index) {
    if constexpr (BITS == 8) return loaded ^ 128 * EACH_BYTE;
    else if constexpr (BITMAP) return ((loaded >> place_of(index) & 15) * 0x204081 & EACH_BYTE) << SHIFT;
    else return (loaded >> place_of(index) & ONES * EACH_BYTE) << SHIFT;
  }
};

// Codes and factors may each be spread over two fields, of which the first has the low bits. Where the levels are
// uneven, a code picks a byte of the two tables, which counts from FIRST_LEVEL in its place.
template <int BYTES_, int COLUMNS_, int GROUP_, class D, class DMin, class Codes_, class MoreCodes_, class Factors,
          class MoreFactors, int FIRST_FACTOR, int FIRST_LEVEL, i64 LOW_LEVELS, i64 HIGH_LEVELS>
struct Gguf : Packing<8, 0, Absent> {
  using Codes = Codes_;
  using MoreCodes = MoreCodes_;
  static constexpr bool GGUF = true, UNEVEN = LOW_LEVELS != 0, HAS_MINIMUM = DMin::BITS > 0;
  // A block has so many bytes and weights, and a group of so many weights shares its scale.
  static constexpr int BYTES = BYTES_, COLUMNS = COLUMNS_, SCALED_COLUMNS = GROUP_;
  static constexpr int ALIGNMENT = lowest_bit(BYTES | 16), CODE_BITS = Codes::BITS + MoreCodes::BITS;
  // It is subtracted from a code before that is scaled, so that the scale's rounding errs least.
  static constexpr int CENTER = UNEVEN ? 128 : 1 << CODE_BITS - 1;
  static_assert(HAS_MINIMUM || FIRST_LEVEL == -CENTER);

  // Returns a group's scale and offset as a pair of elements. `at(offset)` gives the address of a block's field.
  template <class At> static u32 terms(At at, u32 group) {
    constexpr float GAIN = two_to(MANTISSA - 1);  // It makes up for the levels' exponent in `dequantize`.
    const float scale = unit<D>(at) * GAIN * factor(at, group);
    if constexpr (!HAS_MINIMUM) return pack<Element>(scale, 0);
    const float bias = unit<DMin>(at) * (Factors::BITS > 0 ? -factor(at, COLUMNS / SCALED_COLUMNS + group) : 1);
    return pack<Element>(scale, fmaf(scale, (CENTER + FIRST_LEVEL) / GAIN, bias));
  }

  // Dequantizes the four weights from a block's `column`, given what `load_four` returned for each field.
  static void dequantize(u32 low, u32 high, u32 column, u32 terms, u32* pairs) {
    // Codes that lie in one field need no shift: a smaller multiplier makes up for their place.
    constexpr bool IN_PLACE = !UNEVEN && CODE_BITS == Codes::BITS && CODE_BITS < 8;
    const u32 place = IN_PLACE ? Codes::place_of(column) : 0;
    u32 bytes = IN_PLACE ? low : Codes::four(low, column) | MoreCodes::four(high, column);
    if constexpr (UNEVEN) bytes = levels_of(bytes);
    // As in `Integers`, a code is a subnormal element. This makes it its level over 2^(MANTISSA - 1), exactly.
    const u32 multiplier = PAIR_OF_TWO_TO<BIAS> - (place << MANTISSA) * BOTH;
    constexpr u32 OFFSET = PAIR_OF_TWO_TO<(UNEVEN ? 8 : CODE_BITS) - MANTISSA> | SIGNS;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const u32 codes =
          IN_PLACE ? bytes >> 8 * i & Codes::ONES * BOTH << place : __byte_perm(bytes, 0, 0x4240 + i * 0x101);
      const u32 levels = times_plus(codes, multiplier, OFFSET), scale = broadcast_half(terms, 0);
      pairs[i] = HAS_MINIMUM ? times_plus(levels, scale, broadcast_half(terms, 1)) : times(levels, scale);
    }
  }

 private:
  // Returns `d` or `dmin`. One of 8 bits is an exponent, of which 0 and 1 give subnormal numbers.
  template <class Unit, class At> static float unit(At at) {
    if constexpr (Unit::BITS == 8) {
      const u32 exponent = u8(*at(Unit::AT));
      return __uint_as_float(exponent < 2 ? exponent + 1 << 21 : exponent - 1 << 23);
    } else if constexpr (HAS_MINIMUM && ALIGNMENT >= 4 && D::AT % 4 == 0 && DMin::AT == D::AT + 2) {
      const float2 both = unpack<Float16>(load_word<4>(at(D::AT)));
      return same<Unit, D> ? both.x : both.y;
    } else return to_float(*reinterpret_cast<const Float16*>(at(Unit::AT)));
  }

  // Returns a group's scale or, from the number of groups on, its minimum. q4_k.py has the layout of six bits.
  template <class At> static float factor(At at, u32 index) {
    if constexpr (Factors::BITS == 0) return 1;
    else if constexpr (Factors::BITS == 6) {
      const auto word = [&](int i) { return load_word<ALIGNMENT>(at(Factors::AT) + 4 * i); };
      const u32 first = word(index / 8), nibbles = word(2) >> index / 8 * 4;
      const u32 four = index % 8 < 4 ? first & 63 * EACH_BYTE : nibbles & 15 * EACH_BYTE | first >> 2 & 48 * EACH_BYTE;
      return __byte_perm(four, 0, 0x4440 | index % 4);
    } else
      return int(Factors::load(at(Factors::AT), index) | MoreFactors::load(at(MoreFactors::AT), index)) + FIRST_FACTOR;
  }

  // Looks four codes up. A permutation picks among eight bytes, and so the highest bit takes a third one.
  static u32 levels_of(u32 codes) {
    const u32 nibbles = __byte_perm(codes | codes >> 4, 0, 0x20);
    const auto among = [&](i64 table) { return __byte_perm(u32(table), u32(table >> 32), nibbles & 0x7777); };
    return __byte_perm(among(LOW_LEVELS), among(HIGH_LEVELS), 0x3210 | nibbles >> 1 & 0x4444);
  }
};
