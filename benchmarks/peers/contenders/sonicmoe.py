"""SonicMoE runs bfloat16 experts with its own router, forward and backward."""

from typing import Any

from torch import Tensor

from ..layer import Forward, Layer
from .common import with_shared_expert

# Its full search takes minutes for each shape. These are the likeliest values of (tile_m, tile_n, pingpong).
TILES = [(128, 192, True), (128, 128, True), (192, 128, True), (128, 256, False), (256, 128, False)]


def _likely(c: Any) -> bool:
    return (c.tile_m, c.tile_n, c.pingpong) in TILES and (c.cluster_m, c.swap_ab, c.device_capacity) == (2, False, 9)


def make(layer: Layer) -> Forward:
    from quack import gemm_interface
    from sonicmoe.functional import moe_TC_softmax_topk_layer as moe

    for name in ("gemm_tuned", "gemm_gated_tuned", "gemm_dgated_tuned"):
        tuner = getattr(gemm_interface, name)
        tuner.configs = [config for config in tuner.configs if _likely(config.kwargs["config"])]

    def routed(x: Tensor) -> Tensor:
        w1, w2 = layer.gate_up.data.permute(1, 2, 0), layer.down.data.permute(1, 2, 0)
        options = {"is_inference_mode_enabled": not layer.train, "concat_layout": True}
        return moe(x, layer.router, w1, None, w2, None, layer.shape.top_k, 0, **options)[0]

    return with_shared_expert(layer, routed)
