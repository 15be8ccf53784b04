// A pre-norm decoder layer of grouped-query attention and experts takes one token of each sequence in one call.
#pragma once

#include "layer.h"
#include "linear.h"

namespace moefuse {

// An RMS norm runs over each `size` values, and is absent if that is 0.
struct Norm {
  Array weight;
  Size size;
  float epsilon;
};

// Output n is the linear's output `order[n]`, plus its element of the biases, which lie side by side if there are any.
struct Dense {
  Linear linear;
  std::vector<Size> order;
  std::vector<Array> biases;
};

struct DecoderLayer {
  Type type;  // It is that of every tensor of a step.
  Size batch, hidden, query_heads, key_heads, head_size;
  Norm input_norm, block_norm, query_norm, key_norm;
  Dense qkv, output;
  float attention_scale, residual_scale;
  Layer block;  // If it has no tokens, the caller runs the block on `normalized`, and adds the result to y.
};

// x, y and `normalized` are [batch, hidden]. The cache is [batch, key heads, capacity, head size], and gains the
// position `length`. Strides are in bytes, from one sequence to the next, and all else is contiguous.
struct DecoderStep {
  const char* x;
  char *y, *normalized;
  const char *cos, *sin;
  Size rotation_stride;
  const bool* mask;  // This may be null.
  Size mask_stride;
  char *keys, *values;
  Size capacity, length;
};

void run_decoder_layer(const DecoderLayer&, const DecoderStep&, const InstructionSet& set, int threads);

}  // namespace moefuse
