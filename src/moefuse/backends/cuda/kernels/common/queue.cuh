// What the persistent kernels share. Each has its own `Pipeline`, with a queue of tiles and a ring of stages.
#include "common/mbarrier.cuh"

// Calls `work(tile, cursor)` for each tile that the block is given.
template <class Pipeline, class Work> __forceinline__ void for_each_tile(Pipeline& pipeline, Work work) {
  for (Cursor<sizeof(pipeline.posted) / sizeof(Mbarrier)> entry;; entry.advance()) {
    pipeline.posted[entry.index].wait(entry.parity);
    const auto tile = pipeline.tiles[entry.index];
    if (!tile.exists()) return;
    work(tile, entry);
  }
}
