"""The triton_kernels that vLLM ships run bfloat16 and MXFP4 experts, with their own router."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..layer import Forward, Layer
from .common import with_shared_expert


def _interleave(stack: Tensor) -> Tensor:
    """Return the stack with its gate and up rows alternating."""
    return stack.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def make(layer: Layer) -> Forward:
    top_k = layer.shape.top_k
    if top_k & (top_k - 1):
        raise NotImplementedError("its router needs top-k to be a power of two")
    from vllm.utils.import_utils import import_triton_kernels

    import_triton_kernels()
    from triton_kernels.matmul_ogs import FlexCtx, FnSpecs, FusedActivation, PrecisionConfig, matmul_ogs
    from triton_kernels.routing import routing
    from vllm.model_executor.layers.quantization.utils.mxfp4_utils import _swizzle_mxfp4

    from .interleaved_swiglu import interleaved_swiglu

    def prepare(data: Tensor, scale: Tensor | None) -> tuple[Any, Any]:
        if scale is None:
            return data.mT, PrecisionConfig()
        data, flex, scale = _swizzle_mxfp4(data, scale)
        return data, PrecisionConfig(weight_scale=scale, flex_ctx=FlexCtx(rhs_data=flex))

    scale = layer.gate_up.scale
    w1, p1 = prepare(_interleave(layer.gate_up.data), None if scale is None else _interleave(scale))
    w2, p2 = prepare(layer.down.data, layer.down.scale)
    activation = FusedActivation(FnSpecs("plain_swiglu", interleaved_swiglu, ()), (), 2)

    def routed(x: Tensor) -> Tensor:
        plan, gather, scatter = routing(F.linear(x, layer.router), top_k)
        h = matmul_ogs(x, w1, None, plan, gather_indx=gather, precision_config=p1, fused_activation=activation)
        return matmul_ogs(h, w2, None, plan, scatter_indx=scatter, precision_config=p2, gammas=plan.gate_scal)

    return with_shared_expert(layer, routed)
