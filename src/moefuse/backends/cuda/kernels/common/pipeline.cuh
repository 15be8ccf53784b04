// The shared memory of the `experts` kernel: a queue of tiles to compute, and a ring of stages with their operands.
#include "common/queue.cuh"
#include "common/stage.cuh"

inline int block_rank() { return CLUSTER > 1 ? cluster_rank() : 0; }

// Gate and up rows alternate in a tile where no tensor map can separate them, since they are neighbours in memory.
constexpr bool ALTERNATING = INTERLEAVED && (TRANSPOSED >> GATE & 1);

// One block's part of a work item, which all of its warps read.
struct Tile {
  int rows;
  int first_row, first_weight, expert, group;
  int awaited;  // A down tile may read its rows once this many up tiles of its group are done.
  bool down, reads_weights_once;
  bool multicast;  // The cluster's other block has the same weights, and each loads half for both.
  bool is_shrink;
  short shrink_tiles;  // The number of them in its group and GEMM.

  bool exists() const { return rows != 0; }
  bool shared() const { return SHARED && expert < 0; }
  bool shrinks() const { return HAS_LORA && is_shrink; }         // Its weights are a LoRA's `a`.
  bool expands() const { return HAS_LORA && shrink_tiles > 0; }  // Its last K step is a LoRA's `b`.
  int size_k() const { return !down ? HIDDEN : shared() ? SHARED_WIDTH : WIDTH; }
  int outputs() const { return down ? HIDDEN : shared() ? SHARED_WIDTH : WIDTH; }
  template <class Format> int steps() const { return ceil_div(size_k(), Layout<Format>::BLOCK_K); }
  Matrix matrix() const { return shared() ? (down ? SHARED_DOWN : SHARED_GATE) : (down ? DOWN : GATE); }
  bool transposed() const { return TRANSPOSED >> matrix() & 1; }
  bool gated() const { return GATED && !down; }
  bool alternating() const { return gated() && !shared() && ALTERNATING; }
  bool paired() const { return gated() && !alternating(); }

  // A consumer multiplies two blocks of 64 weight rows: gate and up rows of the same outputs, or 128 consecutive rows.
  int first_output(int consumer) const { return (first_weight + 128 * consumer) >> gated(); }
  // Two consumers share a quantization group of FP8 results, so either both work or neither does.
  bool is_active(int consumer) const {
    const bool jointly = gated() && (shared() ? FormatOf<SHARED_DOWN>::FP8_INPUT : FormatOf<DOWN>::FP8_INPUT);
    return CONSUMERS * CLUSTER == 1 || first_output(jointly ? 0 : consumer) < outputs();
  }

  // Returns the tensor's row for one of the tile's TILE_WEIGHTS lines, clamped to the last row.
  template <Matrix MATRIX> int stored_row(int line) const {
    constexpr bool PAIRED = GATED && MATRIX % 3 == 0 && !(MATRIX == GATE && ALTERNATING);
    const int row =
        PAIRED ? gated_row(MATRIX, first_weight / 2 + line / 128 * 64 + line % 64, line / 64 % 2) : first_weight + line;
    return min(row, rows_of(MATRIX) - 1);
  }
  template <class Format, Param PARAM> const char* params_at(const Arguments& a, int line) const {
    if constexpr (matrices_in<Format>() == 0) return nullptr;
    else
      return with_matrix<matrices_in<Format>()>(matrix(), [&](auto chosen) {
        return ::params_at<chosen.VALUE, PARAM>(a, max(expert, 0), stored_row<chosen.VALUE>(line));
      });
  }
  // These two give where a consumer's block starts, as a row of the gate, up or down matrix, and that row's address.
  int first_row_of(int consumer, int block) const {
    return paired() ? first_output(consumer) : first_weight + 128 * consumer + 64 * block;
  }
  template <Matrix MATRIX> const char* block_at(const Arguments& a, int consumer, int block) const {
    const Element* const stack =
        paired() && block ? a.matrices[MATRIX % 3 == 0 ? MATRIX + 1 : MATRIX] : a.matrices[MATRIX];
    return reinterpret_cast<const char*>(stack + max(expert, 0) * expert_stride(MATRIX) +
                                         first_row_of(consumer, block) * run_stride(MATRIX));
  }
  int stages() const {
    if (shrinks()) return steps<LoraShrink>();
    return expands() + with_format(matrix(), [&](auto format) { return steps<typename decltype(format)::Type>(); });
  }
};

// This is `with_matrix` for a tile that shrinks or expands.
template <class Work> __forceinline__ void with_lora(Matrix matrix, Work work) {
  if constexpr (HAS_LORA) with_matrix<LORA_MATRICES>(matrix, work);
}

constexpr bool WGMMA_FP8 = W8A8 && TMA;  // Only here are tokens the MMA's M dimension.

// The consumers' threads exchange these in an FP8 tile's epilogue.
struct Fp8Scratch {
  float2 terms[2][WGMMA_FP8 ? 128 : 1];  // Each weight row's scale and bias.
  float amax[2][WGMMA_FP8 ? 128 : 1];    // Each token's largest magnitude.
};

// W4A8's tables of FP8 values: see w4a8_tables.cuh. The last of MXFP4's is all zeros.
constexpr u32 MXFP4_TABLES = 17;
struct W4a8Scratch {
  uint4 of_threads[W4A8 ? 256 : 1];
  uint2 of_distances[W4A8 ? MXFP4_TABLES : 1];
};

constexpr int ROUND_TOKENS = 16;  // A consumer stores this many tokens at a time.
constexpr int QUEUE = 4;
constexpr int WEIGHT_THREADS = 64;  // Without TMA, so many threads load the weights.

enum NamedBarrier { GATHER_BARRIER = 1, COMBINE_BARRIER, JOINT_BARRIER, CONSUMER_BARRIER };

template <int STAGES, int OUTPUT_BUFFERS> struct PipelineOf {
  // A cluster's first block can be this many tile indices ahead.
  static constexpr int HANDOVERS = CLUSTER > 1 ? STAGES + 2 : 1;

  Stage stages[STAGES];
  char outputs[CONSUMERS][OUTPUT_BUFFERS][2][ROUND_TOKENS * LINE_BYTES];  // [consumer][round][block]
  Fp8Scratch fp8;
  W4a8Scratch w4a8;
  Mbarrier gathered[STAGES], full[STAGES], empty[STAGES];

  Tile tiles[QUEUE];
  int slots[QUEUE][TILE_TOKENS];
  Mbarrier posted[QUEUE], stored[QUEUE], retired[QUEUE];
  Mbarrier wants_tile;  // It completes when the newest tile's loads are nearly all issued.
  Mbarrier handed[HANDOVERS];
  int tile_indices[HANDOVERS];

  LocalPlan plan;

  // wgmma needs a proxy fence between the gather and `full`.
  Mbarrier& after_gather(int stage) { return TMA ? gathered[stage] : full[stage]; }

  void init() {
    for (int i = 0; i < STAGES; i++)
      gathered[i].init(128), full[i].init(TMA ? 2 : 128 + WEIGHT_THREADS), empty[i].init(4 * CONSUMERS * CLUSTER);
    for (int i = 0; i < QUEUE; i++) posted[i].init(1), stored[i].init(4 * CONSUMERS), retired[i].init(1);
    for (Mbarrier& barrier : handed) barrier.init(1);
    wants_tile.init(1);
  }
};

template <int OUTPUT_BUFFERS, int STAGES = MAX_STAGES> constexpr int stages_beside() {
  if constexpr (STAGES == 1 || sizeof(PipelineOf<STAGES, OUTPUT_BUFFERS>) <= PIPELINE_BYTES) return STAGES;
  else return stages_beside<OUTPUT_BUFFERS, STAGES - 1>();
}
// A second output buffer saves a barrier in each round, which is worth less than any of the first four stages.
constexpr int OUTPUT_BUFFERS = !WGMMA_FP8 && stages_beside<2>() < lesser(stages_beside<1>(), 4) ? 1 : 2,
              STAGES = stages_beside<OUTPUT_BUFFERS>();
using Pipeline = PipelineOf<STAGES, OUTPUT_BUFFERS>;

// A consumer warp arrives on a stage's empty barrier, in every block of the cluster.
inline void release(Pipeline& pipeline, int stage, bool holds = true) {
  __syncwarp();
  if (lane_id() >= (holds ? CLUSTER : 0)) return;
  if constexpr (CLUSTER > 1) pipeline.empty[stage].arrive_cluster(lane_id());
  else pipeline.empty[stage].arrive();
}
