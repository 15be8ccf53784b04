#include "layer.h"

#include <omp.h>

#include <utility>

#include "tasks.h"
#include "worker.h"

namespace moefuse {
namespace {

constexpr Size kSerialFmas = 1 << 16;  // One thread routes and sums so few FMAs faster than all pass barriers.

enum : Size { kRouted, kShared };  // These are the values of `Group::which`.

Size integer_at(const Array& array, Size index) {
  if (array.type == Type::int64) return reinterpret_cast<const std::int64_t*>(array.data)[index];
  return reinterpret_cast<const std::int32_t*>(array.data)[index];
}

// Holds one call's scratch and steps. Rows 0 to T·k are the slots, sorted by expert; the shared expert's T rows follow.
class Call {
 public:
  Call(const Layer& layer, const Outputs& outputs, const InstructionSet& set, int threads)
      : layer(layer), outputs(outputs), set(set), threads(threads) {
    for (Size token = 0; token < tokens; ++token) x_rows[slots + token] = x[token];
    for (Size row = 0; rank && row < threads * task_rows; ++row) between_rows[row] = between[row];
    if (layer.router_bias.data) upcast(layer.router_bias, 0, 0, layer.experts, biases[0]);
    if (layer.selection_bias.data) upcast(layer.selection_bias, 0, 0, layer.experts, biases[1]);
    if (has_router) router_tasks.add({kRouted, 0, slots, tokens}, router_tokens(), layer.experts);
    if (layer.shared_gate.rows) router_tasks.add({kShared, 0, slots, tokens}, router_tokens(), 1);
  }

  // Every thread of the region runs this.
  void run() {
    const int thread = omp_get_thread_num();
    Worker worker(set, needs, workspaces[thread]);
    const auto project_all_logits = [&] {
      run_tasks(router_tasks, layer.router, [&](const Task& task) { project_logits(task, worker); });
    };
    if (serial_ends) {
#pragma omp single
      {
        for (Size token = 0; token < tokens; ++token) read_token(token);
        if (has_router) project_all_logits();
        for (Size token = 0; has_router && token < tokens; ++token) route(token, routing_scratch[thread]);
        plan();
      }
    } else {
#pragma omp for schedule(static)
      for (Size token = 0; token < tokens; ++token) read_token(token);
      if (has_router) {
        project_all_logits();
#pragma omp barrier
#pragma omp for schedule(static)
        for (Size token = 0; token < tokens; ++token) route(token, routing_scratch[thread]);
      }
#pragma omp single
      plan();
    }
    run_tasks(up_tasks, layer.routed.gate, [&](const Task& task) { project_up(task, worker, thread); });
#pragma omp barrier
    run_tasks(down_tasks, layer.routed.down, [&](const Task& task) { project_down(task, worker, thread); });
    if (serial_ends) return;
#pragma omp barrier
#pragma omp for schedule(static) nowait
    for (Size token = 0; token < tokens; ++token) sum(token);
  }

  // The calling thread runs this after the region.
  void finish() const {
    for (Size token = 0; serial_ends && token < tokens; ++token) sum(token);
  }

 private:
  template <class Work> void run_tasks(Tasks& tasks, const Matrix& typical, Work work) {
    const Size fewest = fewest_columns(typical);
    for (Task task; (task = tasks.take(fewest, layer.task_columns, threads)).group;) work(task);
  }

  void upcast(const Array& array, Size row, Size first, Size count, float* to) const {
    kernels.upcast(array.type, array.data + row * array.row_stride + first * array.column_stride, count, to);
  }

  Size router_tokens() const { return std::clamp<Size>(tokens / threads, 1, task_rows); }

  Needs count_needs() const {
    const Experts &routed = layer.routed, &shared = layer.shared;
    Needs all;
    for (const Matrix* matrix : {&layer.router, &layer.shared_gate, &routed.gate, &routed.up, &routed.down,
                                 &shared.gate, &shared.up, &shared.down, &routed.gate_up_lora.a, &routed.down_lora.a})
      all.add(set, *matrix, task_rows, layer.x.type);
    return all;
  }

  void read_token(Size token) {
    upcast(layer.x, token, 0, hidden, x[token]);
    if (!has_router) upcast(layer.weights, token, 0, top_k, weights[token]);
    for (Size slot = token * top_k; layer.ids.data && slot < (token + 1) * top_k; ++slot) {
      Size id = integer_at(layer.ids, slot);
      if (layer.expert_map.data) id = 0 <= id && id < layer.global_experts ? integer_at(layer.expert_map, id) : -1;
      ids[slot] = 0 <= id && id < layer.experts ? static_cast<std::int32_t>(id) : -1;
    }
  }

  void project_logits(const Task& task, Worker& worker) {
    const Group& group = *task.group;
    const Rows& out = group.which == kShared ? gate_logits : logits;
    worker.multiply({group.which == kShared ? &layer.shared_gate : &layer.router, 0, task.first, task.count,
                     &x_rows[group.first_row], group.rows, out[group.first_row - slots] + task.first, out.stride,
                     layer.x.type});
  }

  void route(Size token, float* scratch) {
    float* own = logits[token];
    if (layer.router_bias.data)
      for (Size e = 0; e < layer.experts; ++e) own[e] += biases[0][e];
    const float* bias = layer.selection_bias.data ? biases[1] : nullptr;
    choose(layer.routing, layer.experts, top_k, own, bias, layer.ids.data, scratch, weights[token],
           &ids[token * top_k]);
    if (!outputs.logits) return;
    std::copy_n(own, layer.experts, outputs.logits + token * layer.experts);
    std::copy_n(weights[token], top_k, outputs.weights + token * top_k);
    std::copy_n(&ids[token * top_k], top_k, outputs.ids + token * top_k);
  }

  // Sorts the slots by expert, with a counting sort.
  void plan() {
    const auto add = [&](const Group& group) {
      up_tasks.add(group, task_rows, experts_of(group).down.columns);
      down_tasks.add(group, task_rows, hidden);
      for (Size row = group.first_row; row < group.first_row + group.rows; ++row) h_rows[row] = h_row(row);
    };
    if (shared_width) add({kShared, 0, slots, tokens});
    for (const std::int32_t id : ids)
      if (id >= 0) ++next_row[id];
    for (Size expert = 0, row = 0; expert < layer.experts; ++expert) {
      const Size count = std::exchange(next_row[expert], row);
      add({kRouted, expert, row, count});
      row += count;
    }
    for (Size token = 0, slot = 0; token < tokens; ++token) {
      for (Size j = 0; j < top_k; ++j, ++slot) {
        if (ids[slot] < 0) continue;
        const Size row = row_of[slot] = next_row[ids[slot]]++;
        x_rows[row] = x[token], row_weights[row] = weights[token][j], slot_of[row] = slot;
      }
    }
  }

  const Experts& experts_of(const Group& group) const { return group.which == kShared ? layer.shared : layer.routed; }
  float* h_row(Size row) const { return row < slots ? h[row] : shared_h[row - slots]; }

  // Computes the rows between an adapter's two GEMMs, scaled and rounded to x's dtype. A thread's next task may be
  // of the same group, and then has them already.
  void shrink(const Adapter& adapter, const Task& task, const float* const* rows, char* saved, Worker& worker,
              int thread) {
    const Group& group = *task.group;
    const Size first = thread * task_rows, own_rank = adapter.a.rows;
    if (std::exchange(shrunk[thread], &group) == &group) return;
    worker.multiply(
        {&adapter.a, group.expert, 0, own_rank, rows, group.rows, between[first], between.stride, layer.x.type});
    for (Size row = 0; row < group.rows; ++row) {
      float* own = between[first + row];
      kernels.round(layer.x.type, adapter.scale, own_rank, own);
      const Term term{own, nullptr, {}, 1};
      const Size place = slot_of[group.first_row + row] * own_rank;
      if (saved && task.first == 0)
        kernels.sum(&term, 1, own_rank, layer.x.type, saved + place * layer.x.column_stride);
    }
  }

  void expand(const Adapter& adapter, Matmul p, int thread) const {
    Matrix b;
    b.values = adapter.b, b.columns = adapter.a.rows;
    p.matrix = &b, p.tokens = &between_rows[thread * task_rows];
    kernels.expand(p);
  }

  void project_up(const Task& task, Worker& worker, int thread) {
    const Group& group = *task.group;
    const Experts& experts = experts_of(group);
    const Adapter& adapter = experts.gate_up_lora;
    const bool gated = layer.activation.gated, interleaved = gated && experts.interleaved,
               biased = experts.gate_up_bias.data;
    const Size first_row = thread * (task_rows + 1), up_at = layer.task_columns, width = experts.down.columns;
    float *values = pre_activation[first_row], *bias = pre_activation[first_row + task_rows];
    const auto factor = [&](Size row) {
      return layer.weight_on_input && group.which == kRouted ? row_weights[row] : 1;
    };
    // The matrix's rows from `first` on are the pre-activation's columns from `column` on.
    const auto project = [&](const Matrix& matrix, Size first, Size column, Size count, Size at) {
      Matmul p{&matrix,     group.expert,          first,       count, &x_rows[group.first_row], group.rows,
               values + at, pre_activation.stride, layer.x.type};
      worker.multiply(p);
      p.first = column;
      if (adapter.a.rows) expand(adapter, p, thread);
      if (biased) upcast(experts.gate_up_bias, group.expert, column, count, bias + at);
      for (Size own = 0, row = group.first_row; outputs.pre_activation && own < group.rows; ++own, ++row) {
        const Term terms[] = {{p.out + own * p.out_stride, nullptr, {}, factor(row)}, {bias + at, nullptr, {}, 1}};
        char* tensor = group.which == kShared ? outputs.shared_pre_activation : outputs.pre_activation;
        const Size place = (group.which == kShared ? row - slots : slot_of[row]) * (width << gated) + column;
        kernels.sum(terms, 1 + biased, count, layer.x.type, tensor + place * layer.x.column_stride);
      }
    };
    if (adapter.a.rows) shrink(adapter, task, &x_rows[group.first_row], outputs.lora_x, worker, thread);
    project(experts.gate, task.first << interleaved, task.first << interleaved, task.count << interleaved, 0);
    if (gated && !interleaved)
      project(experts.up, experts.first_up_row + task.first, width + task.first, task.count, up_at);
    for (Size row = group.first_row; row < group.first_row + group.rows; ++row, values += pre_activation.stride) {
      const PreActivation input{values,
                                values + up_at,
                                biased ? bias : nullptr,
                                biased ? bias + up_at : nullptr,
                                interleaved,
                                factor(row),
                                experts.down.a8 ? Type::float32 : layer.x.type};
      kernels.activate(layer.activation, input, task.count, h_row(row) + task.first);
    }
  }

  void project_down(const Task& task, Worker& worker, int thread) {
    const Group& group = *task.group;
    const Experts& experts = experts_of(group);
    const Matmul p{&experts.down,
                   group.expert,
                   task.first,
                   task.count,
                   &h_rows[group.first_row],
                   group.rows,
                   parts[group.first_row] + task.first,
                   parts.stride,
                   layer.x.type};
    worker.multiply(p);
    if (!experts.down_lora.a.rows) return;
    shrink(experts.down_lora, task, p.tokens, outputs.lora_h, worker, thread);
    expand(experts.down_lora, p, thread);
  }

  // Adds in the order of the token's slots, and the shared expert last, so that the sum is deterministic.
  void sum(Size token) const {
    const Array& bias = layer.routed.down_bias;
    Term terms[kMostTopK + 1];
    Size count = 0;
    for (Size slot = token * top_k; slot < (token + 1) * top_k; ++slot) {
      if (ids[slot] < 0) continue;
      terms[count++] = {parts[row_of[slot]], bias.data ? bias.data + ids[slot] * bias.row_stride : nullptr, bias.type,
                        layer.weight_on_input ? 1 : row_weights[row_of[slot]]};
    }
    if (shared_width)
      terms[count++] = {parts[slots + token], nullptr, {}, layer.shared_gate.rows ? sigmoid(*gate_logits[token]) : 1};
    kernels.sum(terms, count, hidden, layer.x.type, outputs.y + token * hidden * layer.x.column_stride);
  }

  const Layer& layer;
  const Outputs& outputs;
  const InstructionSet& set;
  const Size threads;
  const Kernels& kernels = *set.floats;

  const bool has_router = layer.router.rows > 0;
  const Size tokens = layer.tokens, top_k = layer.top_k, slots = tokens * top_k;
  const Size hidden = layer.routed.down.rows, shared_width = layer.shared.down.columns;
  const bool serial_ends = tokens * hidden * (layer.router.rows + top_k) <= kSerialFmas;
  const Size task_rows = std::min(layer.task_tokens, tokens);
  const Size most_groups = std::min(layer.experts, slots) + (slots + tokens) / task_rows + 1;

  const Rows x{tokens, hidden}, weights{tokens, top_k}, biases{2, layer.experts};
  const Rows logits{tokens, layer.router.rows}, gate_logits{tokens, layer.shared_gate.rows};
  const Rows h{slots, layer.routed.down.columns}, shared_h{tokens, shared_width};
  const Rows parts{slots + (shared_width ? tokens : 0), hidden};
  const Needs needs = count_needs();
  const Rows workspaces{threads, needs.floats + needs.integers},
      routing_scratch{threads, routing_floats(layer.router.rows)};
  const Rows pre_activation{threads * (task_rows + 1), 2 * layer.task_columns};  // A thread's last row is the bias.

  const Size rank = std::max(layer.routed.gate_up_lora.a.rows, layer.routed.down_lora.a.rows);
  const Rows between{threads * task_rows, rank};  // These lie between an adapter's two GEMMs.
  std::vector<const float*> between_rows = std::vector<const float*>(rank ? threads * task_rows : 0);
  std::vector<const Group*> shrunk = std::vector<const Group*>(rank ? threads : 0);  // Each thread's are this group's.

  std::vector<std::int32_t> ids = std::vector<std::int32_t>(slots);  // Each is local, or -1.
  std::vector<Size> row_of = std::vector<Size>(slots), slot_of = row_of, next_row = std::vector<Size>(layer.experts);
  std::vector<float> row_weights = std::vector<float>(slots);
  std::vector<const float*> x_rows = std::vector<const float*>(slots + tokens), h_rows = x_rows;
  Tasks router_tasks{2 * (tokens / router_tokens() + 1)}, up_tasks{most_groups}, down_tasks{most_groups};
};

}  // namespace

void run_layer(const Layer& layer, const Outputs& outputs, const InstructionSet& set, int threads) {
  Call call(layer, outputs, set, threads);
#pragma omp parallel num_threads(threads)
  call.run();
  call.finish();
}

}  // namespace moefuse
