// Converts 4-bit weights to FP8 for W4A8. A group has at most 16 values, so those are rounded once, with the group's
// scale folded in, and byte permutes look the codes up in them. Beside wgmma every instruction costs about a cycle.
#include "common/fragments.cuh"

// A nibble of `selectors` picks one of eight bytes. If its top bit is set, it gives that byte's sign eight times.
inline u32 prmt(u32 low, u32 high, u32 selectors) {
  asm("prmt.b32 %0, %1, %2, %0;" : "+r"(selectors) : "r"(low), "r"(high));
  return selectors;
}

// Returns the low three bits of a word's first or second four codes. The compiler would mask each four apart.
inline u32 selectors_of(u32 word, int four) {
  asm("and.b32 %0, %0, 0x77777777;" : "+r"(word));
  return word >> 16 * four;
}

// Returns four multiples of a scale in FP8. The scale is in both halves, and each product must be exact in float16.
inline u32 multiples(u32 scale, float a, float b, float c, float d) {
  return cvt_e4m3x4(mul_x2<Float16>(scale, pack<Float16>(a, b)), mul_x2<Float16>(scale, pack<Float16>(c, d)));
}

// A table holds the FP8 values of a group's codes. `look_up` gives those of a word's first or second four.
struct E2m1Table {
  u32 low, high;

  E2m1Table() = default;
  E2m1Table(uint2 made) : low(made.x), high(made.y) {}
  E2m1Table(u32 scale) : low(multiples(scale, 0, 0.5f, 1, 1.5f)), high(multiples(scale, 2, 3, 4, 6)) {}
  u32 look_up(u32 word, int four) const {
    return prmt(low, high, selectors_of(word, four)) | prmt(word << 4, word, 0x5140 + 0x2222 * four) & 0x80808080;
  }
};

struct Int4Table {
  u32 values[4];

  Int4Table() = default;
  Int4Table(uint4 made) : values{made.x, made.y, made.z, made.w} {}
  Int4Table(u32 scale) {
#pragma unroll
    for (int i = 0; i < 4; i++) values[i] = multiples(scale, 4 * i - 8, 4 * i - 7, 4 * i - 6, 4 * i - 5);
  }
  Int4Table(float scale, float zero) {
    const auto of = [&](int code) { return fmaf(code, scale, zero * -scale); };
#pragma unroll
    for (int i = 0; i < 4; i++) values[i] = cvt_e4m3x4(of(4 * i), of(4 * i + 1), of(4 * i + 2), of(4 * i + 3));
  }
  u32 look_up(u32 word, int four) const {
    const u32 selectors = selectors_of(word, four);
    return select_bits(prmt(word << 4, word, 0xD9C8 + 0x2222 * four), prmt(values[2], values[3], selectors),
                       prmt(values[0], values[1], selectors));
  }
};

// MXFP4's tables are all made at the start: one for each distance of an exponent below its row's largest.
inline void make_mxfp4_tables(Pipeline& pipeline) {
  if constexpr (matrices_in<Folded<Mxfp4>>() != 0)
    if (threadIdx.x < MXFP4_TABLES) {
      const float scale = __uint_as_float(130 - threadIdx.x << 23);
      const E2m1Table table(pack<Float16>(scale, scale));
      pipeline.w4a8.of_distances[threadIdx.x] = {table.low, table.high};
    }
}

// Reads a thread's four rows. In each K step it has 32 neighbouring weights of each: one group, or two of NVFP4's.
template <class Format> struct FoldedReader {
  using L = Layout<Format>;
  static constexpr bool NVFP4 = same<typename Format::Stored, Nvfp4>, MXFP4 = same<typename Format::Stored, Mxfp4>;
  // Where the four lanes that share rows share their groups too, each makes one row's table for all.
  static constexpr bool POOLED = Format::GROUP >= L::BLOCK_K;
  static_assert(L::BLOCK_K == 128);
  using Table = Either<NVFP4 || MXFP4, E2m1Table, Int4Table>;
  struct Stored {
    Either<NVFP4, unsigned short, typename Format::Scale> scale;
    typename Format::Zero zero;
  };
  struct Run {
    uint4 codes;
    Either<POOLED || MXFP4, Table, Stored> source;
  };

  W4a8Scratch& scratch;
  ScaleReader<typename L::Scales> scales;
  ScaleReader<typename L::Zeros> zeros;
  u32 own_vec, gains[4];  // By row: a pair of float16 for NVFP4, the largest exponent for MXFP4, or else a float.

  FoldedReader(const Arguments& a, const Tile& tile, Pipeline& pipeline, const Stage& first, int consumer)
      : scratch(pipeline.w4a8), scales(a, tile, consumer), zeros(a, tile, consumer) {
    own_vec = swizzled_in<L::BOX_WIDTH>(own_line(consumer, 0, 0), lane_id() % 4);
#pragma unroll
    for (int row = 0; row < 4; row++) {
      const float gain = row_scales(first, POOLED ? lane_id() % 4 : row).x;
      gains[row] = NVFP4   ? pack<Float16>(gain, gain)
                   : MXFP4 ? 257 - (__float_as_uint(gain) >> 23)
                           : __float_as_uint(gain);
    }
  }

  // A row is numbered 2 * block + half.
  float2 row_scales(const Stage& stage, int row) const {
    return load_entry<float2>(stage.bytes + L::ROW_SCALES, scales.first_line + row / 2 * 64 + row % 2 * 8);
  }
  Stored stored(const Stage& stage, int step, int row) const {
    const int group = lane_id() % 4 * 32 / greater(Format::GROUP, 32);
    return {load_entry<decltype(Stored::scale)>(scales.row_at(stage.bytes + L::SCALES, step, row / 2, row % 2), group),
            load_entry<typename Format::Zero>(zeros.row_at(stage.bytes + L::ZEROS, step, row / 2, row % 2), group)};
  }

  // These return the table for the first or the second 16 weights of a run.
  static Table table_of(Table made, u32, int) { return made; }
  static Table table_of(Stored own, u32 gain, int part) {
    if constexpr (NVFP4) return broadcast_half(mul_x2<Float16>(cvt_f16x2_e4m3x2(own.scale), gain), part);
    else {
      const float scale = to_float(own.scale) * __uint_as_float(gain);
      if constexpr (given<typename Format::Zero>) return {scale, float(own.zero)};
      else if constexpr (same<typename Format::Scale, Float16>) return {scale, 8};
      else return pack<Float16>(scale, scale);
    }
  }

  // It must come before a step's loads, and after all of the last one's.
  void pool_tables(const Stage& stage, int step) const {
    if constexpr (POOLED) {
      const Table own = table_of(stored(stage, step, threadIdx.x % 4), gains[0], 0);
      __syncwarp();
      scratch.of_threads[threadIdx.x % 256] = {own.values[0], own.values[1], own.values[2], own.values[3]};
      __syncwarp();
    }
  }
  Run load(const Stage& stage, int step, int row) const {
    const uint4 codes = load_entry<uint4>(stage.bytes + own_vec + (row / 2 * 64 + row % 2 * 8) * L::BOX_WIDTH);
    if constexpr (POOLED) return {codes, scratch.of_threads[threadIdx.x % 256 / 4 * 4 + row]};
    else if constexpr (MXFP4)
      return {codes, scratch.of_distances[min(gains[row] - stored(stage, step, row).scale.bits, MXFP4_TABLES - 1)]};
    else return {codes, stored(stage, step, row)};
  }
};
