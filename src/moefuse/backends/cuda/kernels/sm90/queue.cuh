// What the two persistent kernels share. Each has its own `Pipeline`, with a queue of tiles and a ring of stages.
#include "sm90/ptx.cuh"

// Calls `work(tile, cursor)` for each tile that the block is given.
template <class Pipeline, class Work> __forceinline__ void for_each_tile(Pipeline& pipeline, Work work) {
  for (Cursor<sizeof(pipeline.posted) / sizeof(Mbarrier)> entry;; entry.advance()) {
    pipeline.posted[entry.index].wait(entry.parity);
    const auto tile = pipeline.tiles[entry.index];
    if (!tile.exists()) return;
    work(tile, entry);
  }
}

// wgmma sees rows from cp.async only after a proxy fence. One thread issues it, since the consumers have no time for
// it.
template <class Pipeline, int STAGES> void fence_gathered_stage(Pipeline& pipeline, const Cursor<STAGES>& stage) {
  pipeline.gathered[stage.index].wait(stage.parity);
  fence_proxy_async();
  pipeline.full[stage.index].arrive();
}
