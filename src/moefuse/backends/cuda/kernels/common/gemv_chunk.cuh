// The GEMV's inner loop: a warp loads a chunk of weights straight into registers and multiplies it by one token.
#include "common/gemv_tiling.cuh"

// The MMA's A operand is a low and a high load, as 16 rows of four lanes' weights each. Its B operand is 8 columns of
// four lanes' activations each. So the useful results lie on two diagonals, result g in lane 4g + g / 2. This adds up
// those that belong to one weight row.
template <int LANES> float2 diagonal_sums(const float (&acc)[4]) {
  const bool odd = lane_id() & 4;
  float2 sums = {odd ? acc[1] : acc[0], odd ? acc[3] : acc[2]};
#pragma unroll
  for (int bit = 1; 4 * bit < LANES; bit *= 2) {
    sums.x += __shfl_xor_sync(WHOLE_WARP, sums.x, 4 * bit + bit / 2);
    sums.y += __shfl_xor_sync(WHOLE_WARP, sums.y, 4 * bit + bit / 2);
  }
  return sums;
}

// The activations for one 16-byte vector of a weight row, paired as `dequantize` pairs the weights.
template <class Format> struct Inputs {
  static constexpr int PAIRS = Format::VALUES / 2;
  alignas(16) u32 pairs[4 * PAIRS];

  Inputs(const Element* start, bool valid) {
#pragma unroll
    for (int i = 0; i < PAIRS; i++)
      reinterpret_cast<uint4*>(pairs)[i] = valid ? reinterpret_cast<const uint4*>(start)[i] : uint4{};
  }
  u32 operator()(int index) const {
    const int first = index / PAIRS * PAIRS + index % PAIRS / 2;
    return PAIRS == 1 ? pairs[index] : __byte_perm(pairs[first], pairs[first + PAIRS / 2], index % 2 ? 0x7632 : 0x5410);
  }
};

// One 16-byte vector of a weight row, with its scales and zero point. It spans one quantization group, or two.
template <Matrix MATRIX, bool GGUF = FormatOf<MATRIX>::GGUF> struct WeightVec {
  using Format = FormatOf<MATRIX>;
  static constexpr int RUNS = 1;  // So many runs of neighbouring weights are dequantized in turn.
  static constexpr int GROUP = Format::GROUP ? Format::GROUP : 1 << 30, GROUPS = ceil_div(4 * Format::VALUES, GROUP);
  struct alignas(GROUPS * sizeof(typename Format::Scale)) Scales {
    typename Format::Scale of[GROUPS];
  };
  uint4 words;
  Scales scales = {};
  typename Format::Zero zero = {};

  static int column_of(int vec, int) { return 4 * Format::VALUES * vec; }
  void load_groups(const Arguments& a, int expert, int row, u32 vec) {
    const int index = vec / (GROUPS * GROUP / (4 * Format::VALUES));
    if constexpr (given<typename Format::Scale>)
      scales = load_entry<Scales>(params_at<MATRIX, SCALE_PARAM>(a, expert, row), index);
    zero = load_entry<typename Format::Zero>(params_at<MATRIX, ZERO_PARAM>(a, expert, row), index);
  }
  void dequantize(int, int, u32 (&pairs)[2 * Format::VALUES]) const {
    const Format groups(two(scales.of[0], scales.of[GROUPS - 1]), two(zero, zero));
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

// Adds `weight` times chunk `place` of the warp tile at `first_row` to its rows' `sums`. It calls `before_inputs` once
// the weight loads are issued, and does nothing else if `expert` is negative.
template <Matrix MATRIX, class Tiling, class Wait>
void multiply_chunk(const Arguments& a, int expert, int first_row, int place, const Element* input, float weight,
                    float* sums, Wait before_inputs) {
  using Format = FormatOf<MATRIX>;
  constexpr bool PAIRED = GATED && MATRIX % 3 == 0;
  constexpr int PAIRS = Tiling::PAIRS, K_ITERS = Tiling::K_ITERS, LANES = Tiling::LANES;
  const int lane = lane_id(), own_row = lane / LANES;
  const auto vec_of = [&](int k_iter) { return place * Tiling::LENGTH + k_iter * LANES + lane % LANES; };
  const auto exists = [&](int k_iter) { return expert >= 0 && vec_of(k_iter) < ROW_VECS<MATRIX>; };
  const auto row_of = [&](int pair, int half) {
    return first_row + own_row + pair * Tiling::ROWS_PER_LOAD + (PAIRED ? 0 : half * Tiling::HALF);
  };
  // Where neighbouring rows share a scale, so does each half of a warp tile.
  const auto row_in = [&](Param param, int pair, int half) {
    const int row = row_of(param_strides(MATRIX, param).rows_sharing > 1 ? 0 : pair, half);
    return PAIRED ? gated_row(MATRIX, row, half) : row;
  };

  const auto row_at = [&](int pair, int half) {
    return run_at(a, Matrix(MATRIX + (PAIRED ? half : 0)), expert, row_of(pair, half));
  };

  using Vec = WeightVec<MATRIX>;
  Vec vecs[PAIRS][K_ITERS][2];
  typename Format::Factor factors[PAIRS][2];
  if constexpr (Format::GGUF) {
    // A branch for each vector would make its loads wait for the last one's. Lanes past the row's end repeat its last.
    const u32 vec = min(vec_of(0), ROW_VECS<MATRIX> - 1);
    if (expert >= 0) {
#pragma unroll
      for (int i = 0; i < 2 * PAIRS; i++) vecs[i / 2][0][i % 2].load_codes(row_at(i / 2, i % 2), vec);
#pragma unroll
      for (int i = 0; i < 2 * PAIRS; i++) vecs[i / 2][0][i % 2].load_terms(row_at(i / 2, i % 2), vec);
    }
  } else {
#pragma unroll
    for (int i = 0; i < 2 * PAIRS * K_ITERS; i++) {
      const int pair = i / 2 / K_ITERS, k_iter = i / 2 % K_ITERS, half = i % 2;
      vecs[pair][k_iter][half].words = ld_evict_first(row_at(pair, half) + 8 * vec_of(k_iter), exists(k_iter));
    }
#pragma unroll
    for (int i = 0; i < 2 * PAIRS * K_ITERS; i++) {
      const int pair = i / 2 / K_ITERS, k_iter = i / 2 % K_ITERS, half = i % 2;
      if (exists(k_iter))
        vecs[pair][k_iter][half].load_groups(a, expert, row_in(SCALE_PARAM, pair, half), vec_of(k_iter));
      factors[pair][half] = load_entry<typename Format::Factor>(
          params_at<MATRIX, FACTOR_PARAM>(a, max(expert, 0), row_in(FACTOR_PARAM, pair, half)));
    }
  }
  before_inputs();
  if (expert < 0) return;

  float acc[PAIRS][4] = {};
#pragma unroll
  for (int turn = 0; turn < K_ITERS * Vec::RUNS; turn++) {
    const int k_iter = turn / Vec::RUNS, run = turn % Vec::RUNS, vec = vec_of(k_iter);
    const Inputs<Format> inputs(input + Vec::column_of(vec, run), exists(k_iter));
#pragma unroll
    for (int pair = 0; pair < PAIRS; pair++) {
      u32 low[2 * Format::VALUES], high[2 * Format::VALUES];
      vecs[pair][k_iter][0].dequantize(vec, run, low), vecs[pair][k_iter][1].dequantize(vec, run, high);
#pragma unroll
      for (int i = 0; i < 2 * Format::VALUES; i += 2)
        mma_sync<Element>(acc[pair], low[i], high[i], low[i + 1], high[i + 1], inputs(i), inputs(i + 1));
    }
  }
#pragma unroll
  for (int pair = 0; pair < PAIRS; pair++) {
    const float2 total = diagonal_sums<LANES>(acc[pair]);
    if (lane % LANES != lane / 8 / (LANES / 8) * (LANES / 8)) continue;  // The row's first diagonal lane adds.
    float* const row = sums + pair * Tiling::ROWS_PER_LOAD + own_row;
    row[0] += weight * factor_from<Format>(factors[pair][0]) * total.x;
    row[Tiling::HALF] += weight * factor_from<Format>(factors[pair][1]) * total.y;
  }
}
