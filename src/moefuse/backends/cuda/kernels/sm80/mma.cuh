// One K step of the main loop. Weights are mma.sync's M dimension, and a warp takes 16 rows of each of its consumer's
// two blocks through all of the tile's tokens. So each weight is dequantized once, and a narrow tile idles no warp.
#include "common/packed.cuh"
#include "sm80/ptx.cuh"

// A warp's weights over 32 of K, as [block][16 of K][register].
using Fragments = u32[2][2][4];

// Multiplies by run `part` of the 32 of K in the tokens' lines, or with a `depth` of 1 by its first 16.
// BLOCKS has a bit for each block that it multiplies.
template <int TOKENS, int BLOCKS = 3>
__forceinline__ void multiply_run(Accumulators& acc, const Fragments& weights, u32 lines, int part, int depth = 2) {
  // An ldmatrix takes 8 tokens over all 32 of K. In a wide tile it takes 16 over half, or too many would be held at
  // once.
  constexpr bool WIDE = TOKENS > 32;
  const int lane = lane_id(), line = lane % 8 + (WIDE ? lane / 16 * 8 : 0), vec = 4 * part + lane / 8 % (WIDE ? 2 : 4);
#pragma unroll
  for (int load = 0; load < TOKENS / 8; load++) {
    const int first_k = WIDE ? load / (TOKENS / 16) : 0, first_eight = WIDE ? load % (TOKENS / 16) * 2 : load;
    u32 x[4];
    ldmatrix(x, lines + swizzled(line, vec + 2 * first_k) + 8 * first_eight * LINE_BYTES);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int block = i % 2, k = WIDE ? first_k : i / 2, eight = first_eight + (WIDE ? i / 2 : 0);
      const u32(&w)[4] = weights[block][k];
      float (&four)[4] = *reinterpret_cast<float (*)[4]>(acc[block] + 4 * eight);
      if (k < depth && BLOCKS >> block & 1)
        mma_sync<Element>(four, w[0], w[1], w[2], w[3], x[i / 2 * 2], x[i / 2 * 2 + 1]);
    }
  }
}

template <bool WEIGHTS_TRANSPOSED> struct DenseStep {
  using L = Layout<Dense>;
  int consumer;

  template <int TOKENS>
  __forceinline__ void multiply(Accumulators& acc, const Stage& stage, int part, int depth) const {
    const int lane = lane_id(), warp = threadIdx.x % 128 / 32;
    Fragments weights;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int block = i % 2, k = part % 2 * 2 + i / 2;
      const u32 box = shared_address(&stage) + L::weights(part / 2, 2 * consumer + block);
      if constexpr (WEIGHTS_TRANSPOSED)
        ldmatrix_trans(weights[block][i / 2],
                       box + 16 * k * LINE_BYTES + swizzled(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2));
      else ldmatrix(weights[block][i / 2], box + swizzled(16 * warp + lane % 16, 2 * k + lane / 16));
    }
    multiply_run<TOKENS>(acc, weights, shared_address(&stage) + L::tokens(part / 2), part % 2, depth);
  }

  template <int TOKENS> __forceinline__ void run(Accumulators& acc, const Stage& stage, int) const {
#pragma unroll
    for (int part = 0; part < 2 * L::LINES; part++) multiply<TOKENS>(acc, stage, part, 2);
  }
};

template <class Format> struct DequantizeStep : PackedReader<Format> {
  using L = Layout<Format>;
  using Packed = typename PackedReader<Format>::Packed;
  using PackedReader<Format>::PackedReader, PackedReader<Format>::load;

  static __forceinline__ void dequantize(const Packed& p, int part, u32 (&weights)[2][4]) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      u32 pairs[4];
      PackedReader<Format>::dequantize(p, part, half, pairs);
#pragma unroll
      for (int i = 0; i < 4; i++) weights[i / 2][i % 2 * 2 + half] = pairs[i];
    }
  }

  template <int TOKENS, int BLOCKS>
  __forceinline__ void multiply_line(Accumulators& acc, const Stage& stage, int step, int line) const {
    const auto of = [&](int block) INLINED_LAMBDA {
      if (!(BLOCKS >> block & 1)) return Packed{};
      return load(stage, step, line, block, this->decode_terms(stage, step, line, block));
    };
    const Packed packed[2] = {of(0), of(1)};
#pragma unroll
    for (int part = 0; part < 2; part++) {
      Fragments weights;
#pragma unroll
      for (int block = 0; block < 2; block++)
        if (BLOCKS >> block & 1) dequantize(packed[block], part, weights[block]);
      multiply_run<TOKENS, BLOCKS>(acc, weights, shared_address(&stage) + L::tokens(line), part);
    }
  }

  template <int TOKENS> __forceinline__ void run(Accumulators& acc, const Stage& stage, int step) const {
    // Where a warp has only 128 registers, a wide tile would spill if it were unrolled, or held two blocks of GGUF's.
    constexpr bool TIGHT = TILE_TOKENS > 32 && __CUDA_ARCH__ < 900, IN_TURN = TIGHT && Format::GGUF;
#pragma unroll(IN_TURN || (TIGHT && TOKENS > 32) ? 1 : L::LINES)
    for (int line = 0; line < L::LINES; line++) multiply_line<TOKENS, IN_TURN ? 1 : 3>(acc, stage, step, line);
#pragma unroll 1
    for (int line = 0; IN_TURN && line < L::LINES; line++) multiply_line<TOKENS, 2>(acc, stage, step, line);
  }
};
