#include "decoder.h"

#include <omp.h>

#include <cmath>

#include "worker.h"

namespace moefuse {
namespace {

constexpr Size kSerialCacheBytes = 32 << 10;  // One thread attends to so little sooner than it wakes the others.

// Holds one call's scratch and steps. A GEMM's input and result have the layer's type, as they have in torch.
class Call {
 public:
  Call(const DecoderLayer& layer, const DecoderStep& step, const InstructionSet& set, int threads)
      : layer(layer), step(step), set(set), threads(threads) {}

  void run() {
    for (Size token = 0; token < batch; ++token) {
      read(step.x, token, hidden, residual[token]);
      write_normalized(layer.input_norm, token, input);
    }
    project(layer.qkv);
    for (Size token = 0; token < batch; ++token) rotate_and_append(token);
    attend();
    project(layer.output);
    for (Size token = 0; token < batch; ++token) {
      add_to_residual(token, projected[token]);
      write_normalized(layer.block_norm, token, layer.block.tokens ? input : step.normalized);
    }
    if (layer.block.tokens) run_block();
    for (Size token = 0; token < batch; ++token) write(residual[token], step.y, token, hidden);
  }

 private:
  void read(const char* rows, Size row, Size columns, float* to) const {
    kernels.upcast(layer.type, rows + row * columns * bytes, columns, to);
  }

  void write(const float* from, char* rows, Size row, Size columns) const {
    const Term term{from, nullptr, {}, 1};
    kernels.sum(&term, 1, columns, layer.type, rows + row * columns * bytes);
  }

  void normalize(const Norm& norm, const float* from, Size count, float* to) const {
    if (!norm.size) return;
    float* weight = scratch[0];
    kernels.upcast(norm.weight.type, norm.weight.data, norm.size, weight);
    for (Size first = 0; first < count; first += norm.size) {
      float squares = 0;
#pragma omp simd reduction(+ : squares)
      for (Size at = first; at < first + norm.size; ++at) squares += from[at] * from[at];
      const float factor = 1 / std::sqrt(squares / norm.size + norm.epsilon);
#pragma omp simd
      for (Size at = 0; at < norm.size; ++at) to[first + at] = from[first + at] * factor * weight[at];
    }
  }

  void write_normalized(const Norm& norm, Size token, char* rows) const {
    normalize(norm, residual[token], hidden, scratch[1]);
    write(scratch[1], rows, token, hidden);
  }

  void add_to_residual(Size token, const float* values) const {
    float* own = residual[token];
#pragma omp simd
    for (Size at = 0; at < hidden; ++at) own[at] += layer.residual_scale * values[at];
    kernels.round(layer.type, 1, hidden, own);
  }

  // Multiplies `input` into `projected`.
  void project(const Dense& dense) const {
    const Size outputs = dense.order.size();
    run_dense(dense.linear, layer.type, input, result, batch, set, threads);
    for (Size token = 0; token < batch; ++token) {
      float *own = projected[token], *values = scratch[0];
      read(result, token, outputs, values);
      for (Size at = 0; at < outputs; ++at) own[at] = values[dense.order[at]];
      for (const Array& bias : dense.biases) {
        const Size count = bias.bytes / bias.column_stride;
        kernels.upcast(bias.type, bias.data, count, values);
        for (Size at = 0; at < count; ++at) *own++ += values[at];
      }
    }
  }

  void rotate_and_append(Size token) const {
    float *queries = projected[token], *keys = queries + query_columns, *values = keys + key_columns;
    normalize(layer.query_norm, queries, query_columns, queries);
    normalize(layer.key_norm, keys, key_columns, keys);
    float *cos = scratch[0], *sin = scratch[1];
    read(step.cos + token * step.rotation_stride, 0, size, cos);
    read(step.sin + token * step.rotation_stride, 0, size, sin);
    for (float* head = queries; head < values; head += size) {
      for (Size low = 0, high = size / 2; high < size; ++low, ++high) {
        const float first = head[low], second = head[high];
        head[low] = first * cos[low] - second * sin[low], head[high] = second * cos[high] + first * sin[high];
      }
    }
    for (Size head = 0; head < layer.key_heads; ++head) {
      const Size row = (token * layer.key_heads + head) * step.capacity + step.length;
      write(keys + head * size, step.keys, row, size), write(values + head * size, step.values, row, size);
    }
  }

  // Leaves its result in `input`.
  void attend() const {
    const Size sharing = layer.query_heads / layer.key_heads, tasks = batch * layer.key_heads, length = step.length + 1;
    const Rows scores{threads * sharing, length}, mixed{threads, sharing * size};
#pragma omp parallel for schedule(static) \
    num_threads(threads) if (2 * tasks * length * size * bytes > kSerialCacheBytes)
    for (Size task = 0; task < tasks; ++task) {
      const Size thread = omp_get_thread_num(), token = task / layer.key_heads,
                 at = task * step.capacity * size * bytes;
      kernels.attend({projected[token] + task % layer.key_heads * sharing * size, sharing, size, layer.type,
                      step.keys + at, step.values + at, length,
                      step.mask ? step.mask + token * step.mask_stride : nullptr, layer.attention_scale,
                      scores[thread * sharing], scores.stride, mixed[thread]});
      write(mixed[thread], input, task, sharing * size);
    }
  }

  void run_block() const {
    Layer block = layer.block;
    block.x.data = input;
    Outputs outputs{};
    outputs.y = result;
    run_layer(block, outputs, set, threads);
    for (Size token = 0; token < batch; ++token) {
      read(result, token, hidden, scratch[0]);
      add_to_residual(token, scratch[0]);
    }
  }

  const DecoderLayer& layer;
  const DecoderStep& step;
  const InstructionSet& set;
  const int threads;
  const Kernels& kernels = *set.floats;

  const Size batch = layer.batch, hidden = layer.hidden, size = layer.head_size;
  const Size bytes = layer.type == Type::float32 ? 4 : 2;
  const Size query_columns = layer.query_heads * size, key_columns = layer.key_heads * size;
  const Size widest = std::max(hidden, query_columns + 2 * key_columns);
  const Rows residual{batch, hidden}, projected{batch, widest}, scratch{2, widest}, typed{2, batch * widest};
  char *const input = reinterpret_cast<char*>(typed[0]), *const result = reinterpret_cast<char*>(typed[1]);
};

}  // namespace

void run_decoder_layer(const DecoderLayer& layer, const DecoderStep& step, const InstructionSet& set, int threads) {
  Call(layer, step, set, threads).run();
}

}  // namespace moefuse
