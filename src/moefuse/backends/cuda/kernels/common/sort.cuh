// Sorts slots by expert and cuts each expert's rows into groups. No result depends on the order within an expert.
#include "common/routing.cuh"

// A tile is TILE_WEIGHTS rows of a weight matrix times at most TILE_TOKENS rows of activations.
constexpr int TILE_WEIGHTS = 128 * CONSUMERS, GROUP_ROWS = GROUP_TILES * TILE_TOKENS;

constexpr int up_columns(bool shared) {
  return GATE_UP_DGRAD ? 0 : ceil_div((shared ? SHARED_WIDTH : WIDTH) * (GATED ? 2 : 1), TILE_WEIGHTS);
}
constexpr int DOWN_COLUMNS = DOWN_DGRAD ? 0 : ceil_div(HIDDEN, TILE_WEIGHTS);

// A work item is one tile for each block of a cluster.
constexpr int items_for(int token_tiles, int columns) { return ceil_div(token_tiles * columns, CLUSTER); }
// These count a group's work items for one GEMM. A LoRA's shrink tiles come first.
constexpr int shrink_items(int token_tiles, bool down, bool shared) {
  return !shared && rank_of(down ? DOWN : GATE) > 0 ? items_for(token_tiles, 1) : 0;
}
constexpr int gemm_items(int token_tiles, bool down, bool shared) {
  return shrink_items(token_tiles, down, shared) + items_for(token_tiles, down ? DOWN_COLUMNS : up_columns(shared));
}

// Prefix sums over the experts.
struct Totals {
  int rows, groups, up_items, down_items;

  Totals operator+(const Totals& o) const {
    return {rows + o.rows, groups + o.groups, up_items + o.up_items, down_items + o.down_items};
  }
};

inline Totals totals_of(int rows, bool shared) {
  const int tiles = ceil_div(rows, TILE_TOKENS);
  return {shared ? 0 : rows, ceil_div(rows, GROUP_ROWS), gemm_items(tiles, false, shared),
          gemm_items(tiles, true, shared)};
}

inline Totals sum_below_lane(Totals own) {
  const auto from_below = [&](int distance) {
    const auto field = [&](int value) { return __shfl_up_sync(WHOLE_WARP, value, distance); };
    const Totals below = {field(own.rows), field(own.groups), field(own.up_items), field(own.down_items)};
    return lane_id() >= distance ? below : Totals{};
  };
  for (int distance = 1; distance < lesser(32, EXPERTS); distance *= 2) own = own + from_below(distance);
  return from_below(1);
}

struct PlanScratch {
  int rows[EXPERTS];  // Each expert's row count, and later its first row.
  alignas(16) Totals of_warp[WARPS];
};

// Splits an expert's token tiles evenly into groups. All but the last fill whole work items, as `totals_of` assumes.
inline void write_groups(Group* groups, int expert, int rows, Totals before) {
  static_assert(GROUP_TILES % CLUSTER == 0);
#pragma unroll 1
  for (int left = ceil_div(rows, GROUP_ROWS); left > 0; left--) {
    const int own = left == 1 ? rows : ceil_div(ceil_div(rows, CLUSTER * TILE_TOKENS), left) * CLUSTER * TILE_TOKENS;
    groups[before.groups] = {expert, before.rows, own, before.up_items, before.down_items};
    Totals added = totals_of(own, expert < 0);
    added.rows = own;
    before = before + added;
    rows -= own;
  }
}

// The whole block turns `scratch.rows` from counts into first rows and, if it `writes`, fills the table of groups.
inline void lay_out_groups(PlanScratch& scratch, const Tables& tables, int tokens, bool writes) {
  constexpr int EACH = ceil_div(EXPERTS, THREADS), BUSY_WARPS = ceil_div(EXPERTS, 32 * EACH);
  const int first = threadIdx.x * EACH, end = min(first + EACH, EXPERTS), warp = warp_id();
  Totals own = {}, before = {};
  if (warp < BUSY_WARPS) {
    for (int expert = first; expert < end; expert++) own = own + totals_of(scratch.rows[expert], false);
    before = sum_below_lane(own);
    if (lane_id() == 31) scratch.of_warp[warp] = before + own;
  }
  if (SHARED && writes && threadIdx.x == THREADS - 1) write_groups(tables.groups, -1, tokens, {});
  if constexpr (BUSY_WARPS > 1) {
    __syncthreads();
    const Totals other = lane_id() < min(warp, BUSY_WARPS) ? scratch.of_warp[lane_id()] : Totals{};
    const auto all = [](int value) { return __reduce_add_sync(WHOLE_WARP, value); };
    before = before + Totals{all(other.rows), all(other.groups), all(other.up_items), all(other.down_items)};
  }
  if constexpr (SHARED) before = before + totals_of(tokens, true);
  for (int expert = first; expert < end; expert++) {
    const int rows = scratch.rows[expert];
    scratch.rows[expert] = before.rows;
    if (writes) write_groups(tables.groups, expert, rows, before);
    before = before + totals_of(rows, false);
    if (writes && expert == EXPERTS - 1) {
      tables.groups[before.groups] = {0, before.rows, 0, before.up_items, before.down_items};
      *tables.group_count = before.groups;
    }
  }
  __syncthreads();
}

#if FEW_TOKENS

// Each block of the `experts` kernel routes and sorts all tokens for itself, which is quicker than two more launches.
struct LocalPlan {
  static constexpr int SLOTS = WARPS * TOP_K;
  PlanScratch scratch;
  int experts[SLOTS], slots[SLOTS], group_count;
  float weights[SLOTS], shared_scores[WARPS];
  Group groups[lesser(SLOTS, EXPERTS) + SLOTS / GROUP_ROWS + 2];

  Tables tables(const Arguments&) { return {experts, weights, shared_scores, slots, &group_count, groups}; }

  void clear() {
    for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) scratch.rows[expert] = 0;
  }

  // Lane j counts the slots before the token's j-th that have its expert. All blocks must agree on that rank, so it
  // cannot be an atomic's result.
  int rank_of_slot(int token, int expert) const {
    const int lane = lane_id();
    int before[ceil_div(SLOTS, 32)], rank = 0;
#pragma unroll
    for (int i = 0; i < ceil_div(SLOTS, 32); i++)
      before[i] = 32 * i + lane < token * TOP_K ? experts[32 * i + lane] : -1;
#pragma unroll(TOP_K <= 10 ? TOP_K : 2)
    for (int choice = 0; choice < TOP_K; choice++) {
      const int chosen = __shfl_sync(WHOLE_WARP, expert, choice);
      int count = lane < choice && expert == chosen;
#pragma unroll
      for (int other : before) count += other == chosen;
      count = __reduce_add_sync(WHOLE_WARP, count);
      if (lane == choice) rank = count;
    }
    return rank;
  }

  void build(const Arguments& a) {
    const int token = warp_id(), slot = token * TOP_K + lane_id();
    const int expert = token < a.tokens ? assign_slots(a, tables(a), token, blockIdx.x == 0) : -1;
    if (expert >= 0) atomicAdd(&scratch.rows[expert], 1);
    __syncthreads();
    const int rank = token < a.tokens ? rank_of_slot(token, expert) : 0;
    lay_out_groups(scratch, tables(a), a.tokens, true);
    if (expert >= 0) slots[scratch.rows[expert] + rank] = slot;
    __syncthreads();
  }
};

#else

struct LocalPlan {
  Tables tables(const Arguments& a) { return global_tables(a); }
  void clear() {}
  void build(const Arguments&) {}
};

// A warp takes a token. Ranks are counted within the block first, to spare a popular expert's global counter.
extern "C" __global__ void __launch_bounds__(THREADS, 2) select(const __grid_constant__ Arguments a) {
  __shared__ int rows[EXPERTS];
  griddepcontrol_launch_dependents();
  for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) rows[expert] = 0;
  __syncthreads();
  griddepcontrol_wait();
  const int token = blockIdx.x * blockDim.x / 32 + warp_id();
  const int mine = token < a.tokens ? assign_slots(a, global_tables(a), token, true) : -1;
  const int rank = mine >= 0 ? atomicAdd(&rows[mine], 1) : 0;
  __syncthreads();
  for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x)
    if (rows[expert]) rows[expert] = atomicAdd(&a.counters->rows[expert], rows[expert]);
  __syncthreads();
  if (mine >= 0) a.ranks[token * TOP_K + lane_id()] = rows[mine] + rank;
}

// For a dgrad, whose slots come sorted, this one block replaces all kernels before `experts`.
extern "C" __global__ void __launch_bounds__(THREADS) adopt_plan(const __grid_constant__ Arguments a) {
  if constexpr (DGRAD) {
    __shared__ PlanScratch scratch;
    griddepcontrol_wait();
    for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS)
      scratch.rows[expert] = a.bounds[expert + 1] - a.bounds[expert];
    clear_counters(a);
    __syncthreads();
    lay_out_groups(scratch, global_tables(a), a.tokens, true);
  }
}

// A thread takes a slot.
extern "C" __global__ void __launch_bounds__(THREADS) sort(const __grid_constant__ Arguments a) {
  __shared__ PlanScratch scratch;
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  const int slot = blockIdx.x * THREADS + threadIdx.x;
  const bool exists = slot < a.tokens * TOP_K;
  const int mine = exists ? a.experts[slot] : -1, rank = exists ? a.ranks[slot] : 0;
  for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) scratch.rows[expert] = a.counters->rows[expert];
  __syncthreads();
  lay_out_groups(scratch, global_tables(a), a.tokens, blockIdx.x == 0);
  if (mine >= 0) a.slots[scratch.rows[mine] + rank] = slot;
}

#endif
