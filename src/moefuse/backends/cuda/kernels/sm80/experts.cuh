// Both grouped GEMMs and the combine, as one persistent, warp-specialized kernel.
#include "sm80/consumer.cuh"
#include "sm80/producer.cuh"
#include "common/scheduler.cuh"
#include "common/combine.cuh"
#include "common/prefetch.cuh"

static_assert(STAGES >= 2 && CLUSTER == 1 && !W4A8 && !DGRAD && (!W8A8 || (CONSUMERS == 2 && __CUDA_ARCH__ >= 890)));

// Where it can, a wide tile's consumers take registers from the producers. The compiler spills without them there.
constexpr bool TRADES_REGISTERS = __CUDA_ARCH__ >= 900 && TILE_TOKENS > 32;

// One persistent block runs on each SM. Its four warpgroups are:
//   0     a warp that schedules tiles, one that publishes finished tiles, and two that load weights
//   1     the producer that gathers activations
//   2, 3  consumers (only the first, if CONSUMERS is 1), which at the end both run the combine
extern "C" __global__ void __maxnreg__(128) experts(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(1024) char memory[];
  Pipeline& pipeline = *reinterpret_cast<Pipeline*>(memory);
  const int warp = warp_id();
  if (threadIdx.x == 0) pipeline.init();
  pipeline.plan.clear();
  prefetch_weights(a);
  __syncthreads();

  griddepcontrol_wait();
  const bool multiplies = PARTITIONS == 1 || a.partition < 2 * PARTITIONS, combines = PARTITIONS == 1 || !multiplies;
  const int first_index = warp == 0 && multiplies ? take_tile_index(a) : 0;
  pipeline.plan.build(a);
  const Tables tables = pipeline.plan.tables(a);

  if (warp < 8) {
    if constexpr (TRADES_REGISTERS) setmaxnreg_dec<72>();
    if (!multiplies) return;
    if (warp >= 4) gather_rows(a, pipeline);
    else if (warp >= 2) load_weights(a, pipeline, threadIdx.x % WEIGHT_THREADS);
    else if (warp == 0) schedule_tiles(a, pipeline, tables, first_index);
    else if (lane_id() == 0) publish_tiles(a, pipeline);
  } else {
    if constexpr (TRADES_REGISTERS) setmaxnreg_inc<184>();
    if (const int consumer = warp / 4 - 2; multiplies && consumer < CONSUMERS)
      consume_tiles(a, pipeline, tables, consumer, [] {});
    if (combines) combine_slots<COMBINE_BARRIER>(a, tables);
  }
}
