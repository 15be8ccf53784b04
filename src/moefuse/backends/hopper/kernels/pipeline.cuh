// The shared memory of the experts kernel: a ring of tiles to compute, and a ring of their operands.
#pragma once
#include "plan.cuh"

inline int block_rank() { return CLUSTER > 1 ? cluster_rank() : 0; }

// One unit of work, for all warps of a block.
struct Tile {
  int rows;  // 0 once there is no more work
  int first_row, first_weight, expert, group;
  int awaited;  // a down tile may read its rows once this many up tiles of its group are done
  bool down, reads_weights_once;
  bool twinned;  // the cluster's other block has the same weights, and each loads half for both

  bool shared() const { return SHARED && expert < 0; }
  int depth() const { return !down ? HIDDEN : shared() ? SHARED_WIDTH : WIDTH; }
  int outputs() const { return down ? HIDDEN : shared() ? SHARED_WIDTH : WIDTH; }
  int steps() const { return ceil_div(depth(), SLICES * LINE); }
  Matrix matrix() const { return shared() ? (down ? SHARED_DOWN : SHARED_GATE) : (down ? DOWN : GATE); }
  bool transposed() const { return TRANSPOSED >> matrix() & 1; }
  bool gated() const { return GATED && !down; }
  // Gate and up rows alternate in the tile, because no tensor map can part them: they are neighbours in memory.
  bool alternating() const { return gated() && !shared() && INTERLEAVED && (TRANSPOSED >> GATE & 1); }
  bool paired() const { return gated() && !alternating(); }

  // A consumer multiplies two blocks of 64 weight rows: gate and up rows of the same outputs, or 128 rows in a run.
  int first_output(int consumer) const { return (first_weight + 128 * consumer) / (gated() ? 2 : 1); }
  bool employs(int consumer) const { return CONSUMERS * CLUSTER == 1 || first_output(consumer) < outputs(); }
};

constexpr int BLOCK_BYTES = 64 * LINE_BYTES;
constexpr int ROUND_TOKENS = 16;  // that a consumer stores at a time
constexpr int QUEUE = 4;
constexpr int HANDOVERS = CLUSTER > 1 ? STAGES + 2 : 1;  // how many tickets a cluster's first block can be ahead
constexpr bool WHOLE_STEPS = (HIDDEN | WIDTH | SHARED_WIDTH) % (SLICES * LINE) == 0;

enum NamedBarrier { GATHER_BARRIER = 1, SUM_BARRIER, CONSUMER_BARRIER };

// A stage holds SLICES runs of 64 along the reduction.
struct alignas(1024) Stage {
  char weights[SLICES][CONSUMERS][2][BLOCK_BYTES];
  char tokens[SLICES][TILE_TOKENS * LINE_BYTES];
};

struct Pipeline {
  Stage stages[STAGES];
  char outputs[CONSUMERS][2][2][ROUND_TOKENS * LINE_BYTES];  // [consumer][round % 2][block]
  Barrier loaded[STAGES], consumed[STAGES];

  Tile tiles[QUEUE];
  int slots[QUEUE][TILE_TOKENS];
  Barrier posted[QUEUE], stored[QUEUE], retired[QUEUE];
  Barrier hungry;  // the loads of the newest tile are nearly all issued
  Barrier handed[HANDOVERS];
  int tickets[HANDOVERS];

  LocalPlan plan;

  void init() {
    for (int i = 0; i < STAGES; i++) loaded[i].init(1 + 128), consumed[i].init(4 * CONSUMERS * CLUSTER);
    for (int i = 0; i < QUEUE; i++) posted[i].init(1), stored[i].init(4 * CONSUMERS), retired[i].init(1);
    for (Barrier& barrier : handed) barrier.init(1);
    hungry.init(1);
  }
};

template <int SIZE> struct Cursor {
  int index = 0;
  u32 parity = 0;

  void advance() {
    if (++index == SIZE) index = 0, parity ^= 1;
  }
};

// Calls `work(tile, cursor)` for each tile that the block is given.
template <class Work> void for_each_tile(Pipeline& pipeline, Work work) {
  for (Cursor<QUEUE> entry;; entry.advance()) {
    pipeline.posted[entry.index].wait(entry.parity);
    const Tile tile = pipeline.tiles[entry.index];
    if (tile.rows == 0) return;
    work(tile, entry);
  }
}
