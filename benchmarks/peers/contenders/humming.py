"""Humming's indexed GEMMs run 4-bit experts, between vLLM's router, activation and sum."""

import json
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..layer import Forward, Layer
from ..weights import Weight
from .common import vllm_route, vllm_swiglu, with_shared_expert

SCHEMAS = {
    "nvfp4": {"dtype": "float4e2m1", "group_size": 16, "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "int4": {"dtype": "uint4", "group_size": 128},
}


def _gemm(weight: Weight, inputs: dict[str, str] | None) -> tuple[Callable[..., Tensor], Callable[[int], int]]:
    """Return one GEMM, and a function that gives its tile height for a number of rows."""
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    assert weight.scale is not None
    (experts, rows, half), schema = weight.data.shape, dict(SCHEMAS[weight.format])
    gemm = HummingLayer(rows, 2 * half, schema, inputs, 256, 128, experts, torch_dtype=torch.bfloat16).cuda()
    gemm.weight.copy_(weight.data.view(torch.int32))
    gemm.weight_scale.copy_(weight.scale.view(gemm.weight_scale.dtype))
    if weight.global_scale is not None:
        gemm.weight_scale_2.copy_(weight.global_scale.view_as(gemm.weight_scale_2))
    gemm.transform()
    tuning = get_heuristics_config(gemm.humming_config, gemm_type="indexed")
    call = partial(gemm, compute_config=json.dumps({"gemm_type": "indexed"}), tuning_config=json.dumps(tuning))
    return call, lambda m: next(config["block_shape"][0] for low, high, config in tuning if low < m <= high)


def make(layer: Layer, inputs: dict[str, str] | None = None) -> Forward:
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum

    s = layer.shape
    (up, up_tile), (down, down_tile) = _gemm(layer.gate_up, inputs), _gemm(layer.down, inputs)

    def plan(ids: Tensor, tile: int) -> dict[str, Tensor]:
        sorted_ids, expert_ids, padded = moe_align_block_size(ids, tile, s.experts)
        return {"sorted_ids": sorted_ids, "expert_ids": expert_ids, "num_tokens_padded": padded}

    def routed(x: Tensor) -> Tensor:
        weights, ids = vllm_route(layer, x)
        m = ids.numel()
        plans = {tile: plan(ids, tile) for tile in {up_tile(m), down_tile(m)}}
        h = up(x, x.new_empty(m, 2 * s.width), top_k=s.top_k, valid_shape_m=m, **plans[up_tile(m)])
        y = down(vllm_swiglu()(h), x.new_empty(m, s.hidden), top_k=1, valid_shape_m=m, **plans[down_tile(m)])
        return moe_fused_mul_sum(y.view(len(x), s.top_k, -1), weights)

    return with_shared_expert(layer, routed)


def make_a8(layer: Layer) -> Forward:
    if layer.format == "nvfp4":
        raise NotImplementedError("8-bit activations need weight groups of 32 or more")
    return make(layer, {"dtype": "float8e4m3"})
