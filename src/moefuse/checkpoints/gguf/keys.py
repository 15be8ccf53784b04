"""Read the metadata that architectures share, under each name that a Transformers config may have for it."""

import math
from typing import Any

import torch

from ...formats.weight import dequantized
from .file import GgufFile

Config = dict[str, Any]

_MOST_LAYERS = 2**12

# A value that differs by layer is 0 in the layers that lack the part.
_SIZES = {
    ".embedding_length": "hidden_size",
    ".context_length": "max_position_embeddings",
    ".feed_forward_length": "intermediate_size",
    ".attention.head_count": "num_attention_heads",
    ".attention.head_count_kv": "num_key_value_heads",
    ".attention.key_length": "head_dim",
    ".attention.sliding_window": "sliding_window",
    ".attention.indexer.head_count": "index_n_heads",
    ".attention.indexer.key_length": "index_head_dim",
    ".attention.indexer.top_k": "index_topk",
    ".expert_count": "num_experts num_local_experts n_routed_experts moe_num_experts",
    ".expert_used_count": "num_experts_per_tok moe_k moe_topk top_k_experts",
    ".expert_group_count": "n_group",
    ".expert_group_used_count": "topk_group",
    ".ssm.conv_kernel": "mamba_d_conv conv_kernel linear_conv_kernel_dim",
    ".ssm.state_size": "mamba_d_state ssm_state_size linear_key_head_dim",
    ".ssm.group_count": "mamba_n_groups n_groups linear_num_key_heads",
    ".ssm.time_step_rank": "mamba_n_heads mamba_num_heads mamba_dt_rank linear_num_value_heads",
    ".shortconv.l_cache": "conv_L_cache",
}
_FACTORS = {
    ".attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps layer_norm_epsilon",
    ".attention.layer_norm_epsilon": "layer_norm_eps layer_norm_epsilon",
    ".attention.scale": "attention_multiplier",
    ".attention.clamp_kqv": "clip_qkv",
    ".attention.value_scale": "attention_value_scale",
    ".embedding_scale": "embedding_multiplier",
    ".residual_scale": "residual_multiplier",
    ".logit_scale": "logits_scaling logit_scale",
    ".final_logit_softcapping": "final_logit_softcapping",
}
_YARN = {"attention_factor": "yarn_attn_factor", "beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}


def layer_count(file: GgufFile) -> int:
    """Count the decoder's layers. Those that follow them draft further tokens, and are not read."""
    layers = file.get(".block_count", int) - file.get(".nextn_predict_layers", int, 0)
    if not 0 < layers <= _MOST_LAYERS:
        raise ValueError(f"{file.architecture}.block_count in {file.name} is {layers}; expected 1 to {_MOST_LAYERS}")
    return layers


def layers_with(file: GgufFile, tensor: str) -> list[bool]:
    return [f"blk.{layer}.{tensor}" in file.entries for layer in range(layer_count(file))]


def size_of(file: GgufFile, tensor: str, dimension: int) -> int:
    """Return a size of a tensor in the first layer that has it, or 0 if none does."""
    found = layers_with(file, tensor)
    return file.shape(f"blk.{found.index(True)}.{tensor}")[dimension:][0] if any(found) else 0


def sliding_layers(file: GgufFile, period: int) -> list[str]:
    """Return the `layer_types`. Unless the file has a pattern, the last layer of each period sees every token."""
    pattern, layers = file.get(".attention.sliding_window_pattern", int | list, period), range(layer_count(file))
    pattern = pattern if isinstance(pattern, list) else [not pattern or (n + 1) % pattern for n in layers]
    window = file.get(".attention.sliding_window", int, 0)
    return ["sliding_attention" if window and slides else "full_attention" for slides in pattern[: len(layers)]]


def common_config(file: GgufFile) -> Config:
    """Return what most architectures state alike. What no key tells reliably is taken from the tensors."""
    config: Config = {"n_group": 1, "topk_group": 1, "sliding_window": None}
    for key, names in _SIZES.items():
        size = file.get(key, int | list, 0)
        if size := max(size, default=0) if isinstance(size, list) else size:
            config |= dict.fromkeys(names.split(), size)
    for key, names in _FACTORS.items():
        if factor := file.get(key, float, 0.0):
            config |= dict.fromkeys(names.split(), factor)
    for key in (".embedding_length", ".attention.head_count", ".expert_count", ".expert_used_count"):
        if _SIZES[key].split()[0] not in config:
            raise ValueError(f"{file.name} lacks {file.architecture}{key}; expected a model with experts")
    if config["n_group"] == 1:  # Kimi's files count the groups that are used, but not the groups.
        config["topk_group"] = 1
    config.setdefault("num_key_value_heads", config["num_attention_heads"])
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    sparse = layers_with(file, "ffn_gate_inp.weight")
    width = file.get(".expert_feed_forward_length", int, 0) or size_of(file, "ffn_down_exps.weight", -1)
    if not any(sparse) or not width:
        raise ValueError(f"{file.name} has no ffn_gate_inp.weight or no ffn_down_exps.weight; expected experts")
    shared = size_of(file, "ffn_down_shexp.weight", -1)
    aliased = {
        "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size": shared,
        "n_shared_experts num_shared_experts moe_num_shared_experts": shared // width,
        "first_k_dense_replace num_dense_layers moe_layer_start_index": sparse.index(True),
        "routed_scaling_factor route_scale router_scaling_factor moe_routed_scaling_factor": file.get(
            ".expert_weights_scale", float, 1.0
        ),
        "attention_bias qkv_bias": any(layers_with(file, "attn_q.bias")),
        "mamba_conv_bias use_conv_bias": any(layers_with(file, "ssm_conv1d.bias")),
    }
    return config | {
        **{name: value for names, value in aliased.items() for name in names.split()},
        **{f"{name}_token_id": special_id(file, key) for name, key in (("bos", "bos"), ("pad", "padding"))},
        "eos_token_id": special_id(file, "eos"),
        "vocab_size": file.shape("token_embd.weight")[0],
        "num_hidden_layers": len(sparse),
        "moe_intermediate_size": width,
        "mlp_only_layers": [layer for layer, has in enumerate(sparse) if not has],
        "mlp_layer_types": ["sparse" if has else "dense" for has in sparse],
        "norm_topk_prob": file.get(".expert_weights_norm", bool, False),
        "use_qk_norm": any(layers_with(file, "attn_q_norm.weight")),
        "tie_word_embeddings": "output.weight" not in file.entries,
        "rope_parameters": _rope(file, config["head_dim"]),
    }


def special_id(file: GgufFile, name: str) -> int | None:
    """Return the id of a token such as "eos". An id beyond the vocabulary means that there is none."""
    id = file.get(f"tokenizer.ggml.{name}_token_id", int, -1)
    rows = file.shape("token_embd.weight")[0] if "token_embd.weight" in file.entries else math.inf
    return id if 0 <= id < rows else None


def _rope(file: GgufFile, head_dim: int) -> Config:
    rope = {"rope_type": "default", "rope_theta": file.get(".rope.freq_base", float, 10000.0)}
    if (rotated := file.get(".rope.dimension_count", int, head_dim)) < head_dim:
        rope["partial_rotary_factor"] = rotated / head_dim
    kind = file.get(".rope.scaling.type", str, "none")
    if "rope_factors_long.weight" in file.entries:
        return rope | _longrope(file)
    if kind not in ("none", "linear", "yarn"):
        raise ValueError(f"{file.name} scales its rotary embedding by {kind!r}; expected none, linear or yarn")
    if kind != "none":
        rope |= {"rope_type": kind, "factor": file.get(".rope.scaling.factor", float)}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = file.get(".rope.scaling.original_context_length", int)
        rope |= {name: value for name, key in _YARN.items() if (value := file.get(f".rope.scaling.{key}", float, 0))}
        rope["truncate"] = file.get(".rope.scaling.yarn_truncate", bool, file.architecture != "gpt-oss")
        if multiplier := file.get(".rope.scaling.yarn_log_multiplier", float, 0):
            rope |= dict.fromkeys(("mscale", "mscale_all_dim"), multiplier * 10)
    return rope


def _longrope(file: GgufFile) -> Config:
    rope = {
        "rope_type": "longrope",
        "original_max_position_embeddings": file.get(".rope.scaling.original_context_length", int),
    }
    for name in ("long", "short"):
        rope[f"{name}_factor"] = dequantized(file.tensor(f"rope_factors_{name}.weight"), torch.float32).tolist()
        rope[f"{name}_mscale"] = file.get(".rope.scaling.attn_factor", float, 1.0)
    return rope


def llama3_rope(file: GgufFile, rope: Config) -> Config:
    """Add the scaling that made `rope_freqs.weight`, the divisors of the frequencies, if the file has them."""
    if "rope_freqs.weight" not in file.entries:
        return rope
    divisors = dequantized(file.tensor("rope_freqs.weight"), torch.float32).flatten()
    turns = 8192 / math.tau * rope["rope_theta"] ** -(torch.arange(len(divisors)) / len(divisors))
    factor = divisors.max().item()
    for high in (4.0, 1.0001):  # Llama 4 Scout has a step where Llama 3 has a ramp.
        kept = ((turns - 1) / (high - 1)).clamp(0, 1)
        if torch.allclose(1 / ((1 - kept) / factor + kept), divisors, rtol=1e-3):
            scaling = {"factor": factor, "low_freq_factor": 1.0, "high_freq_factor": high}
            return rope | scaling | {"rope_type": "llama3", "original_max_position_embeddings": 8192}
    raise ValueError(f"rope_freqs.weight in {file.name} is not the scaling of Llama 3 or 4; expected one of those")
