// The layer on Hopper. Its launches overlap, and are one of:
//   few_logits, stream              one token
//   few_logits, experts             up to 16 tokens
//   logits, select, sort, experts   more
// With given ids, `clear` stands in for the logits. Each GEMM of the backward pass takes `adopt_plan` and `experts`.
#include "logits.cuh"
#if STREAMS
#include "stream.cuh"
#else
#include "experts.cuh"
#endif
