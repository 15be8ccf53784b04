// The dgrads of quantized weights: their TMA loads, and one K step of their main loop.
//
// ldmatrix.trans gives a thread 16 bits of two neighbouring rows. Dequantized, each pair is one column's weights in
// those rows, which is a register of wgmma's A operand. So only the order of the columns changes: see `column_of`.
#include "sm90/mma.cuh"

// One thread issues a K step's TMA loads. With multicast, each block of the cluster loads every other box.
template <class Format>
void load_transposed_step(const TensorMap& map, const Tile& tile, int consumers, u32 stage, int step, Mbarrier& full,
                          u64 policy) {
  using L = Layout<Format>;
  const bool multicast = CLUSTER > 1 && tile.multicast;
  full.arrive_expect_tx(consumers * L::LINES * L::BOX_BYTES);
  for (int box = multicast ? block_rank() : 0; box < consumers * L::LINES; box += 1 + multicast) {
    const int consumer = box / L::LINES, line = box % L::LINES;
    const int3 corner = {tile.first_output(consumer) * Format::Stored::BITS / 16, step * L::BLOCK_K + line * LINE,
                         tile.expert};
    tma_load(stage + L::weights(line, consumer), map, corner, full, policy, multicast);
  }
}

// Finds a thread's scales or zero points in a stage. Rows that are 8 apart have the same skew.
template <class Format, class ScaleTile> struct TransposedScaleReader {
  static constexpr int WORDS = Format::Stored::BITS / 4;  // A thread's columns in 8 rows take so many.
  int offsets[WORDS][2];

  TransposedScaleReader(const Arguments& a, const Tile& tile, int consumer) {
    for (int i = 0; i < 2 * WORDS; i++) {
      const int row = lane_id() % 4 * 2 + i % 2, column = 128 * consumer + Format::column_of(own_line(0, i / 2, 0));
      const u32 start = u64(params_at<DGRAD_MATRIX, ScaleTile::OF>(a, tile.expert, row));
      offsets[i / 2][i % 2] = row * ScaleTile::PITCH + ScaleTile::skew(start, u32(tile.first_weight) / TILE_WEIGHTS) +
                              column / ScaleTile::GROUP * sizeof(typename ScaleTile::Entry);
    }
  }
  Two<typename ScaleTile::Entry> at(const char* start, int first_row, int word) const {
    const auto of = [&](int odd) {
      return load_entry<typename ScaleTile::Entry>(start + first_row * ScaleTile::PITCH + offsets[word][odd]);
    };
    return two(of(0), of(1));
  }
};

template <class Format> struct TransposedStep {
  using L = Layout<Format>;
  using Stored = typename Format::Stored;
  static constexpr int WORDS = Stored::BITS / 4;
  TransposedScaleReader<Format, typename L::Scales> scales;
  TransposedScaleReader<Format, typename L::Zeros> zeros;
  u32 own_vec;  // This lane's address for ldmatrix, in the first 32 rows.
  u32 ratios;   // These are the two global scales over the larger, which the accumulators get.

  TransposedStep(const Arguments& a, const Tile& tile, int consumer)
      : scales(a, tile, consumer), zeros(a, tile, consumer) {
    own_vec = L::weights(0, consumer) + swizzled_in<L::BOX_WIDTH>(lane_id(), threadIdx.x % 128 / 32);
    if constexpr (Format::TWO_FACTORS) {
      const float2 both = global_scales(a, tile);
      const float larger = fmaxf(fabsf(both.x), fabsf(both.y));
      ratios = larger == 0 ? 0 : pack<Element>(both.x / larger, both.y / larger);
    }
  }

  // A thread's fragment of 32 rows of K.
  struct Packed {
    u32 words[WORDS][4];  // [][row / 8]
    Two<typename Format::Scale> scales[WORDS][4];
    Two<typename Format::Zero> zeros[WORDS][4];
  };

  Packed load(const Stage& stage, int first_row) const {
    Packed packed;
#pragma unroll
    for (int word = 0; word < WORDS; word++) {
      ldmatrix_trans(packed.words[word], shared_address(&stage) + (own_vec ^ 64 * word) + first_row * L::BOX_WIDTH);
#pragma unroll
      for (int i = 0; i < 4; i++) {
        packed.scales[word][i] = scales.at(stage.bytes + L::SCALES, first_row + 8 * i, word);
        packed.zeros[word][i] = zeros.at(stage.bytes + L::ZEROS, first_row + 8 * i, word);
      }
    }
    return packed;
  }

  template <int TOKENS> __forceinline__ void run(Accumulators& acc, const Stage& stage, int step) const {
#pragma unroll
    for (int first = 0; first < L::BLOCK_K; first += 32) {
      const Packed packed = load(stage, first);
#pragma unroll
      for (int k = 0; k < 2; k++) {
        const bool second = step * L::BLOCK_K + first + 16 * k >= k_of(DGRAD_MATRIX) / 2;
        const u32 ratio = second ? broadcast_half(ratios, 1) : broadcast_half(ratios, 0);
        u32 pairs[2][4];  // [row / 8][2 * block + half]
#pragma unroll
        for (int i = 0; i < 2 * WORDS; i++) {
          const int word = i / 2, eight = 2 * k + i % 2;
          Stored groups(packed.scales[word][eight], packed.zeros[word][eight]);
          if constexpr (Format::TWO_FACTORS) groups.scales = times(groups.scales, ratio);
          groups.dequantize(packed.words[word][eight], OWN_HALVES, pairs[i % 2] + 2 * word);
        }
        fence_operand(pairs[0]), fence_operand(pairs[1]);
        const u64 tokens =
            smem_descriptor(shared_address(&stage)) + L::tokens(first / LINE) / 16 + first % LINE / 8 + 2 * k;
        wgmma_fence();
#pragma unroll
        for (int block = 0; block < 2; block++) {
          const u32 *low = pairs[0] + 2 * block, *high = pairs[1] + 2 * block;
          WgmmaFromRegisters<TOKENS>::run(acc[block], {low[0], low[1], high[0], high[1]}, tokens, step + first + k > 0);
        }
        wgmma_commit();
        wgmma_wait<1>();  // This frees the previous wgmma's operand registers.
      }
    }
    wgmma_wait<0>();
  }
};
