// The grouped GEMMs and the sum, as one persistent, warp-specialised kernel.
#pragma once
#include "consume.cuh"
#include "loads.cuh"
#include "scheduler.cuh"
#include "sum.cuh"
#include "warm.cuh"

static_assert(STAGES >= 2);

// With few tokens the accumulators are small, and the block leaves registers for `few_logits` to finish beside it.
// Two routed formats need more than that leaves. Under CUDA 12, so does a packed shared expert.
constexpr bool ROOMY =
    !same<FormatOf<GATE>, FormatOf<DOWN>> || (__CUDACC_VER_MAJOR__ < 13 && SHARED && FormatOf<SHARED_GATE>::WIDENED);
constexpr int ENTRY_REGISTERS = !FEW_TOKENS ? 128 : ROOMY ? 96 : 80;
constexpr bool TRADES_REGISTERS = !FEW_TOKENS;
constexpr int LOADER_REGISTERS = TILE_TOKENS >= 128 && matrices_in<Dense>() != (UP_MATRICES | DOWN_MATRICES) ? 40 : 48;

#if CLUSTER > 1
#define CLUSTERED __cluster_dims__(CLUSTER)
#else
#define CLUSTERED
#endif

// One persistent block on each SM. Its four warpgroups:
//   0     one warp each to schedule tiles, load weights, publish finished tiles and fence gathered rows
//   1     gathers activations
//   2, 3  multiply and store (only the first, if CONSUMERS is 1), and at the end add up the slots
extern "C" __global__ void __maxnreg__(ENTRY_REGISTERS) CLUSTERED
    experts(const __grid_constant__ Arguments a, const __grid_constant__ Matrices matrices) {
  extern __shared__ __align__(1024) char memory[];
  Pipeline& pipeline = *reinterpret_cast<Pipeline*>(memory);
  const int warp = warp_id();
  if (threadIdx.x == 0) {
    pipeline.init();
    fence_async_proxy();
  }
  if (warp == 1 && lane_id() < (SHARED ? MATRICES : SHARED_GATE)) prefetch_map(matrices.maps[lane_id()]);
  pipeline.plan.clear();
  warm_weights(a);
  if constexpr (CLUSTER > 1) sync_cluster();
  else __syncthreads();

  await_inputs();
  const bool multiplies = PARTITIONS == 1 || a.share < 2 * PARTITIONS, sums = PARTITIONS == 1 || !multiplies;
  const int first_ticket = warp == 0 && multiplies ? take_ticket(a) : 0;
  pipeline.plan.build(a);
  const Tables tables = pipeline.plan.tables(a);

  if (warp < 8) {
    if constexpr (TRADES_REGISTERS) keep_registers<LOADER_REGISTERS>();
    if (!multiplies) return;
    if (warp >= 4) gather_rows(a, pipeline);
    else if (warp == 0) schedule_tiles(a, pipeline, tables, first_ticket);
    else if (warp == 1 && lane_id() == 0) load_weights(matrices, pipeline);
    else if (warp == 2 && lane_id() == 0) publish_tiles(a, pipeline);
    else if (warp == 3 && lane_id() == 0) fence_gathered_rows(pipeline);
  } else {
    if constexpr (TRADES_REGISTERS) take_registers<256 - LOADER_REGISTERS>();
    if (const int consumer = warp / 4 - 2; multiplies && consumer < CONSUMERS)
      consume_tiles(a, pipeline, tables, consumer);
    if constexpr (CLUSTER > 1) sync_cluster();  // the other block signals this one's barriers until here
    if (sums && !FIRST_ONLY) sum_slots(a, tables);
  }
}
