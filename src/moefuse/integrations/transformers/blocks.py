"""These tables list the Transformers blocks whose maths moefuse matches, and those that it leaves."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import SqrtSoftplusActivation

from ...activations import Activation
from ...composite import Chain
from ...routing import Routing
from .experts import NAME, Arguments, experts_arguments, takes_implementation
from .gates import activation_of, clamped_after, offset_swiglu
from .guards import stock_method, unsupported_call, unsupported_weight

SCORINGS: dict[Any, str] = {nn.Sigmoid: "sigmoid", SqrtSoftplusActivation: "sqrt_softplus"}


def _switched_experts(experts: Any) -> Arguments | str:
    if "has_gate" not in experts.__dict__:
        return "they take no experts_implementation"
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
    shared_is_routed: bool = False  # Inkling: a stack of shared experts, which the router's last rows weigh
    amend: Callable[[Any, Any, Arguments], Arguments] | None = None  # it changes or adds to the router's keywords
    ids: Callable[..., Tensor | None] | None = None  # it takes `b` and the call's arguments, and may fix the choice
    flat: bool = False  # the block takes its tokens in any shape, and flattens what it returns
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


def _by_score_fn(b: Any, r: Any) -> Routing | str:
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


def _dbrx(b: Any, r: Any) -> Routing | str:
    if r.training and r.moe_jitter_eps:
        return "the router jitters its input in training"
    if b.moe_normalize_expert_weights not in (None, 1):
        return f"the weights are divided by their {b.moe_normalize_expert_weights}-norm"
    if not stock_method(b, "route_tokens_to_experts"):
        return "route_tokens_to_experts is patched"
    return Routing(b.top_k, renormalize=b.moe_normalize_expert_weights is not None)


def _dbrx_experts(m: Any) -> Arguments | str:
    activation = activation_of(m.mlp.activation_fn)
    if isinstance(activation, str):
        return activation
    if not stock_method(m.mlp, "forward") or unsupported_call(m.mlp):
        return "their mlp is hooked, wrapped or patched"
    if reason := unsupported_weight(m.mlp.v1):
        return reason
    gate, up, down = (stack.unflatten(0, (m.num_experts, -1)) for stack in (m.mlp.w1, m.mlp.v1, m.mlp.w2))
    return {"gate_up": (gate, up), "down": down.mT, "activation": activation}


def _inkling(b: Any, r: Any) -> Routing:
    return Routing(r.top_k + r.n_shared_experts, scoring="sigmoid", renormalize=True, scale=r.route_scale)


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


def _longcat(b: Any, r: Any) -> Routing | str:
    patched = not stock_method(r, "get_topk_indices")
    return "get_topk_indices is patched" if patched else Routing(r.top_k, scale=r.routed_scaling_factor)


def _longcat_experts(m: Any) -> Arguments | str:
    """Read them in 5.17 too, where they take no implementation and `gate_up_proj` has rows for identity experts."""
    if takes_implementation(m):
        return _switched_experts(m)
    activation = activation_of(m.act_fn)
    if isinstance(activation, str):
        return activation
    if m.down_proj is None or _latent(m.identity_expert) is not None:
        return "there are only identity experts, or those are hooked or replaced"
    return {"gate_up": m.gate_up_proj[: m.num_routed_experts], "down": m.down_proj, "activation": activation}


def _longcat_identities(b: Any, r: Any, router: Arguments) -> Arguments:
    """Count the identity experts. The router ignores its projection's bias."""
    count = (b if "zero_expert_num" in vars(b) else b.experts).zero_expert_num
    return {**router, "router_bias": None, "identity_experts": count}


def _step_experts(m: Any) -> Arguments | str:
    """Read them in 5.17 too, where they take no implementation."""
    if takes_implementation(m):
        return _switched_experts(m)
    activation = clamped_after(m) if stock_method(m, "_apply_gate") else "_apply_gate is patched"
    if isinstance(activation, str):
        return activation
    return {"gate_up": m.gate_up_proj, "down": m.down_proj, "activation": activation}


def _latent(*modules: nn.Module) -> Chain | None:
    """Chain the modules that do something. `batch_invariant` replaces a bare `nn.Linear`, so hide one with hooks."""
    steps = [module.__call__ if unsupported_call(module) else module for module in modules]
    steps = [step for step in steps if type(step) is not nn.Identity]
    return Chain(*steps) if steps else None


def _nemotron_latent(b: Any, r: Any, router: Arguments) -> Arguments:
    inward, outward = _latent(b._modules["fc1_latent_proj"]), _latent(b._modules["fc2_latent_proj"])
    return router if inward is None and outward is None else {**router, "latent_in": inward, "latent_out": outward}


def _muse_latent(b: Any, r: Any, router: Arguments) -> Arguments:
    """Add the projections, and fold the logits' multiplier into the router."""
    weight = router["router"] if r.output_multiplier == 1 else router["router"].float() * r.output_multiplier
    latent = {"latent_in": _latent(b.pre_expert_proj, b.pre_expert_norm), "latent_out": _latent(b.post_expert_proj)}
    return {**router, **latent, "router": weight}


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
_HY_V3 = replace(
    _DEEPSEEK_V3,
    routing=lambda b, r: _sigmoid(r, r.router_scaling_factor),
    selection_bias=lambda b, r: b.e_score_correction_bias,
    shared_takes_rows=True,
)
_INKLING2 = replace(_DEEPSEEK_V3, routing=_by_score_fn, shared=None)
_KOLIBRI = replace(
    _DEEPSEEK_V3,
    routing=lambda b, r: Routing(r.top_k, scoring="sigmoid", renormalize=bool(r.norm_topk_prob), bias_on="logits"),
)
_ERNIE = replace(
    _DEEPSEEK_V3,
    routing=_ernie,
    selection_bias=lambda b, r: r.moe_statics.e_score_correction_bias.flatten(),
    shared_takes_rows=True,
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
    "aria.AriaTextMoELayer": Block(_renormalized, router="router", shared="shared_experts"),
    "axk1.AXK1MoE": replace(_DEEPSEEK_V3, finish=lambda b, y: b.post_mlp_layernorm(y)),
    "axk2.AXK2MoE": replace(_DEEPSEEK_V3, routing=_axk2),
    "bailing_hybrid.BailingHybridMoE": replace(_DEEPSEEK_V3, shared_activation=clamped_after),
    "beam.BeamMoE": replace(
        _DEEPSEEK_V3,
        routing=lambda b, r: Routing(
            r.top_k,
            scoring="sigmoid",
            renormalize=bool(r.norm_topk_prob),
            groups=r.num_group,
            top_groups=r.topk_group,
            scale=b.routed_scaling_factor,
        ),
        shared=None,
    ),
    "cohere2_moe.Cohere2MoeSparseMoeBlock": Block(
        _cohere2, shared="shared_experts", shared_takes_rows=True, finish=_cohere2_finish
    ),
    "dbrx.DbrxFFN": Block(_dbrx, router="router", projection="layer", experts=_dbrx_experts),
    "deepseek_ocr2.DeepseekOcr2TextMoe": _DEEPSEEK_V2,
    "deepseek_v2.DeepseekV2Moe": _DEEPSEEK_V2,
    "deepseek_v3.DeepseekV3MoE": _DEEPSEEK_V3,
    "deepseek_v32.DeepseekV32MoE": _DEEPSEEK_V3,
    "deepseek_v4.DeepseekV4SparseMoeBlock": replace(
        _DEEPSEEK_V3,
        routing=_by_score_fn,
        selection_bias=lambda b, r: None if b.is_hash else r.e_score_correction_bias,
        ids=lambda b, x, input_ids=None: b.gate.tid2eid[input_ids.reshape(-1)] if b.is_hash else None,
        float_logits=False,
        shared_activation=lambda m: activation_of(m.act_fn, limit=m.limit),
    ),
    "dots1.Dots1MoE": _DEEPSEEK_V3,
    "dots3_note.Dots3NoteTextMoE": _DEEPSEEK_V3,
    "dots3_note.Dots3NoteVisionMoE": replace(_HY_V3, shared=None),
    "ergo.ErgoMoE": replace(
        _DEEPSEEK_V3,
        routing=lambda b, r: _sigmoid(r, r.routed_scaling_factor),
        projection="linear",
        shared_activation=lambda m: "it has a norm of its own",
    ),
    "ernie4_5_moe.Ernie4_5_MoeSparseMoeBlock": _ERNIE,
    "ernie4_5_vl_moe.Ernie4_5_VLMoeSparseMoeBlock": replace(_ERNIE, shared=None, also_returns="logits", flat=True),
    "exaone_moe.ExaoneMoeSparseMoEBlock": _DEEPSEEK_V3,
    "flex_olmo.FlexOlmoSparseMoeBlock": _QWEN,
    "flint.FlintSparseMoeBlock": Block(
        lambda b, r: Routing(r.top_k, scoring="sigmoid", renormalize=bool(r.norm_topk_prob)),
        float_logits=True,
        shared="shared_expert",
        shared_takes_rows=True,
    ),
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
    "hy_v3.HYV3MoE": _HY_V3,
    "hy_v4.HYV4MoE": _DEEPSEEK_V3,
    "hy_v4_vl.HYV4VLMoE": _DEEPSEEK_V3,
    "inkling.InklingMoE": replace(
        _DEEPSEEK_V3,
        routing=_inkling,
        selection_bias=lambda b, r: F.pad(r.e_score_correction_bias, (0, r.n_shared_experts), value=math.inf),
        shared_is_routed=True,
    ),
    "inkling2.Inkling2SparseMoeBlock": _INKLING2,
    "inkling2_loop.Inkling2LoopSparseMoeBlock": _INKLING2,
    "jamba.JambaSparseMoeBlock": Block(_jamba, router="router"),
    "kimi_linear.KimiLinearMoE": _DEEPSEEK_V3,
    "kolibri1.Kolibri1SparseMoeBlock": _KOLIBRI,
    "kolibri1_1.Kolibri1_1SparseMoeBlock": _KOLIBRI,
    "laguna.LagunaSparseMoeBlock": replace(_DEEPSEEK_V3, routing=_laguna, shared_takes_rows=True),
    "lara_mini.LaraMiniSparseMoeBlock": replace(_QWEN_SHARED, float_logits=True, shared_gate=None),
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
    "longcat_flash.LongcatFlashMoE": replace(
        _DEEPSEEK_V3,
        routing=_longcat,
        router="router",
        projection="classifier",
        experts=_longcat_experts,
        shared=None,
        amend=_longcat_identities,
    ),
    "mellum.MellumSparseMoeBlock": _QWEN,
    "mimo_v2_flash.MiMoV2FlashMoE": replace(_DEEPSEEK_V3, shared=None),
    "minicpm5_moe.MiniCPM5MoeMoE": _DEEPSEEK_V3,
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
    "mistral_large4.MistralLarge4TextMoE": Block(
        lambda b, r: _grouped(r, "softmax", "top2", True), float_logits=True, shared="shared_experts"
    ),
    "mixtral.MixtralSparseMoeBlock": _MIXTRAL,
    "muse_spark.MuseSparkMoE": replace(
        _DEEPSEEK_V3,
        routing=lambda b, r: (
            _sigmoid(r, r.routed_scaling_factor) if type(r.scoring_function) is nn.Sigmoid else "it scores otherwise"
        ),
        shared=None,
        amend=_muse_latent,
    ),
    "nemotron_h.NemotronHMoE": replace(
        _DEEPSEEK_V3,
        shared_activation=lambda m: activation_of(m.act_fn, gated=False),
        amend=_nemotron_latent,
    ),
    "olmoe.OlmoeSparseMoeBlock": _QWEN,
    "openai_privacy_filter.OpenAIPrivacyFilterMLP": Block(
        lambda b, r: Routing(r.top_k, renormalize=True, scale=1 / r.top_k),
        router="router",
        float_logits=True,
        finish=lambda b, y: y * b.num_experts,
        also_returns="weights",
    ),
    "qwen2_moe.Qwen2MoeSparseMoeBlock": _QWEN_SHARED,
    "qwen3_5_moe.Qwen3_5MoeSparseMoeBlock": replace(_QWEN_SHARED, routing=_renormalized),
    "qwen3_moe.Qwen3MoeSparseMoeBlock": _QWEN,
    "qwen3_next.Qwen3NextSparseMoeBlock": _QWEN_SHARED,
    "qwen3_omni_moe.Qwen3OmniMoeTalkerTextSparseMoeBlock": _QWEN_SHARED,
    "qwen3_omni_moe.Qwen3OmniMoeThinkerTextSparseMoeBlock": _QWEN,
    "qwen3_vl_moe.Qwen3VLMoeTextSparseMoeBlock": Block(_renormalized),
    "qwen4_exp.Qwen4ExpTextSparseMoeBlock": _QWEN_SHARED,
    "qwen4_moe.Qwen4MoeTextSparseMoeBlock": _QWEN_SHARED,
    "solar_open.SolarOpenMoE": _DEEPSEEK_V3,
    "step3p7.Step3p7SparseMoeBlock": replace(
        _DEEPSEEK_V3,
        routing=lambda b, r: _sigmoid(r, b.routed_scaling_factor),
        float_logits=False,
        experts=_step_experts,
        shared_activation=clamped_after,
        shared_takes_rows=True,
    ),
    "unlimited_ocr.UnlimitedOcrTextMoe": _DEEPSEEK_V2,
}

_NO_BLOCK = "the decoder layer calls it, on another input than the experts get"
_CAPACITY = "it drops the tokens beyond an expert's capacity"

# The blocks whose router is left to Transformers, with the reason.
UNFUSED: dict[str, str] = {
    "diffusion_gemma.DiffusionGemmaDecoderTextLayer": _NO_BLOCK,
    "diffusion_gemma.DiffusionGemmaEncoderTextLayer": _NO_BLOCK,
    "doge.DogeCDMoE": "it retrieves single neurons by product keys",
    "gemma4.Gemma4TextDecoderLayer": _NO_BLOCK,
    "jetmoe.JetMoeAttention": "it chooses among attention heads",
    "jetmoe.JetMoeMoE": "it sorts the tokens for the experts",
    "nllb_moe.NllbMoeSparseMLP": _CAPACITY,
    "phimoe.PhimoeSparseMoeBlock": "SparseMixer weighs each choice by a softmax of its own",
    "switch_transformers.SwitchTransformersSparseMLP": _CAPACITY,
    "vitpose_backbone.VitPoseBackboneMoeMLP": "there is none, and the caller names an image's expert",
    "zaya.ZayaSparseMoeBlock": "it is an MLP that carries state from layer to layer",
}


def block_key(cls: type) -> str:
    """Name one of Transformers' own classes. A subclass or remote code of the same name may compute anything."""
    folder = cls.__module__.rpartition(".modeling_")[2]
    return f"{folder}.{cls.__qualname__}" if cls.__module__ == f"transformers.models.{folder}.modeling_{folder}" else ""


def block_kind(cls: type) -> Block | None:
    return BLOCKS.get(block_key(cls))
