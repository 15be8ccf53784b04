// The whole layer runs in one parallel region.
#pragma once

#include "kernels.h"

namespace moefuse {

constexpr Size kMostTopK = 64;
constexpr Size routing_floats(Size experts) { return 3 * experts; }

// The outputs are contiguous. The router's three may all be null.
struct Outputs {
  char* y;
  float *logits, *weights;
  std::int32_t* ids;
  char *pre_activation, *shared_pre_activation, *lora_x, *lora_h;  // These are the fields of `Saved`, or all null.
};

void run_layer(const Layer& layer, const Outputs& outputs, const InstructionSet& set, int threads);

// Chooses one token's experts, as routing.py does. `bias` may be null. `scratch` holds `routing_floats(experts)`.
// If it replays, `ids` are given and only weighed.
void choose(const Routing& routing, Size experts, Size top_k, const float* logits, const float* bias, bool replays,
            float* scratch, float* weights, std::int32_t* ids);
float sigmoid(float logit);

}  // namespace moefuse
