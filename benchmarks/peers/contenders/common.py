"""A peer that computes only the routed experts gets its router and its shared expert from here."""

import importlib.util
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layer import Forward, Layer, swiglu

SIDE_STREAM_TOKENS = 256


def vllm_route(layer: Layer, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the routing weights and ids from vLLM's fused top-k."""
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

    return fused_topk(x, F.linear(x, layer.router), layer.shape.top_k, True)[:2]


def torch_route(layer: Layer, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return differentiable routing weights, and the ids."""
    logits, ids = F.linear(x, layer.router).topk(layer.shape.top_k)
    return logits.float().softmax(-1).to(x.dtype), ids


@cache
def vllm_swiglu() -> Forward:
    """Return vLLM's fused SwiGLU, which has no gradient."""
    import vllm._custom_ops  # noqa: F401

    def activation(gate_up: Tensor) -> Tensor:
        out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        torch.ops._C.silu_and_mul(out, gate_up)
        return out

    return activation


def with_shared_expert(layer: Layer, routed: Forward) -> Forward:
    """Add the layer's shared expert, if it has one. Small batches run it on a second stream, as vLLM does."""
    if not layer.shared:
        return routed
    gate_up, down = layer.shared.values()
    side = torch.cuda.Stream()
    activation = vllm_swiglu() if not layer.train and importlib.util.find_spec("vllm") else swiglu

    def shared(x: Tensor) -> Tensor:
        return F.linear(activation(F.linear(x, gate_up)), down)

    def forward(x: Tensor) -> Tensor:
        if len(x) > SIDE_STREAM_TOKENS:
            return routed(x) + shared(x)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = shared(x)
        out = routed(x)
        torch.cuda.current_stream().wait_stream(side)
        return out + y

    return forward
