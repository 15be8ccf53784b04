// One token's choice of experts, as `choose` in routing.py makes it.
#pragma once

#include "records.h"

namespace moefuse {

constexpr Size kMostTopK = 64;

constexpr Size routing_floats(Size experts) { return 3 * experts; }

// `bias` may be null. `scratch` holds `routing_floats(experts)`.
void choose(const Routing& routing, Size experts, Size top_k, const float* logits, const float* bias, float* scratch,
            float* weights, std::int32_t* ids);

float sigmoid(float logit);

}  // namespace moefuse
