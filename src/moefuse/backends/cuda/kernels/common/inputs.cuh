// Lays activations out as each weight format's MMA needs them.
//
// An MMA wants neighbouring weights in one register, which `dequantize` does not give. So the activations are permuted
// along K to match, within runs of four words' values. For FP8 MMA a row holds its FP8 values, then its scales.
#include "common/arguments.cuh"

template <class Format> constexpr bool PREPARED = !GEMV && Format::BITS < 16;
template <class Format> constexpr int FORM = Format::FP8_INPUT || Format::FOLDED ? 0 : Format::BITS;

constexpr int whole_lines(int bytes) { return ceil_div(bytes, LINE_BYTES) * LINE_BYTES; }
template <class Format> constexpr int input_row_bytes(int size_k) {
  if (Format::FOLDED) return whole_lines(2 * greater(size_k, LINE_BYTES));  // h is quantized in place.
  return Format::FP8_INPUT ? whole_lines(whole_lines(size_k) + 4 * ceil_div(size_k, INPUT_GROUP)) : 2 * size_k;
}

// Swaps the lower lane's `high` with the upper lane's `low`, between the two lanes that differ in `bit`.
inline void exchange(u32& low, u32& high, int bit) {
  const bool upper = lane_id() & bit;
  const u32 received = __shfl_xor_sync(WHOLE_WARP, upper ? low : high, bit);
  low = upper ? received : low, high = upper ? high : received;
}

// Transposes the 4 x 4 words that four neighbouring lanes hold.
inline uint4 transposed_in_fours(uint4 v) {
  exchange(v.x, v.y, 1), exchange(v.z, v.w, 1), exchange(v.x, v.z, 2), exchange(v.y, v.w, 2);
  return v;
}

inline u32 lows(u32 a, u32 b) { return __byte_perm(a, b, 0x5410); }
inline u32 highs(u32 a, u32 b) { return __byte_perm(a, b, 0x7632); }
inline uint4 halves_sorted(uint4 v) { return {lows(v.x, v.y), lows(v.z, v.w), highs(v.x, v.y), highs(v.z, v.w)}; }

// Whole warps must call it, neighbouring lanes with consecutive runs of 8 values of a row.
template <class Format> uint4 reordered_for(uint4 v) {
  static_assert(Format::BITS == 4 || Format::BITS == 8 || Format::BITS == 16);
  if (Format::BITS == 4) v = transposed_in_fours({lows(v.x, v.z), highs(v.x, v.z), lows(v.y, v.w), highs(v.y, v.w)});
  if (Format::BITS == 8) v = halves_sorted(v), exchange(v.x, v.z, 1), exchange(v.y, v.w, 1);
  return v;
}

// Quantizes a group of activations to FP8, given their largest magnitude.
struct Fp8Group {
  float scale, gain;

  Fp8Group(float largest) {
    scale = quotient(max_nan(largest, 1e-10f), 448, 1.0f / 448);
    gain = rcp_approx(scale);
  }
  // A 16-bit value over its scale often lies halfway between two codes, so that the quotient's last bit decides.
  template <bool EXACT> u32 round(float a, float b, float c, float d) const {
    const auto scaled = [&](float value) { return EXACT ? quotient(value, scale, gain) : value * gain; };
    return cvt_e4m3x4(scaled(a), scaled(b), scaled(c), scaled(d));
  }
  void store_scale(char* row, int size_k, int column) const {
    __stcg(reinterpret_cast<float*>(row + whole_lines(size_k)) + column / INPUT_GROUP, scale);
  }
};

// Returns the largest magnitude among the even elements and among the odd. Magnitudes compare as their bits do.
inline u32 largest_magnitudes(uint4 v) {
  return max_u16x2(max_u16x2(v.x & ~SIGNS, v.y & ~SIGNS), max_u16x2(v.z & ~SIGNS, v.w & ~SIGNS));
}

// Sixteen lanes hold one group, with zeros past the row's end.
inline void store_fp8(char* row, int size_k, int column, uint4 values, bool stores) {
  const u32 pair = largest_magnitudes(values);
  const u32 own = max(pair >> 16, pair & 0xFFFF), upper = lane_id() >= 16;
  const u32 below = __reduce_max_sync(WHOLE_WARP, upper ? 0 : own),
            above = __reduce_max_sync(WHOLE_WARP, upper ? own : 0);
  const Fp8Group group(unpack<Element>(upper ? above : below).x);
  const auto four = [&](u32 first, u32 second) {
    const float2 a = unpack<Element>(first), b = unpack<Element>(second);
    return group.round<true>(a.x, a.y, b.x, b.y);
  };
  const uint2 codes = {four(values.x, values.y), four(values.z, values.w)};
  if (stores) __stcg(reinterpret_cast<uint2*>(row + column), codes);
  if (stores && column % INPUT_GROUP == 0) group.store_scale(row, size_k, column);
}

// Lanes must call it as they do `reordered_for`.
template <class Format> void store_input(void* rows, u32 row, bool exists, int size_k, int column, uint4 values) {
  char* const start = static_cast<char*>(rows) + u64(row) * input_row_bytes<Format>(size_k);
  const bool stores = exists && column < size_k;
  if constexpr (Format::FP8_INPUT) return store_fp8(start, size_k, column, values, stores);
  if constexpr (!Format::FOLDED) values = reordered_for<Format>(values);
  if (stores) __stcg(reinterpret_cast<uint4*>(start + 2 * column), values);
}

// The shared expert has its own copy of x only if it needs another layout than the routed experts.
// W4A8's copy needs whole rows, and so has a kernel of its own.
constexpr bool ROUTED_COPY = PREPARED<FormatOf<GATE>> && !W4A8;
constexpr bool SHARED_COPY =
    SHARED && PREPARED<FormatOf<SHARED_GATE>> && FORM<FormatOf<SHARED_GATE>> != FORM<FormatOf<GATE>>;
constexpr bool COPIES = ROUTED_COPY || SHARED_COPY;

template <class Format> const void* tokens_for(const Arguments& a) {
  return !PREPARED<Format> ? a.x : FORM<Format> == FORM<FormatOf<GATE>> ? a.routed_x : a.shared_x;
}

inline void store_copies(const Arguments& a, int token, int column, uint4 values) {
  if constexpr (ROUTED_COPY) store_input<FormatOf<GATE>>(a.routed_x, token, token < a.tokens, HIDDEN, column, values);
  if constexpr (SHARED_COPY)
    store_input<FormatOf<SHARED_GATE>>(a.shared_x, token, token < a.tokens, HIDDEN, column, values);
}

// A block of 256 threads copies 64 groups of activations, numbered through all tokens.
inline void copy_tokens(const Arguments& a, u32 block) {
  constexpr u32 GROUPS_OF_ROW = ceil_div(HIDDEN, INPUT_GROUP);
  const auto group = [&](int i) { return 64 * block + 16 * i + threadIdx.x / 16; };
  const auto token = [&](int i) { return int(group(i) / GROUPS_OF_ROW); };
  const auto column = [&](int i) { return int(group(i) % GROUPS_OF_ROW * INPUT_GROUP + threadIdx.x % 16 * 8); };
  uint4 values[4] = {};
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (COPIES && token(i) < a.tokens && column(i) < HIDDEN)
      values[i] = __ldcg(reinterpret_cast<const uint4*>(a.x + i64(token(i)) * HIDDEN + column(i)));
#pragma unroll
  for (int i = 0; i < 4; i++) store_copies(a, token(i), column(i), values[i]);
}
