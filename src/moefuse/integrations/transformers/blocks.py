"""This table lists the Transformers blocks whose maths moefuse matches. Others get their experts fused, at most."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from transformers.activations import SqrtSoftplusActivation

from ...activations import Activation
from ...routing import Routing
from .experts import NAME, Arguments, activation_of, experts_arguments, offset_swiglu
from .guards import stock_method

SCORINGS: dict[Any, str] = {nn.Sigmoid: "sigmoid", SqrtSoftplusActivation: "sqrt_softplus"}


def _switched_experts(experts: Any) -> Arguments | str:
    chosen = experts.config._experts_implementation
    return experts_arguments(experts) if chosen == NAME else f"experts_implementation is {chosen!r}"


@dataclass(frozen=True)
class Block:
    """This says how to read one kind of block. Functions take the block `b`, its router `r` or its shared expert `m`.

    They read the live modules on every call. A string in place of a result is the reason not to fuse.
    """

    routing: Callable[[Any, Any], Routing | str]
    router: str = "gate"
    projection: str | None = None  # the router's submodule that holds its weight, if not the router itself
    selection_bias: Callable[[Any, Any], Tensor | None] = lambda b, r: None
    float_logits: bool = False  # the router gives float32 logits, not x's dtype
    experts: Callable[[Any], Arguments | str] = _switched_experts
    shared: str | None = None
    shared_activation: Callable[[Any], Activation | str] = lambda m: activation_of(m.act_fn)
    shared_gate: str | None = None
    shared_takes_rows: bool = False  # it is called on `[T, H]`, not `[batch, length, H]`
    identities: tuple[str, ...] = ()  # submodules on the experts' path that must do nothing
    finish: Callable[[Any, Tensor], Tensor] = lambda b, y: y
    also_returns: str | None = None  # "weights" or "logits", after the output
    dense_scores: bool = False  # Llama 4: the router gives `[T, E]` scores, and the experts take no implementation


def _softmax(b: Any, r: Any) -> Routing:
    return Routing(r.top_k, renormalize=bool(r.norm_topk_prob))


def _renormalized(b: Any, r: Any) -> Routing:
    """Route by a renormalized softmax, which is the same function as top-k followed by a softmax."""
    return Routing(r.top_k, renormalize=True)


def _sigmoid(r: Any, scale: float = 1.0) -> Routing:
    return Routing(r.top_k, scoring="sigmoid", renormalize=True, scale=scale)


def _grouped(r: Any, scoring: str, group_score: str, renormalize: bool, grouped: bool = True) -> Routing:
    groups, top_groups = (r.num_group, r.topk_group) if grouped else (1, 1)
    return Routing(
        r.top_k,
        scoring=scoring,
        renormalize=bool(renormalize),
        groups=groups,
        top_groups=top_groups,
        scale=r.routed_scaling_factor,
        group_score=group_score,
    )


def _unless_jittered(b: Any, routing: Routing) -> Routing | str:
    return "the block jitters its input in training" if b.training and b.jitter_noise > 0 else routing


def _deepseek_v2(b: Any, r: Any) -> Routing | str:
    if r.topk_method not in ("greedy", "group_limited_greedy"):
        return f"topk_method is {r.topk_method!r}"
    return _grouped(r, "softmax", "max", False, grouped=r.topk_method != "greedy")


def _deepseek_v4(b: Any, r: Any) -> Routing | str:
    if b.is_hash:
        return "the layer routes by token id"
    if type(r.score_fn) not in SCORINGS:
        return f"moefuse does not score with {type(r.score_fn).__name__}"
    return Routing(r.top_k, scoring=SCORINGS[type(r.score_fn)], renormalize=True, scale=r.routed_scaling_factor)


def _axk2(b: Any, r: Any) -> Routing | str:
    if r.num_group is not None and r.topk_group < r.num_group:
        return "an expert of a rejected group scores 0 and can still win"
    return _grouped(r, "sigmoid", "top2", r.norm_topk_prob, grouped=False)


def _cohere2(b: Any, r: Any) -> Routing | str:
    if b.num_shared_experts > 0 and b.shared_expert_combination_strategy not in ("sum", "average"):
        return f"shared_expert_combination_strategy is {b.shared_expert_combination_strategy!r}"
    renormalize = r.expert_selection_fn == "softmax" or bool(r.norm_topk_prob)
    return Routing(r.top_k, scoring=r.expert_selection_fn, renormalize=renormalize)


def _cohere2_finish(b: Any, y: Tensor) -> Tensor:
    return y / 2 if b.num_shared_experts > 0 and b.shared_expert_combination_strategy == "average" else y


def _ernie(b: Any, r: Any) -> Routing | str:
    return f"the weights' sum is clamped at {r.norm_min}" if r.norm_min > 1e-12 else _renormalized(b, r)


def _jamba(b: Any, r: Any) -> Routing | str:
    if not hasattr(type(b), "route_tokens_to_experts"):  # later releases route in the router
        return Routing(r.top_k)
    return Routing(b.top_k) if stock_method(b, "route_tokens_to_experts") else "route_tokens_to_experts is patched"


def _laguna(b: Any, r: Any) -> Routing | str:
    return "the logits are soft-capped" if r.router_logit_softcapping > 0 else _sigmoid(r, b.routed_scaling_factor)


def _lfm2(b: Any, r: Any) -> Routing | str:
    if r.norm_topk_prob:
        return "the router adds 1e-6 to the weights' sum"
    return Routing(r.top_k, scoring="sigmoid", scale=r.routed_scaling_factor)


def _llama4_experts(m: Any) -> Arguments | str:
    activation = activation_of(m.act_fn)
    if isinstance(activation, str):
        return activation
    return {"gate_up": m.gate_up_proj.mT, "down": m.down_proj.mT, "activation": activation, "weight_on_input": True}


_QWEN = Block(_softmax)
_QWEN_SHARED = Block(_softmax, shared="shared_expert", shared_gate="shared_expert_gate", shared_takes_rows=True)
_MIXTRAL = Block(lambda b, r: _unless_jittered(b, _renormalized(b, r)))
_GRANITE = Block(_renormalized, router="router", float_logits=True)
_DEEPSEEK_V2 = Block(_deepseek_v2, float_logits=True, shared="shared_experts")
_DEEPSEEK_V3 = Block(
    lambda b, r: _grouped(r, "sigmoid", "top2", r.norm_topk_prob),
    selection_bias=lambda b, r: r.e_score_correction_bias,
    float_logits=True,
    shared="shared_experts",
)

# By model folder and class.
BLOCKS: dict[str, Block] = {
    "afmoe.AfmoeSparseMoeBlock": replace(
        _DEEPSEEK_V3,
        routing=lambda b, r: _sigmoid(r, r.route_scale),
        router="router",
        projection="gate",
        selection_bias=lambda b, r: b.expert_bias,
        shared_takes_rows=True,
    ),
    "axk1.AXK1MoE": replace(_DEEPSEEK_V3, finish=lambda b, y: b.post_mlp_layernorm(y)),
    "axk2.AXK2MoE": replace(_DEEPSEEK_V3, routing=_axk2),
    "cohere2_moe.Cohere2MoeSparseMoeBlock": Block(
        _cohere2, shared="shared_experts", shared_takes_rows=True, finish=_cohere2_finish
    ),
    "deepseek_ocr2.DeepseekOcr2TextMoe": _DEEPSEEK_V2,
    "deepseek_v2.DeepseekV2Moe": _DEEPSEEK_V2,
    "deepseek_v3.DeepseekV3MoE": _DEEPSEEK_V3,
    "deepseek_v32.DeepseekV32MoE": _DEEPSEEK_V3,
    "deepseek_v4.DeepseekV4SparseMoeBlock": replace(
        _DEEPSEEK_V3,
        routing=_deepseek_v4,
        float_logits=False,
        shared_activation=lambda m: activation_of(m.act_fn, limit=m.limit),
    ),
    "dots1.Dots1MoE": _DEEPSEEK_V3,
    "ernie4_5_moe.Ernie4_5_MoeSparseMoeBlock": replace(
        _DEEPSEEK_V3,
        routing=_ernie,
        selection_bias=lambda b, r: r.moe_statics.e_score_correction_bias.flatten(),
        shared_takes_rows=True,
    ),
    "exaone_moe.ExaoneMoeSparseMoEBlock": _DEEPSEEK_V3,
    "flex_olmo.FlexOlmoSparseMoeBlock": _QWEN,
    "glm4_moe.Glm4MoeMoE": _DEEPSEEK_V3,
    "glm4_moe_lite.Glm4MoeLiteMoE": _DEEPSEEK_V3,
    "glm4v_moe.Glm4vMoeTextMoE": _DEEPSEEK_V3,
    "glm5_next.Glm5NextTextMoE": replace(
        _DEEPSEEK_V3, shared_activation=lambda m: activation_of(m.act_fn, limit=m.swiglu_limit)
    ),
    "glm_moe_dsa.GlmMoeDsaMoE": _DEEPSEEK_V3,
    "gpt_oss.GptOssMLP": Block(_renormalized, router="router", also_returns="weights"),
    "granitemoe.GraniteMoeMoE": _GRANITE,
    "granitemoe_swa.GraniteMoeSWAMoE": _GRANITE,
    "granitemoehybrid.GraniteMoeHybridMoE": _GRANITE,
    "granitemoeshared.GraniteMoeSharedMoE": _GRANITE,
    "hunyuan_v1_moe.HunYuanMoEV1Moe": Block(_renormalized, projection="wg", shared="shared_mlp"),
    "hy_v3.HYV3MoE": replace(
        _DEEPSEEK_V3,
        routing=lambda b, r: _sigmoid(r, r.router_scaling_factor),
        selection_bias=lambda b, r: b.e_score_correction_bias,
        shared_takes_rows=True,
    ),
    "hy_v4.HYV4MoE": _DEEPSEEK_V3,
    "jamba.JambaSparseMoeBlock": Block(_jamba, router="router"),
    "kimi_linear.KimiLinearMoE": _DEEPSEEK_V3,
    "laguna.LagunaSparseMoeBlock": replace(_DEEPSEEK_V3, routing=_laguna, shared_takes_rows=True),
    "lfm2_moe.Lfm2MoeSparseMoeBlock": Block(
        _lfm2, selection_bias=lambda b, r: b.expert_bias if r.use_expert_bias else None
    ),
    "llama4.Llama4TextMoe": Block(
        lambda b, r: Routing(r.top_k, scoring="sigmoid"),
        router="router",
        experts=_llama4_experts,
        shared="shared_expert",
        shared_activation=lambda m: activation_of(m.activation_fn),
        shared_takes_rows=True,
        finish=lambda b, y: y.reshape(-1, b.hidden_dim),
        also_returns="logits",
        dense_scores=True,
    ),
    "mellum.MellumSparseMoeBlock": _QWEN,
    "mimo_v2_flash.MiMoV2FlashMoE": replace(_DEEPSEEK_V3, shared=None),
    "minimax.MiniMaxSparseMoeBlock": _MIXTRAL,
    "minimax_m2.MiniMaxM2SparseMoeBlock": Block(
        lambda b, r: _unless_jittered(b, _sigmoid(r)), selection_bias=lambda b, r: b.e_score_correction_bias
    ),
    "minimax_m3_vl.MiniMaxM3VLSparseMoeBlock": replace(
        _DEEPSEEK_V3,
        routing=lambda b, r: _sigmoid(r, b.routed_scaling_factor),
        float_logits=False,
        shared_activation=lambda m: offset_swiglu(m.swiglu_limit, m.swiglu_alpha),
        shared_takes_rows=True,
    ),
    "mistral4.Mistral4MoE": Block(
        lambda b, r: _grouped(r, "softmax", "top2", r.norm_topk_prob), shared="shared_experts"
    ),
    "mixtral.MixtralSparseMoeBlock": _MIXTRAL,
    "nemotron_h.NemotronHMoE": replace(
        _DEEPSEEK_V3,
        shared_activation=lambda m: activation_of(m.act_fn, gated=False),
        identities=("fc1_latent_proj", "fc2_latent_proj"),
    ),
    "olmoe.OlmoeSparseMoeBlock": _QWEN,
    "qwen2_moe.Qwen2MoeSparseMoeBlock": _QWEN_SHARED,
    "qwen3_5_moe.Qwen3_5MoeSparseMoeBlock": replace(_QWEN_SHARED, routing=_renormalized),
    "qwen3_moe.Qwen3MoeSparseMoeBlock": _QWEN,
    "qwen3_next.Qwen3NextSparseMoeBlock": _QWEN_SHARED,
    "qwen3_omni_moe.Qwen3OmniMoeTalkerTextSparseMoeBlock": _QWEN_SHARED,
    "qwen3_omni_moe.Qwen3OmniMoeThinkerTextSparseMoeBlock": _QWEN,
    "qwen3_vl_moe.Qwen3VLMoeTextSparseMoeBlock": Block(_renormalized),
    "qwen4_exp.Qwen4ExpTextSparseMoeBlock": _QWEN_SHARED,
    "solar_open.SolarOpenMoE": _DEEPSEEK_V3,
}


def block_kind(cls: type) -> Block | None:
    """Look up one of Transformers' own classes. A subclass or remote code of the same name may compute anything."""
    folder = cls.__module__.rpartition(".modeling_")[2]
    if cls.__module__ != f"transformers.models.{folder}.modeling_{folder}":
        return None
    return BLOCKS.get(f"{folder}.{cls.__qualname__}")
