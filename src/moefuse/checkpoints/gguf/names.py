"""Give GGUF's names for the tensors of a Transformers model, as they are called in memory.

The `gguf` package's own table has the names of checkpoints on disk, many of which Transformers changes as it loads.
"""

import re
from functools import cache

_MOE = r"(?:mlp\.|block_sparse_moe\.|feed_forward\.|mixer\.|)"
_ATTENTION, _SSM = r"(?:self_attn|mixer)\.", r"(?:mamba|mixer|linear_attn)\."
_SHARED = rf"{_MOE}shared_(?:experts?|mlp)\."

_OUTSIDE = {
    r"model\.(?:embed_tokens|embeddings)": "token_embd",
    r"model\.(?:norm|norm_f|final_layernorm)": "output_norm",
    r"model\.embedding_norm": "token_embd_norm",
    "lm_head": "output",
}

# The first pattern that matches counts. A name with a suffix keeps it, and any other takes the tensor's own.
# Several names are matrices whose rows follow each other.
_INSIDE = {
    "input_layernorm|operator_norm|norm": "attn_norm",
    "post_attention_layernorm|pre_(?:ff|mlp|feedforward)_layernorm|ffn_norm": "ffn_norm",
    "post_(?:mlp|feedforward)_layernorm": "post_ffw_norm",
    r"post_feedforward_layernorm_(\d)": r"post_ffw_norm_\1",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "layer_scalar": "layer_output_scale.weight",
    rf"{_ATTENTION}([qkv]|q_a|q_b|kv_b)_proj": r"attn_\1",
    rf"{_ATTENTION}(?:o|out)_proj(?<!mixer\.out_proj)": "attn_output",
    rf"{_ATTENTION}(q_a|kv_a|[qk])(?:uery|ey)?_(?:layer)?norm": r"attn_\1_norm",
    rf"{_ATTENTION}kv_a_proj_with_mqa": "attn_kv_a_mqa",
    rf"{_ATTENTION}(?:g|gate)_proj": "attn_gate",
    rf"{_ATTENTION}sinks": "attn_sinks.weight",
    rf"{_ATTENTION}indexer\.w(k|q_b)": r"indexer.attn_\1",
    rf"{_ATTENTION}indexer\.(?:weights_(proj)|(k_norm))": r"indexer.\1\2",
    rf"{_MOE}(?:gate|router)(?:\.wg|\.gate|\.proj)?": "ffn_gate_inp",
    rf"{_MOE}(?:gate\.)?(?:moe_statics\.)?(?:e_score_correction|expert)_bias": "exp_probs_b.bias",
    rf"{_MOE}experts\.gate_up_proj": "ffn_gate_exps.weight ffn_up_exps.weight",
    rf"{_MOE}experts\.gate_up_proj_bias": "ffn_gate_exps.bias ffn_up_exps.bias",
    rf"{_MOE}experts\.(up|down)_proj": r"ffn_\1_exps.weight",
    rf"{_MOE}experts\.down_proj_bias": "ffn_down_exps.bias",
    rf"{_SHARED}(gate|up|down)_proj": r"ffn_\1_shexp",
    rf"{_SHARED}input_linear": "ffn_gate_shexp ffn_up_shexp",
    rf"{_SHARED}output_linear": "ffn_down_shexp",
    rf"{_MOE}shared_expert_gate": "ffn_gate_inp_shexp",
    rf"{_MOE}(gate|up|down)_proj": r"ffn_\1",
    r"feed_forward\.w1": "ffn_gate",
    r"feed_forward\.w2": "ffn_down",
    r"feed_forward\.w3": "ffn_up",
    r"mixer\.fc1_latent_proj": "ffn_latent_down",
    r"mixer\.fc2_latent_proj": "ffn_latent_up",
    r"router\.scale": "ffn_gate_inp.scale",
    r"router\.per_expert_scale": "ffn_down_exps.scale",
    rf"{_SSM}(in|out|x|dt)_proj": r"ssm_\1",
    rf"{_SSM}(conv1d|norm)": r"ssm_\1",
    rf"{_SSM}(dt|b|c)_layernorm": r"ssm_\1_norm",
    rf"(?:{_SSM}|self_attn\.forget_gate\.)dt_bias": "ssm_dt.bias",
    rf"(?:{_SSM}|self_attn\.forget_gate\.)A_log": "ssm_a",
    rf"{_SSM}D": "ssm_d",
    rf"{_SSM}in_proj_qkvz": "attn_qkv attn_gate",
    rf"{_SSM}in_proj_qkv": "attn_qkv",
    rf"{_SSM}in_proj_z": "attn_gate",
    rf"{_SSM}in_proj_ba": "ssm_ba",
    rf"{_SSM}in_proj_a": "ssm_alpha",
    rf"{_SSM}in_proj_b": "ssm_beta",
    r"self_attn\.conv1d": "ssm_conv1d_q ssm_conv1d_k ssm_conv1d_v",
    r"self_attn\.(?:forget_gate\.)?([fg]_[ab])_proj": r"ssm_\1",
    r"self_attn\.b_proj": "ssm_beta",
    r"self_attn\.o_norm": "ssm_norm",
    r"conv\.(conv|in_proj|out_proj)": r"shortconv.\1",
}
_POST_ATTENTION = ("afmoe", "gemma4", "glm4moe", "gpt-oss", "qwen35moe", "qwen3next")  # It keeps its name in these.


def gguf_names(name: str, architecture: str) -> list[str]:
    """Return the names of the tensors that make a parameter or a buffer, or none if GGUF has no such tensor."""
    if match := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name):
        return [f"blk.{match[1]}.{own}" for own in _names(match[2], architecture, True)]
    return list(_names(name, architecture, False))


@cache
def _names(name: str, architecture: str, in_layer: bool) -> tuple[str, ...]:
    stem, suffix = match.groups() if (match := re.fullmatch(r"(.*)(\.weight|\.bias)", name)) else (name, "")
    if stem == "post_attention_layernorm" and architecture in _POST_ATTENTION:
        return (f"post_attention_norm{suffix}",)
    if (stem, architecture) == ("mlp.e_score_correction_bias", "hy_v3"):
        return ("exp_probs_b",)
    for pattern, names in (_INSIDE if in_layer else _OUTSIDE).items():
        if match := re.fullmatch(pattern, stem):
            return tuple(own + suffix for own in match.expand(names).split())
    return ()
