// A warp multiplies a chunk of weights by one token, from memory straight through registers.
#pragma once
#include "shares.cuh"

// A low and a high load are multiplied as 16 lines, each with four lanes' weights, by 8 columns, each with four lanes'
// activations. So the terms that count are on two diagonals: term g is in lane 4g + g / 2. Adds up those of a row.
template <int LANES> float2 diagonal_sums(const float (&products)[4]) {
  const bool odd = lane_id() & 4;
  float2 sums = {odd ? products[1] : products[0], odd ? products[3] : products[2]};
#pragma unroll
  for (int bit = 1; 4 * bit < LANES; bit *= 2) {
    sums.x += __shfl_xor_sync(WHOLE_WARP, sums.x, 4 * bit + bit / 2);
    sums.y += __shfl_xor_sync(WHOLE_WARP, sums.y, 4 * bit + bit / 2);
  }
  return sums;
}

// The activations for one piece of a weight row, paired as widening pairs the weights.
template <class Format> struct Inputs {
  static constexpr int PAIRS = Format::VALUES / 2;
  alignas(16) u32 pairs[4 * PAIRS];

  Inputs(const Element* start, bool real) {
#pragma unroll
    for (int i = 0; i < PAIRS; i++)
      reinterpret_cast<uint4*>(pairs)[i] = real ? reinterpret_cast<const uint4*>(start)[i] : uint4{};
  }
  u32 operator()(int index) const {
    const int first = index / PAIRS * PAIRS + index % PAIRS / 2;
    return PAIRS == 1 ? pairs[index] : __byte_perm(pairs[first], pairs[first + PAIRS / 2], index % 2 ? 0x7632 : 0x5410);
  }
};

// One piece of a row, with all that is needed to widen it. It has one group, or two.
template <Matrix MATRIX> struct Piece {
  using Format = FormatOf<MATRIX>;
  static constexpr int GROUP = Format::GROUP ? Format::GROUP : 1 << 30, GROUPS = ceil_div(4 * Format::VALUES, GROUP);
  struct alignas(GROUPS * sizeof(typename Format::Scale)) Scales {
    typename Format::Scale of[GROUPS];
  };
  uint4 words;
  Scales scales = {};
  typename Format::Zero zero = {};

  void load_groups(const Arguments& a, int expert, int row, u32 piece) {
    const int index = piece / (GROUPS * GROUP / (4 * Format::VALUES));
    if constexpr (given<typename Format::Scale>)
      scales = load_entry<Scales>(a.side_at<MATRIX, SCALE_SIDE>(expert, row), index);
    zero = load_entry<typename Format::Zero>(a.side_at<MATRIX, ZERO_SIDE>(expert, row), index);
  }
  void widen(u32 (&pairs)[2 * Format::VALUES]) const {
    const Format groups(two(scales.of[0], scales.of[GROUPS - 1]), two(zero, zero));
    const u32 all[4] = {words.x, words.y, words.z, words.w};
#pragma unroll
    for (int i = 0; i < 4; i++) groups.widen(all[i], i * GROUPS / 4, pairs + i * Format::VALUES / 2);
  }
};

// Adds `weight` times chunk `place` of the unit at `first_row` to its rows' `sums`. Does nothing but call
// `before_inputs`, once its weights are on their way, if `expert` is negative.
template <Matrix MATRIX, class Cut, class Wait>
void multiply_chunk(const Arguments& a, int expert, int first_row, int place, const Element* input, float weight,
                    float* sums, Wait before_inputs) {
  using Format = FormatOf<MATRIX>;
  constexpr bool PAIRED = GATED && MATRIX % 3 == 0;
  constexpr int PAIRS = Cut::PAIRS, SPANS = Cut::SPANS, LANES = Cut::LANES;
  const int lane = lane_id(), own_row = lane / LANES;
  const auto piece_of = [&](int span) { return place * Cut::LENGTH + span * LANES + lane % LANES; };
  const auto exists = [&](int span) { return expert >= 0 && piece_of(span) < ROW_PIECES<MATRIX>; };
  const auto row_of = [&](int pair, int half) {
    return first_row + own_row + pair * Cut::ABREAST + (PAIRED ? 0 : half * Cut::HALF);
  };
  // Where neighbouring rows share their entries, so does each half of a unit.
  const auto row_in = [&](Side side, int pair, int half) {
    const int row = row_of(grid_of(MATRIX, side).rows_sharing > 1 ? 0 : pair, half);
    return PAIRED ? gated_row(MATRIX, row, half) : row;
  };

  Piece<MATRIX> pieces[PAIRS][SPANS][2];
  typename Format::Factor factors[PAIRS][2];
#pragma unroll
  for (int i = 0; i < LOADS; i++) {
    const int pair = i / 2 / SPANS, span = i / 2 % SPANS, half = i % 2;
    const Element* row = a.run_at(Matrix(MATRIX + (PAIRED ? half : 0)), expert, row_of(pair, half));
    pieces[pair][span][half].words = load_once(row + 8 * piece_of(span), exists(span));
  }
#pragma unroll
  for (int i = 0; i < LOADS; i++) {
    const int pair = i / 2 / SPANS, span = i / 2 % SPANS, half = i % 2;
    if (exists(span)) pieces[pair][span][half].load_groups(a, expert, row_in(SCALE_SIDE, pair, half), piece_of(span));
    factors[pair][half] = load_entry<typename Format::Factor>(
        a.side_at<MATRIX, FACTOR_SIDE>(max(expert, 0), row_in(FACTOR_SIDE, pair, half)));
  }
  before_inputs();
  if (expert < 0) return;

  float products[PAIRS][4] = {};
#pragma unroll
  for (int span = 0; span < SPANS; span++) {
    const Inputs<Format> inputs(input + 4 * Format::VALUES * piece_of(span), exists(span));
#pragma unroll
    for (int pair = 0; pair < PAIRS; pair++) {
      u32 low[2 * Format::VALUES], high[2 * Format::VALUES];
      pieces[pair][span][0].widen(low), pieces[pair][span][1].widen(high);
#pragma unroll
      for (int i = 0; i < 2 * Format::VALUES; i += 2)
        warp_product<Element>(products[pair], low[i], high[i], low[i + 1], high[i + 1], inputs(i), inputs(i + 1));
    }
  }
#pragma unroll
  for (int pair = 0; pair < PAIRS; pair++) {
    const float2 total = diagonal_sums<LANES>(products[pair]);
    if (lane % LANES != lane / 8 / (LANES / 8) * (LANES / 8)) continue;  // the row's first lane on the diagonal adds
    float* const row = sums + pair * Cut::ABREAST + own_row;
    row[0] += weight * factor_from<Format>(factors[pair][0]) * total.x;
    row[Cut::HALF] += weight * factor_from<Format>(factors[pair][1]) * total.y;
  }
}
