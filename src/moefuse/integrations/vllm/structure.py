"""Recognizes a vLLM layer's router and shared expert, and reads them as the keywords of `fused_moe`."""

from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from ...activations import Activation
from ...routing import Routing
from .experts import activation_of
from .method import dispatches
from .settings import mode

# A subclass may compute something else, so only these classes themselves are recognized.
GATES = ("GateLinear", "ReplicatedLinear")
ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")
SHARED_EXPERTS = ("DeepseekV2MLP", "Glm4MoeMLP", "Qwen2MoeMLP", "Qwen3MoeMLP")
SCORINGS = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}


def is_one_of(value: Any, names: tuple[str, ...]) -> bool:
    return type(value).__module__.startswith("vllm.") and type(value).__name__ in names


def why_router_left(runner: Any, gate: Any) -> str | None:
    """Return why `fused_moe` cannot stand for the runner's gate, router and routed experts, or None."""
    config, router = runner.moe_config, runner.router
    if mode() == "experts":
        return "MOEFUSE_VLLM is experts"
    if envs.VLLM_BATCH_INVARIANT:
        return "under VLLM_BATCH_INVARIANT batches of all sizes must take the same one"
    if dispatches(config) or config.use_ep or config.pcp_size > 1 or router.eplb_state is not None:
        return "the experts or the tokens are spread over ranks"
    if gate is None:
        return "the model computes the logits itself"
    if not (is_one_of(gate, GATES) and _is_unquantized(gate)) or gate.skip_bias_add:
        return f"its {type(gate).__name__} is no plain, unquantized linear layer"
    if runner.routed_input_transform is not None or runner.routed_output_transform is not None:
        return "the experts work in a latent space"
    if config.hidden_dim != config.hidden_dim_unpadded:
        return "the experts' hidden size is padded"
    if not is_one_of(router, ROUTERS) or router.scoring_func not in SCORINGS:
        return f"it does not know this {type(router).__name__}"
    if getattr(router, "_hash_indices_table", None) is not None or router.bias_vl is not None:
        return "it routes by token ids"
    if runner.shared_expert_gate is not None or getattr(router, "num_fused_shared_experts", 0) > 0:
        return "it also chooses the shared experts"
    groups = getattr(router, "num_expert_group", 1)
    if config.num_experts % groups or config.num_experts <= groups:
        return "its groups do not divide the experts"
    return None


def why_shared_left(runner: Any) -> str | None:
    """Return why `fused_moe` cannot add the shared expert, or None."""
    mlp = runner.shared_experts._layer
    if not is_one_of(mlp, SHARED_EXPERTS):
        return f"it does not know {type(mlp).__name__}"
    linears = [mlp.gate_up_proj, mlp.down_proj, *filter(None, [getattr(mlp, "expert_gate", None)])]
    if not all(map(_is_unquantized, linears)):
        return "it is quantized, in the layout of vLLM's kernel"
    if any(linear.bias is not None for linear in linears) or (
        mlp.down_proj.reduce_results and mlp.down_proj.tp_size > 1
    ):
        return "it has a bias, or its own all-reduce"
    if not is_one_of(mlp.act_fn, ("SiluAndMul",)) or activation_of(runner.routed_experts) != Activation("swiglu"):
        return "its activation is not the routed experts'"
    if runner.routed_scaling_factor != 1 and runner.moe_config.in_dtype == torch.float16:
        return "vLLM divides it by the routing's scale, so that float16 does not overflow"
    return None


def routing_of(router: Any, scale: float) -> Routing:
    return Routing(
        router.top_k,
        scoring=SCORINGS[router.scoring_func],
        renormalize=bool(router.renormalize),
        groups=getattr(router, "num_expert_group", 1),
        top_groups=getattr(router, "topk_group", 1),
        scale=scale * float(getattr(router, "routed_scaling_factor", 1)),
    )


def stored_router(gate: Any, router: Any) -> dict[str, Any]:
    biases = {"router_bias": gate.bias, "selection_bias": getattr(router, "e_score_correction_bias", None)}
    return {"router": gate.weight.data, **{name: bias.data for name, bias in biases.items() if bias is not None}}


def stored_shared(mlp: Any) -> dict[str, Any]:
    gate = getattr(mlp, "expert_gate", None)
    return {
        "shared_gate_up": mlp.gate_up_proj.weight.data,
        "shared_down": mlp.down_proj.weight.data,
        "shared_gate": None if gate is None else gate.weight.data[0],
    }


def _is_unquantized(linear: Any) -> bool:
    return type(linear.quant_method) is UnquantizedLinearMethod
