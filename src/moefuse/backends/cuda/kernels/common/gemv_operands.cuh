// What a lane of the GEMV holds of a weight row, and of the activations that it multiplies.
#include "common/gemv_tiling.cuh"
#include "common/inputs.cuh"

// The activations for one 16-byte vector of a weight row.
template <class Format> struct Inputs {
  static constexpr int PAIRS = Format::VALUES / 2;
  alignas(16) u32 pairs[4 * PAIRS];

  void load(const Element* start, bool valid) {
#pragma unroll
    for (int i = 0; i < PAIRS; i++)
      reinterpret_cast<uint4*>(pairs)[i] = valid ? reinterpret_cast<const uint4*>(start)[i] : uint4{};
  }
  // Returns them paired as `dequantize` pairs the weights.
  Inputs reordered() const {
    Inputs other;
#pragma unroll
    for (int i = 0; i < 4 * PAIRS; i++) {
      const int first = i / PAIRS * PAIRS + i % PAIRS / 2;
      other.pairs[i] = PAIRS == 1 ? pairs[i] : (i % 2 ? highs : lows)(pairs[first], pairs[first + PAIRS / 2]);
    }
    return other;
  }
};

// A value of up to four bytes, kept as it was loaded: any instruction that unpacked it would wait for the load.
template <class T> struct Loaded {
  u32 bits;

  void load(const char* source) {
    if constexpr (given<T>) bits = ld_narrow<sizeof(T)>(source);
  }
  T value() const {
    T own;
    if constexpr (given<T>) memcpy(&own, &bits, sizeof(T));
    return own;
  }
};

// One 16-byte vector of a weight row, with its scales and zero point. It spans one quantization group, or two.
template <Matrix MATRIX, bool GGUF = FormatOf<MATRIX>::GGUF> struct WeightVec {
  using Format = FormatOf<MATRIX>;
  using Scale = typename Format::Scale;
  static constexpr int RUNS = 1;  // So many runs of neighbouring weights are dequantized in turn.
  static constexpr int GROUP = Format::GROUP ? Format::GROUP : 1 << 30, GROUPS = ceil_div(4 * Format::VALUES, GROUP);
  uint4 words;
  Loaded<Either<GROUPS == 1, Scale, unsigned short>> scales;
  Loaded<typename Format::Zero> zero;

  static int column_of(int vec, int) { return 4 * Format::VALUES * vec; }
  static u32 group_of(u32 vec) { return vec * GROUPS / (GROUPS * GROUP / (4 * Format::VALUES)); }
  Two<Scale> two_scales() const {
    static_assert(GROUPS == 1 || (GROUPS == 2 && sizeof(Scale) == 1));
    if constexpr (GROUPS == 1) return two(scales.value(), Scale{});
    else return two_bytes<Scale>(scales.bits);
  }
  void dequantize(int, int, u32 (&pairs)[2 * Format::VALUES]) const {
    const Format groups(two_scales(), two(zero.value(), typename Format::Zero{}));
    const u32 all[4] = {words.x, words.y, words.z, words.w};
#pragma unroll
    for (int i = 0; i < 4; i++) groups.dequantize(all[i], i * GROUPS / 4, pairs + i * Format::VALUES / 2);
  }
};

// Two runs of 16 of GGUF's weights, whose low codes share their bytes where they can.
template <Matrix MATRIX> struct WeightVec<MATRIX, true> {
  using Format = FormatOf<MATRIX>;
  static constexpr int RUNS = 2, DISTANCE = greater(Format::Codes::RUN, 16);
  uint4 low[RUNS], high[RUNS];
  u32 terms[RUNS];

  static u32 column_of(u32 vec, int run) {
    return vec / (DISTANCE / 16) * 2 * DISTANCE | run * DISTANCE | vec % (DISTANCE / 16) * 16;
  }
  static const char* block_of(const Element* row, u32 vec) {
    return reinterpret_cast<const char*>(row) + 32 * vec / Format::COLUMNS * Format::BYTES;
  }

  // Loads what holds the 16 integers from `index`. No aligned word is read that has none of their bytes.
  template <class Field> static uint4 load_run(const char* block, u32 index) {
    const char* const start = block + Field::AT + Field::byte_of(index);
    if constexpr (Field::BITS == 0) return {};
    else if constexpr (Field::BITMAP) return {u8(start[0]), u8(start[0]), u8(start[1]), u8(start[1])};
    else if constexpr (lowest_bit(Format::ALIGNMENT | Field::AT) == 16) return ld_evict_first(start, true);
    else {
      const u32 skew = lowest_bit(Format::ALIGNMENT | Field::AT) >= 4 ? 0 : u64(start) % 4;
      const u32* const words = reinterpret_cast<const u32*>(start - skew);
      const auto word = [&](int i) { return __funnelshift_r(words[i], words[i < 3 || skew ? i + 1 : i], 8 * skew); };
      return {word(0), word(1), word(2), word(3)};
    }
  }
  template <class Field> static void load_runs(const char* block, u32 vec, uint4 (&runs)[RUNS]) {
    constexpr bool SAME_BYTES = Field::RUN > 1 && DISTANCE < Field::RUN * Field::PER_BYTE;
    runs[0] = load_run<Field>(block, column_of(vec, 0) % Format::COLUMNS);
    runs[1] = SAME_BYTES ? runs[0] : load_run<Field>(block, column_of(vec, 1) % Format::COLUMNS);
  }

  void load_codes(const Element* row, u32 vec) {
    load_runs<typename Format::Codes>(block_of(row, vec), vec, low);
    load_runs<typename Format::MoreCodes>(block_of(row, vec), vec, high);
  }
  void load_terms(const Element* row, u32 vec) {
#pragma unroll
    for (int run = 0; run < RUNS; run++)
      terms[run] = Format::terms([&](int field) { return block_of(row, vec) + field; },
                                 column_of(vec, run) % Format::COLUMNS / Format::SCALED_COLUMNS);
  }
  void dequantize(u32 vec, int run, u32 (&pairs)[8]) const {
    const u32 lows[4] = {low[run].x, low[run].y, low[run].z, low[run].w};
    const u32 highs[4] = {high[run].x, high[run].y, high[run].z, high[run].w};
#pragma unroll
    for (int i = 0; i < 4; i++)
      Format::dequantize(lows[i], highs[i], column_of(vec, run) % Format::COLUMNS | 4 * i, terms[run], pairs + 2 * i);
  }
};
