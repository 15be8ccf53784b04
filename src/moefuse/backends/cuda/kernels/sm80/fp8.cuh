// FP8 MMA (W8A8) on mma.sync, which sm_89 adds: its K step, and the epilogue that quantizes h.
#include "common/epilogue.cuh"

// Computes acc[16 x 8] += a[16 x 32] * b[32 x 8].
inline void mma_sync_e4m3(float (&acc)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// A K step is one group of both operands' scales. Each half of it is added up apart, and then scaled and promoted.
template <class Format> struct Fp8Step {
  using L = Layout<Format>;
  int consumer;

  template <int TOKENS> __forceinline__ void run(Accumulators& acc, const Stage& stage, int) const {
    const int lane = lane_id();
    const u32 own_weights = L::weights(0, 2 * consumer) + swizzled(threadIdx.x % 128 / 32 * 16 + lane % 16, lane / 16),
              own_tokens = L::tokens(0) + swizzled(lane % 8, lane / 8);
    const float2 of_blocks =
        Format::BLOCKS ? load_entry<float2>(stage.bytes + L::BLOCK_SCALES, consumer) : float2{1, 1};
#pragma unroll 1  // Unrolled, it would spill.
    for (u32 byte = 0; byte < LINE_BYTES; byte += 64) {
      u32 weights[2][2][4];
#pragma unroll
      for (int i = 0; i < 4; i++)
        ldmatrix(weights[i / 2][i % 2],
                 shared_address(&stage) + (own_weights ^ byte ^ i % 2 * 32) + i / 2 * L::BOX_BYTES);
#pragma unroll
      for (int eight = 0; eight < TOKENS / 8; eight++) {
        const float2 of_tokens = load_entry<float2>(stage.bytes + L::TOKEN_SCALES, 4 * eight + lane % 4);
        u32 x[4];
        ldmatrix(x, shared_address(&stage) + (own_tokens ^ byte) + 8 * eight * LINE_BYTES);
#pragma unroll
        for (int block = 0; block < 2; block++) {
          float partial[4] = {}, *const sums = acc[block] + 4 * eight;
          mma_sync_e4m3(partial, weights[block][0], x[0], x[1]);
          mma_sync_e4m3(partial, weights[block][1], x[2], x[3]);
#pragma unroll
          for (int i = 0; i < 4; i++)
            sums[i] =
                fmaf(partial[i], (block ? of_blocks.y : of_blocks.x) * (i % 2 ? of_tokens.y : of_tokens.x), sums[i]);
        }
      }
    }
  }
};

// Applies the activation and quantizes it to FP8 in groups of 128. A token's group is spread over the warps of one
// consumer, or if gated of both, so they pass their maxima through the staging buffers.
template <class Format>
__forceinline__ void store_requantized(const Arguments& a, const Tables& tables, const Tile& tile, const int* slots,
                                       Accumulators& acc, const RowTerms<Format> (&terms)[4], Pipeline& pipeline,
                                       int consumer) {
  constexpr int BLOCKS = GATED ? 1 : 2, SHARING = GATED ? 8 : 4;
  static_assert(sizeof(float[4][TILE_TOKENS]) <= sizeof(pipeline.outputs[0]));
  const int lane = lane_id(), warp = threadIdx.x % 128 / 32, outputs = tile.outputs();
  const auto token_of = [&](int i) { return i / 2 * 8 + lane % 4 * 2 + i % 2; };
  const auto output_of = [&](int block, int half) { return tile.first_output(consumer) + own_line(0, block, half); };
  const auto maxima_of = [&](int consumer, int warp) {
    return reinterpret_cast<float*>(pipeline.outputs[consumer]) + warp * TILE_TOKENS;
  };
  const auto meet = [&] { bar_sync(GATED ? JOINT_BARRIER : CONSUMER_BARRIER + consumer, 32 * SHARING); };

  meet();  // The last tile's results have left the buffers.
#pragma unroll
  for (int i = 0; i < TILE_TOKENS / 4; i++) {
    const bool weighs = WEIGHT_ON_INPUT && !tile.shared() && token_of(i) < tile.rows;
    const float weight = weighs ? tables.weights[slots[token_of(i)]] : 1;
    float largest = 0;
#pragma unroll
    for (int j = 0; j < 2 * BLOCKS; j++) {
      const int half = j % 2, index = i / 2 * 4 + 2 * half + i % 2;
      const auto preact = [&](int block) {
        const RowTerms<Format>& own = terms[2 * block + half];
        return acc[block][index] * own.factor() * weight + own.template bias<false>(tile);
      };
      acc[j / 2][index] = GATED ? activate(preact(0), preact(1)) : activate(preact(j / 2));
      if (output_of(j / 2, half) < outputs) largest = fmaxf(largest, fabsf(acc[j / 2][index]));
    }
    for (int bit = 4; bit < 32; bit *= 2) largest = fmaxf(largest, __shfl_xor_sync(WHOLE_WARP, largest, bit));
    if (lane < 4) maxima_of(consumer, warp)[token_of(i)] = largest;
  }
  meet();

#pragma unroll
  for (int i = 0; i < TILE_TOKENS / 4; i++) {
    if (token_of(i) >= tile.rows) break;
    float largest = 0;
#pragma unroll
    for (int other = 0; other < SHARING; other++)
      largest = fmaxf(largest, maxima_of(GATED ? other / 4 : consumer, other % 4)[token_of(i)]);
    const Fp8Group group(largest);
    char* const row = reinterpret_cast<char*>(tile.shared() ? a.shared_h : a.h) +
                      u64(tile.first_row + token_of(i)) * input_row_bytes<Format>(outputs);
    const auto h = [&](int j) { return acc[j / 2 % BLOCKS][i / 2 * 4 + j % 2 * 2 + i % 2]; };
    const u32 codes = group.round<false>(h(0), h(1), h(2), h(3));
#pragma unroll
    for (int j = 0; j < 2 * BLOCKS; j++)
      if (output_of(j / 2, j % 2) < outputs) __stcg(row + output_of(j / 2, j % 2), char(codes >> 8 * j));
    if (output_of(0, 0) % INPUT_GROUP == 0) group.store_scale(row, outputs, output_of(0, 0));
  }
  meet();
}
