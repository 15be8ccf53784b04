// Dequantizes each weight format to the MMA's operand type. Weights are read as checkpoints store them.
//
// A format dequantizes one 32-bit word of a row at a time, with instructions on packed pairs of elements. Pair i of the
// result holds the word's values i and i + VALUES / 2. An instance holds the scales of two quantization groups:
// `group` picks the one for the whole word, or is OWN_HALVES if each half of the word has its own.
#include "variant.cuh"  // variant.py generates the layer's sizes, types and options, and the schedule.

constexpr bool BF16 = is_bfloat16<Element>();
constexpr int MANTISSA = BF16 ? 7 : 10, BIAS = BF16 ? 127 : 15;
constexpr u32 BOTH = 0x10001, SIGNS = 0x8000 * BOTH;

// A code is placed in an element's low exponent and mantissa bits, and the exponent bias correction is folded into the
// scale. In bfloat16 that would overflow, so 2^32 of it is applied to the float32 accumulator instead.
constexpr int DEFERRED_EXPONENT = BF16 ? 32 : 0;

constexpr float two_to(int n) { return n == 0 ? 1 : n > 0 ? 2 * two_to(n - 1) : two_to(n + 1) / 2; }
template <int N> constexpr u32 PAIR_OF_TWO_TO = u32(N + BIAS << MANTISSA) * BOTH;

inline u32 times(u32 a, u32 b) { return mul_x2<Element>(a, b); }
inline u32 times_plus(u32 a, u32 b, u32 c) { return fma_x2<Element>(a, b, c); }
template <int N> u32 times_two_to(u32 pair) {
  if constexpr (N > BIAS) return times_two_to<N - BIAS>(times_two_to<BIAS>(pair));
  else return N == 0 ? pair : times(pair, PAIR_OF_TWO_TO<N>);
}

// The scales or zero points of two groups. Those that fit are packed in the halves of one word.
template <class T> struct Two {
  u32 halves;
};
template <> struct Two<float> {
  float low, high;
};
inline Two<float> two(float low, float high) { return {low, high}; }
inline Two<Absent> two(Absent, Absent) { return {}; }
inline Two<u8> two(u8 low, u8 high) { return {low + high * 0x10000u}; }
template <class T> Two<T> two(T low, T high) { return {low.bits + high.bits * 0x10000u}; }
template <class T> Two<T> two_bytes(u32 word) { return {__byte_perm(word, 0, 0x4140)}; }  // They are its lowest.

// Returns the scales times 2^N, as a pair of elements. The 8-bit scale types are unsigned.
template <int N, class Scale> u32 scale_pair(Two<Scale> s) {
  const auto downcast = [](float2 wide) { return pack<Element>(wide.x * two_to(N), wide.y * two_to(N)); };
  if constexpr (!given<Scale>) return PAIR_OF_TWO_TO<N>;
  else if constexpr (same<Scale, Element>) return times_two_to<N>(s.halves);
  else if constexpr (same<Scale, E4m3>) return times_two_to<N + BIAS - 7>(s.halves << MANTISSA - 3);
  else if constexpr (same<Scale, E8m0> && BF16) return times_two_to<N>(s.halves << MANTISSA);
  else if constexpr (same<Scale, E8m0>) return downcast(unpack<Bfloat16>(s.halves << 7));
  else if constexpr (same<Scale, float>) return downcast({s.low, s.high});
  else return downcast(unpack<Scale>(s.halves));
}

// With GROUP 0 a row has one scale. It multiplies the accumulator as `Factor`, like NVFP4's global scale.
template <int BITS_, int GROUP_, class Stored, class Zero_ = Absent> struct Packing {
  static constexpr int BITS = BITS_, VALUES = 32 / BITS, GROUP = GROUP_, DEFERRED = 0;
  static constexpr bool DEQUANTIZED = BITS < 16, FP8_INPUT = false, BLOCKS = false, TRANSPOSES = false, GGUF = false,
                        FOLDED = false;
  using Scale = Either<(GROUP > 0), Stored, Absent>;
  using Factor = Either<(GROUP > 0), Absent, Stored>;
  using Zero = Zero_;
};

struct Dense : Packing<16, 0, Absent> {
  template <class... Nothing> Dense(Nothing...) {}
  void dequantize(u32 word, int, u32* pairs) const { pairs[0] = word; }
};

// FP8 MMA (W8A8): activations are quantized to FP8 too, with a scale for each INPUT_GROUP of a row.
constexpr int INPUT_GROUP = 128;
// With BLOCKS, each 64 weight rows of a tile have one scale for each such group.
template <bool BLOCKS_> struct NativeFp8 : Packing<8, 0, Either<BLOCKS_, Absent, float>> {
  static constexpr bool DEQUANTIZED = false, FP8_INPUT = true, BLOCKS = BLOCKS_;
};

template <int GROUP> struct Fp8 : Packing<8, GROUP, float> {
  static constexpr int DEFERRED = DEFERRED_EXPONENT;
  u32 scales;

  template <class Scale> Fp8(Two<Scale> s, Two<Absent>) : scales(scale_pair<BIAS - 7 - DEFERRED_EXPONENT>(s)) {}
  void dequantize(u32 word, int group, u32* pairs) const {
    constexpr u32 KEPT = SIGNS | (0x7F << MANTISSA - 3) * BOTH;
    pairs[0] = times(sign_extended<0>(word) << MANTISSA - 3 & KEPT, broadcast_half(scales, group));
    pairs[1] = times(sign_extended<1>(word) << MANTISSA - 3 & KEPT, broadcast_half(scales, group));
  }
};

template <int GROUP, class Scale> struct E2m1 : Packing<4, GROUP, Scale> {
  static constexpr int DEFERRED = DEFERRED_EXPONENT;
  u32 scales;

  E2m1(Two<Scale> s, Two<Absent>) : scales(scale_pair<(BF16 ? BIAS - 1 - DEFERRED_EXPONENT : 0)>(s)) {}
  E2m1(Two<Element> decoded, Two<Absent>) : scales(decoded.halves) {}  // It takes another instance's `scales`.
  void dequantize(u32 word, int group, u32* pairs) const {
    constexpr u32 KEPT = SIGNS | (7 << MANTISSA - 1) * BOTH;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      // One shift gives a code's sign and another its magnitude. In bfloat16 a byte's two codes can share them, since
      // the fields of the low code then lie in the gaps of the high one's.
      const int place = i % 2 * 4, byte = i / 2;
      const u32 spread = select_bits(0x8800 * BOTH, byte ? word : word << 8, byte ? word >> 6 : word << 2);
      const u32 codes = word >> 8 * byte & (15 << place) * BOTH;
      const u32 values =
          BF16 ? spread << 4 - place & KEPT : times_two_to<BIAS - 1>((codes << 12 - place | codes << 9 - place) & KEPT);
      pairs[i] = times(values, broadcast_half(scales, group));
    }
  }
};

struct Nvfp4 : E2m1<16, E4m3> {
  using E2m1::E2m1;
  using Factor = float;
};
using Mxfp4 = E2m1<32, E8m0>;

// An unsigned code is already a subnormal element. Int8 is made unsigned by adding 128.
template <int BITS, int GROUP, class Stored, class Zero = Absent> struct Integers : Packing<BITS, GROUP, Stored, Zero> {
  // A power of two times a scale is exact, so the implicit zero point can be subtracted after scaling, in one FMA.
  static constexpr bool FUSED = BF16 && !given<Zero>;
  static constexpr int DEFERRED = FUSED ? DEFERRED_EXPONENT : BF16 ? MANTISSA - 1 : 0;
  u32 scales, multipliers[2], offsets;

  template <class Scale> Integers(Two<Scale> s, Two<Zero> zeros) {
    scales = scale_pair<MANTISSA - 1 + (FUSED ? BIAS : 0) - DEFERRED>(s);
    multipliers[0] = FUSED ? scales : PAIR_OF_TWO_TO<BIAS>;
    multipliers[1] = FUSED ? times_two_to<-4>(scales) : PAIR_OF_TWO_TO<BIAS - 4>;
    offsets = given<Zero> ? times(zeros.halves, multipliers[0] | SIGNS)
                          : times(multipliers[0], (1 << BITS - 1) * BOTH | SIGNS);
  }
  void dequantize(u32 word, int group, u32* pairs) const {
    constexpr int PER_BYTE = 8 / BITS;
    if constexpr (BITS == 8) word ^= 0x80808080;
#pragma unroll
    for (int i = 0; i < 2 * PER_BYTE; i++) {
      const u32 codes = word >> i / PER_BYTE * 8 & ((1 << BITS) - 1 << i % PER_BYTE * 4) * BOTH;
      pairs[i] = times_plus(codes, broadcast_half(multipliers[i % PER_BYTE], group), broadcast_half(offsets, group));
      if constexpr (!FUSED) pairs[i] = times(pairs[i], broadcast_half(scales, group));
    }
  }
};

template <int GROUP, class Scale> using Int8 = Integers<8, GROUP, Scale>;
template <int GROUP, class Scale, class Zero> using Int4 = Integers<4, GROUP, Scale, Zero>;

// FP8 MMA on 4-bit weights (W4A8). They are converted to FP8 with their groups' scales folded in, and a token has one
// scale. So the main loop scales nothing.
template <class Stored_> struct Folded : Packing<4, Stored_::GROUP, typename Stored_::Scale, typename Stored_::Zero> {
  using Stored = Stored_;
  static constexpr bool FOLDED = true;
};

// A dgrad multiplies by the transpose of quantized weights, so K runs over their rows. Its activations are laid out as
// for dense weights. With TWO_FACTORS, the first and the second half of the rows each have a global scale.
template <class Stored_, bool TWO_FACTORS_>
struct Transposed : Packing<16, Stored_::GROUP, typename Stored_::Scale, typename Stored_::Zero> {
  using Stored = Stored_;
  using Factor = typename Stored::Factor;
  static constexpr int DEFERRED = Stored::DEFERRED;
  static constexpr bool TRANSPOSES = true, TWO_FACTORS = TWO_FACTORS_;

  // Returns which of 128 columns a consumer's line multiplies: ldmatrix.trans gives a thread 16 bits of each row.
  static constexpr int column_of(int line) {
    const int block = line / 64, warp = line / 16 % 4, half = line / 8 % 2, row = line % 8;
    return Stored::BITS == 4 ? 32 * warp + 4 * row + 2 * block + half : 64 * block + 16 * warp + 2 * row + half;
  }
};
