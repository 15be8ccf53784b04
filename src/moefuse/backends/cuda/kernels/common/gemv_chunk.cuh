// The GEMV's inner loop: a warp loads a chunk of weights straight into registers and multiplies it by one token.
#include "common/gemv_operands.cuh"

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

// Says what a chunk multiplies: part `along_k` of the warp tile at `first_row`. With a negative `expert` it is empty.
struct ChunkPlace {
  int expert = -1;
  u32 first_row, along_k;
  u32 first_input, first_sum;  // These say where its activations start, and its rows' sums.
  float weight;                // It multiplies the products.
};

// A lane's part of a chunk.
template <Matrix MATRIX, class Tiling> struct Chunk {
  using Format = FormatOf<MATRIX>;
  using Vec = WeightVec<MATRIX>;
  static constexpr bool PAIRED = GATED && MATRIX % 3 == 0;
  static constexpr int PAIRS = Tiling::PAIRS, K_ITERS = Tiling::K_ITERS, LANES = Tiling::LANES;
  static constexpr bool OWN_FACTORS = param_strides(MATRIX, FACTOR_PARAM).rows_sharing == 1;

  ChunkPlace place;
  Vec vecs[PAIRS][K_ITERS][2];
  Inputs<Format> inputs[K_ITERS][Vec::RUNS];
  Loaded<typename Format::Factor> factors[PAIRS][2];

  u32 vec_of(int k_iter) const { return place.along_k * Tiling::LENGTH + threadIdx.x % LANES + k_iter * LANES; }
  bool exists(int k_iter) const { return ROW_VECS<MATRIX> % Tiling::LENGTH == 0 || vec_of(k_iter) < ROW_VECS<MATRIX>; }

  // Each address is that of the lane's first row, plus a constant.
  u32 own_row() const { return place.first_row + threadIdx.x % 32 / LANES; }
  static constexpr int rows_after(int pair, int half) {
    return pair * Tiling::ROWS_PER_LOAD + (PAIRED ? 0 : half * Tiling::HALF);
  }
  const Element* row_at(const Arguments& a, int pair, int half) const {
    return run_at(a, Matrix(MATRIX + (PAIRED ? half : 0)), place.expert, own_row()) +
           rows_after(pair, half) * run_stride(MATRIX);
  }
  template <Param PARAM> const char* params_of(const Arguments& a, int pair, int half) const {
    constexpr ParamStrides STRIDES = param_strides(MATRIX, PARAM);
    const auto stored = [&](int row, int half) { return PAIRED ? gated_row(MATRIX, row, half) : row; };
    // Where neighbouring rows share a scale, so does each half of a warp tile.
    if (STRIDES.rows_sharing > 1)
      return params_at<MATRIX, PARAM>(a, place.expert, stored(own_row() + rows_after(0, half), half));
    return params_at<MATRIX, PARAM>(a, place.expert, stored(own_row(), 0)) +
           i64(stored(rows_after(pair, half), half)) * STRIDES.row_stride;
  }

  __forceinline__ void load_weights(const Arguments& a) {
    if constexpr (Format::GGUF) {
      // Lanes past the row's end repeat its last vector. With a branch, each load would wait for the one before.
      const u32 vec = min(vec_of(0), ROW_VECS<MATRIX> - 1);
#pragma unroll
      for (int i = 0; i < 2 * PAIRS; i++) vecs[i / 2][0][i % 2].load_codes(row_at(a, i / 2, i % 2), vec);
#pragma unroll
      for (int i = 0; i < 2 * PAIRS; i++) vecs[i / 2][0][i % 2].load_terms(row_at(a, i / 2, i % 2), vec);
    } else {
#pragma unroll
      for (int i = 0; i < 2 * PAIRS * K_ITERS; i++) {
        const int pair = i / 2 / K_ITERS, k_iter = i / 2 % K_ITERS, half = i % 2;
        const uint4* const first = reinterpret_cast<const uint4*>(row_at(a, pair, half)) + vec_of(0);
        vecs[pair][k_iter][half].words = ld_evict_first(first + k_iter * LANES, exists(k_iter));
      }
#pragma unroll
      for (int i = 0; i < 2 * PAIRS * K_ITERS; i++) {
        const int pair = i / 2 / K_ITERS, k_iter = i / 2 % K_ITERS, half = i % 2;
        const u32 group = Vec::group_of(exists(k_iter) ? vec_of(k_iter) : ROW_VECS<MATRIX> - 1);
        Vec& vec = vecs[pair][k_iter][half];
        vec.scales.load(params_of<SCALE_PARAM>(a, pair, half) + group * sizeof(typename Format::Scale));
        vec.zero.load(params_of<ZERO_PARAM>(a, pair, half) + group);
        if (pair == 0 || OWN_FACTORS) factors[pair][half].load(params_of<FACTOR_PARAM>(a, pair, half));
      }
    }
  }

  __forceinline__ void load_inputs(const Element* start) {
#pragma unroll
    for (int i = 0; i < K_ITERS * Vec::RUNS; i++) {
      const int k_iter = i / Vec::RUNS, run = i % Vec::RUNS;
      inputs[k_iter][run].load(start + (place.first_input + Vec::column_of(vec_of(k_iter), run)), exists(k_iter));
    }
  }

  __forceinline__ Chunk reordered() const {
    Chunk other = *this;
#pragma unroll
    for (int i = 0; i < K_ITERS * Vec::RUNS; i++)
      other.inputs[i / Vec::RUNS][i % Vec::RUNS] = inputs[i / Vec::RUNS][i % Vec::RUNS].reordered();
    return other;
  }

  __forceinline__ void multiply(float* sums) const {
    float acc[PAIRS][4] = {};
#pragma unroll
    for (int turn = 0; turn < K_ITERS * Vec::RUNS; turn++) {
      const int k_iter = turn / Vec::RUNS, run = turn % Vec::RUNS, vec = vec_of(k_iter);
      const u32* const own = inputs[k_iter][run].pairs;
#pragma unroll
      for (int pair = 0; pair < PAIRS; pair++) {
        u32 low[2 * Format::VALUES], high[2 * Format::VALUES];
        vecs[pair][k_iter][0].dequantize(vec, run, low), vecs[pair][k_iter][1].dequantize(vec, run, high);
#pragma unroll
        for (int i = 0; i < 2 * Format::VALUES; i += 2)
          mma_sync<Element>(acc[pair], low[i], high[i], low[i + 1], high[i + 1], own[i], own[i + 1]);
      }
    }
    const int lane = lane_id();
    float2 totals[PAIRS];
#pragma unroll
    for (int pair = 0; pair < PAIRS; pair++) totals[pair] = diagonal_sums<LANES>(acc[pair]);
    if (lane % LANES != lane / 8 / (LANES / 8) * (LANES / 8)) return;  // The row's first diagonal lane adds.
#pragma unroll
    for (int pair = 0; pair < PAIRS; pair++) {
      float* const row = sums + place.first_sum + lane / LANES + pair * Tiling::ROWS_PER_LOAD;
      row[0] += place.weight * factor_from<Format>(factors[pair * OWN_FACTORS][0].value()) * totals[pair].x;
      row[Tiling::HALF] += place.weight * factor_from<Format>(factors[pair * OWN_FACTORS][1].value()) * totals[pair].y;
    }
  }
};

// A warp multiplies chunks `first`, `first + STRIDE` and so on below `end`. It calls `before_inputs` once its first
// weights are on their way.
//
// The next chunk loads while this one is multiplied. No more can be in flight: ptxas gives all such loads one
// scoreboard, so a wait for any of them is a wait for all. That is also why the next inputs come with the next weights,
// where registers allow. GGUF's loads unpack their bytes at once, and so gain nothing by coming early.
template <Matrix MATRIX, class Tiling, int STRIDE, class Locate, class Wait>
__forceinline__ void multiply_chunks(const Arguments& a, u32 first, u32 end, Locate locate, const Element* input,
                                     float* sums, Wait before_inputs) {
  constexpr bool SMALL = Tiling::PAIRS * Tiling::K_ITERS <= 2 && !FormatOf<MATRIX>::GGUF, OVERLAPS = SMALL || !HAS_GGUF;
  constexpr bool EARLY_INPUTS = SMALL && (BF16 || FormatOf<MATRIX>::BITS > 4);
  Chunk<MATRIX, Tiling> next = {};  // Uninitialized, it would stay live through the other phases.
  const auto advance = [&](u32 index, bool with_inputs) INLINED_LAMBDA {
    next.place = index < end ? locate(index) : ChunkPlace{};
    if (next.place.expert < 0) return;
    next.load_weights(a);
    if (with_inputs) next.load_inputs(input);
  };
  advance(first, false);
  before_inputs();
  next.load_inputs(input);
#pragma unroll 1
  for (u32 index = first; index < end; index += STRIDE) {
    const auto chunk = next.reordered();
    if (OVERLAPS) advance(index + STRIDE, EARLY_INPUTS);
    if (chunk.place.expert >= 0) chunk.multiply(sums);
    if (!OVERLAPS) advance(index + STRIDE, false);
    if (!EARLY_INPUTS) next.load_inputs(input);
  }
}
