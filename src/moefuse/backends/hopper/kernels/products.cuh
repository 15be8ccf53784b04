// One step of the main loop, for each way in which weights reach the tensor cores. Each leaves no product in flight.
#pragma once
#include "pipeline.cuh"
#include "wgmma.cuh"

// [block][4 * (token / 8) + 2 * half + token % 2], for the weight rows of `own_line` and the tokens with
// token % 8 / 2 == lane % 4.
using Sums = float[2][TILE_TOKENS / 2];

inline int own_line(int consumer, int block, int half) {
  return 128 * consumer + 64 * block + threadIdx.x % 128 / 32 * 16 + 8 * half + lane_id() / 4;
}

// One weight row's bias and factor. They load before the main loop and stay untouched until it ends, so that it hides
// their latency.
template <class Format> struct RowTerms {
  GateUpBias gate_up;
  DownBias down;
  typename Format::Factor stored_factor;

  RowTerms(const Arguments& a, const Tile& tile, int line) {
    const i64 expert = max(tile.expert, 0);
    if constexpr (given<GateUpBias>) gate_up = a.gate_up_bias[expert * rows_of(GATE) + tile.stored_row<GATE>(line)];
    if constexpr (given<DownBias>) down = a.down_bias[expert * HIDDEN + tile.stored_row<DOWN>(line)];
    stored_factor = load_entry<typename Format::Factor>(tile.side_at<Format, FACTOR_SIDE>(a, line));
  }
  float factor() const { return factor_from<Format>(stored_factor); }
  template <bool OF_DOWN> float bias(const Tile& tile) const {
    return tile.shared() ? 0 : OF_DOWN ? widen(down) : widen(gate_up);
  }
};

// 16-bit weights, straight from shared memory.
template <bool WEIGHTS_TRANSPOSED> struct DenseStep {
  using L = Layout<Dense>;
  int consumer;

  template <int TOKENS> __forceinline__ void run(Sums& sums, const Stage& stage, int step) const {
    constexpr int WEIGHT_STRIDE = (WEIGHTS_TRANSPOSED ? 16 * LINE_BYTES : 32) / 16;  // of an operand, over 16 of k
    begin_products();
#pragma unroll
    for (int line = 0; line < L::LINES; line++) {
      const u64 weights = operand_at(shared_address(&stage) + L::weights(line, 2 * consumer));
      const u64 tokens = operand_at(shared_address(&stage) + L::tokens(line));
#pragma unroll
      for (int k = 0; k < 4; k++)
#pragma unroll
        for (int block = 0; block < 2; block++)
          Wgmma<TOKENS>::template run<WEIGHTS_TRANSPOSED>(sums[block],
                                                          weights + block * L::BOX_BYTES / 16 + k * WEIGHT_STRIDE,
                                                          tokens + 2 * k, step + line + k > 0);
    }
    commit_products();
    await_products<0>();  // the other consumer fills the gap, and the stage is free a step sooner
  }
};

// Finds a thread's scales or zero points in a stage. Its two rows in a block are 8 apart, and so have the same skew.
template <class Strip> struct StripReader {
  using Entry = typename Strip::Entry;
  int first_line;
  u32 addresses[2];

  StripReader(const Arguments& a, const Tile& tile, int consumer) : first_line(own_line(consumer, 0, 0)) {
    for (int block = 0; block < 2; block++)
      addresses[block] = u64(Strip::row_of(a, tile, own_line(consumer, block, 0)));
  }
  // For the two runs of 32 in a `line` of the step's reduction, or for this lane's part of them.
  Two<Entry> at(const char* strips, int step, int block, int half, int line) const {
    constexpr int GROUP = Strip::GROUP;
    const int first = line * LINE / GROUP, second = (line * LINE + 32) / GROUP,
              own = GROUP < 32 ? lane_id() / 2 % 2 : 0;
    const char* row =
        strips + (first_line + 64 * block + 8 * half) * Strip::PITCH + Strip::skew(addresses[block], step);
    if constexpr (given<Entry> && sizeof(Entry) < 4 && GROUP <= 32 && Strip::ALIGNMENT >= 4) {  // both are in one word
      const u32 word = load_entry<u32>(row, first * sizeof(Entry) / 4);
      return {sizeof(Entry) == 2 ? word : __byte_perm(word, 0, 0x4040 + first % 4 + second % 4 * 0x100 + own * 0x101)};
    } else return two(load_entry<Entry>(row, first + own), load_entry<Entry>(row, second + own));
  }
};

// Packed weights, widened in registers while the products before them run.
template <class Format> struct WidenedStep {
  using L = Layout<Format>;
  StripReader<typename L::Scales> scales;
  StripReader<typename L::Zeros> zeros;
  u32 own_piece;  // that this lane names to `load_words`

  WidenedStep(const Arguments& a, const Tile& tile, int consumer)
      : scales(a, tile, consumer), zeros(a, tile, consumer) {
    own_piece = L::weights(0, 2 * consumer) +
                swizzled_in<L::BOX_WIDTH>(threadIdx.x % 128 / 32 * 16 + lane_id() % 16, lane_id() / 16);
  }

  // A thread's part of one block, over 64 of the reduction.
  struct Packed {
    u32 words[Format::BITS / 4][4];         // [][2 * piece + half]
    Two<typename Format::Scale> scales[2];  // [half]
    Two<typename Format::Zero> zeros[2];
  };

  Packed load(const Stage& stage, int step, int line, int block) const {
    Packed packed;
#pragma unroll
    for (int i = 0; i < Format::BITS / 4; i++) {
      const int byte = 32 * i + line * LINE * Format::BITS / 8;
      load_words(packed.words[i],
                 shared_address(&stage) + (own_piece ^ byte % L::BOX_WIDTH) + L::weights(byte / L::BOX_WIDTH, block));
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      packed.scales[half] = scales.at(stage.bytes + L::SCALES, step, block, half, line);
      packed.zeros[half] = zeros.at(stage.bytes + L::ZEROS, step, block, half, line);
    }
    return packed;
  }

  // Of 32 of the reduction, that are widened together: two where there are registers to spare.
  static constexpr int PARTS = FEW_TOKENS || TILE_TOKENS > 64 ? 1 : 2;

  template <int TOKENS> static __forceinline__ void multiply(float* sums, const Packed& p, u64 tokens, bool adds) {
    constexpr int PIECES = Format::BITS / 4, PAIRS = Format::VALUES / 2;  // in 32 of the reduction; in a word
    const Format groups[2] = {{p.scales[0], p.zeros[0]}, {p.scales[1], p.zeros[1]}};
#pragma unroll
    for (int first = 0; first < 2; first += PARTS) {
      u32 pairs[PARTS][2][4];
#pragma unroll
      for (int i = 0; i < 2 * PIECES * PARTS; i++) {
        const int half = i % 2, piece = first * PIECES + i / 2, part = piece / PIECES;
        groups[half].widen(p.words[piece / 2][piece % 2 * 2 + half], part,
                           pairs[part - first][half] + piece % PIECES * PAIRS);
      }
      for (int i = 0; i < 2 * PARTS; i++) pin(pairs[i / 2][i % 2]);
      begin_products();
#pragma unroll
      for (int k = 0; k < 2 * PARTS; k++) {
        const u32 *low = pairs[k / 2][0] + k % 2 * 2, *high = pairs[k / 2][1] + k % 2 * 2;
        WgmmaFromRegisters<TOKENS>::run(sums, {low[0], high[0], low[1], high[1]}, tokens + 4 * first + 2 * k,
                                        adds || first + k > 0);
      }
      commit_products();
      await_products<1>();  // frees the registers of the product before
    }
  }

  template <int TOKENS> __forceinline__ void run(Sums& sums, const Stage& stage, int step) const {
    Packed next = load(stage, step, 0, 0);
#pragma unroll
    for (int i = 0; i < 2 * L::LINES; i++) {
      const Packed packed = next;
      if (i + 1 < 2 * L::LINES) next = load(stage, step, (i + 1) / 2, (i + 1) % 2);
      multiply<TOKENS>(sums[i % 2], packed, operand_at(shared_address(&stage)) + L::tokens(i / 2) / 16,
                       step + i / 2 > 0);
    }
    await_products<0>();
  }
};
