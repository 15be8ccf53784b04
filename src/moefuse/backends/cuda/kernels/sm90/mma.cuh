// The K steps of the main loop, for dense and for dequantized weights. None leaves a wgmma in flight.
#include "common/packed.cuh"
#include "sm90/ptx.cuh"

// wgmma reads 16-bit weights straight from shared memory.
template <bool WEIGHTS_TRANSPOSED> struct DenseStep {
  using L = Layout<Dense>;
  int consumer;

  template <int TOKENS> __forceinline__ void run(Accumulators& acc, const Stage& stage, int step) const {
    constexpr int WEIGHT_STRIDE = (WEIGHTS_TRANSPOSED ? 16 * LINE_BYTES : 32) / 16;  // A descriptor's step for 16 of K.
    wgmma_fence();
#pragma unroll
    for (int line = 0; line < L::LINES; line++) {
      const u64 weights = smem_descriptor(shared_address(&stage) + L::weights(line, 2 * consumer));
      const u64 tokens = smem_descriptor(shared_address(&stage) + L::tokens(line));
#pragma unroll
      for (int k = 0; k < 4; k++)
#pragma unroll
        for (int block = 0; block < 2; block++)
          Wgmma<TOKENS>::template run<WEIGHTS_TRANSPOSED>(
              acc[block], weights + block * L::BOX_BYTES / 16 + k * WEIGHT_STRIDE, tokens + 2 * k, step + line + k > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();  // The other consumer fills the gap, and the stage is empty a step sooner.
  }
};

// Quantized weights are dequantized in registers while the previous wgmma runs.
template <class Format> struct DequantizeLoop : PackedReader<Format> {
  using L = Layout<Format>;
  using Packed = typename PackedReader<Format>::Packed;
  using PackedReader<Format>::PackedReader, PackedReader<Format>::load;

  // This many runs of 32 of K are dequantized together: two where there are registers to spare.
  static constexpr int PARTS = FEW_TOKENS || TILE_TOKENS > 32 ? 1 : 2;

  template <int TOKENS> static __forceinline__ void multiply(float* acc, const Packed& p, u64 tokens, bool adds) {
#pragma unroll
    for (int first = 0; first < 2; first += PARTS) {
      u32 pairs[PARTS][2][4];
#pragma unroll
      for (int i = 0; i < 2 * PARTS; i++)
        PackedReader<Format>::dequantize(p, first + i / 2, i % 2, pairs[i / 2][i % 2]);
      for (int i = 0; i < 2 * PARTS; i++) fence_operand(pairs[i / 2][i % 2]);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < 2 * PARTS; k++) {
        const u32 *low = pairs[k / 2][0] + k % 2 * 2, *high = pairs[k / 2][1] + k % 2 * 2;
        WgmmaFromRegisters<TOKENS>::run(acc, {low[0], high[0], low[1], high[1]}, tokens + 4 * first + 2 * k,
                                        adds || first + k > 0);
      }
      wgmma_commit();
      wgmma_wait<1>();  // This frees the previous wgmma's operand registers.
    }
  }

  // Returns a bit for each number of lines that a matrix's last K step has, where that step is not whole.
  static constexpr u32 short_ends(int matrices = matrices_in<Format>()) {
    if (matrices == 0) return 0;
    return 1 << ceil_div(k_of(first_of(matrices)) % L::BLOCK_K, LINE) & ~1 | short_ends(matrices & matrices - 1);
  }
  // Steps of 8-bit weights are half as long, and with a branch in them ptxas may spill or serialize wgmma.
  static constexpr u32 SHORT_ENDS = Format::BITS == 4 || Format::GGUF ? short_ends() : 0;

  // A step's first weights are read while the last wgmma of the step before drains. The loop has its only exit at its
  // end, or ptxas would serialize wgmma.
  template <int TOKENS>
  __forceinline__ void run(Accumulators& acc, int size_k, Pipeline& pipeline, Cursor<STAGES>& cursor) const {
    constexpr int FRAGMENTS = 2 * L::LINES;
    typename PackedReader<Format>::Terms terms[FRAGMENTS];  // Decoded together, they share most of their work.
    Packed next;
    const auto begin = [&](const Stage& stage, int step) INLINED_LAMBDA {
#pragma unroll
      for (int i = 0; i < FRAGMENTS; i++) terms[i] = this->decode_terms(stage, step, i / 2, i % 2);
      next = load(stage, step, 0, 0, terms[0]);
    };
    pipeline.full[cursor.index].wait(cursor.parity);
    begin(pipeline.stages[cursor.index], 0);
#pragma unroll 1
    for (int step = 0;; step++) {
      const int current = cursor.index, left = size_k - step * L::BLOCK_K;
      const Stage& stage = pipeline.stages[current];
      const bool last = left <= L::BLOCK_K;
      bool ready = false;
      cursor.advance();
#pragma unroll
      for (int i = 0; i < FRAGMENTS; i++) {
        const int line = i / 2;
        if (i % 2 == 0 && SHORT_ENDS >> line & 1 && left <= line * LINE) break;
        const Packed packed = next;
        if (i + 1 < FRAGMENTS) next = load(stage, step, (i + 1) / 2, (i + 1) % 2, terms[i + 1]);
        else ready = pipeline.full[cursor.index].test_wait(cursor.parity);
        multiply<TOKENS>(acc[i % 2], packed, smem_descriptor(shared_address(&stage)) + L::tokens(line) / 16,
                         step + line > 0);
      }
      if (!last && !ready) pipeline.full[cursor.index].wait(cursor.parity);
      begin(pipeline.stages[last ? current : cursor.index], step + 1);  // It reads no stage that is being filled.
      wgmma_wait<0>();
      release(pipeline, current);
      if (last) break;
    }
  }
};

// The last K step of a tile that expands a LoRA.
__forceinline__ void lora_expand(const Tile& tile, Accumulators& acc, Pipeline& pipeline, Cursor<STAGES>& stage,
                                 int consumer) {
  if (!warp_uniform(tile.expands())) return;
  const int steps = warp_uniform(rank_of(tile.matrix()) / 16);
  const u32 start = shared_address(&pipeline.stages[stage.index]);
  const u64 weights = smem_descriptor(start + Layout<Dense>::weights(0, 2 * consumer)),
            tokens = smem_descriptor(start + Layout<Dense>::tokens(0));
  fence_operand(acc[0]), fence_operand(acc[1]);
  pipeline.full[stage.index].wait(stage.parity);
#pragma unroll 1
  for (int k = 0; k < steps; k++) {
    wgmma_fence();
#pragma unroll
    for (int block = 0; block < 2; block++)
      Wgmma<TILE_TOKENS>::run(acc[block], weights + block * Layout<Dense>::BOX_BYTES / 16 + 2 * k, tokens + 2 * k,
                              true);
    wgmma_commit();
    wgmma_wait<0>();
  }
  fence_operand(acc[0]), fence_operand(acc[1]);
  release(pipeline, stage.index);
  stage.advance();
}
