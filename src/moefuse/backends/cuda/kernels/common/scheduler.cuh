// The tile scheduler: blocks take tile indices from an atomic counter, and publish which tiles are done.
//
// A tile waits only for tiles with lower indices, and only a running block holds an index. So the kernel makes progress
// with any number of its blocks resident, whatever else shares the GPU.
#include "common/pipeline.cuh"

// Tile indices run through segments: the up tiles of each group in turn, then the down tiles of each.
struct Segment {
  int end = 0;  // Its indices start at the previous segment's end.
  int group = 0;
  bool down = false;

  Segment() = default;
  Segment(const Group* groups, int count, int index) : down(index >= count) {
    group = min(down ? index - count : index, count - 1);
    end = groups[down ? count : group + 1].up_items_before + groups[down ? group + 1 : 0].down_items_before;
  }
};

// W4A8 quantizes all rows of h between the GEMMs. The first group's counter counts all up tiles, and then those rows.
inline int rows_to_quantize(const Arguments& a, const Group& totals) {
  return totals.first_row + (SHARED && FormatOf<SHARED_DOWN>::FOLDED ? a.tokens : 0);
}

// `remaining` counts the segment's indices from this one on. Neighbouring indices share their weights.
inline Tile tile_of(const Group& group, int index, bool down, int remaining) {
  const int token_tiles = ceil_div(group.rows, TILE_TOKENS);
  const bool shared = group.expert < 0;
  const int tile_index = gemm_items(token_tiles, down, shared) - remaining,
            shrink_count = shrink_items(token_tiles, down, shared);
  const bool shrink = HAS_LORA && tile_index < shrink_count;
  const u32 place = (shrink ? tile_index : tile_index - shrink_count) * CLUSTER + block_rank();
  // Token tiles are as even as the step of the MMA's token dimension allows.
  constexpr int STEP = WGMMA_FP8 ? 64 : 8;
  const u32 steps = ceil_div(group.rows, STEP), token_tile = place % token_tiles;
  const int start = STEP * (steps * token_tile / token_tiles), end = STEP * (steps * (token_tile + 1) / token_tiles);
  const int first_weight = place / token_tiles * TILE_WEIGHTS;
  const bool multicast = CLUSTER > 1 && token_tile != (block_rank() ? 0 : token_tiles - 1);
  return {min(end, group.rows) - start,
          group.first_row + start,
          first_weight,
          group.expert,
          index,
          down ? gemm_items(token_tiles, false, shared) * CLUSTER : 0,
          down,
          token_tiles == 1 || (multicast && token_tiles == 2),
          multicast,
          shrink,
          short(shrink_count * CLUSTER)};
}

inline int take_tile_index(const Arguments& a) {
  int* const counter = PARTITIONS == 1 ? &a.counters->next_index : &a.counters->other_indices[a.partition];
  return lane_id() == 0 && block_rank() == 0 ? atomicAdd(counter, 1) : 0;
}

// In partitions each launch counts through one GEMM's tile indices, and skips the columns of other partitions.
inline bool in_partition(const Arguments& a, const Tile& tile) {
  static_assert(PARTITIONS == 1 || CLUSTER == 1);
  const int columns = tile.down ? DOWN_COLUMNS : up_columns(tile.shared());
  return PARTITIONS == 1 || tile.first_weight / TILE_WEIGHTS * PARTITIONS / columns == a.partition % PARTITIONS;
}

// Passes a tile index from the thread that took it to the scheduler warps of the whole cluster.
inline int broadcast_tile_index(Pipeline& pipeline, Cursor<Pipeline::HANDOVERS>& handover, int tile_index) {
  if (CLUSTER > 1 && lane_id() == 0) {
    Mbarrier& handed = pipeline.handed[handover.index];
    if (block_rank() == 0) {
      handed.st_async(1, &pipeline.tile_indices[handover.index], tile_index);
    } else {
      handed.arrive_expect_tx(sizeof(int));
      handed.wait(handover.parity);
      tile_index = pipeline.tile_indices[handover.index];
    }
  }
  handover.advance();
  return warp_uniform(tile_index);
}

// One warp runs this. Each lane holds one of 32 consecutive segments.
inline void schedule_tiles(const Arguments& a, Pipeline& pipeline, const Tables& tables, int tile_index) {
  const int count = *tables.group_count, lane = lane_id();
  const int up_items = tables.groups[count].up_items_before, gemm = PARTITIONS == 1 ? -1 : a.partition / PARTITIONS;
  const int first = gemm == 1 ? up_items : 0, end = up_items + (gemm == 0 ? 0 : tables.groups[count].down_items_before);
  const int before_down = W4A8 ? CLUSTER * up_items + rows_to_quantize(a, tables.groups[count]) : 0;
  Segment segment;
  Group group;
  int next_segment = lane;
  Cursor<1> request;
  Cursor<Pipeline::HANDOVERS> handover;
  for (Cursor<QUEUE> entry;; entry.advance(), request.advance()) {
    Tile tile = {};
    for (; (tile_index = first + broadcast_tile_index(pipeline, handover, tile_index)) < end;
         tile_index = take_tile_index(a), tile = {}) {
      u32 later;
      while (!(later = __ballot_sync(WHOLE_WARP, tile_index < segment.end))) {
        segment = Segment(tables.groups, count, next_segment);
        group = tables.groups[segment.group];
        next_segment += 32;
      }
      const auto found = [&](int value) { return __shfl_sync(WHOLE_WARP, value, __ffs(later) - 1); };
      const Group own = {found(group.expert), found(group.first_row), found(group.rows)};
      tile = tile_of(own, found(segment.group), found(segment.down), found(segment.end) - tile_index);
      if constexpr (W4A8) tile.group = 0, tile.awaited = tile.down ? before_down : 0;
      if (in_partition(a, tile)) break;
    }

    pipeline.retired[entry.index].wait(entry.parity ^ 1);
    int slots[ceil_div(TILE_TOKENS, 32)];
#pragma unroll
    for (int i = 0; i < ceil_div(TILE_TOKENS, 32); i++)
      if (32 * i + lane < tile.rows && !tile.shared()) slots[i] = tables.slots[tile.first_row + 32 * i + lane];
    // Checking now saves the gather a trip to L2. With few tokens it would only delay the weights.
    if (!FEW_TOKENS && tile.down && lane == 0 && ld_acquire(&a.counters->groups[tile.group].up_tiles) >= tile.awaited)
      tile.awaited = 0;
#pragma unroll
    for (int i = 0; i < ceil_div(TILE_TOKENS, 32); i++)
      if (32 * i + lane < tile.rows && !tile.shared()) pipeline.slots[entry.index][32 * i + lane] = slots[i];
    __syncwarp();
    if (lane == 0) {
      pipeline.tiles[entry.index] = tile;
      pipeline.posted[entry.index].arrive();
    }
    if (tile.rows == 0) return;
    pipeline.wants_tile.wait(request.parity);  // An index taken early would be kept from an idle block.
    tile_index = take_tile_index(a);
  }
}

// One thread runs this. A release waits for the block's stores to reach L2, which the consumers have no time for.
inline void publish_tiles(const Arguments& a, Pipeline& pipeline) {
  for_each_tile(pipeline, [&](const Tile& tile, Cursor<QUEUE> entry) {
    pipeline.stored[entry.index].wait(entry.parity);
    pipeline.retired[entry.index].arrive();
    Progress& progress = a.counters->groups[tile.group];
    if (tile.shrinks()) red_release(&progress.shrink_tiles[tile.down]);
    red_release(tile.down ? &a.counters->done : &progress.up_tiles);
  });
}
