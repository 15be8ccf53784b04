"""vLLM runs bfloat16 and block FP8 experts on its Triton kernels, and block FP8 also on the DeepGEMM that it ships."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..layer import Forward, Layer
from ..weights import FP8_BLOCK
from .common import vllm_route, with_shared_expert


def _fp8_config(layer: Layer) -> Any:
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config

    return fp8_w8a8_moe_quant_config(layer.gate_up.scale, layer.down.scale, block_shape=[FP8_BLOCK, FP8_BLOCK])


def make_triton(layer: Layer) -> Forward:
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    config = _fp8_config(layer) if layer.format == "fp8" else None
    w1, w2 = layer.gate_up.data, layer.down.data
    return with_shared_expert(layer, lambda x: fused_experts(x, w1, w2, *vllm_route(layer, x), quant_config=config))


def make_deepgemm(layer: Layer) -> Forward:
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmExperts
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    s, silu = layer.shape, MoEActivation.SILU
    unset = ("swiglu_limit", "swiglu_alpha", "swiglu_beta", "activation_situ_beta", "activation_situ_linear_beta")
    config = SimpleNamespace(in_dtype=torch.bfloat16, **dict.fromkeys(unset))
    experts = DeepGemmExperts(config, _fp8_config(layer))

    def routed(x: Tensor) -> Tensor:
        weights, ids = vllm_route(layer, x)
        sizes = experts.workspace_shapes(len(x), 2 * s.width, s.hidden, s.top_k, s.experts, s.experts, None, silu)
        first, second, out = (x.new_empty(size) for size in sizes)
        q, scale = per_token_group_quant_fp8(x, FP8_BLOCK, use_ue8m0=False)
        w1, w2 = layer.gate_up.data, layer.down.data
        experts.apply(out, q, w1, w2, weights, ids, silu, s.experts, None, scale, None, first, second, None, False)
        return out

    return with_shared_expert(layer, routed)
