// The gradient of a stack of weights: for each expert, the sum over its rows of outer(left, right), in rising order.
//
// One operand lies by row. TMA brings WIDE of its columns, half for each block of a cluster of two. The other lies by
// token, and each block gathers NARROW of its columns. Rows are the reduction, so wgmma reads both transposed.
#include "ptx.cuh"
#include "variant.cuh"  // written by outer.py
#include "wgmma.cuh"

constexpr int WIDE = 256, NARROW = 128, STEP_ROWS = 64, BLOCK_BYTES = STEP_ROWS * LINE_BYTES;
constexpr int WIDE_TILES = ceil_div(SORTED_COLUMNS, WIDE), NARROW_PAIRS = ceil_div(GATHERED_COLUMNS, 2 * NARROW);
constexpr int STAGES = 4, AHEAD = 2, QUEUE = STAGES + AHEAD + 2;  // every tile takes a stage, so the queue never fills

struct Arguments {
  const uint4* gathered;
  const int *slots, *bounds;
  int* tickets;  // zero
};

struct Maps {
  TensorMap sorted, out;
};

// A cluster's work.
struct Tile {
  int ticket, first_row, end_row;

  bool exists() const { return ticket < EXPERTS * WIDE_TILES * NARROW_PAIRS; }
  int expert() const { return ticket / (WIDE_TILES * NARROW_PAIRS); }
  int wide_column() const { return ticket / NARROW_PAIRS % WIDE_TILES * WIDE; }
  int narrow_column() const { return (ticket % NARROW_PAIRS * 2 + cluster_rank()) * NARROW; }
  int rows() const { return end_row - first_row; }
  int steps() const { return max(ceil_div(rows(), STEP_ROWS), 1); }  // an expert without rows sums zeros
};

struct Pipeline {
  struct {
    char wide[WIDE / 64][BLOCK_BYTES], narrow[NARROW / 64][BLOCK_BYTES];
  } stages[STAGES];
  char outputs[8][2][16 * LINE_BYTES];  // by warp
  Barrier gathered[STAGES], loaded[STAGES], consumed[STAGES], posted[QUEUE], begun[QUEUE];
  Tile tiles[QUEUE];

  void init() {
    for (int i = 0; i < STAGES; i++) gathered[i].init(128), loaded[i].init(2), consumed[i].init(16);
    for (int i = 0; i < QUEUE; i++) posted[i].init(1), begun[i].init(1);
  }
};
static_assert(sizeof(Pipeline) <= PIPELINE_BYTES);

template <class Work> __forceinline__ void for_each_tile(Pipeline& pipeline, Work work) {
  for (Cursor<QUEUE> entry;; entry.advance()) {
    pipeline.posted[entry.index].wait(entry.parity);
    const Tile tile = pipeline.tiles[entry.index];
    if (!tile.exists()) return;
    work(tile, entry.index);
  }
}

// One thread of the cluster. Experts' rows differ too much for a fixed order.
inline void schedule_tiles(const Arguments& a, Pipeline& pipeline) {
  Cursor<QUEUE> entry, oldest;
  for (int count = 0;; count++, entry.advance()) {
    if (count >= AHEAD) pipeline.begun[oldest.index].wait(oldest.parity), oldest.advance();
    Tile tile = {atomicAdd(a.tickets, 1)};
    if (tile.exists()) tile.first_row = a.bounds[tile.expert()], tile.end_row = a.bounds[tile.expert() + 1];
    Barrier& posted = pipeline.posted[entry.index];
    Tile& target = pipeline.tiles[entry.index];
    for (int rank = 0; rank < 2; rank++) {
      posted.expect_in_block(rank, sizeof(Tile));
      posted.send(rank, &target.ticket, tile.ticket);
      posted.send(rank, &target.first_row, tile.first_row);
      posted.send(rank, &target.end_row, tile.end_row);
    }
    if (!tile.exists()) return;
  }
}

// One thread. The map ends its second dimension at the expert's last row, so that the next one's read as zeros.
inline void load_sorted(const Maps& maps, Pipeline& pipeline) {
  Cursor<STAGES> stage;
  for_each_tile(pipeline, [&](const Tile& tile, int entry) {
    pipeline.begun[entry].arrive();
    for (int step = 0; step < tile.steps(); step++, stage.advance()) {
      pipeline.consumed[stage.index].wait(stage.parity ^ 1);
      pipeline.loaded[stage.index].arrive_expecting(WIDE / 64 * BLOCK_BYTES);
      for (int block = cluster_rank(); block < WIDE / 64; block += 2) {
        const int4 corner = {tile.wide_column() + 64 * block, WINDOW - tile.rows() + step * STEP_ROWS, tile.end_row,
                             WINDOW};
        copy_box_to_both(shared_address(pipeline.stages[stage.index].wide[block]), maps.sorted, corner,
                         pipeline.loaded[stage.index]);
      }
    }
  });
}

// One warpgroup. Sixteen threads copy a row, and a warp's first 16 lanes look up its 16 tokens, a step ahead.
inline void gather_rows(const Arguments& a, Pipeline& pipeline) {
  const int lane = lane_id(), first_line = threadIdx.x % 128 / 16, piece = lane % 16;
  Cursor<STAGES> stage;
  for_each_tile(pipeline, [&](const Tile& tile, int) {
    const int column = tile.narrow_column() + 8 * piece;
    const uint4* const at_column = advanced(a.gathered, column / 8);
    const auto slot_in = [&](int step) {
      const int row = tile.first_row + step * STEP_ROWS + first_line / 2 * 2 + piece % 2 + piece / 2 * 8;
      return row < tile.end_row ? *advanced(a.slots, row) : -1;
    };
    int next = slot_in(0);
    for (int step = 0; step < tile.steps(); step++, stage.advance()) {
      const int own_start = next < 0 ? -1 : int(u32(next) / SHARING) * (GATHERED_COLUMNS / 8);
      next = slot_in(step + 1);
      const u32 target =
          shared_address(pipeline.stages[stage.index].narrow[piece / 8]) + swizzled(first_line, piece % 8);
      pipeline.consumed[stage.index].wait(stage.parity ^ 1);
#pragma unroll
      for (int pass = 0; pass < STEP_ROWS / 8; pass++) {
        const int start = __shfl_sync(WHOLE_WARP, own_start, 2 * pass + lane / 16);
        copy_16(target + 8 * pass * LINE_BYTES, advanced(at_column, start), start >= 0 && column < GATHERED_COLUMNS);
      }
      pipeline.gathered[stage.index].arrive_after_copies();
    }
  });
  commit_copies();
  await_copies<0>();
}

// One thread. The tensor cores see gathered rows only after a fence, which the consumers have no time for.
inline void fence_gathered_rows(Pipeline& pipeline) {
  Cursor<STAGES> stage;
  for_each_tile(pipeline, [&](const Tile& tile, int) {
    for (int step = 0; step < tile.steps(); step++, stage.advance()) {
      pipeline.gathered[stage.index].wait(stage.parity);
      fence_async_proxy();
      pipeline.loaded[stage.index].arrive();
    }
  });
}

// A consumer's sums are four squares of 64 x 64: in a row if the left operand is gathered, else two by two.
using Sums = float[4 * 32];

// SIXTEENS of the step's rows count.
template <int SIXTEENS>
__forceinline__ void multiply_step(Sums& sums, Pipeline& pipeline, Cursor<STAGES>& stage, int consumer, bool adds) {
  const u64 wide = operand_at(shared_address(pipeline.stages[stage.index].wide), BLOCK_BYTES);
  const u64 narrow = operand_at(shared_address(pipeline.stages[stage.index].narrow), BLOCK_BYTES);
  pipeline.loaded[stage.index].wait(stage.parity);
  begin_products();
#pragma unroll
  for (int i = 0; i < SIXTEENS; i++) {
    const auto block = [&](u64 operand, int index) {
      return operand + (index * BLOCK_BYTES + 16 * i * LINE_BYTES) / 16;
    };
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const u64 left = GATHERS_LEFT ? block(narrow, consumer) : block(wide, 2 * consumer + half);
      const u64 right = GATHERS_LEFT ? block(wide, 2 * half) : block(narrow, 0);
      WgmmaTransposed<128>::run(sums + 64 * half, left, right, adds || i);
    }
  }
  commit_products();
  await_products<0>();
  if (lane_id() < 2) pipeline.consumed[stage.index].arrive_in_block(lane_id());
  stage.advance();
}

// Each warp hands its 16 rows of a square to TMA, which leaves out what lies past the matrix's edge.
inline void store_sums(const Maps& maps, Pipeline& pipeline, const Tile& tile, const Sums& sums, int warp) {
  const int lane = lane_id(), consumer = warp / 4;
#pragma unroll
  for (int square = 0; square < 4; square++) {
    const u32 buffer = shared_address(pipeline.outputs[warp][square % 2]);
    if (lane == 0) await_box_reads<1>();
    __syncwarp();
    store_lines<Element>(buffer, sums + 32 * square);
    fence_async_proxy();
    __syncwarp();
    const int row =
        GATHERS_LEFT ? tile.narrow_column() + 64 * consumer : tile.wide_column() + 128 * consumer + square / 2 * 64;
    const int column = GATHERS_LEFT ? tile.wide_column() + 64 * square : tile.narrow_column() + square % 2 * 64;
    if (lane == 0) store_box(maps.out, {column, row + warp % 4 * 16, tile.expert()}, buffer);
  }
}

__forceinline__ void consume_tiles(const Maps& maps, Pipeline& pipeline, int warp) {
  Cursor<STAGES> stage;
  for_each_tile(pipeline, [&](const Tile& tile, int) INLINED_LAMBDA {
    const int rows = agreed(tile.rows()), whole = agreed(tile.steps()) - 1, last = rows - whole * STEP_ROWS;
    Sums sums OVERWRITTEN;
#pragma unroll 1
    for (int step = 0; step < whole; step++) multiply_step<4>(sums, pipeline, stage, warp / 4, step > 0);
    if (last <= 16) multiply_step<1>(sums, pipeline, stage, warp / 4, whole > 0);
    else if (last <= 32) multiply_step<2>(sums, pipeline, stage, warp / 4, whole > 0);
    else if (last <= 48) multiply_step<3>(sums, pipeline, stage, warp / 4, whole > 0);
    else multiply_step<4>(sums, pipeline, stage, warp / 4, whole > 0);
    pin(sums);
    store_sums(maps, pipeline, tile, sums, warp);
  });
  if (lane_id() == 0) await_box_reads<0>();
}

// Persistent, with warpgroups as in `experts`.
extern "C" __global__ void __maxnreg__(128) __cluster_dims__(2)
    outer(const __grid_constant__ Arguments a, const __grid_constant__ Maps maps) {
  extern __shared__ __align__(1024) char memory[];
  Pipeline& pipeline = *reinterpret_cast<Pipeline*>(memory);
  const int warp = warp_id();
  if (threadIdx.x == 0) {
    pipeline.init();
    fence_async_proxy();
  }
  sync_cluster();
  await_inputs();
  if (warp < 8) {
    keep_registers<56>();
    if (warp >= 4) gather_rows(a, pipeline);
    else if (warp == 0 && lane_id() == 0 && cluster_rank() == 0) schedule_tiles(a, pipeline);
    else if (warp == 1 && lane_id() == 0) load_sorted(maps, pipeline);
    else if (warp == 2 && lane_id() == 0) fence_gathered_rows(pipeline);
  } else {
    take_registers<200>();
    consume_tiles(maps, pipeline, warp - 8);
    __syncwarp();
    sync_cluster();  // the other block signals this one's barriers until here
  }
}
