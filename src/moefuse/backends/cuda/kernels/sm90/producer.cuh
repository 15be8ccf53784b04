// The producer of weights, by TMA.
#include "common/gather.cuh"
#include "sm90/transposed.cuh"

struct Matrices {
  TensorMap maps[MATRICES];
};

template <class Format>
void load_tile_weights(const Matrices& matrices, Pipeline& pipeline, const Tile& tile, Cursor<STAGES>& stage) {
  using L = Layout<Format>;
  const int steps = tile.steps<Format>(), expert = max(tile.expert, 0);
  const int consumers = tile.is_active(CONSUMERS - 1) ? CONSUMERS : tile.is_active(0);
  const bool paired = tile.paired(), transposed = tile.transposed(), multicast = CLUSTER > 1 && tile.multicast;
  const TensorMap* maps = &matrices.maps[tile.matrix()];
  // DRAM is a little faster when 256 bytes of a row are requested at about the same time.
  const bool in_twos =
      Format::BITS < 16 && (Format::FP8_INPUT || PACKED_BYTES == LINE_BYTES) && STAGES >= 4 && tile.reads_weights_once;
  const u64 policy = createpolicy(tile.reads_weights_once);
#pragma unroll 1
  for (int step = 0; step < steps; step++, stage.advance()) {
    Mbarrier& full = pipeline.full[stage.index];
    pipeline.empty[stage.index].wait(stage.parity ^ 1);
    if (in_twos && step % 2 == 0 && step + 1 < steps) {
      const Cursor<STAGES> after = stage.next();
      pipeline.empty[after.index].wait(after.parity ^ 1);
    }
    if constexpr (Format::TRANSPOSES) {
      load_transposed_step<Format>(*maps, tile, consumers, shared_address(&pipeline.stages[stage.index]), step, full,
                                   policy);
    } else {
      full.arrive_expect_tx(consumers * 128 * L::ROW_BYTES);
#pragma unroll
      for (int block = 0; block < 2 * CONSUMERS; block++) {
        if (block >= 2 * consumers) break;
        if (multicast && block % 2 != block_rank()) continue;
        const int row = paired ? tile.first_output(block / 2) : tile.first_weight + 64 * block;
#pragma unroll
        for (int box = 0; box < L::BOXES; box++) {
          const int k = (step * L::BOXES + box) * L::BOX_WIDTH / 2;
          tma_load(shared_address(&pipeline.stages[stage.index]) + L::weights(box, block), maps[paired ? block % 2 : 0],
                   transposed ? int3{row, k, expert} : int3{k, row, expert}, full, policy, multicast);
        }
      }
    }
    if (step == max(steps - LEAD_STEPS, 0)) pipeline.wants_tile.arrive();
  }
}

// One thread loads all weights, by TMA.
inline void load_weights(const Matrices& matrices, Pipeline& pipeline) {
  Cursor<STAGES> stage;
  for_each_tile(pipeline, [&](const Tile& tile, Cursor<QUEUE>) {
    if (tile.shrinks()) return pass_tile<LoraShrink>(pipeline, tile, stage, true);
    with_format(tile.matrix(), [&](auto format) {
      using Format = typename decltype(format)::Type;
      if constexpr (Format::GGUF) pass_tile<Format>(pipeline, tile, stage, true);
      else load_tile_weights<Format>(matrices, pipeline, tile, stage);
    });
    pass_stages(pipeline, stage, tile.expands());
  });
}

inline void fence_gathered_rows(Pipeline& pipeline) {
  Cursor<STAGES> stage;
  for_each_tile(pipeline, [&](const Tile& tile, auto) {
    for (int step = 0, end = tile.stages(); step < end; step++, stage.advance()) fence_gathered_stage(pipeline, stage);
  });
}
