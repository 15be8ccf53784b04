// How the one-token kernel cuts the two GEMMs: into shares for blocks, of units of rows, of chunks for warps.
#pragma once
#include "arguments.cuh"

// Of 16 bytes, that a thread has in flight. More would only delay the signal between the GEMMs.
constexpr int LOADS = 8;

template <Matrix MATRIX> constexpr int ROW_PIECES = depth_of(MATRIX) * FormatOf<MATRIX>::BITS / 128;  // of 16 bytes

// The longest span that leaves few lanes idle at the end of a row.
constexpr int lanes_for(int pieces, int lanes = 32) {
  return lanes == 8 || 8 * ceil_div(pieces, lanes) * lanes <= 9 * pieces ? lanes : lanes_for(pieces, lanes / 2);
}

// One load takes a span, of LANES pieces, from each of ABREAST rows. A unit is HALF low and HALF high rows, and a
// chunk SPANS spans of each. Packed weights need more activations for each byte, so more rows share them.
template <int PIECES, bool PACKED> struct Cut {
  static constexpr int LANES = PACKED ? lanes_for(PIECES) : 32, ABREAST = 32 / LANES;
  static constexpr int SPANS = PACKED ? 1 : PIECES >= 8 * LANES ? 4 : PIECES % (2 * LANES) == 0 ? 2 : 1;
  static constexpr int PAIRS = LOADS / 2 / SPANS, HALF = PAIRS * ABREAST, ROWS = 2 * HALF, LENGTH = SPANS * LANES;
  static constexpr int MOST_UNITS = THREADS / ROWS;  // in a share: a thread finishes a row
};

// Low rows are gate rows and high rows up rows. Without a gate, the high rows follow the low ones.
template <Matrix FIRST> struct UpCut : Cut<ROW_PIECES<FIRST>, FormatOf<FIRST>::WIDENED> {
  static constexpr int OUTPUTS = GATED ? UpCut::HALF : UpCut::ROWS;
  static constexpr int UNITS = (FIRST == GATE ? TOP_K * WIDTH : SHARED_WIDTH) / OUTPUTS;
  static constexpr int CHUNKS = ceil_div(ROW_PIECES<FIRST>, UpCut::LENGTH);
  static_assert(outputs_of(FIRST) % OUTPUTS == 0);
};

// The reduction runs through the slots, then the shared expert.
struct DownCut : Cut<ROW_PIECES<DOWN>, FormatOf<DOWN>::WIDENED || FormatOf<SHARED_DOWN>::WIDENED> {
  static constexpr int SLOT_CHUNKS = ceil_div(ROW_PIECES<DOWN>, LENGTH);
  static constexpr int UNITS = HIDDEN / ROWS, CHUNKS = TOP_K * SLOT_CHUNKS + ceil_div(ROW_PIECES<SHARED_DOWN>, LENGTH);
  static_assert(HIDDEN % ROWS == 0);
};

template <class Cut> constexpr int units_within(int chunks) {
  return lesser(greater(chunks / Cut::CHUNKS, 1), Cut::MOST_UNITS);
}

// The fewest chunks in a share with which all shares fit the fewest waves of blocks.
template <class... Cuts> constexpr int share_chunks() {
  const int waves = ceil_div((ceil_div(Cuts::UNITS, Cuts::MOST_UNITS) + ...), PROCESSORS);
  int low = 1, high = THREADS * (Cuts::CHUNKS + ...);
  while (low < high) {
    const int middle = (low + high) / 2;
    if ((ceil_div(Cuts::UNITS, units_within<Cuts>(middle)) + ...) <= waves * PROCESSORS) high = middle;
    else low = middle + 1;
  }
  return low;
}

// The shares of one of the `Together`, which run in one phase.
template <class Cut, class... Together> struct Shares : Cut {
  static constexpr int EACH = units_within<Cut>(share_chunks<Together...>()), COUNT = ceil_div(Cut::UNITS, EACH);

  static int size(int share) { return min(EACH, Cut::UNITS - share * EACH); }
};

template <Matrix FIRST>
using UpShares =
    Either<SHARED, Shares<UpCut<FIRST>, UpCut<GATE>, UpCut<SHARED_GATE>>, Shares<UpCut<FIRST>, UpCut<GATE>>>;
using DownShares = Shares<DownCut, DownCut>;
