#include "layer.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace moefuse {
namespace {

constexpr float kLowest = std::numeric_limits<float>::lowest(), kCannotWin = -std::numeric_limits<float>::infinity();

// NaN ranks last, yet above what cannot win.
float comparable(float value) { return value >= kLowest ? value : kLowest; }

void score(Scoring scoring, Size experts, const float* logits, float* scores) {
  if (scoring == Scoring::softmax) {
    const float largest = *std::max_element(logits, logits + experts);
    double total = 0;
    for (Size e = 0; e < experts; ++e) total += scores[e] = std::exp(logits[e] - largest);
    for (Size e = 0; e < experts; ++e) scores[e] /= static_cast<float>(total);
  } else if (scoring == Scoring::sigmoid) {
    std::transform(logits, logits + experts, scores, sigmoid);
  } else {
    for (Size e = 0; e < experts; ++e)
      scores[e] = std::sqrt(logits[e] > 20 ? logits[e] : std::log1p(std::exp(logits[e])));
  }
}

// Returns the index of the first largest value, which then cannot win again.
Size take_best(float* values, Size count) {
  float* best = std::max_element(values, values + count);
  *best = kCannotWin;
  return best - values;
}

float sum_of_best_two(const float* values, Size count) {
  float best = kCannotWin, second = kCannotWin;
  for (Size at = 0; at < count; ++at) {
    const float value = comparable(values[at]);
    second = std::max(second, std::min(best, value));
    best = std::max(best, value);
  }
  return comparable(best + second);
}

void reject_groups(const Routing& routing, Size experts, const float* members, float* ranks, float* merits) {
  const Size size = experts / routing.groups;
  for (Size group = 0; group < routing.groups; ++group) {
    const float* own = ranks + group * size;
    merits[group] =
        routing.sums_best_two ? sum_of_best_two(members + group * size, size) : *std::max_element(own, own + size);
  }
  for (Size kept = 0; kept < routing.top_groups; ++kept) take_best(merits, routing.groups);
  for (Size group = 0; group < routing.groups; ++group)
    if (merits[group] != kCannotWin) std::fill_n(ranks + group * size, size, kCannotWin);
}

}  // namespace

float sigmoid(float logit) { return 1 / (1 + std::exp(-logit)); }

void choose(const Routing& routing, Size experts, Size top_k, const float* logits, const float* bias, bool replays,
            float* scratch, float* weights, std::int32_t* ids) {
  float *scores = scratch, *ranks = scores + experts, *merits = ranks + experts;
  score(routing.scoring, experts, logits, scores);
  for (Size e = 0; e < experts; ++e)
    ranks[e] = comparable(bias ? (routing.biases_logits ? logits : scores)[e] + bias[e] : logits[e]);
  if (routing.top_groups < routing.groups) reject_groups(routing, experts, bias ? ranks : scores, ranks, merits);
  float total = 0;
  for (Size j = 0; j < top_k; ++j) {
    if (!replays) ids[j] = static_cast<std::int32_t>(take_best(ranks, experts));
    total += weights[j] = ids[j] < 0 ? 0 : scores[ids[j]];
  }
  const float divisor = routing.renormalize && total != 0 ? total : 1;
  for (Size j = 0; j < top_k; ++j) weights[j] = weights[j] / divisor * routing.scale;
}

}  // namespace moefuse
