// The layer with the instructions of sm_80, which every later GPU has too.
#include "common/logits.cuh"
#if ROUTES && !FEW_TOKENS
#include "sm80/logits.cuh"
#endif
#if GEMV
#include "common/gemv.cuh"
#else
#include "sm80/experts.cuh"
#endif
