"""Offer `moefuse.fused_experts` as one of vLLM's modular experts kernels."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.activation import ApplyMoEActivationConfig, MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEParallelConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    QuantKey,
    kFp8Static128BlockSym,
    kFp8StaticChannelSym,
    kFp8StaticTensorSym,
)
from vllm.platforms import current_platform

from ...activations import Activation
from ...formats import QuantizedWeight
from ...functional import fused_experts
from ...settings import options

_ACTIVATIONS = {
    MoEActivation.SILU: Activation("swiglu"),
    MoEActivation.GELU: Activation("geglu"),
    MoEActivation.GELU_TANH: Activation("geglu_tanh"),
    MoEActivation.SWIGLUOAI: Activation("swiglu", limit=7.0, alpha=1.702, up_offset=1.0),  # fixed in vLLM's kernel too
    MoEActivation.SWIGLUOAI_UNINTERLEAVE: Activation("swiglu"),
    MoEActivation.SILU_NO_MUL: Activation("silu"),
    MoEActivation.GELU_NO_MUL: Activation("gelu"),
    MoEActivation.RELU2_NO_MUL: Activation("relu2"),
}
_MOST_EXPERTS, _MOST_PER_TOKEN = 8192, 64  # the documented limits of `fused_experts`


class MoefuseExperts(FusedMoEExpertsModular):
    """This kernel keeps no copy of a weight or a scale, since vLLM reloads and rebalances them in place."""

    @staticmethod
    def is_supported_config(cls: Any, moe_config: FusedMoEConfig, *scheme_and_format: Any) -> tuple[bool, str | None]:
        if moe_config.moe_backend != "auto":
            return False, f"--moe-backend asks for {moe_config.moe_backend}"
        if moe_config.num_local_experts > _MOST_EXPERTS or moe_config.experts_per_token > _MOST_PER_TOKEN:
            layer = f"top-{moe_config.experts_per_token} of {moe_config.num_local_experts} experts"
            return False, f"kernel does not support {layer}, only up to top-{_MOST_PER_TOKEN} of {_MOST_EXPERTS}"
        return FusedMoEExpertsModular.is_supported_config(cls, moe_config, *scheme_and_format)

    @staticmethod
    def activation_format() -> FusedMoEActivationFormat:
        return FusedMoEActivationFormat.Standard

    @staticmethod
    def _supports_current_device() -> bool:
        return current_platform.is_cpu() or (current_platform.is_cuda() and current_platform.has_device_capability(80))

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return True

    @staticmethod
    def _supports_activation(activation: MoEActivation) -> bool:
        return activation in _ACTIVATIONS

    @staticmethod
    def _supports_quant_scheme(weight_key: QuantKey | None, activation_key: QuantKey | None) -> bool:
        """Accept any `activation_key`, since moefuse's `precision` option decides how activations are held."""
        return weight_key in (None, kFp8Static128BlockSym, kFp8StaticChannelSym, kFp8StaticTensorSym)

    @staticmethod
    def _supports_parallel_config(moe_parallel_config: FusedMoEParallelConfig) -> bool:
        """Accept any layout in which vLLM sends no tokens between ranks around the experts."""
        parallel = moe_parallel_config
        return not (parallel.dp_size > 1 or parallel.use_all2all_kernels or parallel.use_passthrough_all2all)

    @staticmethod
    def _supports_batch_invariance() -> bool:
        return True

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True

    def finalize_weight_and_reduce_impl(self) -> TopKWeightAndReduceNoOP:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any, **__: Any) -> tuple[tuple[int, ...], ...]:
        """Ask for no workspace, and an output of M tokens by K. Scratch comes from torch's allocator."""
        return (0,), (0,), (M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: MoEActivation,
        global_num_experts: int,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        a2_scale: Tensor | None,
        workspace13: Tensor,
        workspace2: Tensor,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
    ) -> None:
        if apply_router_weight_on_input:  # vLLM has already scaled the input
            topk_weights = torch.ones_like(topk_weights)
        with options(batch_invariant=True) if envs.VLLM_BATCH_INVARIANT else nullcontext():
            fused_experts(
                hidden_states,
                _weight(w1, self.w1_scale, self.block_shape),
                _weight(w2, self.w2_scale, self.block_shape),
                topk_weights,
                topk_ids,
                activation=_activation(activation, self.activation_config),
                interleaved=activation is MoEActivation.SWIGLUOAI,
                gate_up_bias=self.w1_bias,
                down_bias=self.w2_bias,
                expert_map=expert_map,
                out=output,
            )


def _activation(kind: MoEActivation, constants: ApplyMoEActivationConfig) -> Activation:
    """Convert an activation, with only the constants that vLLM's Triton kernel reads for it. A limit of 0 is none."""
    limit = constants.clamp_limit or None
    if kind is MoEActivation.SWIGLUOAI_UNINTERLEAVE:
        return Activation("swiglu", limit=limit, alpha=constants.alpha, up_offset=constants.beta)
    if kind is MoEActivation.SILU and limit is not None:
        return Activation("swiglu", limit=limit)
    return _ACTIVATIONS[kind]


def _weight(data: Tensor, scale: Tensor | None, block_shape: list[int] | None) -> Tensor | QuantizedWeight:
    if scale is None:
        return data
    experts, rows, columns = data.shape
    if block_shape is None:  # vLLM's loaders differ in the dimensions of size 1 that they keep
        shape = (experts,) if scale.numel() == experts else (experts, rows, 1)
        return QuantizedWeight("fp8", data, scale.view(shape), group_size=columns)
    block_rows, block_columns = block_shape
    if (block_rows, block_columns) != (128, 128):  # compressed-tensors calls any block 128 × 128 when it selects
        scale = scale.repeat_interleave(block_rows, 1)[:, :rows]
    return QuantizedWeight("fp8", data, scale, group_size=block_columns)
