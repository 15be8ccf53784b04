"""Runs a vLLM layer's routed experts, by themselves or as the modular kernel between a dispatch and a combine."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from ...activations import Activation
from ...formats import Weight
from ...formats.folding import folds
from ...functional import fused_experts
from ...settings import options
from .settings import precision
from .weights import STACKS, Layout, Stack

W4A8_ROWS = 96  # With fewer rows for an average expert, 16-bit activations are faster.
ACTIVATIONS = {
    MoEActivation.SILU: Activation("swiglu"),
    MoEActivation.GELU: Activation("geglu"),
    MoEActivation.GELU_TANH: Activation("geglu_tanh"),
    MoEActivation.SWIGLUOAI: Activation("swiglu", limit=7.0, alpha=1.702, up_offset=1.0),  # vLLM's kernel fixes these.
    MoEActivation.SWIGLUOAI_UNINTERLEAVE: Activation("swiglu"),
    MoEActivation.SILU_NO_MUL: Activation("silu"),
    MoEActivation.GELU_NO_MUL: Activation("gelu"),
    MoEActivation.RELU2_NO_MUL: Activation("relu2"),
}


def activation_of(layer: Any) -> Activation:
    """Convert a layer's activation, with only the constants that vLLM's kernels read for it. A limit of 0 is none."""
    kind, limit = layer.activation, layer.swiglu_limit or None
    if kind is MoEActivation.SWIGLUOAI_UNINTERLEAVE:
        alpha = 1.0 if layer.swiglu_alpha is None else layer.swiglu_alpha
        return Activation("swiglu", limit=limit, alpha=alpha, up_offset=layer.swiglu_beta or 0.0)
    return Activation("swiglu", limit=limit) if kind is MoEActivation.SILU and limit else ACTIVATIONS[kind]


def stored_experts(layer: Any, layout: Layout, activation: Activation) -> dict[str, Any]:
    """Return the keywords that `fused_experts` and `fused_moe` share, from the layer's present parameters."""
    first, second = (Stack(layer, name) for name in STACKS)
    return {
        "gate_up": layout.read(first),
        "down": layout.read(second),
        "gate_up_bias": first.get("bias"),
        "down_bias": second.get("bias"),
        "activation": activation,
        "interleaved": layout.interleaved,
    }


def vllms_options(w4a8: bool = False) -> AbstractContextManager[None]:
    changes: dict[str, Any] = {"batch_invariant": True} if envs.VLLM_BATCH_INVARIANT else {}
    changes |= {"precision": "a8"} if w4a8 else {}
    return options(**changes) if changes else nullcontext()


def takes_w4a8(gate_up: Weight, down: Weight) -> bool:
    return precision() == "a8" and folds(gate_up) and folds(down)


class MoefuseExperts(FusedMoEExpertsModular):
    """Takes tokens `[T, H]` with their ids and weights, which is vLLM's standard layout."""

    def __init__(self, layer: Any, layout: Layout, **config: Any) -> None:
        super().__init__(**config)
        self.layer, self.layout, self.function = layer, layout, activation_of(layer)

    def stored(self) -> dict[str, Any]:
        return stored_experts(self.layer, self.layout, self.function)

    def run(self, x: Tensor, weights: Tensor, ids: Tensor, **keywords: Any) -> Tensor:
        stored = self.stored()
        w4a8 = takes_w4a8(stored["gate_up"], stored["down"]) and len(x) >= self.first_w4a8_tokens
        with vllms_options(w4a8):
            return fused_experts(x, weights=weights, ids=ids, **stored, **keywords)

    @property
    def first_w4a8_tokens(self) -> int:
        """Return the least batch that takes W4A8, if that is asked for. A batch-invariant engine cannot switch."""
        config = self.moe_config
        return 1 if envs.VLLM_BATCH_INVARIANT else -(-W4A8_ROWS * config.num_experts // config.experts_per_token)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        if apply_router_weight_on_input:  # vLLM has scaled the input before it dispatched it.
            topk_weights = torch.ones_like(topk_weights)
        x = _dequantized(hidden_states, a1q_scale, output.dtype)
        self.run(x, topk_weights, topk_ids, expert_map=expert_map, out=output)

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any, **__: Any) -> tuple[tuple[int, ...], ...]:
        """Ask for no workspace, and an output of M tokens by K. Scratch comes from torch's allocator."""
        return (0,), (0,), (M, K)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    @staticmethod
    def activation_format() -> FusedMoEActivationFormat:
        return FusedMoEActivationFormat.Standard

    @staticmethod
    def _supports_nothing(*_: Any) -> bool:
        return False

    # Only vLLM's selectors ask these, and they must not choose this class: it needs the layer.
    _supports_current_device = _supports_no_act_and_mul = _supports_activation = _supports_nothing
    _supports_quant_scheme = _supports_parallel_config = _supports_nothing


class MoefuseBatchedExperts(MoefuseExperts):
    """Takes `[E, rows, H]`, of which each expert uses the first few rows. The combine weighs and sums them."""

    def apply(  # type: ignore[override]
        self, output: Tensor, hidden_states: Tensor, a1q_scale: Tensor | None, expert_tokens_meta: Any, **_: Any
    ) -> None:
        (experts, rows, hidden), device = hidden_states.shape, output.device
        used = torch.arange(rows, device=device) < expert_tokens_meta.expert_num_tokens[:experts, None]
        ids = torch.where(used, torch.arange(experts, dtype=torch.int32, device=device)[:, None], -1).view(-1, 1)
        x = _dequantized(hidden_states, a1q_scale, output.dtype).reshape(-1, hidden)
        self.run(x, torch.ones_like(ids, dtype=torch.float32), ids, out=output.view(-1, hidden))

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any, **__: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (self.moe_config.num_local_experts, M, K)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    @staticmethod
    def activation_format() -> FusedMoEActivationFormat:
        return FusedMoEActivationFormat.BatchedExperts


def _dequantized(x: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Dequantize tokens that were dispatched in FP8, with a scale for each group of a row."""
    if scale is None:
        return x
    return x.to(dtype).unflatten(-1, (scale.shape[-1], -1)).mul_(scale[..., None]).flatten(-2)
