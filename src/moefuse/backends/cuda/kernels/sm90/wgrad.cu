// The grouped wgrad: for each expert, the sum over its rows of outer(left, right), in rising order.
//
// One operand is sorted by row. TMA multicasts SORTED_TILE of its columns, half from each block of a cluster of two.
// The other lies by token, and each block gathers GATHER_TILE of its columns. Rows are K, so both are MN-major for
// wgmma.
#include "common/queue.cuh"
#include "sm90/ptx.cuh"
#include "variant.cuh"  // wgrad.py generates it, with `Arguments`.

constexpr int SORTED_TILE = 256, GATHER_TILE = 128, BLOCK_K = 64, BLOCK_BYTES = BLOCK_K * LINE_BYTES;
constexpr int SORTED_TILES = ceil_div(SORTED_COLUMNS, SORTED_TILE),
              GATHER_PAIRS = ceil_div(GATHERED_COLUMNS, 2 * GATHER_TILE);
constexpr int STAGES = 4, AHEAD = 2, QUEUE = STAGES + AHEAD + 2;  // Every tile takes a stage, so the queue never fills.

struct Maps {
  TensorMap sorted, out;
};

// One cluster's work item.
struct Tile {
  int index, first_row, end_row;

  bool exists() const { return index < EXPERTS * SORTED_TILES * GATHER_PAIRS; }
  int expert() const { return index / (SORTED_TILES * GATHER_PAIRS); }
  int sorted_column() const { return index / GATHER_PAIRS % SORTED_TILES * SORTED_TILE; }
  int gathered_column() const { return (index % GATHER_PAIRS * 2 + cluster_rank()) * GATHER_TILE; }
  int rows() const { return end_row - first_row; }
  int stages() const { return max(ceil_div(rows(), BLOCK_K), 1); }  // An expert without rows sums zeros.
};

struct Pipeline {
  struct {
    char sorted[SORTED_TILE / 64][BLOCK_BYTES], gathered[GATHER_TILE / 64][BLOCK_BYTES];
  } stages[STAGES];
  char outputs[8][2][16 * LINE_BYTES];  // Each consumer warp has two staging buffers.
  Mbarrier gathered[STAGES], full[STAGES], empty[STAGES], posted[QUEUE], begun[QUEUE];
  Tile tiles[QUEUE];

  void init() {
    for (int i = 0; i < STAGES; i++) gathered[i].init(128), full[i].init(2), empty[i].init(16);
    for (int i = 0; i < QUEUE; i++) posted[i].init(1), begun[i].init(1);
  }
};
static_assert(sizeof(Pipeline) <= PIPELINE_BYTES);

// One thread of the cluster takes tile indices from a counter: experts' rows differ too much for a static schedule.
inline void schedule_tiles(const Arguments& a, Pipeline& pipeline) {
  Cursor<QUEUE> entry, oldest;
  for (int count = 0;; count++, entry.advance()) {
    if (count >= AHEAD) pipeline.begun[oldest.index].wait(oldest.parity), oldest.advance();
    Tile tile = {atomicAdd(a.next_index, 1)};
    if (tile.exists()) tile.first_row = a.bounds[tile.expert()], tile.end_row = a.bounds[tile.expert() + 1];
    Mbarrier& posted = pipeline.posted[entry.index];
    Tile& target = pipeline.tiles[entry.index];
    for (int rank = 0; rank < 2; rank++) {
      posted.arrive_expect_tx_cluster(rank, sizeof(Tile));
      posted.st_async(rank, &target.index, tile.index);
      posted.st_async(rank, &target.first_row, tile.first_row);
      posted.st_async(rank, &target.end_row, tile.end_row);
    }
    if (!tile.exists()) return;
  }
}

// One thread issues TMA. The map's second dimension ends at the expert's last row, so the next expert's read as zeros.
inline void load_sorted(const Maps& maps, Pipeline& pipeline) {
  Cursor<STAGES> stage;
  for_each_tile(pipeline, [&](const Tile& tile, auto entry) {
    pipeline.begun[entry.index].arrive();
    for (int step = 0; step < tile.stages(); step++, stage.advance()) {
      pipeline.empty[stage.index].wait(stage.parity ^ 1);
      pipeline.full[stage.index].arrive_expect_tx(SORTED_TILE / 64 * BLOCK_BYTES);
      for (int block = cluster_rank(); block < SORTED_TILE / 64; block += 2) {
        const int4 corner = {tile.sorted_column() + 64 * block, WINDOW - tile.rows() + step * BLOCK_K, tile.end_row,
                             WINDOW};
        tma_load_multicast(shared_address(pipeline.stages[stage.index].sorted[block]), maps.sorted, corner,
                           pipeline.full[stage.index]);
      }
    }
  });
}

// One warpgroup gathers. Sixteen threads copy a row, and a warp's first 16 lanes look up its 16 tokens a step ahead.
inline void gather_rows(const Arguments& a, Pipeline& pipeline) {
  const int lane = lane_id(), first_line = threadIdx.x % 128 / 16, vec = lane % 16;
  Cursor<STAGES> stage;
  for_each_tile(pipeline, [&](const Tile& tile, auto) {
    const int column = tile.gathered_column() + 8 * vec;
    const uint4* const at_column = add_offset(a.gathered, column / 8);
    const auto slot_in = [&](int step) {
      const int row = tile.first_row + step * BLOCK_K + first_line / 2 * 2 + vec % 2 + vec / 2 * 8;
      return row < tile.end_row ? *add_offset(a.slots, row) : -1;
    };
    int next = slot_in(0);
    for (int step = 0; step < tile.stages(); step++, stage.advance()) {
      const int own_start = next < 0 ? -1 : int(u32(next) / SHARING) * (GATHERED_COLUMNS / 8);
      next = slot_in(step + 1);
      const u32 target = shared_address(pipeline.stages[stage.index].gathered[vec / 8]) + swizzled(first_line, vec % 8);
      pipeline.empty[stage.index].wait(stage.parity ^ 1);
#pragma unroll
      for (int pass = 0; pass < BLOCK_K / 8; pass++) {
        const int start = __shfl_sync(WHOLE_WARP, own_start, 2 * pass + lane / 16);
        cp_async_16(target + 8 * pass * LINE_BYTES, add_offset(at_column, start),
                    start >= 0 && column < GATHERED_COLUMNS);
      }
      pipeline.gathered[stage.index].cp_async_arrive();
    }
  });
  cp_async_commit();
  cp_async_wait<0>();
}

inline void fence_gathered_rows(Pipeline& pipeline) {
  Cursor<STAGES> stage;
  for_each_tile(pipeline, [&](const Tile& tile, auto) {
    for (int step = 0; step < tile.stages(); step++, stage.advance()) fence_gathered_stage(pipeline, stage);
  });
}

// A consumer accumulates four squares of 64 x 64: in a row if the left operand is gathered, else two by two.
using Accumulators = float[4 * 32];

// Multiplies the first 16 * SIXTEENS rows of a stage.
template <int SIXTEENS>
__forceinline__ void multiply_step(Accumulators& acc, Pipeline& pipeline, Cursor<STAGES>& stage, int consumer,
                                   bool adds) {
  const u64 sorted = smem_descriptor(shared_address(pipeline.stages[stage.index].sorted), BLOCK_BYTES);
  const u64 gathered = smem_descriptor(shared_address(pipeline.stages[stage.index].gathered), BLOCK_BYTES);
  pipeline.full[stage.index].wait(stage.parity);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < SIXTEENS; i++) {
    const auto block = [&](u64 operand, int index) {
      return operand + (index * BLOCK_BYTES + 16 * i * LINE_BYTES) / 16;
    };
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const u64 left = GATHERS_LEFT ? block(gathered, consumer) : block(sorted, 2 * consumer + half);
      const u64 right = GATHERS_LEFT ? block(sorted, 2 * half) : block(gathered, 0);
      Wgmma<128>::run<true, true>(acc + 64 * half, left, right, adds || i);
    }
  }
  wgmma_commit();
  wgmma_wait<0>();
  if (lane_id() < 2) pipeline.empty[stage.index].arrive_cluster(lane_id());
  stage.advance();
}

// Each warp stores its 16 rows of a square by TMA, which clips at the matrix's edge.
inline void store_accumulators(const Maps& maps, Pipeline& pipeline, const Tile& tile, const Accumulators& acc,
                               int warp) {
  const int lane = lane_id(), consumer = warp / 4;
#pragma unroll
  for (int square = 0; square < 4; square++) {
    const u32 buffer = shared_address(pipeline.outputs[warp][square % 2]);
    if (lane == 0) tma_store_wait<1>();
    __syncwarp();
    store_lines<Element>(buffer, acc + 32 * square);
    fence_proxy_async();
    __syncwarp();
    const int row =
        GATHERS_LEFT ? tile.gathered_column() + 64 * consumer : tile.sorted_column() + 128 * consumer + square / 2 * 64;
    const int column = GATHERS_LEFT ? tile.sorted_column() + 64 * square : tile.gathered_column() + square % 2 * 64;
    if (lane == 0) tma_store(maps.out, {column, row + warp % 4 * 16, tile.expert()}, buffer);
  }
}

__forceinline__ void consume_tiles(const Maps& maps, Pipeline& pipeline, int warp) {
  Cursor<STAGES> stage;
  for_each_tile(pipeline, [&](const Tile& tile, auto) INLINED_LAMBDA {
    const int rows = warp_uniform(tile.rows()), whole = warp_uniform(tile.stages()) - 1, last = rows - whole * BLOCK_K;
    Accumulators acc OVERWRITTEN;
#pragma unroll 1
    for (int step = 0; step < whole; step++) multiply_step<4>(acc, pipeline, stage, warp / 4, step > 0);
    if (last <= 16) multiply_step<1>(acc, pipeline, stage, warp / 4, whole > 0);
    else if (last <= 32) multiply_step<2>(acc, pipeline, stage, warp / 4, whole > 0);
    else if (last <= 48) multiply_step<3>(acc, pipeline, stage, warp / 4, whole > 0);
    else multiply_step<4>(acc, pipeline, stage, warp / 4, whole > 0);
    fence_operand(acc);
    store_accumulators(maps, pipeline, tile, acc, warp);
  });
  if (lane_id() == 0) tma_store_wait<0>();
}

// The kernel is persistent, with warpgroups as in `experts`.
extern "C" __global__ void __maxnreg__(128) __cluster_dims__(2)
    wgrad(const __grid_constant__ Arguments a, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) char memory[];
  Pipeline& pipeline = *reinterpret_cast<Pipeline*>(memory);
  const int warp = warp_id();
  if (threadIdx.x == 0) {
    pipeline.init();
    fence_proxy_async();
  }
  barrier_cluster();
  griddepcontrol_wait();
  if (warp < 8) {
    setmaxnreg_dec<56>();
    if (warp >= 4) gather_rows(a, pipeline);
    else if (warp == 0 && lane_id() == 0 && cluster_rank() == 0) schedule_tiles(a, pipeline);
    else if (warp == 1 && lane_id() == 0) load_sorted(maps, pipeline);
    else if (warp == 2 && lane_id() == 0) fence_gathered_rows(pipeline);
  } else {
    setmaxnreg_inc<200>();
    consume_tiles(maps, pipeline, warp - 8);
    __syncwarp();
    barrier_cluster();  // The other block arrives on this one's barriers until here.
  }
}
