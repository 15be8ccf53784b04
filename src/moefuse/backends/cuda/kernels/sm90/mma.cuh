// One K step of the main loop, for dense and for dequantized weights. Neither leaves a wgmma in flight.
#include "sm90/pipeline.cuh"

// They are indexed [block][4 * (token / 8) + 2 * half + token % 2]. A thread holds the weight rows of `own_line`, and
// the tokens with token % 8 / 2 == lane % 4.
using Accumulators = float[2][TILE_TOKENS / 2];

inline int own_line(int consumer, int block, int half) {
  return 128 * consumer + 64 * block + threadIdx.x % 128 / 32 * 16 + 8 * half + lane_id() / 4;
}

// One weight row's bias and scale. They are loaded before the main loop and first used after it, to hide their latency.
template <class Format> struct RowTerms {
  GateUpBias gate_up;
  DownBias down;
  typename Format::Factor stored_factor;

  RowTerms(const Arguments& a, const Tile& tile, int line) {
    const i64 expert = max(tile.expert, 0);
    if constexpr (given<GateUpBias>) gate_up = a.gate_up_bias[expert * rows_of(GATE) + tile.stored_row<GATE>(line)];
    if constexpr (given<DownBias>) down = a.down_bias[expert * HIDDEN + tile.stored_row<DOWN>(line)];
    stored_factor = load_entry<typename Format::Factor>(tile.params_at<Format, FACTOR_PARAM>(a, line));
  }
  float factor() const { return factor_from<Format>(stored_factor); }
  template <bool OF_DOWN> float bias(const Tile& tile) const {
    return tile.shared() ? 0 : OF_DOWN ? to_float(down) : to_float(gate_up);
  }
};

// wgmma reads 16-bit weights straight from shared memory.
template <bool WEIGHTS_TRANSPOSED> struct DenseStep {
  using L = Layout<Dense>;
  int consumer;

  template <int TOKENS> __forceinline__ void run(Accumulators& acc, const Stage& stage, int step) const {
    constexpr int WEIGHT_STRIDE = (WEIGHTS_TRANSPOSED ? 16 * LINE_BYTES : 32) / 16;  // A descriptor's step for 16 of K.
    wgmma_fence();
#pragma unroll
    for (int line = 0; line < L::LINES; line++) {
      const u64 weights = smem_descriptor(shared_address(&stage) + L::weights(line, 2 * consumer));
      const u64 tokens = smem_descriptor(shared_address(&stage) + L::tokens(line));
#pragma unroll
      for (int k = 0; k < 4; k++)
#pragma unroll
        for (int block = 0; block < 2; block++)
          Wgmma<TOKENS>::template run<WEIGHTS_TRANSPOSED>(
              acc[block], weights + block * L::BOX_BYTES / 16 + k * WEIGHT_STRIDE, tokens + 2 * k, step + line + k > 0);
    }
    wgmma_commit();
    wgmma_wait<0>();  // The other consumer fills the gap, and the stage is empty a step sooner.
  }
};

// Finds a thread's scales or zero points in a stage. Its two rows in a block are 8 apart, and so have the same skew.
template <class ScaleTile> struct ScaleReader {
  using Entry = typename ScaleTile::Entry;
  int first_line;
  u32 addresses[2];

  ScaleReader(const Arguments& a, const Tile& tile, int consumer) : first_line(own_line(consumer, 0, 0)) {
    for (int block = 0; block < 2; block++)
      addresses[block] = u64(ScaleTile::row_of(a, tile, own_line(consumer, block, 0)));
  }
  // Returns those of the two runs of 32 in one `line` of the K step, or of this lane's part of them.
  Two<Entry> at(const char* start, int step, int block, int half, int line) const {
    constexpr int GROUP = ScaleTile::GROUP;
    const int first = line * LINE / GROUP, second = (line * LINE + 32) / GROUP,
              own = GROUP < 32 ? lane_id() / 2 % 2 : 0;
    const char* row =
        start + (first_line + 64 * block + 8 * half) * ScaleTile::PITCH + ScaleTile::skew(addresses[block], step);
    if constexpr (given<Entry> && sizeof(Entry) < 4 && GROUP <= 32 &&
                  ScaleTile::ALIGNMENT >= 4) {  // Both are in one word.
      const u32 word = load_entry<u32>(row, first * sizeof(Entry) / 4);
      return {sizeof(Entry) == 2 ? word : __byte_perm(word, 0, 0x4040 + first % 4 + second % 4 * 0x100 + own * 0x101)};
    } else return two(load_entry<Entry>(row, first + own), load_entry<Entry>(row, second + own));
  }
};

// Quantized weights are dequantized in registers while the previous wgmma runs.
template <class Format> struct DequantizeStep {
  using L = Layout<Format>;
  ScaleReader<typename L::Scales> scales;
  ScaleReader<typename L::Zeros> zeros;
  u32 own_vec;  // This lane's address for ldmatrix.

  DequantizeStep(const Arguments& a, const Tile& tile, int consumer)
      : scales(a, tile, consumer), zeros(a, tile, consumer) {
    own_vec = L::weights(0, 2 * consumer) +
              swizzled_in<L::BOX_WIDTH>(threadIdx.x % 128 / 32 * 16 + lane_id() % 16, lane_id() / 16);
  }

  // A thread's fragment of one block, over 64 of K.
  struct Packed {
    u32 words[Format::BITS / 4][4];         // [][2 * vec + half]
    Two<typename Format::Scale> scales[2];  // [half]
    Two<typename Format::Zero> zeros[2];
  };

  Packed load(const Stage& stage, int step, int line, int block) const {
    Packed packed;
#pragma unroll
    for (int i = 0; i < Format::BITS / 4; i++) {
      const int byte = 32 * i + line * LINE * Format::BITS / 8;
      ldmatrix(packed.words[i],
               shared_address(&stage) + (own_vec ^ byte % L::BOX_WIDTH) + L::weights(byte / L::BOX_WIDTH, block));
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      packed.scales[half] = scales.at(stage.bytes + L::SCALES, step, block, half, line);
      packed.zeros[half] = zeros.at(stage.bytes + L::ZEROS, step, block, half, line);
    }
    return packed;
  }

  // This many runs of 32 of K are dequantized together: two where there are registers to spare.
  static constexpr int PARTS = FEW_TOKENS || TILE_TOKENS > 64 ? 1 : 2;

  template <int TOKENS> static __forceinline__ void multiply(float* acc, const Packed& p, u64 tokens, bool adds) {
    constexpr int VECS = Format::BITS / 4, PAIRS = Format::VALUES / 2;  // In 32 of K, and in a word.
    const Format groups[2] = {{p.scales[0], p.zeros[0]}, {p.scales[1], p.zeros[1]}};
#pragma unroll
    for (int first = 0; first < 2; first += PARTS) {
      u32 pairs[PARTS][2][4];
#pragma unroll
      for (int i = 0; i < 2 * VECS * PARTS; i++) {
        const int half = i % 2, vec = first * VECS + i / 2, part = vec / VECS;
        groups[half].dequantize(p.words[vec / 2][vec % 2 * 2 + half], part,
                                pairs[part - first][half] + vec % VECS * PAIRS);
      }
      for (int i = 0; i < 2 * PARTS; i++) fence_operand(pairs[i / 2][i % 2]);
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < 2 * PARTS; k++) {
        const u32 *low = pairs[k / 2][0] + k % 2 * 2, *high = pairs[k / 2][1] + k % 2 * 2;
        WgmmaFromRegisters<TOKENS>::run(acc, {low[0], high[0], low[1], high[1]}, tokens + 4 * first + 2 * k,
                                        adds || first + k > 0);
      }
      wgmma_commit();
      wgmma_wait<1>();  // This frees the previous wgmma's operand registers.
    }
  }

  template <int TOKENS> __forceinline__ void run(Accumulators& acc, const Stage& stage, int step) const {
    Packed next = load(stage, step, 0, 0);
#pragma unroll
    for (int i = 0; i < 2 * L::LINES; i++) {
      const Packed packed = next;
      if (i + 1 < 2 * L::LINES) next = load(stage, step, (i + 1) / 2, (i + 1) % 2);
      multiply<TOKENS>(acc[i % 2], packed, smem_descriptor(shared_address(&stage)) + L::tokens(i / 2) / 16,
                       step + i / 2 > 0);
    }
    wgmma_wait<0>();
  }
};
