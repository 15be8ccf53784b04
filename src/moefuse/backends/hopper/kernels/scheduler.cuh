// Hands out tiles by ticket, and tells other blocks which are done.
//
// A tile waits only for tiles with lower tickets, and only a running block holds a ticket. So the kernel makes progress
// with any number of its blocks resident, whatever else shares the GPU.
#pragma once
#include "pipeline.cuh"

// Tickets run through segments: the up tiles of each group in turn, then the down tiles of each.
struct Segment {
  int end = 0;  // its tickets are those from the end of the segment before
  int group = 0;
  bool down = false;

  Segment() = default;
  Segment(const Group* groups, int count, int index) : down(index >= count) {
    group = min(down ? index - count : index, count - 1);
    end = groups[down ? count : group + 1].up_tickets_before + groups[down ? group + 1 : 0].down_tickets_before;
  }
};

// `remaining` counts the segment's tickets from this one on. Neighbouring tickets share their weights.
inline Tile tile_of(const Group& group, int index, bool down, int remaining) {
  const int token_tiles = ceil_div(group.rows, TILE_TOKENS);
  const bool shared = group.expert < 0;
  const int ticket = gemm_tickets(token_tiles, down, shared) - remaining,
            narrows = narrow_tickets(token_tiles, down, shared);
  const bool narrow = ADAPTED && ticket < narrows;
  const u32 place = (narrow ? ticket : ticket - narrows) * CLUSTER + block_rank();
  // Token tiles are as even as the steps of their widths allow.
  constexpr int STEP = FP8_PRODUCTS ? 64 : 8;
  const u32 steps = ceil_div(group.rows, STEP), token_tile = place % token_tiles;
  const int start = STEP * (steps * token_tile / token_tiles), end = STEP * (steps * (token_tile + 1) / token_tiles);
  const int first_weight = place / token_tiles * TILE_WEIGHTS;
  const bool twinned = CLUSTER > 1 && token_tile != (block_rank() ? 0 : token_tiles - 1);
  return {min(end, group.rows) - start,
          group.first_row + start,
          first_weight,
          group.expert,
          index,
          down ? gemm_tickets(token_tiles, false, shared) * CLUSTER : 0,
          down,
          token_tiles == 1 || (twinned && token_tiles == 2),
          twinned,
          narrow,
          short(narrows * CLUSTER)};
}

inline int take_ticket(const Arguments& a) {
  int* const counter = PARTITIONS == 1 ? &a.counters->tickets : &a.counters->other_tickets[a.share];
  return lane_id() == 0 && block_rank() == 0 ? atomicAdd(counter, 1) : 0;
}

// In partitions each launch has one GEMM's tickets to itself, and passes over those for other shares' columns.
inline bool in_share(const Arguments& a, const Tile& tile) {
  static_assert(PARTITIONS == 1 || CLUSTER == 1);
  const int columns = tile.down ? DOWN_COLUMNS : up_columns(tile.shared());
  return PARTITIONS == 1 || tile.first_weight / TILE_WEIGHTS * PARTITIONS / columns == a.share % PARTITIONS;
}

// From the thread that took it to the scheduling warps of the whole cluster.
inline int spread_ticket(Pipeline& pipeline, Cursor<Pipeline::HANDOVERS>& handover, int ticket) {
  if (CLUSTER > 1 && lane_id() == 0) {
    Barrier& handed = pipeline.handed[handover.index];
    if (block_rank() == 0) {
      handed.send(1, &pipeline.tickets[handover.index], ticket);
    } else {
      handed.arrive_expecting(sizeof(int));
      handed.wait(handover.parity);
      ticket = pipeline.tickets[handover.index];
    }
  }
  handover.advance();
  return agreed(ticket);
}

// One warp. Each lane holds one of 32 consecutive segments.
inline void schedule_tiles(const Arguments& a, Pipeline& pipeline, const Tables& tables, int ticket) {
  const int count = *tables.group_count, lane = lane_id();
  const int up_tickets = tables.groups[count].up_tickets_before, gemm = PARTITIONS == 1 ? -1 : a.share / PARTITIONS;
  const int first = gemm == 1 ? up_tickets : 0,
            end = up_tickets + (gemm == 0 ? 0 : tables.groups[count].down_tickets_before);
  Segment segment;
  Group group;
  int next_segment = lane;
  Cursor<1> appetite;
  Cursor<Pipeline::HANDOVERS> handover;
  for (Cursor<QUEUE> entry;; entry.advance(), appetite.advance()) {
    Tile tile = {};
    for (; (ticket = first + spread_ticket(pipeline, handover, ticket)) < end; ticket = take_ticket(a), tile = {}) {
      u32 later;
      while (!(later = __ballot_sync(WHOLE_WARP, ticket < segment.end))) {
        segment = Segment(tables.groups, count, next_segment);
        group = tables.groups[segment.group];
        next_segment += 32;
      }
      const auto found = [&](int value) { return __shfl_sync(WHOLE_WARP, value, __ffs(later) - 1); };
      const Group own = {found(group.expert), found(group.first_row), found(group.rows)};
      tile = tile_of(own, found(segment.group), found(segment.down), found(segment.end) - ticket);
      if (in_share(a, tile)) break;
    }

    pipeline.retired[entry.index].wait(entry.parity ^ 1);
    int slots[ceil_div(TILE_TOKENS, 32)];
#pragma unroll
    for (int i = 0; i < ceil_div(TILE_TOKENS, 32); i++)
      if (32 * i + lane < tile.rows && !tile.shared()) slots[i] = tables.slots[tile.first_row + 32 * i + lane];
    // Looking now spares the gather a trip to L2. With few tokens it would only hold up the weights.
    if (!FEW_TOKENS && tile.down && lane == 0 && load_acquire(&a.counters->groups[tile.group].up_tiles) >= tile.awaited)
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
    pipeline.hungry.wait(appetite.parity);  // a ticket taken early would be kept from an idle block
    ticket = take_ticket(a);
  }
}

// One thread. A release waits for the block's stores to reach L2, which the consumers have no time for.
inline void publish_tiles(const Arguments& a, Pipeline& pipeline) {
  for_each_tile(pipeline, [&](const Tile& tile, Cursor<QUEUE> entry) {
    pipeline.stored[entry.index].wait(entry.parity);
    pipeline.retired[entry.index].arrive();
    Progress& progress = a.counters->groups[tile.group];
    if (tile.narrow()) count_release(&progress.narrow_tiles[tile.down]);
    count_release(tile.down ? &a.counters->done : &progress.up_tiles);
  });
}
