"""The engines run models of these sizes, described to vLLM by configs that are generated here."""

from typing import Any, NamedTuple


class Model(NamedTuple):
    """A model is given by its sizes."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    experts: int
    top_k: int
    width: int
    vocabulary: int
    context: int


MODELS = {
    "qwen3-30b": Model(48, 2048, 32, 4, 128, 128, 8, 768, 151_936, 40_960),
    "gpt-oss-20b": Model(24, 2880, 64, 8, 64, 32, 4, 2880, 201_088, 131_072),
}
GIB_PER_LAYER = {
    "qwen3-30b/bf16": 1.17,
    "qwen3-30b/fp8": 0.59,
    "gpt-oss-20b/mxfp4": 0.52,
    "qwen3-30b/int4": 0.33,
    "qwen3-30b/nvfp4": 0.36,
    "gpt-oss-20b/bf16": 1.54,
}
DEFAULT_CASES = [case for case in GIB_PER_LAYER if case != "gpt-oss-20b/bf16"]  # gpt-oss is published in MXFP4.
OTHER_GIB = 7  # This covers the embeddings, the KV cache, the activations and the CUDA context.


def gib_of(case: str, layers: int | None) -> float:
    """Return about how much GPU memory an engine takes. Without `layers`, the model has its full depth."""
    return (layers or MODELS[case.partition("/")[0]].layers) * GIB_PER_LAYER[case] + OTHER_GIB


def config_of(name: str, mode: str, layers: int | None) -> dict[str, Any]:
    """Return the contents of a model's config.json. Without `layers`, the model has its full depth."""
    model = MODELS[name]._replace(layers=layers or MODELS[name].layers)
    config = {
        "num_hidden_layers": model.layers,
        "hidden_size": model.hidden,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_size,
        "num_experts_per_tok": model.top_k,
        "vocab_size": model.vocabulary,
        "max_position_embeddings": model.context,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
        **{"qwen3-30b": _qwen3_keys, "gpt-oss-20b": _gpt_oss_keys}[name](model),
    }
    return config if mode == "bf16" else {**config, "quantization_config": _quantization(mode, model.layers)}


def _qwen3_keys(model: Model) -> dict[str, Any]:
    return {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_experts": model.experts,
        "moe_intermediate_size": model.width,
        "intermediate_size": model.top_k * model.width,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "attention_bias": False,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "bos_token_id": 151_643,
        "eos_token_id": 151_645,
    }


def _gpt_oss_keys(model: Model) -> dict[str, Any]:
    yarn = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
    return {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "num_local_experts": model.experts,
        "intermediate_size": model.width,
        "swiglu_limit": 7.0,
        "attention_bias": True,
        "sliding_window": 128,
        "layer_types": [("sliding_attention", "full_attention")[n % 2] for n in range(model.layers)],
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000,
        "rope_scaling": {**yarn, "original_max_position_embeddings": 4096},
        "eos_token_id": 200_002,
        "pad_token_id": 199_999,
    }


def _quantization(mode: str, layers: int) -> dict[str, Any]:
    """Return a mode's quantization config. FP8 covers attention too, and the 4-bit formats only the experts."""
    int4 = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 128}
    sections: dict[str, dict[str, Any]] = {
        "fp8": {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": [f"model.layers.{n}.mlp.gate" for n in range(layers)],
        },
        "int4": {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": int4}},
            "ignore": ["lm_head", "re:.*self_attn.*", "re:.*mlp.gate$"],
        },
        "nvfp4": {
            "quant_method": "modelopt",
            "quant_algo": "NVFP4",
            "group_size": 16,
            "ignore": ["lm_head", "*self_attn*", "*mlp.gate"],
        },
        "mxfp4": {"quant_method": "mxfp4"},
    }
    return sections[mode]
