// The shared memory of the experts kernel: a ring of tiles to compute, and a ring of their operands.
#pragma once
#include "plan.cuh"

inline int block_rank() { return CLUSTER > 1 ? cluster_rank() : 0; }

// Gate and up rows alternate in a tile where no tensor map can part them: they are neighbours in memory.
constexpr bool ALTERNATING = INTERLEAVED && (TRANSPOSED >> GATE & 1);

// One unit of work, for all warps of a block.
struct Tile {
  int rows;  // 0 once there is no more work
  int first_row, first_weight, expert, group;
  int awaited;  // a down tile may read its rows once this many up tiles of its group are done
  bool down, reads_weights_once;
  bool twinned;  // the cluster's other block has the same weights, and each loads half for both
  bool is_narrow;
  short narrow_tiles;  // of its group and GEMM

  bool shared() const { return SHARED && expert < 0; }
  bool narrow() const { return ADAPTED && is_narrow; }          // its weights are an adapter's `a`
  bool adapted() const { return ADAPTED && narrow_tiles > 0; }  // its last step is an adapter's `b`
  int depth() const { return !down ? HIDDEN : shared() ? SHARED_WIDTH : WIDTH; }
  int outputs() const { return down ? HIDDEN : shared() ? SHARED_WIDTH : WIDTH; }
  template <class Format> int steps() const { return ceil_div(depth(), Layout<Format>::DEPTH); }
  Matrix matrix() const { return shared() ? (down ? SHARED_DOWN : SHARED_GATE) : (down ? DOWN : GATE); }
  bool transposed() const { return TRANSPOSED >> matrix() & 1; }
  bool gated() const { return GATED && !down; }
  bool alternating() const { return gated() && !shared() && ALTERNATING; }
  bool paired() const { return gated() && !alternating(); }

  // A consumer multiplies two blocks of 64 weight rows: gate and up rows of the same outputs, or 128 rows in a run.
  int first_output(int consumer) const { return (first_weight + 128 * consumer) >> gated(); }
  // Two consumers share a group of FP8 results, so that both work or neither does.
  bool employs(int consumer) const {
    const bool jointly = gated() && (shared() ? FormatOf<SHARED_DOWN>::FP8_INPUT : FormatOf<DOWN>::FP8_INPUT);
    return CONSUMERS * CLUSTER == 1 || first_output(jointly ? 0 : consumer) < outputs();
  }

  // The tensor's row for a `line` of the tile's TILE_WEIGHTS. One that does not exist gets some other.
  template <Matrix MATRIX> int stored_row(int line) const {
    constexpr bool PAIRED = GATED && MATRIX % 3 == 0 && !(MATRIX == GATE && ALTERNATING);
    const int row =
        PAIRED ? gated_row(MATRIX, first_weight / 2 + line / 128 * 64 + line % 64, line / 64 % 2) : first_weight + line;
    return min(row, rows_of(MATRIX) - 1);
  }
  template <class Format, Side SIDE> const char* side_at(const Weights& weights, int line) const {
    if constexpr (matrices_in<Format>() == 0) return nullptr;
    else
      return with_matrix<matrices_in<Format>()>(matrix(), [&](auto chosen) {
        return weights.side_at<chosen.VALUE, SIDE>(max(expert, 0), stored_row<chosen.VALUE>(line));
      });
  }
};

// `with_matrix`, for a tile that is narrow or adapted.
template <class Work> __forceinline__ void with_adapter(Matrix matrix, Work work) {
  if constexpr (ADAPTED) with_matrix<ADAPTED_MATRICES>(matrix, work);
}

inline int stages_taken(const Tile& tile) {
  if (tile.narrow()) return tile.steps<Narrow>();
  return tile.adapted() +
         with_format(tile.matrix(), [&](auto format) { return tile.steps<typename decltype(format)::Type>(); });
}

// What the consumers' threads tell each other after an FP8 tile.
struct Fp8Scratch {
  float2 terms[2][FP8_PRODUCTS ? 128 : 1];  // each weight row's factor and bias
  float most[2][FP8_PRODUCTS ? 128 : 1];    // each token's largest result
};

constexpr int ROUND_TOKENS = 16;  // that a consumer stores at a time
constexpr int QUEUE = 4;

enum NamedBarrier { GATHER_BARRIER = 1, SUM_BARRIER, JOINT_BARRIER, CONSUMER_BARRIER };

template <int STAGES, int OUTPUT_BUFFERS> struct PipelineOf {
  // How many tickets a cluster's first block can be ahead.
  static constexpr int HANDOVERS = CLUSTER > 1 ? STAGES + 2 : 1;

  Stage stages[STAGES];
  char outputs[CONSUMERS][OUTPUT_BUFFERS][2][ROUND_TOKENS * LINE_BYTES];  // [consumer][round][block]
  Fp8Scratch fp8;
  Barrier gathered[STAGES], loaded[STAGES], consumed[STAGES];

  Tile tiles[QUEUE];
  int slots[QUEUE][TILE_TOKENS];
  Barrier posted[QUEUE], stored[QUEUE], retired[QUEUE];
  Barrier hungry;  // the loads of the newest tile are nearly all issued
  Barrier handed[HANDOVERS];
  int tickets[HANDOVERS];

  LocalPlan plan;

  void init() {
    for (int i = 0; i < STAGES; i++)
      gathered[i].init(128), loaded[i].init(2), consumed[i].init(4 * CONSUMERS * CLUSTER);
    for (int i = 0; i < QUEUE; i++) posted[i].init(1), stored[i].init(4 * CONSUMERS), retired[i].init(1);
    for (Barrier& barrier : handed) barrier.init(1);
    hungry.init(1);
  }
};

template <int OUTPUT_BUFFERS, int STAGES = MOST_STAGES> constexpr int stages_beside() {
  if constexpr (STAGES == 1 || sizeof(PipelineOf<STAGES, OUTPUT_BUFFERS>) <= PIPELINE_BYTES) return STAGES;
  else return stages_beside<OUTPUT_BUFFERS, STAGES - 1>();
}
// A second buffer spares a barrier in each round, which is worth less than one of the first four stages.
constexpr int OUTPUT_BUFFERS = !FP8_PRODUCTS && stages_beside<2>() < lesser(stages_beside<1>(), 4) ? 1 : 2,
              STAGES = stages_beside<OUTPUT_BUFFERS>();
using Pipeline = PipelineOf<STAGES, OUTPUT_BUFFERS>;

// A consumer warp has read a stage.
inline void release(Pipeline& pipeline, int stage) {
  __syncwarp();
  if (lane_id() >= CLUSTER) return;
  if constexpr (CLUSTER > 1) pipeline.consumed[stage].arrive_in_block(lane_id());
  else pipeline.consumed[stage].arrive();
}

// Calls `work(tile, cursor)` for each tile that the block is given.
template <class Work> __forceinline__ void for_each_tile(Pipeline& pipeline, Work work) {
  for (Cursor<QUEUE> entry;; entry.advance()) {
    pipeline.posted[entry.index].wait(entry.parity);
    const Tile tile = pipeline.tiles[entry.index];
    if (tile.rows == 0) return;
    work(tile, entry);
  }
}
