// Adapters for one token, read where they lie and in their own dtypes. Warp w takes ranks w, w + WARPS and so on
// through both factors, and adds the result to its own sums, so that no warp waits for another.
#pragma once
#include "shares.cuh"

template <class T, i64 PER_EXPERT, i64 PER_ROW, i64 PER_COLUMN> struct Factor {
  static const T* at(const void* start, int expert, int row, int column) {
    return static_cast<const T*>(start) + expert * PER_EXPERT + row * PER_ROW + column * PER_COLUMN;
  }
};
template <Matrix MATRIX> auto* row_of_a(const Arguments& a, int expert, int rank) {  // dense and aligned
  return Nth<2 * (MATRIX == DOWN), FACTORS>::at(a.adapters[MATRIX == DOWN].a, expert, rank, 0);
}
template <Matrix MATRIX> auto* entry_of_b(const Arguments& a, int expert, int row, int rank) {
  return Nth<2 * (MATRIX == DOWN) + 1, FACTORS>::at(a.adapters[MATRIX == DOWN].b, expert, row, rank);
}

// An entry of `Adapter::narrowed`. Many blocks compute it, of which one `keeps` it.
template <Matrix MATRIX> float scaled(const Arguments& a, int slot, int rank, float product, bool keeps) {
  const float value = a.adapter_scales[MATRIX == DOWN] * product;
  if (SAVES && keeps && lane_id() == 0)
    a.adapters[MATRIX == DOWN].narrowed[slot * rank_of(MATRIX) + rank] = narrow<Element>(value);
  return value;
}

constexpr int SHARE_OUTPUTS = UpShares<GATE>::EACH * UpCut<GATE>::OUTPUTS;

// `parts` holds a partial sum of the second adapter for each rank and each part of an up share that is in one slot.
inline float* partial_sum(const Arguments& a, int rank, int share, int slot) {
  return reinterpret_cast<float*>(a.parts) + rank * (UpShares<GATE>::COUNT + TOP_K) + share + slot;
}

// Calls `work(rank, slot, first, end)` for this warp's ranks and those parts, which are runs of the slot's outputs.
template <int RANK, class Work> void for_each_part(const int* experts, int share, Work work) {
  const int first = share * SHARE_OUTPUTS, end = min(first + SHARE_OUTPUTS, TOP_K * WIDTH);
#pragma unroll 1
  for (int rank = warp_id(); rank < RANK; rank += WARPS)
#pragma unroll 1
    for (int slot = first / WIDTH; slot * WIDTH < end; slot++)
      if (experts[slot] >= 0) work(rank, slot, max(first - slot * WIDTH, 0), min(end - slot * WIDTH, WIDTH));
}

// While an up share's first weights load. Fetching the scattered entries of b as well costs more than it saves.
inline void warm_adapters(const Arguments& a, const int* experts, int share) {
  for_each_part<GATE_UP_RANK>(experts, share, [&](int rank, int slot, int, int) {
    const auto* const row = row_of_a<GATE>(a, experts[slot], rank);
    if (lane_id() == 0) prefetch_run(row, HIDDEN * sizeof(*row));
  });
  for_each_part<DOWN_RANK>(experts, share, [&](int rank, int slot, int first, int end) {
    for (int output = first + lane_id(); output < end; output += 32)
      prefetch(row_of_a<DOWN>(a, experts[slot], rank) + output);
  });
}

template <class T> float times_token(const Arguments& a, const T* row) {
  float total = 0;
#pragma unroll 4
  for (int k = 8 * lane_id(); k < HIDDEN; k += 256) {
    alignas(16) float factors[8], inputs[8];
    const uint4* const pieces = reinterpret_cast<const uint4*>(row + k);
    if constexpr (same<T, float>)
      for (int i = 0; i < 2; i++) reinterpret_cast<uint4*>(factors)[i] = __ldcg(pieces + i);
    else unpack<T>(factors, __ldcg(pieces));
    unpack<Element>(inputs, *reinterpret_cast<const uint4*>(a.x + k));
#pragma unroll
    for (int i = 0; i < 8; i++) total = fmaf(factors[i], inputs[i], total);
  }
  return sum_of_lanes(total);
}

inline void add_first_adapter(const Arguments& a, const Tables& tables, int share, float* sums) {
  using Cut = UpCut<GATE>;
  for_each_part<GATE_UP_RANK>(tables.experts, share, [&](int rank, int slot, int first, int end) {
    const int expert = tables.experts[slot];
    const float product = times_token(a, row_of_a<GATE>(a, expert, rank));
    const float narrowed =
        scaled<GATE>(a, slot, rank, product, first == 0) * (WEIGHT_ON_INPUT ? tables.weights[slot] : 1);
#pragma unroll
    for (int i = 0; i < ceil_div(SHARE_OUTPUTS, 32) * (1 + GATED); i++) {
      const int half = GATED ? i % 2 : 0, output = first + i / (1 + GATED) * 32 + lane_id(), own = min(output, end - 1);
      const auto* const entry = entry_of_b<GATE>(a, expert, GATED ? gated_row(GATE, own, half) : own, rank);
      const u32 place = slot * WIDTH + output - share * SHARE_OUTPUTS;
      if (const float term = narrowed * widen(load_constant(entry)); output < end)
        sums[place / Cut::OUTPUTS * Cut::ROWS + half * Cut::HALF + place % Cut::OUTPUTS] += term;
    }
    __syncwarp();
  });
}

// Once the block has stored an up share's outputs.
inline void narrow_outputs(const Arguments& a, const int* experts, int share) {
  for_each_part<DOWN_RANK>(experts, share, [&](int rank, int slot, int first, int end) {
    float total = 0;
#pragma unroll
    for (int done = 0; done < SHARE_OUTPUTS; done += 32) {
      const int output = first + done + lane_id(), own = min(output, end - 1);
      const float h = widen(Element{__ldcg(&a.h[slot * WIDTH + own].bits)});
      const float term = h * widen(row_of_a<DOWN>(a, experts[slot], rank)[own]);
      total += output < end ? term : 0;
    }
    if (total = sum_of_lanes(total); lane_id() == 0) *partial_sum(a, rank, share, slot) = total;
  });
}

// This lane's part of a slot's h times a row of the second adapter's a.
inline float partial_sums_of(const Arguments& a, int rank, int slot, bool real) {
  const int last = ((slot + 1) * WIDTH - 1) / SHARE_OUTPUTS;
  float total = 0;
#pragma unroll
  for (int first = slot * WIDTH / SHARE_OUTPUTS; first <= last; first += 32)
    total += real && first + lane_id() <= last ? __ldcg(partial_sum(a, rank, first + lane_id(), slot)) : 0;
  return total;
}

inline void add_second_adapter(const Arguments& a, const Tables& tables, int share, float* sums) {
  constexpr int ROWS = DownShares::EACH * DownCut::ROWS;
#pragma unroll 1
  for (int rank = warp_id(); rank < DOWN_RANK; rank += WARPS) {
    float narrowed[TOP_K], totals[ceil_div(ROWS, 32)] = {};
#pragma unroll
    for (int slot = 0; slot < TOP_K; slot++) narrowed[slot] = partial_sums_of(a, rank, slot, tables.experts[slot] >= 0);
#pragma unroll
    for (int i = 0; i < TOP_K * ceil_div(ROWS, 32); i++) {
      const int slot = i % TOP_K, pass = i / TOP_K, expert = tables.experts[slot];
      const int row = min(share * ROWS + min(32 * pass + lane_id(), ROWS - 1), HIDDEN - 1);
      if (pass == 0)
        narrowed[slot] = scaled<DOWN>(a, slot, rank, sum_of_lanes(narrowed[slot]), share == 0) *
                         (WEIGHT_ON_INPUT ? 1 : tables.weights[slot]);
      const float term = narrowed[slot] * widen(load_constant(entry_of_b<DOWN>(a, max(expert, 0), row, rank)));
      totals[pass] += expert >= 0 ? term : 0;
    }
#pragma unroll
    for (int pass = 0; pass < ceil_div(ROWS, 32); pass++)
      if (const int row = 32 * pass + lane_id(); row < ROWS) sums[row] += totals[pass];
  }
}
