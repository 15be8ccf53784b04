// The layer on Hopper. sm90.py lists the launches, which PDL chains.
#include "common/logits.cuh"
#if ROUTES && !FEW_TOKENS
#include "sm90/logits.cuh"
#endif
#if GEMV
#include "common/gemv.cuh"
#else
#include "sm90/experts.cuh"
#endif
