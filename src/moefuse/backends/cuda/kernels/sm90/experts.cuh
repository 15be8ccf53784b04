// Both grouped GEMMs and the combine, as one persistent, warp-specialized kernel.
#include "sm90/consumer.cuh"
#include "sm90/producer.cuh"
#include "common/scheduler.cuh"
#include "common/combine.cuh"
#include "common/prefetch.cuh"
#if W4A8
#include "sm90/w4a8_inputs.cuh"
#else
inline void quantize_h(const Arguments&, const Tables&) {}
#endif

static_assert(STAGES >= 2);

constexpr bool ALL_DENSE = matrices_in<Dense>() == (UP_MATRICES | DOWN_MATRICES);
// With few tokens the accumulators are small, and the block leaves registers for `few_logits` to finish on its SM.
// Weights that are dequantized need more than that leaves.
constexpr int ENTRY_REGISTERS = !FEW_TOKENS ? 128 : ALL_DENSE ? 80 : 96;
constexpr bool TRADES_REGISTERS = !FEW_TOKENS;
constexpr int PRODUCER_REGISTERS = TILE_TOKENS >= 128 && !ALL_DENSE ? 40 : 48;

#if CLUSTER > 1
#define CLUSTERED __cluster_dims__(CLUSTER)
#else
#define CLUSTERED
#endif

// One persistent block runs on each SM. Its four warpgroups are:
//   0     producers: one warp each schedules tiles, loads weights by TMA, publishes finished tiles and fences gathers
//   1     the producer that gathers activations
//   2, 3  consumers (only the first, if CONSUMERS is 1), which at the end both run the combine
extern "C" __global__ void __maxnreg__(ENTRY_REGISTERS) CLUSTERED
    experts(const __grid_constant__ Arguments a, const __grid_constant__ Matrices matrices) {
  extern __shared__ __align__(1024) char memory[];
  Pipeline& pipeline = *reinterpret_cast<Pipeline*>(memory);
  const int warp = warp_id();
  if (threadIdx.x == 0) {
    pipeline.init();
    fence_proxy_async();
  }
  if (!HAS_GGUF && warp == 1 && lane_id() < (SHARED ? MATRICES : SHARED_GATE))
    prefetch_tensormap(matrices.maps[lane_id()]);
  pipeline.plan.clear();
  make_mxfp4_tables(pipeline);
  prefetch_weights(a);
  if constexpr (CLUSTER > 1) barrier_cluster();
  else __syncthreads();

  griddepcontrol_wait();
  const bool multiplies = PARTITIONS == 1 || a.partition < 2 * PARTITIONS, combines = PARTITIONS == 1 || !multiplies;
  const int first_index = warp == 0 && multiplies ? take_tile_index(a) : 0;
  pipeline.plan.build(a);
  const Tables tables = pipeline.plan.tables(a);

  if (warp < 8) {
    if constexpr (TRADES_REGISTERS) setmaxnreg_dec<PRODUCER_REGISTERS>();
    if (!multiplies) return;
    if (warp >= 4) gather_rows(a, pipeline);
    else if (warp == 0) schedule_tiles(a, pipeline, tables, first_index);
    else if (warp == 1) {
      if (elect_one()) load_weights(matrices, pipeline);
    } else if (warp == 2 && lane_id() == 0) publish_tiles(a, pipeline);
    else if (warp == 3 && lane_id() == 0) fence_gathered_rows(pipeline);
  } else {
    if constexpr (TRADES_REGISTERS) setmaxnreg_inc<256 - PRODUCER_REGISTERS>();
    if (const int consumer = warp / 4 - 2; multiplies && consumer < CONSUMERS)
      consume_tiles(a, pipeline, tables, consumer, [&]() INLINED_LAMBDA { quantize_h(a, tables); });
    if constexpr (CLUSTER > 1) barrier_cluster();  // The other block arrives on this one's barriers until here.
    if (combines && !DOWN_DGRAD) combine_slots<COMBINE_BARRIER>(a, tables);
  }
}
