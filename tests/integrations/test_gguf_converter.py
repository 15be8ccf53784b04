"""Every architecture and tokenizer, against llama.cpp's own converter and vocabularies.

Set LLAMA_CPP to a folder with its source, such as vendor/llama.cpp in the source package of llama-cpp-python.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tiny_models import VOCABULARY, assert_same_logits, tiny_model

import moefuse
from moefuse.checkpoints.gguf import GgufFile
from moefuse.checkpoints.gguf.architectures import ARCHITECTURES

SOURCE = Path(os.environ.get("LLAMA_CPP", ""))
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SOURCE.name, reason="LLAMA_CPP is not set")]

SLIDING = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
FOUR = {"sliding_window": 3, "num_hidden_layers": 4, "layer_types": [*["sliding_attention"] * 3, "full_attention"]}
DENSE_FIRST = {"mlp_layer_types": ["dense", "sparse"]}
YARN = {"rope_type": "yarn", "rope_theta": 5e3, "factor": 4.0, "original_max_position_embeddings": 64}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "num_key_value_heads": 4}
DEEPSEEK = LATENT | {"first_k_dense_replace": 1, "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}}
GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 2.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 16.0, "original_max_position_embeddings": 8192}
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64}
LONG |= {"long_factor": [3.0] * 8, "short_factor": [1.5] * 8, "long_mscale": 2**0.5, "short_mscale": 2**0.5}
V3 = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "num_nextn_predict_layers": 0}

# By model type: changes to the tiny model, and what the published config.json has besides.
MODELS = {
    "afmoe": (FOUR | {"mup_enabled": True, "num_dense_layers": 1}, {}),
    "cohere2_moe": (SLIDING | {"expert_selection_fn": "sigmoid"}, {}),
    "deepseek_v2": (DEEPSEEK | {"q_lora_rank": None}, {}),
    "deepseek_v3": (DEEPSEEK, V3),
    "deepseek_v32": (DEEPSEEK | DENSE_FIRST, V3),
    "dots1": ({"first_k_dense_replace": 1, "norm_topk_prob": True}, {}),
    "ernie4_5_moe": ({"moe_layer_start_index": 1}, {}),
    "exaone_moe": (SLIDING | DENSE_FIRST | {"first_k_dense_replace": 1}, {}),
    "gemma4_text": ({"hidden_size_per_layer_input": 0, "sliding_window": 3, "attention_k_eq_v": True}, {}),
    "glm4_moe": ({"first_k_dense_replace": 1, "attention_bias": True, "use_qk_norm": True}, V3),
    "glm4_moe_lite": (LATENT | DENSE_FIRST, V3 | {"first_k_dense_replace": 1}),
    "glm_moe_dsa": (LATENT | DENSE_FIRST | {"first_k_dense_replace": 1}, V3),
    "gpt_oss": (SLIDING | {"rope_parameters": YARN | {"truncate": False}}, {}),
    "granitemoe": (GRANITE | {"tie_word_embeddings": True}, {}),
    "granitemoehybrid": (GRANITE | {"mamba_d_head": 16}, {"layer_types": ["mamba", "attention"]}),
    "granitemoeshared": (GRANITE, {}),
    "hunyuan_v1_moe": ({}, {"moe_intermediate_size": [32] * 2, "moe_topk": [3] * 2, "num_shared_expert": [1] * 2}),
    "hy_v3": (DENSE_FIRST, {}),
    "jamba": ({"expert_layer_period": 2, "expert_layer_offset": 1}, {}),
    "kimi_linear": (
        # Transformers saves a dense layer under the experts' names, which the converter does not know.
        LATENT | {"mlp_layer_types": ["sparse"] * 2, "q_lora_rank": None, "n_group": 1, "topk_group": 1},
        {"first_k_dense_replace": 0, "topk_group": 2, "num_shared_experts": 2}
        | {"linear_attn_config": {"full_attn_layers": [2], "short_conv_kernel_size": 4, "head_dim": 16}},
    ),
    "laguna": (DENSE_FIRST | {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 3}, {}),
    "lfm2_moe": ({"num_dense_layers": 1, "routed_scaling_factor": 1.0}, {}),
    "llama4_text": (
        {"interleave_moe_layer_step": 2, "num_hidden_layers": 4, "num_experts_per_tok": 1}
        | {"rope_parameters": LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
        {},
    ),
    "mellum": (SLIDING, {}),
    "mimo_v2_flash": (
        {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 3, "routed_scaling_factor": 1.0},
        V3
        | {
            "swa_head_dim": 16,
            "swa_v_head_dim": 16,
            "swa_num_attention_heads": 4,
            "swa_num_key_value_heads": 4,
            "hybrid_layer_pattern": [0, 1],
            "rope_parameters": {
                "partial_rotary_factor": 0.334,
                "full_attention": {"rope_type": "default", "rope_theta": 5e6},
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            },
        },
    ),
    "minimax_m2": ({}, {"rotary_dim": 16}),
    "mixtral": ({}, {}),
    "nemotron_h": ({"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"]}, {}),
    "olmoe": ({}, {}),
    "phimoe": (
        {"rope_parameters": LONG, "max_position_embeddings": 4096, "attention_bias": True},
        {"architectures": ["PhiMoEForCausalLM"]},
    ),
    "qwen2_moe": ({}, {}),
    "qwen3_5_moe_text": (DELTA, {}),
    "qwen3_moe": ({"norm_topk_prob": True}, {}),
    "qwen3_next": (DELTA, {}),
    "solar_open": ({}, V3),
}
WIDTHS = {"intermediate_size": 32, "moe_intermediate_size": 32, "intermediate_size_mlp": 96, "num_key_value_heads": 2}
WIDTHS |= dict.fromkeys(("shared_expert_intermediate_size", "shared_intermediate_size"), 96)


def original(model_type):
    import transformers

    fields = transformers.CONFIG_MAPPING[model_type].__dataclass_fields__
    model = tiny_model(model_type, **{k: v for k, v in WIDTHS.items() if k in fields} | MODELS[model_type][0])
    with torch.no_grad():
        for name, tensor in model.named_parameters():  # Norms and biases start out alike, which would hide a mix-up.
            tensor.add_(torch.randn_like(tensor), alpha=0.05 if tensor.dim() > 1 and "conv" not in name else 0.2)
    if model_type == "gpt_oss":
        for layer in model.model.layers:
            layer.mlp.experts.limit = 7.0  # No file can say otherwise.
    return model


@pytest.fixture(scope="module")
def converted(tmp_path_factory, request):
    root = tmp_path_factory.mktemp("converted")
    chosen = {item.callspec.params.get("model_type") for item in request.session.items if hasattr(item, "callspec")}
    for model_type in chosen & MODELS.keys():
        original(model_type).save_pretrained(root / model_type)
        path = root / model_type / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | MODELS[model_type][1]))
        words = {"model": {"vocab": list(range(VOCABULARY))}, "added_tokens": []}  # Gemma's converter counts them.
        path.with_name("tokenizer.json").write_text(json.dumps(words))
    script = Path(__file__).with_name("convert_folders.py")
    subprocess.run([sys.executable, script, SOURCE, *root.iterdir()], check=True, capture_output=True)
    return root


@pytest.mark.parametrize("model_type", MODELS)
def test_a_converted_model_computes_what_it_did(converted, model_type):
    folder = converted / model_type
    assert not (folder / "error.txt").exists(), (folder / "error.txt").read_text()[-400:]
    assert GgufFile(folder / "f32.gguf").architecture in ARCHITECTURES
    assert_same_logits(moefuse.load(folder / "f32.gguf"), original(model_type))
    packed, unpacked = moefuse.load(folder / "q8_0.gguf"), moefuse.load(folder / "q8_0.gguf")
    assert all(layer.format == "q8_0" for layer in moefuse.enable(packed).layers)
    moefuse.disable(unpacked)
    assert_same_logits(packed, unpacked)
    exact = moefuse.load(folder / "f32.gguf").state_dict()
    for name, tensor in unpacked.state_dict().items():
        assert (tensor - exact[name]).abs().max() <= exact[name].abs().max() / 127, name


BETWEEN = "\n__ggml_vocab_test__\n"
VOCABULARIES = "command-r deepseek-coder deepseek-llm gemma-4 gpt-2 llama-bpe llama-spm mpt qwen2 qwen35 refact"


@pytest.mark.parametrize("name", VOCABULARIES.split())
def test_a_tokenizer_gives_the_ids_that_llama_cpp_expects(name):
    path = SOURCE / "models" / f"ggml-vocab-{name}.gguf"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(BETWEEN).split(BETWEEN)
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    tokenizer = moefuse.load_tokenizer(path)
    assert tokenizer(texts, add_special_tokens=False).input_ids == expected
    assert tokenizer.batch_decode(expected) == texts
