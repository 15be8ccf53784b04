// The main loop of W4A8. w4a8_inputs.cuh makes its activations, and the gains of its weight rows.
#include "common/consumer.cuh"
#include "sm90/ptx.cuh"
#include "sm90/w4a8_tables.cuh"

// Makes the operands of two wgmma at a time: 64 of K for one block.
template <class Format> struct FoldedOperands {
  using Reader = FoldedReader<Format>;
  typename Reader::Run runs[2];
  typename Reader::Table tables[2];
  u32 words[2][4];

  void load(const Reader& reader, const Stage& stage, int step, int block) {
    runs[0] = reader.load(stage, step, 2 * block), runs[1] = reader.load(stage, step, 2 * block + 1);
  }
  void convert(const Reader& reader, int block, int part) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      if (part == 0 || Reader::NVFP4)
        tables[half] = Reader::table_of(runs[half].source, reader.gains[2 * block + half], part);
      const uint4 all = runs[half].codes;
      const u32 own[2] = {part ? all.z : all.x, part ? all.w : all.y};
#pragma unroll
      for (int i = 0; i < 4; i++) words[i / 2][i % 2 * 2 + half] = tables[half].look_up(own[i % 2], i / 2);
    }
    fence_operand(words[0]), fence_operand(words[1]);
  }
};

// Each pair of wgmma runs while the next one's operands are made, even if those are in the next stage.
template <class Format, int STRIDE>
__forceinline__ void multiply_folded(const Arguments& a, const Tile& tile, Accumulators& acc, Pipeline& pipeline,
                                     Cursor<STAGES>& stage, int consumer) {
  const int rows = warp_uniform(tile.rows), steps = warp_uniform(tile.steps<Format>());
  pipeline.full[stage.index].wait(stage.parity);
  const FoldedReader<Format> reader(a, tile, pipeline, pipeline.stages[stage.index], consumer);
  FoldedOperands<Format> operands;
  reader.pool_tables(pipeline.stages[stage.index], 0);
  operands.load(reader, pipeline.stages[stage.index], 0, 0);
  operands.convert(reader, 0, 0);
  with_tokens<STRIDE>(rows, [&](auto count) INLINED_LAMBDA {
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
      const int current = stage.index;
      const u64 tokens = smem_descriptor(shared_address(&pipeline.stages[current]) + Layout<Format>::tokens(0));
      if (step + 1 < steps) stage.advance();  // The last stage stays, for its scales.
      bool ready;
#pragma unroll
      for (int i = 0; i < 4; i++) {
        // Issuing a pair takes as long as these loads do.
        if (i == 1) operands.load(reader, pipeline.stages[current], step, 1);
        if (i == 1) ready = pipeline.full[stage.index].test_wait(stage.parity);
        if (i == 2 && !ready) pipeline.full[stage.index].wait(stage.parity);
        if (i == 3) operands.load(reader, pipeline.stages[stage.index], step + 1, 0);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < 2; k++) {
          const u32(&w)[4] = operands.words[k];
          WgmmaFp8FromRegisters<decltype(count)::VALUE>::run(acc[i / 2], {w[0], w[1], w[2], w[3]},
                                                             tokens + 4 * (i % 2) + 2 * k, true);
        }
        wgmma_commit();
        if (i == 2) reader.pool_tables(pipeline.stages[stage.index], step + 1);
        if (i > 0) wgmma_wait<1>();  // This frees the previous pair's operand registers.
        operands.convert(reader, (i + 1) / 2 % 2, (i + 1) % 2);
      }
      // The stage has come by now. But without a branch here, ptxas would wait for wgmma before it converts.
      if (!ready) pipeline.full[stage.index].wait(stage.parity);
      wgmma_wait<0>();
      release(pipeline, current, step + 1 < steps);
    }
  });
  fence_operand(acc[0]), fence_operand(acc[1]);

  const Stage& last = pipeline.stages[stage.index];
  float factors[2][2];
#pragma unroll
  for (int i = 0; i < 4; i++) factors[i / 2][i % 2] = reader.row_scales(last, i).y;
#pragma unroll
  for (int eight = 0; eight < TILE_TOKENS / 8; eight++) {
    if (eight % 4 == 0 && 8 * eight >= rows) break;
    const float2 scales = load_entry<float2>(last.bytes + Layout<Format>::TOKEN_SCALES, 4 * eight + lane_id() % 4);
#pragma unroll
    for (int i = 0; i < 8; i++)
      acc[i / 4][4 * eight + i % 4] *= factors[i / 4][i / 2 % 2] * (i % 2 ? scales.y : scales.x);
  }
  release(pipeline, stage.index);
  stage.advance();
}
