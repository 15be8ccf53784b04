"""Describe each of GGUF's MoE architectures as a Transformers config.

Where a file has no key for a setting, such as Qwen3's renormalization, it gets the value that llama.cpp computes with.
"""

from collections.abc import Callable

import torch

from ...formats.weight import dequantized
from .file import GgufFile
from .keys import Config, common_config, layers_with, llama3_rope, size_of, sliding_layers

_SOFTMAX, _SIGMOID = 1, 2  # These are values of `expert_gating_func`.


def config_of(file: GgufFile) -> Config:
    """Return what the model's config.json would hold, among names for the same values that only other models use."""
    if file.architecture not in ARCHITECTURES:
        known = ", ".join(sorted(ARCHITECTURES))
        raise ValueError(f"{file.name} has the architecture {file.architecture!r}; expected one of {known}")
    config = common_config(file)
    return config | ARCHITECTURES[file.architecture](file, config)


def _named(model_type: str, **settings: object) -> Callable[[GgufFile, Config], Config]:
    return lambda file, config: {"model_type": model_type, **settings}


def _sliding(model_type: str, period: int, **settings: object) -> Callable[[GgufFile, Config], Config]:
    return lambda file, config: {"model_type": model_type, "layer_types": sliding_layers(file, period), **settings}


def _hybrid(file: GgufFile, other: str = "linear_attention") -> list[str]:
    return ["full_attention" if attends else other for attends in layers_with(file, "attn_output.weight")]


def _period(file: GgufFile, tensor: str) -> tuple[int, int]:
    """Return the distance between the layers that have a tensor, and the first of them."""
    found = layers_with(file, tensor)
    layers = [layer for layer, has in enumerate(found) if has] or [0]
    return layers[1] - layers[0] if len(layers) > 1 else len(found), layers[0]


def _inner_width(file: GgufFile, of: str) -> int:
    return file.get(".ssm.inner_size", int) // max(file.get(of, int), 1)


def _mixtral(file: GgufFile, config: Config) -> Config:
    return {"model_type": "mixtral", "rope_parameters": llama3_rope(file, config["rope_parameters"])}


def _llama4(file: GgufFile, config: Config) -> Config:
    layers, chunked = range(config["num_hidden_layers"]), file.get(".attention.sliding_window", int, None) != 0
    rotates = file.get(".attention.rope_pattern", list, [not chunked or (layer + 1) % 4 for layer in layers])
    return {
        "model_type": "llama4_text",
        "intermediate_size": config["moe_intermediate_size"],
        "intermediate_size_mlp": config.get("intermediate_size", config["moe_intermediate_size"]),
        "moe_layers": [layer for layer in layers if layer not in config["mlp_only_layers"]],
        "no_rope_layers": [int(bool(flag)) for flag in rotates],
        "layer_types": ["chunked_attention" if chunked and flag else "full_attention" for flag in rotates],
        "use_qk_norm": config["num_experts"] != 128,  # Only Maverick lacks it.
        "rope_parameters": llama3_rope(file, config["rope_parameters"]),
    }


def _granite(file: GgufFile, config: Config) -> Config:
    rotates = file.get(".rope.scaling.finetuned", bool, file.architecture == "granitemoe")
    own = {"attention_multiplier": config.get("attention_multiplier", config["head_dim"] ** -0.5)}
    if file.architecture == "granitemoe" and rotates:
        return own | {"model_type": "granitemoeshared" if config["shared_intermediate_size"] else "granitemoe"}
    return own | {
        "model_type": "granitemoehybrid",
        "layer_types": _hybrid(file),
        "position_embedding_type": "rope" if rotates else "nope",
        "mamba_expand": _inner_width(file, ".embedding_length"),
    }


def _nemotron(file: GgufFile, config: Config) -> Config:
    kinds = {"attn_output.weight": "full_attention", "ssm_in.weight": "linear_attention", "ffn_gate_inp.weight": "moe"}
    found = zip(*(layers_with(file, tensor) for tensor in kinds), strict=True)
    return {
        "model_type": "nemotron_h",
        "layers_block_type": [[*kinds.values(), "mlp"][[*flags, True].index(True)] for flags in found],
        "mamba_head_dim": _inner_width(file, ".ssm.time_step_rank"),
        "moe_latent_size": file.get(".moe_latent_size", int, None),
        "n_shared_experts": 1,
    }


def _jamba(file: GgufFile, config: Config) -> Config:
    own = {"model_type": "jamba", "mamba_expand": _inner_width(file, ".embedding_length")}
    for name, tensor in (("attn", "attn_output.weight"), ("expert", "ffn_gate_inp.weight")):
        own[f"{name}_layer_period"], own[f"{name}_layer_offset"] = _period(file, tensor)
    return own


def _gated_delta(model_type: str) -> Callable[[GgufFile, Config], Config]:
    def describe(file: GgufFile, config: Config) -> Config:
        sections = file.get(".rope.dimension_sections", list, None)
        multimodal = {"mrope_section": sections[:3], "mrope_interleaved": True} if sections else {}
        return {
            "model_type": model_type,
            "layer_types": _hybrid(file),
            "linear_value_head_dim": _inner_width(file, ".ssm.time_step_rank"),
            "norm_topk_prob": True,
            "rope_parameters": {"partial_rotary_factor": 1.0} | config["rope_parameters"] | multimodal,
        }

    return describe


def _latent_attention(file: GgufFile, config: Config) -> Config:
    """Describe MLA. Newer files state the cache's sizes as the heads', and the heads' under other keys."""
    key, value = (
        file.get(f".attention.{name}_length_mla", int, 0) or file.get(f".attention.{name}_length", int)
        for name in ("key", "value")
    )
    rotated = file.get(".rope.dimension_count", int)
    return {
        "head_dim": rotated,
        "num_key_value_heads": config["num_attention_heads"],
        "q_lora_rank": file.get(".attention.q_lora_rank", int, 0) or None,
        "kv_lora_rank": file.get(".attention.kv_lora_rank", int),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": key - rotated,
        "v_head_dim": value,
        "rope_parameters": {k: v for k, v in config["rope_parameters"].items() if k != "partial_rotary_factor"},
    }


def _deepseek(file: GgufFile, config: Config) -> Config:
    biased = any(layers_with(file, "exp_probs_b.bias"))
    if file.get(".expert_gating_func", int, _SIGMOID if biased else _SOFTMAX) == _SIGMOID:
        return _latent_attention(file, config) | {"model_type": "deepseek_v3"}
    if config["norm_topk_prob"]:
        raise ValueError(f"{file.name} renormalizes a softmax, which Transformers' DeepSeek-V2 does not")
    method = "group_limited_greedy" if config["n_group"] > 1 else "greedy"
    return _latent_attention(file, config) | {"model_type": "deepseek_v2", "topk_method": method}


def _sparse_attention(model_type: str) -> Callable[[GgufFile, Config], Config]:
    def describe(file: GgufFile, config: Config) -> Config:
        own = file.get(".attention.indexer.types", list, None) or layers_with(file, "indexer.attn_k.weight")
        types = ["full" if has else "shared" for has in own[: config["num_hidden_layers"]]]
        return _latent_attention(file, config) | {"model_type": model_type, "indexer_types": types}

    return describe


def _kimi(file: GgufFile, config: Config) -> Config:
    return _latent_attention(file, config) | {
        "model_type": "kimi_linear",
        "layer_types": ["linear_attention" if has else "full_attention" for has in layers_with(file, "ssm_a")],
        "linear_head_dim": file.get(".kda.head_dim", int),
        "linear_num_heads": size_of(file, "ssm_beta.weight", 0),
        "norm_topk_prob": True,
    }


def _glm4(file: GgufFile, config: Config) -> Config:
    return {"model_type": "glm4_moe", "rope_parameters": {"partial_rotary_factor": 1.0} | config["rope_parameters"]}


def _ernie(file: GgufFile, config: Config) -> Config:
    return {"model_type": "ernie4_5_moe", "moe_layer_interval": file.get(".interleave_moe_layer_step", int, 1)}


def _hunyuan(file: GgufFile, config: Config) -> Config:
    return {"model_type": "hunyuan_v1_moe", "intermediate_size": config["moe_intermediate_size"]}


def _lfm2(file: GgufFile, config: Config) -> Config:
    own = {"layer_types": _hybrid(file, "conv"), "use_expert_bias": any(layers_with(file, "exp_probs_b.bias"))}
    return own | {"model_type": "lfm2_moe", "norm_topk_prob": True}


def _phi(file: GgufFile, config: Config) -> Config:
    return {"model_type": "phimoe", "lm_head_bias": "output.bias" in file.entries, "router_jitter_noise": 0.01}


def _cohere(file: GgufFile, config: Config) -> Config:
    return {
        "model_type": "cohere2_moe",
        "layer_types": sliding_layers(file, 4),
        "intermediate_size": config["moe_intermediate_size"],
        "prefix_dense_intermediate_size": size_of(file, "ffn_down.weight", -1) or None,
        "expert_selection_fn": "softmax" if file.get(".expert_gating_func", int, _SIGMOID) == _SOFTMAX else "sigmoid",
        "rms_norm_eps": config.get("rms_norm_eps"),
    }


def _gemma(file: GgufFile, config: Config) -> Config:
    types, heads = sliding_layers(file, 6), file.get(".attention.head_count_kv", int | list)
    heads = dict(zip(types, heads if isinstance(heads, list) else [heads] * len(types), strict=False))
    turning = (dequantized(file.tensor("rope_freqs.weight"), torch.float32) == 1).float().mean().item()
    full = {"rope_type": "proportional", "rope_theta": config["rope_parameters"]["rope_theta"]}
    sizes = {"head_dim": config["head_dim"], "num_key_value_heads": heads.get("full_attention")}
    return {
        "model_type": "gemma4_text",
        "enable_moe_block": True,
        "layer_types": types,
        "head_dim": file.get(".attention.key_length_swa", int),
        "num_key_value_heads": heads.get("sliding_attention", config["num_key_value_heads"]),
        "per_layer_config": {layer: sizes for layer, type in enumerate(types) if type == "full_attention"},
        "attention_k_eq_v": not all(layers_with(file, "attn_v.weight")),
        "num_kv_shared_layers": file.get(".attention.shared_kv_layers", int, 0),
        "hidden_size_per_layer_input": file.get(".embedding_length_per_layer_input", int, 0),
        "rope_parameters": {
            "full_attention": full | {"partial_rotary_factor": turning},
            "sliding_attention": {"rope_type": "default", "rope_theta": file.get(".rope.freq_base_swa", float, 1e4)},
        },
    }


def _rope_by_layer_type(file: GgufFile, config: Config) -> Config:
    """Describe a model whose sliding layers have a plain rotary embedding of their own."""
    full = {"partial_rotary_factor": 1.0} | config["rope_parameters"]
    rotated = file.get(".rope.dimension_count_swa", int, 0) / config["head_dim"] or full["partial_rotary_factor"]
    sliding = {"rope_type": "default", "rope_theta": file.get(".rope.freq_base_swa", float, full["rope_theta"])}
    return {"full_attention": full, "sliding_attention": sliding | {"partial_rotary_factor": rotated}}


def _mellum(file: GgufFile, config: Config) -> Config:
    return {
        "model_type": "mellum",
        "layer_types": sliding_layers(file, 4),
        "norm_topk_prob": file.get(".expert_weights_norm", bool, True),
        "rope_parameters": _rope_by_layer_type(file, config),
    }


def _laguna(file: GgufFile, config: Config) -> Config:
    heads, layers = file.get(".attention.head_count", int | list), range(config["num_hidden_layers"])
    window = config["sliding_window"]
    return {
        "model_type": "laguna",
        "layer_types": ["sliding_attention" if window and layer % 4 else "full_attention" for layer in layers],
        "num_attention_heads_per_layer": heads if isinstance(heads, list) else None,
        "gating": size_of(file, "attn_gate.weight", 0) != size_of(file, "attn_q.weight", 0) or "per-element",
        "rope_parameters": _rope_by_layer_type(file, config),
    }


def _mimo(file: GgufFile, config: Config) -> Config:
    types, heads = sliding_layers(file, 6), file.get(".attention.head_count_kv", list)
    return {
        "model_type": "mimo_v2_flash",
        "layer_types": types,
        "num_key_value_heads": dict(zip(types, heads, strict=False)).get("full_attention"),
        "v_head_dim": file.get(".attention.value_length", int),
        "attention_value_scale": config.get("attention_value_scale"),
        "norm_topk_prob": True,
        "rope_parameters": _rope_by_layer_type(file, config),
    }


ARCHITECTURES: dict[str, Callable[[GgufFile, Config], Config]] = {
    "afmoe": _sliding("afmoe", 4, mup_enabled=True),
    "cohere2moe": _cohere,
    "deepseek2": _deepseek,
    "deepseek32": _sparse_attention("deepseek_v32"),
    "dots1": _named("dots1"),
    "ernie4_5-moe": _ernie,
    "exaone-moe": _sliding("exaone_moe", 4),
    "gemma4": _gemma,
    "glm-dsa": _sparse_attention("glm_moe_dsa"),
    "glm4moe": _glm4,
    "gpt-oss": _sliding("gpt_oss", 2),
    "granitehybrid": _granite,
    "granitemoe": _granite,
    "hunyuan-moe": _hunyuan,
    "hy_v3": _named("hy_v3"),
    "jamba": _jamba,
    "kimi-linear": _kimi,
    "laguna": _laguna,
    "lfm2moe": _lfm2,
    "llama": _mixtral,
    "llama4": _llama4,
    "mellum": _mellum,
    "mimo2": _mimo,
    "minimax-m2": _named("minimax_m2"),
    "nemotron_h_moe": _nemotron,
    "olmoe": _named("olmoe"),
    "phimoe": _phi,
    "qwen2moe": _named("qwen2_moe"),
    "qwen35moe": _gated_delta("qwen3_5_moe_text"),
    "qwen3moe": _named("qwen3_moe", norm_topk_prob=True),
    "qwen3next": _gated_delta("qwen3_next"),
    "qwen3vlmoe": _named("qwen3_moe", norm_topk_prob=True),  # On text, its rotary embedding is the plain one.
}
