"""Liger's Triton kernels run bfloat16 experts, forward and backward."""

from torch import Tensor

from ..layer import Forward, Layer
from .common import torch_route, with_shared_expert


def make(layer: Layer) -> Forward:
    from liger_kernel.ops import fused_moe, fused_moe_kernels

    for kernel in vars(fused_moe_kernels).values():  # Its full search compiles for minutes for each shape.
        configs = getattr(kernel, "configs", [])
        largest = [c for c in configs if (c.kwargs.get("BLOCK_N"), c.kwargs.get("BLOCK_K")) == (128, 64)]
        configs[:] = [c for c in largest if c.num_stages in (3, 4)] or configs[-4:]

    def routed(x: Tensor) -> Tensor:
        weights, ids = torch_route(layer, x)
        return fused_moe.LigerFusedMoEFunction.apply(x, layer.gate_up.data, layer.down.data, ids.int(), weights)

    return with_shared_expert(layer, routed)
