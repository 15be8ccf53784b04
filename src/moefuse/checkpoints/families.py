"""This table says what each model family's block computes, and what it assumes where its config is silent.

Transformers' code is the authority. A family ignores the keys that its block ignores.
"""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from ..activations import Activation

# How matrices are stored. "stacks": stacked experts are [in, out]. "by_shape": they may be either way.
Transposed = Literal["none", "stacks", "by_shape", "all"]


class LatentNames(NamedTuple):
    """This names the config key of a narrower size that the routed experts may work in, and the modules around them."""

    key: str
    inward: str
    outward: str
    norm: str | None = None  # It comes before `outward` if the config has `latent_moe_use_norm`.


@dataclass(frozen=True)
class Family:
    """Each field is the default of the config key beside it. Where one is None, the family does not read that key."""

    top_k: int | None = None  # num_experts_per_tok; here None means that the config must give it
    scorings: tuple[str, ...] = ("softmax",)  # scoring_func: the default, then the others that it may name
    methods: tuple[str, ...] = ()  # topk_method, likewise
    renormalize: bool | None = True  # norm_topk_prob; here None means that the config must give it
    reads_renormalize: bool = False
    scale: float | None = None  # routed_scaling_factor
    groups: tuple[int, int] | None = None  # n_group and topk_group
    group_score: str = "auto"
    selection_bias: bool = False
    shared_experts: int | None = None  # n_shared_experts
    shared_width_key: str | None = None  # where the shared expert has a width of its own
    shared_gate: bool = False
    shared_beside: str | None = None  # the shared expert's name, where it is the block's sibling and not its child
    gated: bool = True
    activation: Activation | None = None  # overrides hidden_act; its limit and alpha are defaults
    biases: bool = False  # on the router and both projections
    interleaved: bool = False
    weight_on_input: bool = False
    transposed: Transposed = "none"
    keys: dict[str, str] = field(default_factory=dict)  # the family's own names for the keys above
    required: tuple[str, ...] = ()  # keys whose default would be a guess
    latent: LatentNames | None = None
    limits_by_layer: bool = False  # swiglu_limits and swiglu_limits_shared, which clamp after the SiLU
    matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # of an expert that is stored by itself


_PLAIN_WIDTH = {"moe_intermediate_size": "intermediate_size"}
_NUM_SHARED = {"n_shared_experts": "num_shared_experts"}
_CLAMPED = Activation("swiglu", limit=7.0, alpha=1.702, up_offset=1.0)

_NUMBERED = ("w1", "w3", "w2")

_TOP_2 = Family(2, keys=_PLAIN_WIDTH)
_MIXTRAL = replace(_TOP_2, matrices=_NUMBERED)
_QWEN3 = Family(8, renormalize=False, reads_renormalize=True)
_QWEN2 = replace(
    _QWEN3, top_k=4, shared_experts=1, shared_width_key="shared_expert_intermediate_size", shared_gate=True
)
_OLMOE = replace(_QWEN3, keys=_PLAIN_WIDTH)
_GRANITE_SHARED = replace(
    _TOP_2, shared_experts=0, shared_width_key="shared_intermediate_size", shared_beside="shared_mlp"
)
_SIGMOID = Family(8, scorings=("sigmoid",), selection_bias=True)
_GLM = replace(_SIGMOID, methods=("noaux_tc",), reads_renormalize=True, scale=1.0, groups=(1, 1), shared_experts=1)
_DEEPSEEK_V2 = Family(
    methods=("greedy", "group_limited_greedy"), renormalize=False, scale=1.0, groups=(1, 1), shared_experts=2
)
_DEEPSEEK_V3 = replace(_GLM, scale=2.5, groups=(8, 4))
_ANY_SCORING = ("softmax", "sigmoid", "sqrt_softplus")
_DEEPSEEK_V4 = replace(
    _SIGMOID,
    top_k=6,
    scorings=_ANY_SCORING[::-1],
    scale=1.5,
    shared_experts=1,
    activation=Activation("swiglu", limit=10.0),
    matrices=_NUMBERED,
)

# By model_type, less the "_text" of a multimodal model's language half.
FAMILIES = {
    "afmoe": replace(
        _SIGMOID,
        top_k=6,
        scale=1.0,
        shared_experts=2,
        keys={
            **_NUM_SHARED,
            "routed_scaling_factor": "route_scale",
            "norm_topk_prob": "route_norm",
            "scoring_func": "score_func",
        },
    ),
    "deepseek_v2": _DEEPSEEK_V2,
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V3,
    "deepseek_v4": _DEEPSEEK_V4,
    "dots1": replace(_GLM, top_k=None, renormalize=False, shared_experts=0),
    "ernie4_5_moe": Family(
        6,
        selection_bias=True,
        shared_experts=2,
        keys={"num_experts_per_tok": "moe_k", "n_shared_experts": "moe_num_shared_experts"},
    ),
    "exaone_moe": replace(_GLM, scale=2.5, keys=_NUM_SHARED),
    "flex_olmo": replace(_OLMOE, top_k=5),
    "glm4_moe": _GLM,
    "glm4_moe_lite": replace(_GLM, top_k=4, scale=1.8),
    "glm4v_moe": _GLM,
    "glm_moe_dsa": replace(_GLM, scale=2.5),
    "gpt_oss": replace(_TOP_2, top_k=4, activation=_CLAMPED, biases=True, interleaved=True, transposed="stacks"),
    "granitemoe": _TOP_2,
    "granitemoehybrid": replace(_GRANITE_SHARED, shared_experts=1),
    "granitemoeshared": _GRANITE_SHARED,
    "hunyuan_v1_moe": Family(
        1,
        shared_experts=1,
        shared_width_key="intermediate_size",
        keys={**_PLAIN_WIDTH, "num_experts_per_tok": "moe_topk"},
    ),
    "hy_v3": replace(
        _SIGMOID, scale=2.826, shared_experts=1, keys={**_NUM_SHARED, "routed_scaling_factor": "router_scaling_factor"}
    ),
    "jamba": replace(_TOP_2, renormalize=False),
    "kimi_linear": replace(
        _GLM,
        scale=2.446,
        keys={
            **_NUM_SHARED,
            "num_experts_per_tok": "num_experts_per_token",
            "norm_topk_prob": "moe_renormalize",
            "n_group": "num_expert_group",
            "scoring_func": "moe_router_activation_func",
        },
        latent=LatentNames(
            "routed_expert_hidden_size", "routed_expert_down_proj", "routed_expert_up_proj", "routed_expert_norm"
        ),
        matrices=_NUMBERED,
    ),
    "lfm2_moe": replace(
        _SIGMOID,
        top_k=4,
        reads_renormalize=True,
        scale=1.0,
        activation=Activation("swiglu"),
        keys={"selection_bias": "use_expert_bias"},
        matrices=_NUMBERED,
    ),
    "llama4": Family(
        1,
        scorings=("sigmoid",),
        renormalize=False,
        shared_experts=1,
        shared_width_key="intermediate_size",
        weight_on_input=True,
        transposed="stacks",
        keys=_PLAIN_WIDTH,
    ),
    "mellum": replace(_QWEN3, renormalize=True),
    "mimo_v2_flash": replace(_GLM, shared_experts=None),
    "minimax": _MIXTRAL,
    "minimax_m2": replace(_SIGMOID, keys=_PLAIN_WIDTH, matrices=_NUMBERED),
    "minimax_m3_vl": replace(
        _SIGMOID,
        top_k=4,
        scale=2.0,
        shared_experts=1,
        shared_width_key="shared_intermediate_size",
        activation=_CLAMPED,
        keys=_PLAIN_WIDTH,
        matrices=_NUMBERED,
    ),
    "mistral4": Family(4, reads_renormalize=True, scale=1.0, groups=(1, 1), group_score="top2", shared_experts=1),
    "mixtral": _MIXTRAL,
    "nemotron_h": replace(
        _GLM,
        top_k=2,
        shared_width_key="moe_shared_expert_intermediate_size",
        gated=False,
        keys={"hidden_act": "mlp_hidden_act"},
        latent=LatentNames("moe_latent_size", "fc1_latent_proj", "fc2_latent_proj"),
    ),
    "olmoe": _OLMOE,
    "qwen2_moe": _QWEN2,
    "qwen3_5_moe": replace(_QWEN2, top_k=8, renormalize=True, reads_renormalize=False),
    "qwen3_moe": _QWEN3,
    "qwen3_next": replace(_QWEN2, top_k=10, renormalize=True),
    "qwen3_vl_moe": Family(4, transposed="by_shape"),
    "solar_open": _GLM,
    "step3p7": replace(
        _SIGMOID,
        scale=1.0,
        shared_experts=1,
        shared_width_key="share_expert_dim",
        shared_beside="share_expert",
        keys={"num_experts_per_tok": "moe_top_k", "routed_scaling_factor": "moe_router_scaling_factor"},
        limits_by_layer=True,
    ),
}

# These model types are published under another name than their family's.
ALIASES = {"kimi_k2": "deepseek_v3", "minimax_m3": "minimax_m3_vl", "step3p5": "step3p7"}
FAMILIES |= {alias: FAMILIES[name] for alias, name in ALIASES.items()}
# These configs of DeepSeek-V4 may leave out keys in which its two sizes differ.
FAMILIES["deepseek_ref"] = replace(_DEEPSEEK_V4, required=("routed_scaling_factor", "swiglu_limit"))

# Transformers reads the experts of these model types only as stacks, and leaves any that are stored one by one random.
STACKS_ONLY = {
    *("granitemoe", "granitemoehybrid", "granitemoeshared"),
    *("minimax_m3_vl_text", "mistral4", "qwen3_vl_moe", "step3p5", "step3p7"),
}

# No config can describe the routers of these families.
UNREADABLE = {
    "gemma4": "whose router reads another input than its experts",
    "phimoe": "whose router samples its experts",
}

TILELANG = Family(
    renormalize=False,
    shared_experts=0,
    transposed="all",
    keys={"hidden_size": "d_hidden", "moe_intermediate_size": "d_expert", "num_experts_per_tok": "n_experts_per_token"},
)

# A config that has no model_type, and spells its router out in DeepSeek's keys.
SPELLED_OUT = Family(
    scorings=_ANY_SCORING,
    methods=("group_limited_greedy", "greedy", "noaux_tc"),
    renormalize=None,
    reads_renormalize=True,
    scale=1.0,
    groups=(1, 1),
    shared_experts=0,
)
