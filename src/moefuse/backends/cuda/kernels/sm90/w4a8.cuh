// The main loop of W4A8. A group of 4-bit weights has at most 16 values, so a thread rounds those to FP8 once, and then
// looks its codes up in them by byte permutes. w4a8_inputs.cuh makes the activations and the rows' scales.
#include "common/consumer.cuh"
#include "sm90/ptx.cuh"

// A nibble of `selectors` picks one of eight bytes. If its top bit is set, it gives that byte's sign eight times.
inline u32 prmt(u32 low, u32 high, u32 selectors) {
  asm("prmt.b32 %0, %1, %2, %0;" : "+r"(selectors) : "r"(low), "r"(high));
  return selectors;
}
// Takes the bits of `set` where `mask` has them, and otherwise those of `clear`. The compiler would split the select.
inline u32 select_bits(u32 mask, u32 set, u32 clear) {
  asm("lop3.b32 %0, %0, %1, %2, 0xCA;" : "+r"(mask) : "r"(set), "r"(clear));
  return mask;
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
  E2m1Table(u32 scale) : low(multiples(scale, 0, 0.5f, 1, 1.5f)), high(multiples(scale, 2, 3, 4, 6)) {}
  u32 look_up(u32 word, int four) const {
    return prmt(low, high, selectors_of(word, four)) | prmt(word << 4, word, 0x5140 + 0x2222 * four) & 0x80808080;
  }
};

struct Int4Table {
  u32 values[4];

  Int4Table() = default;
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

// A lane's 32 neighbouring weights of one row in a K step. They are in one group, or in two of NVFP4's.
template <class Format> struct FoldedRun {
  static constexpr bool TWO_GROUPS = same<typename Format::Stored, Nvfp4>;
  using Scale = Either<TWO_GROUPS, unsigned short, typename Format::Scale>;
  using Table = Either<TWO_GROUPS || same<typename Format::Stored, Mxfp4>, E2m1Table, Int4Table>;
  uint4 codes;
  Scale scale;
  typename Format::Zero zero;

  // Returns the table for the first or the second 16. NVFP4's gain is a pair of float16, and any other a float.
  Table table(u32 gain, int part) const {
    if constexpr (TWO_GROUPS) return broadcast_half(mul_x2<Float16>(cvt_f16x2_e4m3x2(scale), gain), part);
    else {
      const float scaled = to_float(scale) * __uint_as_float(gain);
      if constexpr (given<typename Format::Zero>) return {scaled, float(zero)};
      else if constexpr (same<Scale, Float16>) return {scaled, 8};
      else return pack<Float16>(scaled, scaled);
    }
  }
};

template <class Format> struct FoldedReader {
  using L = Layout<Format>;
  using Run = FoldedRun<Format>;
  static_assert(L::BLOCK_K == 128);
  ScaleReader<typename L::Scales> scales;
  ScaleReader<typename L::Zeros> zeros;
  u32 own_vec, gains[2][2];  // [block][half]

  FoldedReader(const Arguments& a, const Tile& tile, const Stage& first, int consumer)
      : scales(a, tile, consumer), zeros(a, tile, consumer) {
    own_vec = swizzled_in<L::BOX_WIDTH>(own_line(consumer, 0, 0), lane_id() % 4);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float gain = row_scales(first, i / 2, i % 2).x;
      gains[i / 2][i % 2] = Run::TWO_GROUPS ? pack<Float16>(gain, gain) : __float_as_uint(gain);
    }
  }

  float2 row_scales(const Stage& stage, int block, int half) const {
    return load_entry<float2>(stage.bytes + L::ROW_SCALES, scales.first_line + 64 * block + 8 * half);
  }
  Run load(const Stage& stage, int step, int block, int half) const {
    const int group = lane_id() % 4 * 32 / greater(Format::GROUP, 32);
    return {load_entry<uint4>(stage.bytes + own_vec + (64 * block + 8 * half) * L::BOX_WIDTH),
            load_entry<typename Run::Scale>(scales.row_at(stage.bytes + L::SCALES, step, block, half), group),
            load_entry<typename Format::Zero>(zeros.row_at(stage.bytes + L::ZEROS, step, block, half), group)};
  }
};

// Makes the operands of two wgmma at a time: 64 of K for one block.
template <class Format> struct FoldedOperands {
  FoldedRun<Format> runs[2];
  typename FoldedRun<Format>::Table tables[2];
  u32 words[2][4];

  void load(const FoldedReader<Format>& reader, const Stage& stage, int step, int block) {
    runs[0] = reader.load(stage, step, block, 0), runs[1] = reader.load(stage, step, block, 1);
  }
  void convert(const u32 (&gains)[2], int part) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      if (part == 0 || FoldedRun<Format>::TWO_GROUPS) tables[half] = runs[half].table(gains[half], part);
      const uint4 all = runs[half].codes;
      const u32 own[2] = {part ? all.z : all.x, part ? all.w : all.y};
#pragma unroll
      for (int i = 0; i < 4; i++) words[i / 2][i % 2 * 2 + half] = tables[half].look_up(own[i % 2], i / 2);
    }
    fence_operand(words[0]), fence_operand(words[1]);
  }
};

// Each pair of wgmma runs while the next one's operands are made, even if those are in the next stage.
template <class Format, int STRIDE>
__forceinline__ void multiply_folded(const Arguments& a, const Tile& tile, Accumulators& acc, Pipeline& pipeline,
                                     Cursor<STAGES>& stage, int consumer) {
  const int rows = warp_uniform(tile.rows), steps = warp_uniform(tile.steps<Format>());
  pipeline.full[stage.index].wait(stage.parity);
  const FoldedReader<Format> reader(a, tile, pipeline.stages[stage.index], consumer);
  FoldedOperands<Format> operands;
  operands.load(reader, pipeline.stages[stage.index], 0, 0);
  operands.convert(reader.gains[0], 0);
  with_tokens<STRIDE>(rows, [&](auto count) INLINED_LAMBDA {
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
      const int current = stage.index;
      const u64 tokens = smem_descriptor(shared_address(&pipeline.stages[current]) + Layout<Format>::tokens(0));
      if (step + 1 < steps) stage.advance();  // The last stage stays, for its scales.
      bool ready;
#pragma unroll
      for (int i = 0; i < 4; i++) {
        // Issuing a pair takes as long as these loads do.
        if (i == 1) operands.load(reader, pipeline.stages[current], step, 1);
        if (i == 2) ready = pipeline.full[stage.index].test_wait(stage.parity);
        if (i == 3) {
          if (!ready) pipeline.full[stage.index].wait(stage.parity);
          operands.load(reader, pipeline.stages[stage.index], step + 1, 0);
        }
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < 2; k++) {
          const u32(&w)[4] = operands.words[k];
          WgmmaFp8FromRegisters<decltype(count)::VALUE>::run(acc[i / 2], {w[0], w[1], w[2], w[3]},
                                                             tokens + 4 * (i % 2) + 2 * k, true);
        }
        wgmma_commit();
        if (i > 0) wgmma_wait<1>();  // This frees the previous pair's operand registers.
        operands.convert(reader.gains[(i + 1) / 2 % 2], (i + 1) % 2);
      }
      // The stage has come by now. But without a branch here, ptxas would wait for wgmma before it converts.
      if (!ready) pipeline.full[stage.index].wait(stage.parity);
      wgmma_wait<0>();
      release(pipeline, current, step + 1 < steps);
    }
  });
  fence_operand(acc[0]), fence_operand(acc[1]);

  const Stage& last = pipeline.stages[stage.index];
  float factors[2][2];
#pragma unroll
  for (int i = 0; i < 4; i++) factors[i / 2][i % 2] = reader.row_scales(last, i / 2, i % 2).y;
#pragma unroll
  for (int eight = 0; eight < TILE_TOKENS / 8; eight++) {
    if (eight % 4 == 0 && 8 * eight >= rows) break;
    const float2 scales = load_entry<float2>(last.bytes + Layout<Format>::TOKEN_SCALES, 4 * eight + lane_id() % 4);
#pragma unroll
    for (int i = 0; i < 8; i++)
      acc[i / 4][4 * eight + i % 4] *= factors[i / 4][i / 2 % 2] * (i % 2 ? scales.y : scales.x);
  }
  release(pipeline, stage.index);
  stage.advance();
}
