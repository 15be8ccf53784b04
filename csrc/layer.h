// The whole layer, in one parallel region.
#pragma once

#include "kernels.h"

namespace moefuse {

// Dense. The router's three may all be null.
struct Outputs {
  char* y;
  float *logits, *weights;
  std::int32_t* ids;
};

void run_layer(const Layer& layer, const Outputs& outputs, const Kernels& kernels, int threads);

}  // namespace moefuse
