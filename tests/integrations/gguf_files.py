"""Tiny GGUF files, written with the `gguf` package's writer and names, each beside the stock model that it holds."""

import pytest
import torch
from tiny_models import VOCABULARY, tiny_model

import moefuse

gguf = pytest.importorskip("gguf")

TYPES = gguf.GGMLQuantizationType
ARCHITECTURES = {"granitemoe": "granitemoe", "gpt_oss": "gpt-oss", "mixtral": "llama"}
ARCHITECTURES |= {"olmoe": "olmoe", "qwen2_moe": "qwen2moe", "qwen3_moe": "qwen3moe"}
SPECIAL = {
    "granitemoe": {"tie_word_embeddings": True, "residual_multiplier": 0.5, "attention_multiplier": 0.2},
    "gpt_oss": {"sliding_window": 4, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
    "qwen2_moe": {"shared_expert_intermediate_size": 64, "moe_intermediate_size": 32},
    "qwen3_moe": {"norm_topk_prob": True, "moe_intermediate_size": 32},
}
WORDS = ["<s>", "<|im_end|>", "ab", "Ġab", "12", "Ġ", *map(chr, range(33, 123))]


def mixed(name):
    """Types that differ between matrices and between layers."""
    if "down" in name:
        return "Q5_0" if name.startswith("blk.0.") else "Q8_0"
    return "Q5_1" if "attn_v" in name else "Q8_0" if "embd" in name else "Q4_0"


def write_gguf(path, model_type="granitemoe", type_of=mixed, edit=None, **splitting):
    """Returns the stock model, rounded as the file is. `edit(tensors, metadata)` may damage the file first."""
    model = tiny_model(model_type, **{"intermediate_size": 32, "num_key_value_heads": 2} | SPECIAL.get(model_type, {}))
    config, architecture, tensors = model.config, ARCHITECTURES[model_type], {}
    names = gguf.get_tensor_name_map({v: k for k, v in gguf.MODEL_ARCH_NAMES.items()}[architecture], 2)
    for name, parameter in model.named_parameters():
        weights = parameter.data.add_(torch.randn_like(parameter), alpha=0.1)
        for key, view in _stored(name, weights, names, config, architecture).items():
            packs = view.dim() > 1 and key.endswith("weight") and "gate_inp" not in key
            kind = TYPES[type_of(key) if packs else "F32"]
            values = view.flatten(0, 2) if view.dim() == 4 else view
            tensors[key] = _encoded(values, kind), kind
            view.copy_(torch.from_numpy(gguf.dequantize(*tensors[key]).copy()).view(view.shape))
    for layer in model.model.layers if model_type == "gpt_oss" else ():
        layer.mlp.experts.limit = 7.0
    metadata = {f"{architecture}.{key}": value for key, value in _metadata(config).items() if value} | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "refact",
        "tokenizer.ggml.tokens": WORDS,
        "tokenizer.ggml.token_type": [3, 3] + [1] * (VOCABULARY - 2),
        "tokenizer.ggml.merges": ["a b", "Ġ ab", "1 2"],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.chat_template": "<s>{{ messages[0].content }}:",
    }
    if edit is not None:
        edit(tensors, metadata)
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture", architecture), **splitting)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, (data, kind) in tensors.items():
        writer.add_tensor(key, data, raw_dtype=kind)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return model


def _encoded(values, kind):
    try:
        return gguf.quantize(values.contiguous().numpy().copy(), kind)
    except NotImplementedError:  # The package only reads this type.
        return moefuse.quantize(values, kind.name.lower()).data.numpy()


def _stored(name, weights, names, config, architecture):
    """Returns views of a parameter, by their names in the file."""
    stem, _, suffix = name.rpartition(".")
    if ".experts." in name:
        prefix, kind = f"blk.{name.split('.')[2]}.ffn", "bias" if name.endswith("bias") else "weight"
        weights = weights.mT if architecture == "gpt-oss" and kind == "weight" else weights
        if "down" in name:
            return {f"{prefix}_down_exps.{kind}": weights}
        gate, up = (weights[:, ::2], weights[:, 1::2]) if architecture == "gpt-oss" else weights.chunk(2, 1)
        return {f"{prefix}_gate_exps.{kind}": gate, f"{prefix}_up_exps.{kind}": up}
    if architecture in ("llama", "granitemoe") and stem.endswith(("q_proj", "k_proj")):
        weights = weights.view(-1, 2, config.hidden_size // config.num_attention_heads // 2, weights.shape[1])
        weights = weights.transpose(1, 2)
    stem, suffix = (name, "weight") if suffix == "sinks" else (stem, suffix)
    return {f"{names.get_name(stem.replace('moe.router', 'moe.router.layer'))}.{suffix}": weights}


def _metadata(config):
    return {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": getattr(config, "sliding_window", None),
        "attention.scale": getattr(config, "attention_multiplier", None),
        "residual_scale": getattr(config, "residual_multiplier", None),
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
        "expert_count": getattr(config, "num_experts", None) or config.num_local_experts,
        "expert_used_count": config.num_experts_per_tok,
    }
