"""vLLM's Marlin kernels run 4-bit experts, after repacking them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layer import Forward, Layer
from ..weights import GROUP_SIZES, Weight
from .common import vllm_route, with_shared_expert


def _repack(weight: Weight, more_rows: int, more_columns: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """Pad a stack, and return its data, scales and global scales in Marlin's layout."""
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4 as fp4
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_permute_scales

    assert weight.scale is not None
    group = GROUP_SIZES[weight.format]
    packed, scales = [], []
    for data, scale in zip(weight.data, weight.scale, strict=True):
        if more_rows or more_columns:
            data = F.pad(data, (0, more_columns // 2, 0, more_rows))
            scale = F.pad(scale, (0, more_columns // group, 0, more_rows), value=1)
        n, k = data.shape[0], 2 * data.shape[1]
        words = data.view(torch.int32).T.contiguous()
        packed.append(ops.gptq_marlin_repack(b_q_weight=words, size_k=k, size_n=n, num_bits=4))
        if weight.format == "mxfp4":
            scale = torch.exp2(scale.float() - 127)
        scale = marlin_permute_scales(scale.T.bfloat16(), k, n, group)
        if weight.format == "mxfp4":
            scale = fp4.mxfp4_marlin_process_scales(scale)
        if weight.format == "nvfp4":
            scale = fp4.nvfp4_marlin_process_scales(scale, scale_factor=1.0)[0]
        scales.append(scale)
    stacked = torch.stack([scale.view(torch.uint8) for scale in scales]).view(scales[0].dtype)
    if weight.format != "nvfp4":
        return torch.stack(packed), stacked, None
    return torch.stack(packed), stacked, fp4.nvfp4_marlin_process_global_scale(weight.global_scale, torch.bfloat16)


def make(layer: Layer) -> Forward:
    from vllm import _custom_ops as ops
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_make_workspace_new
    from vllm.scalar_type import scalar_types

    pad = -layer.shape.hidden % 256
    (w1, s1, g1), (w2, s2, g2) = _repack(layer.gate_up, 0, pad), _repack(layer.down, pad, 0)
    kind = (scalar_types.uint4b8 if layer.format == "int4" else scalar_types.float4_e2m1f).id

    def moe_sum(parts: Tensor, out: Tensor, *_: object) -> Tensor:
        ops.moe_sum(parts, out)
        return out

    workspace = marlin_make_workspace_new(w1.device, 4)
    options = {"moe_sum": moe_sum, "global_scale1": g1, "global_scale2": g2, "workspace": workspace}

    def routed(x: Tensor) -> Tensor:
        padded = F.pad(x, (0, pad)) if pad else x
        out = fused_marlin_moe(padded, w1, w2, None, None, s1, s2, *vllm_route(layer, x), kind, **options)
        return out[:, : x.shape[1]]

    return with_shared_expert(layer, routed)
