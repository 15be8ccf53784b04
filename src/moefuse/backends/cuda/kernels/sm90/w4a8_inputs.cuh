// What W4A8's main loop needs beside the weights: activations in FP8, with one scale for a row, and a gain for each
// weight row that brings its scales into FP8's range. The gains are found in every call, since weights may change.
#include "common/scheduler.cuh"

// Returns the largest half of any of LANES neighbouring lanes' pairs.
template <int LANES> u32 largest_of_lanes(u32 pair) {
#pragma unroll
  for (int bit = 1; bit < LANES; bit *= 2) pair = max_u16x2(pair, __shfl_xor_sync(WHOLE_WARP, pair, bit));
  return max(pair >> 16, pair & 0xFFFF);
}

// Quantizes rows of K elements, ROWS of them to a warp. Four lanes take 128 columns, and permute them to the order in
// which `FoldedOperands` gives its weights. A row is padded with zeros to whole lines, and its scale follows.
template <int K> struct RowQuantizer {
  static constexpr int LINES = ceil_div(K, LINE_BYTES), MOST_HELD = 4;
  static constexpr int SIDE = LINES <= MOST_HELD ? 1 : LINES <= 2 * MOST_HELD ? 2 : LINES <= 4 * MOST_HELD ? 4 : 8;
  static constexpr int ROWS = 8 / SIDE, HELD = lesser(ceil_div(LINES, SIDE), MOST_HELD),
                       PASSES = ceil_div(LINES, SIDE* HELD);
  static constexpr int ROW_BYTES = input_row_bytes<FormatOf<GATE>>(K);

  // The target may be the source, since no byte is written before it has been read.
  static __forceinline__ void run(const void* source, int source_bytes, void* target, int first_row, int end) {
    const int lane = lane_id(), row = first_row + lane / (4 * SIDE);
    const uint4* const from =
        reinterpret_cast<const uint4*>(static_cast<const char*>(source) + i64(row) * source_bytes);
    char* const to = static_cast<char*>(target) + i64(row) * ROW_BYTES;
    const auto line_of = [&](int pass, int i) { return (pass * HELD + i) * SIDE + lane / 4 % SIDE; };
    uint4 values[HELD][4];
    const auto load = [&](int pass) INLINED_LAMBDA {
#pragma unroll
      for (int i = 0; i < 4 * HELD; i++) {
        const int vec = 16 * line_of(pass, i / 4) + i % 4 * 4 + lane % 4;
        values[i / 4][i % 4] = row < end && vec < K / 8 ? __ldcg(from + vec) : uint4{};
      }
    };

    u32 largest = 0;
#pragma unroll 1
    for (int pass = PASSES - 1; pass >= 0; pass--) {
      load(pass);
#pragma unroll
      for (int i = 0; i < 4 * HELD; i++) largest = max_u16x2(largest, largest_magnitudes(values[i / 4][i % 4]));
    }
    const Fp8Group group(unpack<Element>(largest_of_lanes<4 * SIDE>(largest)).x);

#pragma unroll 1
    for (int pass = 0; pass < PASSES; pass++) {
      if (pass > 0) load(pass);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 2 * HELD; i++) {
        const auto four = [&](int vec) {
          const uint4 v = values[i / 2][vec];
          const float2 a = unpack<Element>(i % 2 ? v.z : v.x), b = unpack<Element>(i % 2 ? v.w : v.y);
          return group.round<true>(a.x, a.y, b.x, b.y);
        };
        const int line = line_of(pass, i / 2), vec = 8 * line + (lane & 2) * 2 + i % 2 * 2 + lane % 2;
        if (row < end && line < LINES)
          __stcg(reinterpret_cast<uint4*>(to) + vec, uint4{four(0), four(1), four(2), four(3)});
      }
    }
    __syncwarp();
    if (row < end && lane % (4 * SIDE) == 0) group.store_scale(to, K, 0);
  }
};

// It runs beside the router's GEMM, which has waited for x. Only one block waits, for the kernels that follow.
extern "C" __global__ void __launch_bounds__(128) quantize_tokens(const __grid_constant__ Arguments a) {
  using Quantizer = RowQuantizer<HIDDEN>;
  griddepcontrol_launch_dependents();
  for (int row = (4 * blockIdx.x + warp_id()) * Quantizer::ROWS; row < a.tokens; row += 4 * gridDim.x * Quantizer::ROWS)
    Quantizer::run(a.x, 2 * HIDDEN, a.routed_x, row, a.tokens);
  if (blockIdx.x == 0) griddepcontrol_wait();
}

// A row's scale needs all of its up tiles. So consumers quantize h in place before their first down tile, each warp
// taking rows from a counter.
__forceinline__ void quantize_h(const Arguments& a, const Tables& tables) {
  const Group totals = tables.groups[*tables.group_count];
  const int routed = totals.first_row, rows = rows_to_quantize(a, totals);
  const int share =
      ceil_div(rows, 3 * 4 * CONSUMERS * gridDim.x * RowQuantizer<WIDTH>::ROWS) * RowQuantizer<WIDTH>::ROWS;
  const auto take = [&] { return lane_id() == 0 ? atomicAdd(&a.counters->next_row, share) : 0; };
  const auto quantize = [&](auto quantizer, Element* h, int first, int end) INLINED_LAMBDA {
#pragma unroll 1
    for (int row = first; row < end; row += quantizer.ROWS) {
      // So few warps keep DRAM busy only by prefetching: the next rows, or all of a row that takes several passes.
      const int ahead = quantizer.PASSES > 1 ? row : row + quantizer.ROWS, count = min(quantizer.ROWS, end - ahead);
      if (count > 0 && lane_id() == 0)
        cp_async_bulk_prefetch(h + i64(ahead) * (quantizer.ROW_BYTES / 2), count * quantizer.ROW_BYTES);
      quantizer.run(h, quantizer.ROW_BYTES, h, row, end);
    }
  };
  int* const progress = &a.counters->groups[0].up_tiles;
  if (threadIdx.x % 128 == 0) await_count(progress, CLUSTER * totals.up_items_before);
  bar_sync(CONSUMER_BARRIER + threadIdx.x / 128 % 2, 128);
  int done = 0;
  for (int first = warp_uniform(take()); first < rows;) {
    const int end = min(first + share, rows), next = take();
    quantize(RowQuantizer<WIDTH>{}, a.h, first, min(end, routed));
    if constexpr (SHARED && FormatOf<SHARED_DOWN>::FOLDED)
      quantize(RowQuantizer<SHARED ? SHARED_WIDTH : WIDTH>{}, a.shared_h, max(first - routed, 0), end - routed);
    done += end - first, first = warp_uniform(next);
  }
  __syncwarp();
  if (done && lane_id() == 0) red_release(progress, done);
}

// Returns the largest magnitudes among BYTES of scales, in the top bits of each half. They compare as their bits do.
template <class Scale, int BYTES> u32 largest_scales(const char* start) {
  struct alignas(BYTES) Unit {
    Either<(BYTES >= 4), u32, Either<BYTES == 2, unsigned short, u8>> words[ceil_div(BYTES, 4)];
  };
  const Unit unit = load_entry<Unit>(start);
  u32 largest = 0;
#pragma unroll
  for (const u32 word : unit.words)
    largest = max_u16x2(largest, sizeof(Scale) == 1 ? max_u16x2(word, word << 8) : word & ~SIGNS);
  return largest;
}

// Finds the power of two that brings a row's largest scale into [8, 16). Its weights are then at most 240.
// Neighbouring lanes read a row, and each thread has loads of several rows in flight.
template <Matrix MATRIX> void find_gains(const Arguments& a, int expert) {
  if constexpr (FormatOf<MATRIX>::FOLDED && (SHARED || MATRIX <= DOWN)) {
    using Stored = typename FormatOf<MATRIX>::Stored;
    using Scale = typename Stored::Scale;
    constexpr int BYTES = ceil_div(k_of(MATRIX), Stored::GROUP) * sizeof(Scale), ROWS = rows_of(MATRIX);
    constexpr int UNIT = lowest_bit(BYTES | param_strides(MATRIX, SCALE_PARAM).alignment), UNITS = BYTES / UNIT;
    constexpr int LANES = UNITS > 32 ? 16 : UNITS > 4 ? 8 : UNITS > 2 ? 4 : UNITS, LOADS = ceil_div(UNITS, LANES);
    constexpr int AT_ONCE = greater(4 / LOADS, 1);
    const int stride = gridDim.x * blockDim.x / LANES, own = threadIdx.x % LANES;
    for (int first = (blockIdx.x * blockDim.x + threadIdx.x) / LANES; first < ROWS; first += AT_ONCE * stride) {
      u32 largest[AT_ONCE] = {};
      typename Stored::Factor global[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        const int row = min(first + i * stride, ROWS - 1);
        global[i] = load_entry<typename Stored::Factor>(params_at<MATRIX, FACTOR_PARAM>(a, expert, row));
#pragma unroll 8
        for (int load = 0; load < LOADS; load++) {
          const char* const unit =
              params_at<MATRIX, SCALE_PARAM>(a, expert, row) + min(load * LANES + own, UNITS - 1) * UNIT;
          largest[i] = max_u16x2(largest[i], largest_scales<Scale, UNIT>(unit));
        }
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        const u32 bits = largest_of_lanes<LANES>(largest[i]) >> 16 - 8 * sizeof(Scale);
        const float scale = to_float(Scale{decltype(Scale::bits)(bits)});
        const float inverse = fmaxf(__uint_as_float(__float_as_uint(scale) & 0x7F800000) / 8, two_to(-126));
        // All-zero NVFP4 rows must not get a gain that float16 lacks.
        const float gain = scale == 0 ? 0 : rcp_approx(inverse);
        if (own == 0 && first + i * stride < ROWS)
          reinterpret_cast<float2*>(a.row_scales)[row_scales_index<MATRIX>(expert, first + i * stride)] = {
              gain, given<typename Stored::Factor> ? inverse * to_float(global[i]) : inverse};
      }
    }
  }
}

// A row of blocks takes an expert, and the last row the shared one. If many experts may be idle, it waits for the
// routing to tell which. Otherwise it runs beside the sort, and only one block waits, for the kernel that follows.
extern "C" __global__ void __launch_bounds__(256) row_gains(const __grid_constant__ Arguments a) {
  const int expert = blockIdx.y;
  const bool sparse = i64(a.tokens) * TOP_K < 4 * greater(EXPERTS, MAPPED_EXPERTS);
  if (sparse) griddepcontrol_wait();
  if (expert == EXPERTS) find_gains<SHARED_GATE>(a, 0), find_gains<SHARED_DOWN>(a, 0);
  else if (!sparse || a.counters->rows[expert]) find_gains<GATE>(a, expert), find_gains<DOWN>(a, expert);
  if (!sparse && blockIdx.x + blockIdx.y == 0) griddepcontrol_wait();
}
