// Reads quantized weights and their scales from a stage, into the fragments of a consumer thread.
#include "common/fragments.cuh"

// Finds a thread's scales or zero points in a stage. Its two rows in a block are 8 apart, and so have the same skew.
template <class ScaleTile> struct ScaleReader {
  using Entry = typename ScaleTile::Entry;
  int first_line;
  u32 addresses[2];

  ScaleReader(const Arguments& a, const Tile& tile, int consumer) : first_line(own_line(consumer, 0, 0)) {
    for (int block = 0; block < 2; block++)
      addresses[block] = u64(ScaleTile::row_of(a, tile, own_line(consumer, block, 0)));
  }
  const char* row_at(const char* start, int step, int block, int half) const {
    return start + (first_line + 64 * block + 8 * half) * ScaleTile::PITCH +
           ScaleTile::skew(block ? addresses[1] : addresses[0], step);
  }
  // Returns those of the two runs of 32 in one `line` of the K step, or of this lane's part of them.
  Two<Entry> at(const char* start, int step, int block, int half, int line) const {
    constexpr int GROUP = ScaleTile::GROUP;
    const int first = line * LINE / GROUP, second = (line * LINE + 32) / GROUP,
              own = GROUP < 32 ? lane_id() / 2 % 2 : 0;
    const char* const row = row_at(start, step, block, half);
    if constexpr (given<Entry> && sizeof(Entry) < 4 && GROUP <= 32 &&
                  ScaleTile::ALIGNMENT >= 4) {  // Both are in one word.
      const u32 word = load_entry<u32>(row, first * sizeof(Entry) / 4);
      return {sizeof(Entry) == 2 ? word : __byte_perm(word, 0, 0x4040 + first % 4 + second % 4 * 0x100 + own * 0x101)};
    } else if constexpr (given<Entry> && sizeof(Entry) == 1 && GROUP == 32 && ScaleTile::ALIGNMENT == 2) {
      return two_bytes<Entry>(load_entry<unsigned short>(row, line));
    } else return two(load_entry<Entry>(row, first + own), load_entry<Entry>(row, second + own));
  }
};

// Reads a thread's quantized weights and their scales from a stage.
template <class Format, bool GGUF = Format::GGUF> struct PackedReader {
  using L = Layout<Format>;
  ScaleReader<typename L::Scales> scales;
  ScaleReader<typename L::Zeros> zeros;
  u32 own_vec;  // This lane's address for ldmatrix.

  PackedReader(const Arguments& a, const Tile& tile, int consumer)
      : scales(a, tile, consumer), zeros(a, tile, consumer) {
    own_vec = L::weights(0, 2 * consumer) +
              swizzled_in<L::BOX_WIDTH>(threadIdx.x % 128 / 32 * 16 + lane_id() % 16, lane_id() / 16);
  }

  // Four lanes hold each row. With E2M1's short groups they pool the work: each decodes the scales of another row.
  static constexpr bool POOLED = same<Format, Nvfp4> || same<Format, Mxfp4>;
  // Lines that share their scales load them together, so that the compiler decodes them once. Others load them late.
  static constexpr bool LONG_GROUPS = Format::GROUP > LINE;

  struct Terms {
    Two<Either<POOLED, Element, typename Format::Scale>> scales[2];  // [half]
    Two<typename Format::Zero> zeros[2];
  };
  // A thread's fragment of one block, over 64 of K.
  struct Packed {
    u32 words[Format::BITS / 4][4];  // [][2 * vec + half]
    Terms terms;
  };

  Terms terms_at(const Stage& stage, int step, int line, int block) const {
    const auto of = [&](auto& reader, int start, int half) {
      return reader.at(stage.bytes + start, step, block, half, line);
    };
    return {{of(scales, L::SCALES, 0), of(scales, L::SCALES, 1)}, {of(zeros, L::ZEROS, 0), of(zeros, L::ZEROS, 1)}};
  }
  Terms decode_terms(const Stage& stage, int step, int line, int block) const {
    if constexpr (POOLED) {
      // With groups of 16, a row's lanes need two different pairs of scales. So only two lanes can pool.
      const int own_block = Format::GROUP < 32 ? block : threadIdx.x / 2 % 2;
      return {{{Format(scales.at(stage.bytes + L::SCALES, step, own_block, threadIdx.x % 2, line), {}).scales}}};
    } else return LONG_GROUPS ? terms_at(stage, step, line, block) : Terms{};
  }
  Packed load(const Stage& stage, int step, int line, int block, Terms terms) const {
    Packed packed;
#pragma unroll
    for (int i = 0; i < Format::BITS / 4; i++) {
      const int byte = 32 * i + line * LINE * Format::BITS / 8;
      ldmatrix(packed.words[i],
               shared_address(&stage) + (own_vec ^ byte % L::BOX_WIDTH) + L::weights(byte / L::BOX_WIDTH, block));
    }
    if constexpr (POOLED) {
      for (int half = 0; half < 2; half++)
        packed.terms.scales[half] = {
            __shfl_sync(WHOLE_WARP, terms.scales[0].halves, 2 * block + half, Format::GROUP / 8)};
    } else packed.terms = LONG_GROUPS ? terms : terms_at(stage, step, line, block);
    return packed;
  }

  // Gives the four pairs of one row in the first or the second 32 of K.
  static __forceinline__ void dequantize(const Packed& p, int part, int half, u32* pairs) {
    constexpr int VECS = Format::BITS / 4, PAIRS = Format::VALUES / 2;  // In 32 of K, and in a word.
    const Format groups(p.terms.scales[half], p.terms.zeros[half]);
    const int group = Format::GROUP < LINE ? part : 0;
#pragma unroll
    for (int vec = part * VECS; vec < (part + 1) * VECS; vec++)
      groups.dequantize(p.words[vec / 2][vec % 2 * 2 + half], group, pairs + vec % VECS * PAIRS);
  }
};

// The same for GGUF's blocks. The four lanes that share two rows each work out a quarter of their scales.
template <class Format> struct PackedReader<Format, true> {
  using L = Layout<Format>;
  static constexpr int GROUPS = 32 / Format::SCALED_COLUMNS;  // In 32 of K.
  u32 first_byte, addresses[2];

  PackedReader(const Arguments& a, const Tile& tile, int consumer) : first_byte(own_line(consumer, 0, 0) * L::PITCH) {
    with_matrix<matrices_in<Format>()>(tile.matrix(), [&](auto chosen) {
      constexpr Matrix MATRIX = decltype(chosen)::VALUE;
      for (int block = 0; block < 2; block++)
        addresses[block] = u64(tile.block_at<MATRIX>(a, consumer, block)) + lane_id() / 4 * 2 * run_stride(MATRIX);
    });
  }

  struct Terms {
    u32 of[GROUPS];  // Those of half lane % 4 / 2, in part lane % 2.
  };
  struct Packed {
    u32 low[2][4], high[2][4];  // [half][16 of K]
    Terms terms;
    u32 column;  // The line's first in its block.
  };

  // Returns the step's first column in its block.
  static u32 first_column(u32 step) { return L::HALVES ? step % 2 * L::BLOCK_K : 0; }
  // Returns where a row's field starts, in the block that holds one of the step's columns.
  __forceinline__ const char* field_at(const Stage& stage, u32 step, int block, u32 half, u32 column, int field) const {
    const int span = L::span_of(field), fixed = 64 * block * L::PITCH + L::place(span) + field - L::start(span);
    return stage.bytes + int(first_byte + L::skew(span, addresses[block], step)) + int(8 * half * L::PITCH) +
           int(column / Format::COLUMNS * Format::BYTES) + fixed;
  }

  __forceinline__ Terms decode_terms(const Stage& stage, u32 step, int line, int block) const {
    const u32 own = threadIdx.x % 4, column = line * LINE | own % 2 * 32;
    Terms terms;
#pragma unroll
    for (int i = 0; i < GROUPS; i++)
      terms.of[i] = Format::terms([&](int field) { return field_at(stage, step, block, own / 2, column, field); },
                                  (first_column(step) | column) % Format::COLUMNS / Format::SCALED_COLUMNS | i);
    return terms;
  }

  __forceinline__ Packed load(const Stage& stage, u32 step, int line, int block, Terms terms) const {
    using Low = typename Format::Codes;
    using High = typename Format::MoreCodes;
    Packed packed = {{}, {}, terms, first_column(step) + line * LINE};
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const u32 half = i / 4, column = line * LINE + i % 4 * 16, index = column % Format::COLUMNS | threadIdx.x % 4 * 4;
      const auto at = [&](int field) { return field_at(stage, step, block, half, column, field); };
      packed.low[half][i % 4] = Low::template load_four<Format::ALIGNMENT>(at(Low::AT), index);
      packed.high[half][i % 4] = High::template load_four<Format::ALIGNMENT>(at(High::AT), first_column(step) | index);
    }
    return packed;
  }

  static __forceinline__ void dequantize(const Packed& p, int part, int half, u32* pairs) {
    u32 terms;
#pragma unroll
    for (int i = 0; i < 2; i++) {
      if (i < GROUPS) terms = __shfl_sync(WHOLE_WARP, p.terms.of[i % GROUPS], 2 * half + part, 4);
      const u32 vec = 2 * part + i, column = (p.column | 16 * vec) % Format::COLUMNS | threadIdx.x % 4 * 4;
      Format::dequantize(p.low[half][vec], p.high[half][vec], column, terms, pairs + 2 * i);
    }
  }
};
