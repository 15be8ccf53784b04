"""Takes over one of vLLM's quantization methods. The method still creates and loads the parameters."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.all2all_utils import maybe_make_prepare_finalize
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEKernel

from ...formats.scaled import BLOCK
from .experts import MoefuseBatchedExperts, MoefuseExperts
from .weights import STACKS, Fp8, Layout, OnlineFp8, Stack


def dispatches(config: Any) -> bool:
    """Return whether vLLM sends tokens between ranks around the experts."""
    return config.dp_size > 1 or config.moe_parallel_config.use_all2all_kernels


def padded_sizes(method: Any, layout: Layout) -> tuple[int, int]:
    """Return the hidden size and the width, with the dispatch's padding and none of that of vLLM's own kernel."""
    config = method.moe
    hidden, width = FusedMoEMethodBase.maybe_roundup_sizes(
        method, config.hidden_dim, config.intermediate_size_per_partition, config.in_dtype, config.moe_parallel_config
    )
    return hidden + -hidden % layout.hidden_step, width + -width % layout.width_step


class MoefuseMethod(FusedMoEMethodBase):
    """Replaces what a method does once its weights are loaded."""

    layout: Layout
    moe_kernel: Any
    is_monolithic = skip_forward_padding = has_unpadded_output = False
    supports_eplb = True

    def maybe_roundup_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return padded_sizes(self, self.layout)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """Describe what is dispatched. FP8 experts get FP8 tokens, so that no more bytes travel than in vLLM."""
        if dispatches(self.moe) and isinstance(self.layout, Fp8) and self.moe.hidden_dim % BLOCK == 0:
            return FusedMoEQuantConfig.make(quant_dtype=torch.float8_e4m3fn, block_shape=[BLOCK, BLOCK])
        return FusedMoEQuantConfig.make()

    def process_weights_after_loading(self, layer: Any) -> None:
        for name in STACKS:
            self.layout.convert(Stack(layer, name))
        if self.moe_kernel is not None:  # This is a reload, and captured graphs hold the dispatch's buffers.
            return
        self.moe_quant_config = inputs = self.get_fused_moe_quant_config(layer)
        dispatch = maybe_make_prepare_finalize(
            moe=self.moe, quant_config=inputs, routing_tables=layer._expert_routing_tables(), allow_new_interface=True
        )
        self.moe_kernel = _kernel_for(layer, dispatch)

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        on_input, expert_map = layer.apply_router_weight_on_input, layer.expert_map
        if not dispatches(self.moe):  # The modular kernel would only add a workspace, and time on the host.
            experts = self.moe_kernel.fused_experts
            return experts.run(x, topk_weights, topk_ids, expert_map=expert_map, weight_on_input=on_input)
        first, second = (self.layout.read(Stack(layer, name)).data for name in STACKS)
        return self.moe_kernel.apply(
            hidden_states=x,
            w1=first,
            w2=second,
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=expert_map,
            apply_router_weight_on_input=on_input,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )


class MoefuseOnlineMethod(MoefuseMethod):
    """Lets the method quantize, and takes over where it would hand the result to its kernel."""

    def process_weights_after_loading(self, layer: Any) -> None:
        super(MoefuseMethod, self).process_weights_after_loading(layer)

    def _setup_kernel(
        self, layer: Any, w13: Tensor, w2: Tensor, w13_scale: Tensor, w2_scale: Tensor, *_: Any, **__: Any
    ) -> None:
        for name, data, scale in zip(STACKS, (w13, w2), (w13_scale, w2_scale), strict=True):
            Stack(layer, name).set("weight", data)
            Stack(layer, name).set(self.weight_scale_name, scale)
        super().process_weights_after_loading(layer)


def _kernel_for(layer: Any, dispatch: Any) -> Any:
    """Return the modular kernel that runs a layer's experts in the layout of that dispatch."""
    method = layer.quant_method
    config = {"moe_config": method.moe, "quant_config": method.moe_quant_config}
    if dispatch.activation_format is not FusedMoEActivationFormat.BatchedExperts:
        return FusedMoEKernel(dispatch, MoefuseExperts(layer, method.layout, **config))
    config |= {"max_num_tokens": dispatch.max_num_tokens_per_rank(), "num_dispatchers": dispatch.num_dispatchers()}
    return FusedMoEKernel(dispatch, MoefuseBatchedExperts(layer, method.layout, **config))


def taken_over(method: Any, layout: Layout) -> Any:
    """Return a method with the state of that one, which runs moefuse."""
    ours = MoefuseOnlineMethod if isinstance(layout, OnlineFp8) else MoefuseMethod
    taken: Any = object.__new__(subclass_of(method.__class__, ours))
    vars(taken).update(vars(method), layout=layout, experts_cls=MoefuseExperts)
    return taken


@cache
def subclass_of(stock: type, ours: type) -> type:
    """Mix a class into one of vLLM's under the same name, which its loaders branch on. Pickle finds it here."""
    subclass = globals()[stock.__name__] = type(stock.__name__, (ours, stock), {"__module__": __name__})
    return subclass
