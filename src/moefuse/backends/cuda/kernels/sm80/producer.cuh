// The producer of weights, by cp.async. It lays a stage out as TMA would, with zeros past a matrix's edges.
#include "common/gather.cuh"
#include "sm80/ptx.cuh"

template <Matrix MATRIX>
void load_tile_weights(const Arguments& a, Pipeline& pipeline, const Tile& tile, Cursor<STAGES>& stage, int thread) {
  using L = Layout<FormatOf<MATRIX>>;
  constexpr bool K_STRIDED = TRANSPOSED >> MATRIX & 1,
                 PAIRED = GATED && MATRIX % 3 == 0 && !(MATRIX == GATE && ALTERNATING);
  constexpr int ROWS = PAIRED ? outputs_of(MATRIX) : rows_of(MATRIX), STEPS = ceil_div(k_of(MATRIX), L::BLOCK_K);
  // K is counted in 16-bit units, whatever the format. The threads copy RUNS of a box's 64 runs at a time.
  constexpr int UNITS = k_of(MATRIX) * FormatOf<MATRIX>::BITS / 16, BOX_UNITS = L::BOX_WIDTH / 2;
  constexpr int VECS = L::BOX_WIDTH / 16, RUNS = WEIGHT_THREADS / VECS;
  constexpr bool WHOLE_ROWS = ROWS % (TILE_WEIGHTS >> PAIRED) == 0, WHOLE_STEPS = k_of(MATRIX) % L::BLOCK_K == 0;
  const auto matrix_of = [](int block) { return Matrix(MATRIX + (PAIRED ? block % 2 : 0)); };
  const int run = thread / VECS, along = thread % VECS * 8, expert = max(tile.expert, 0);
  const int own_row = (tile.first_weight >> PAIRED) + (K_STRIDED ? along : run), own_k = K_STRIDED ? run : along;
  const Element* starts[1 + PAIRED];
#pragma unroll
  for (int half = 0; half <= PAIRED; half++)
    starts[half] = run_at(a, matrix_of(half), expert, K_STRIDED ? own_k : own_row) + (K_STRIDED ? own_row : own_k);

#pragma unroll 1
  for (int step = 0; step < STEPS; step++, stage.advance()) {
    const u32 target = shared_address(&pipeline.stages[stage.index]) + swizzled_in<L::BOX_WIDTH>(run, thread % VECS);
    pipeline.empty[stage.index].wait(stage.parity ^ 1);
#pragma unroll
    for (int i = 0; i < 2 * CONSUMERS * VECS * L::BOXES; i++) {
      const int box = i % L::BOXES, runs = i / L::BOXES % VECS * RUNS, block = i / L::BOXES / VECS;
      const int row = 64 * (block >> PAIRED) + (K_STRIDED ? 0 : runs), k = box * BOX_UNITS + (K_STRIDED ? runs : 0);
      const i64 stride = run_stride(matrix_of(block));
      const bool valid =
          (WHOLE_ROWS || own_row + row < ROWS) && (WHOLE_STEPS || step * L::BOXES * BOX_UNITS + own_k + k < UNITS);
      cp_async_weights(target + L::weights(box, block) + runs * L::BOX_WIDTH,
                       starts[PAIRED ? block % 2 : 0] + (K_STRIDED ? k * stride + row : row * stride + k), valid);
    }
    pipeline.full[stage.index].cp_async_arrive();
#pragma unroll
    for (int half = 0; half <= PAIRED; half++)
      starts[half] += L::BOXES * BOX_UNITS * (K_STRIDED ? run_stride(matrix_of(half)) : 1);
    if (thread == 0 && step == greater(STEPS - LEAD_STEPS, 0)) pipeline.wants_tile.arrive();
  }
}

// WEIGHT_THREADS threads load all weights.
inline void load_weights(const Arguments& a, Pipeline& pipeline, int thread) {
  Cursor<STAGES> stage;
  for_each_tile(pipeline, [&](const Tile& tile, Cursor<QUEUE>) {
    if (tile.shrinks()) return pass_tile<LoraShrink>(pipeline, tile, stage, thread == 0);
    with_matrix<UP_MATRICES | DOWN_MATRICES>(tile.matrix(), [&](auto chosen) {
      constexpr Matrix MATRIX = decltype(chosen)::VALUE;
      if constexpr (FormatOf<MATRIX>::GGUF) pass_tile<FormatOf<MATRIX>>(pipeline, tile, stage, thread == 0);
      else load_tile_weights<MATRIX>(a, pipeline, tile, stage, thread);
    });
    pass_stages(pipeline, stage, tile.expands());
  });
  cp_async_commit();
  cp_async_wait<0>();
}
