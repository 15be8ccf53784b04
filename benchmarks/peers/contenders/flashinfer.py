"""FlashInfer's CuTe kernels run bfloat16 experts, with the fixed-order sum that vLLM 0.36 asks them for."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ..layer import Forward, Layer
from ..timing import capture, elapsed_us
from .common import vllm_route, with_shared_expert

Tactic = tuple[int, Any, Any]  # A tactic is the tiles' height, and each GEMM's own choices.


def fastest(tactics: list[Tactic], time_of: Callable[[Tactic], float]) -> Tactic:
    """Search one GEMM at a time. FlashInfer's own tuner times every pair, which is five times as many."""
    finalists = []
    for height in dict.fromkeys(tactic[0] for tactic in tactics):
        own = [tactic for tactic in tactics if tactic[0] == height]
        up = min((tactic for tactic in own if tactic[2] == own[0][2]), key=time_of)[1]
        finalists.append(min((tactic for tactic in own if tactic[1] == up), key=time_of))
    return min(finalists, key=time_of)


def _tactics(layer: Layer, tokens: int) -> list[Tactic]:
    from flashinfer.fused_moe.cute_dsl import sm90_tuner as tuner

    s, found = layer.shape, list[Tactic]()
    for height in tuner.TILE_SIZES:
        ups = product(product([height], tuner.GEMM1_TILE_NS), tuner.GEMM1_SWIZZLE_SIZES)
        rasters = tuner.GEMM2_RASTER_ALONG_MS if height == 128 and s.width <= 384 else [False]  # As its tuner has it.
        downs = product(product([height], tuner.GEMM2_TILE_NS), tuner.GEMM2_CLUSTER_SHAPES, rasters)
        found += product([height], ups, downs)
    sizes = {"hidden_size": s.hidden, "intermediate_size": s.width, "top_k": s.top_k, "num_local_experts": s.experts}
    return [t for t in found if tuner.is_valid_tactic(t, dtype=torch.bfloat16, num_tokens=tokens, **sizes)]


def make(layer: Layer) -> Forward:
    from flashinfer.fused_moe.cute_dsl.sm90_contiguous_gather_grouped_gemm_act_fusion import interleave_up_gate_sm90
    from flashinfer.fused_moe.cute_dsl.sm90_fused_moe import cute_dsl_fused_moe_bf16

    s, w1, w2 = layer.shape, interleave_up_gate_sm90(layer.gate_up.data), layer.down.data
    chosen: dict[int, Tactic] = {}

    def run(x: Tensor, tactic: Tactic) -> Tensor:
        weights, ids = vllm_route(layer, x)
        return cute_dsl_fused_moe_bf16(
            x, ids, weights, w1, w2, s.experts, s.top_k, use_fused_finalize=False, tactic=tactic
        )

    def time_of(x: Tensor, tactic: Tactic) -> float:
        run(x, tactic)
        replay = capture(partial(run, x, tactic))
        return elapsed_us(replay, max(2, int(2e3 / elapsed_us(replay))))

    def routed(x: Tensor) -> Tensor:
        if len(x) not in chosen:
            chosen[len(x)] = fastest(_tactics(layer, len(x)), partial(time_of, x))
        return run(x, chosen[len(x)])

    return with_shared_expert(layer, routed)
