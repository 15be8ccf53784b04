"""Transformers runs bfloat16 experts on torch's `grouped_mm`, forward and backward."""

from types import SimpleNamespace

from torch import Tensor

from ..layer import Forward, Layer, swiglu
from .common import torch_route, with_shared_expert


def make(layer: Layer) -> Forward:
    from transformers.integrations.moe import grouped_mm_experts_forward

    module = SimpleNamespace(
        num_experts=layer.shape.experts,
        gate_up_proj=layer.gate_up.data,
        down_proj=layer.down.data,
        has_gate=True,
        has_bias=False,
        is_transposed=False,
        _apply_gate=swiglu,
    )

    def routed(x: Tensor) -> Tensor:
        weights, ids = torch_route(layer, x)
        return grouped_mm_experts_forward(module, x, ids, weights)

    return with_shared_expert(layer, routed)
