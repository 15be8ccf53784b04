// LoRA in the GEMV, with factors read in place and in their own dtypes. Warp w takes ranks w, w + WARPS and so on
// through shrink and expand, and adds the result to its own partial sums, so that no warp waits for another.
#include "common/gemv_tiling.cuh"

template <class T, i64 PER_EXPERT, i64 PER_ROW, i64 PER_COLUMN> struct Factor {
  static const T* at(const void* start, int expert, int row, int column) {
    return static_cast<const T*>(start) + expert * PER_EXPERT + row * PER_ROW + column * PER_COLUMN;
  }
};
template <Matrix MATRIX> auto* row_of_a(const Arguments& a, int expert, int rank) {  // Rows are dense and aligned.
  return Nth<2 * (MATRIX == DOWN), FACTORS>::at(a.loras[MATRIX == DOWN].a, expert, rank, 0);
}
template <Matrix MATRIX> auto* entry_of_b(const Arguments& a, int expert, int row, int rank) {
  return Nth<2 * (MATRIX == DOWN) + 1, FACTORS>::at(a.loras[MATRIX == DOWN].b, expert, row, rank);
}

// Returns an entry of `Lora::shrunk`. Many blocks compute it, of which one `keeps` it.
template <Matrix MATRIX> float scaled(const Arguments& a, int slot, int rank, float dot, bool keeps) {
  const float value = a.lora_scales[MATRIX == DOWN] * dot;
  if (SAVES && keeps && lane_id() == 0)
    a.loras[MATRIX == DOWN].shrunk[slot * rank_of(MATRIX) + rank] = from_float<Element>(value);
  return value;
}

constexpr int ITEM_OUTPUTS = UpItems<GATE>::EACH * UpTiling<GATE>::OUTPUTS;

// `parts` holds the down LoRA's split-K shrink: a partial sum for each rank and each part of an up item in one slot.
inline float* partial_sum(const Arguments& a, int rank, int item, int slot) {
  return reinterpret_cast<float*>(a.parts) + rank * (UpItems<GATE>::COUNT + TOP_K) + item + slot;
}

// Calls `work(rank, slot, first, end)` for this warp's ranks and those parts, which are runs of the slot's outputs.
template <int RANK, class Work> void for_each_part(const int* experts, int item, Work work) {
  const int first = item * ITEM_OUTPUTS, end = min(first + ITEM_OUTPUTS, TOP_K * WIDTH);
#pragma unroll 1
  for (int rank = warp_id(); rank < RANK; rank += WARPS)
#pragma unroll 1
    for (int slot = first / WIDTH; slot * WIDTH < end; slot++)
      if (experts[slot] >= 0) work(rank, slot, max(first - slot * WIDTH, 0), min(end - slot * WIDTH, WIDTH));
}

// Runs while an up item's first weights load. Prefetching the scattered entries of b too costs more than it saves.
inline void prefetch_loras(const Arguments& a, const int* experts, int item) {
  for_each_part<GATE_UP_RANK>(experts, item, [&](int rank, int slot, int, int) {
    const auto* const row = row_of_a<GATE>(a, experts[slot], rank);
    if (lane_id() == 0) cp_async_bulk_prefetch(row, HIDDEN * sizeof(*row));
  });
  for_each_part<DOWN_RANK>(experts, item, [&](int rank, int slot, int first, int end) {
    for (int output = first + lane_id(); output < end; output += 32)
      prefetch_l2(row_of_a<DOWN>(a, experts[slot], rank) + output);
  });
}

template <class T> float times_token(const Arguments& a, const T* row) {
  float total = 0;
#pragma unroll 4
  for (int k = 8 * lane_id(); k < HIDDEN; k += 256) {
    alignas(16) float factors[8], inputs[8];
    const uint4* const vecs = reinterpret_cast<const uint4*>(row + k);
    if constexpr (same<T, float>)
      for (int i = 0; i < 2; i++) reinterpret_cast<uint4*>(factors)[i] = __ldcg(vecs + i);
    else unpack<T>(factors, __ldcg(vecs));
    unpack<Element>(inputs, *reinterpret_cast<const uint4*>(a.x + k));
#pragma unroll
    for (int i = 0; i < 8; i++) total = fmaf(factors[i], inputs[i], total);
  }
  return sum_of_lanes(total);
}

inline void add_gate_up_lora(const Arguments& a, const Tables& tables, int item, float* sums) {
  using Tiling = UpTiling<GATE>;
  for_each_part<GATE_UP_RANK>(tables.experts, item, [&](int rank, int slot, int first, int end) {
    const int expert = tables.experts[slot];
    const float dot = times_token(a, row_of_a<GATE>(a, expert, rank));
    const float shrunk = scaled<GATE>(a, slot, rank, dot, first == 0) * (WEIGHT_ON_INPUT ? tables.weights[slot] : 1);
#pragma unroll
    for (int i = 0; i < ceil_div(ITEM_OUTPUTS, 32) * (1 + GATED); i++) {
      const int half = GATED ? i % 2 : 0, output = first + i / (1 + GATED) * 32 + lane_id(), own = min(output, end - 1);
      const auto* const entry = entry_of_b<GATE>(a, expert, GATED ? gated_row(GATE, own, half) : own, rank);
      const u32 place = slot * WIDTH + output - item * ITEM_OUTPUTS;
      if (const float term = shrunk * to_float(load_constant(entry)); output < end)
        sums[place / Tiling::OUTPUTS * Tiling::ROWS + half * Tiling::HALF + place % Tiling::OUTPUTS] += term;
    }
    __syncwarp();
  });
}

// Shrinks an up item's outputs for the down LoRA, once the block has stored them.
inline void shrink_outputs(const Arguments& a, const int* experts, int item) {
  for_each_part<DOWN_RANK>(experts, item, [&](int rank, int slot, int first, int end) {
    float total = 0;
#pragma unroll
    for (int done = 0; done < ITEM_OUTPUTS; done += 32) {
      const int output = first + done + lane_id(), own = min(output, end - 1);
      const float h = to_float(Element{__ldcg(&a.h[slot * WIDTH + own].bits)});
      const float term = h * to_float(row_of_a<DOWN>(a, experts[slot], rank)[own]);
      total += output < end ? term : 0;
    }
    if (total = sum_of_lanes(total); lane_id() == 0) *partial_sum(a, rank, item, slot) = total;
  });
}

// Returns this lane's part of a slot's h times a row of the down LoRA's a.
inline float partial_sums_of(const Arguments& a, int rank, int slot, bool valid) {
  const int last = ((slot + 1) * WIDTH - 1) / ITEM_OUTPUTS;
  float total = 0;
#pragma unroll
  for (int first = slot * WIDTH / ITEM_OUTPUTS; first <= last; first += 32)
    total += valid && first + lane_id() <= last ? __ldcg(partial_sum(a, rank, first + lane_id(), slot)) : 0;
  return total;
}

inline void add_down_lora(const Arguments& a, const Tables& tables, int item, float* sums) {
  constexpr int ROWS = DownItems::EACH * DownTiling::ROWS;
#pragma unroll 1
  for (int rank = warp_id(); rank < DOWN_RANK; rank += WARPS) {
    float shrunk[TOP_K], totals[ceil_div(ROWS, 32)] = {};
#pragma unroll
    for (int slot = 0; slot < TOP_K; slot++) shrunk[slot] = partial_sums_of(a, rank, slot, tables.experts[slot] >= 0);
#pragma unroll
    for (int i = 0; i < TOP_K * ceil_div(ROWS, 32); i++) {
      const int slot = i % TOP_K, pass = i / TOP_K, expert = tables.experts[slot];
      const int row = min(item * ROWS + min(32 * pass + lane_id(), ROWS - 1), HIDDEN - 1);
      if (pass == 0)
        shrunk[slot] = scaled<DOWN>(a, slot, rank, sum_of_lanes(shrunk[slot]), item == 0) *
                       (WEIGHT_ON_INPUT ? 1 : tables.weights[slot]);
      const float term = shrunk[slot] * to_float(load_constant(entry_of_b<DOWN>(a, max(expert, 0), row, rank)));
      totals[pass] += expert >= 0 ? term : 0;
    }
#pragma unroll
    for (int pass = 0; pass < ceil_div(ROWS, 32); pass++)
      if (const int row = 32 * pass + lane_id(); row < ROWS) sums[row] += totals[pass];
  }
}
