"""Tiny models in the layouts and config spellings of published checkpoints, against Transformers on the same values."""

import json
import re
from functools import partial
from typing import NamedTuple

import other_writers as w
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import assert_same_logits, blocks_of, tiny_model

import moefuse
from moefuse import MoE
from moefuse.checkpoints import describe
from moefuse.cli import main

ROUTED, SHARED = r"\.experts\.", r"shared_experts?\."
ATTENTION = r"self_attn\.\w*[qo]\w*_proj\."
BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
POWERS = BLOCKS | {"scale_fmt": "ue8m0"}
NVFP4 = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "checkpoint_format": "gptq"}
ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": False, "data_type": "int"}


class Layout(NamedTuple):
    model_type: str
    format: str
    writers: dict  # By a pattern of the matrices that each stores. The first match counts.
    quantization: dict | None
    config: dict | None = None
    own_file: dict | None = None  # hf_quant_config.json's `quantization`
    layer: int | str = 1  # The layer that is also read alone, or why that is refused.


def compressed(format, kind):
    weights = {"num_bits": 4, "type": kind, "group_size": 32, "strategy": "group", "symmetric": True, "actorder": None}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}},
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
    }


def mixed(**patterns):
    """`quantized_layers` is filled in from these patterns, each of which captures the key of a module."""
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": patterns, "exclude_modules": ["mtp*"]}


V4_DENSE = rf"{SHARED}|attn\.(wq_a|wq_b|wo_a|wo_b|wkv)\."
ALL_FP8 = {f"{ROUTED}|{SHARED}|{ATTENTION}": w.deepseek}
LAYOUTS = {
    "DeepSeek-V3": Layout("deepseek_v3", "fp8", ALL_FP8, BLOCKS),
    "DeepSeek-V3.2": Layout("deepseek_v32", "fp8", {ROUTED: partial(w.deepseek, powers=torch.float32)}, POWERS),
    "Kimi-K2": Layout(
        "deepseek_v3", "fp8", ALL_FP8, BLOCKS, {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "own.Config"}}
    ),
    "Kimi-K2.5": Layout("deepseek_v3", "int4", {ROUTED: w.compressed_int4}, compressed("pack-quantized", "int")),
    "Kimi-K3's format": Layout(
        "kimi_linear", "mxfp4", {ROUTED: w.compressed_mxfp4}, compressed("mxfp4-pack-quantized", "float")
    ),
    "MiniMax-M2.5": Layout(
        "minimax_m2", "fp8", ALL_FP8, BLOCKS | {"fmt": "float8_e4m3fn", "modules_to_not_convert": ["gate", "lm_head"]}
    ),
    "MiMo-V2": Layout("mimo_v2_flash", "fp8", ALL_FP8, BLOCKS, {"n_shared_experts": None}),
    "Qwen3 FP8": Layout("qwen3_moe", "fp8", ALL_FP8, BLOCKS | {"modules_to_not_convert": ["model.layers.1.mlp.gate"]}),
    "DeepSeek-V4": Layout(
        "deepseek_v4", "mxfp4", {ROUTED: w.deepseek_v4_fp4, V4_DENSE: w.deepseek_v4}, POWERS, {"expert_dtype": "fp4"}
    ),
    "DeepSeek-V4 FP8": Layout("deepseek_v4", "fp8", {f"{ROUTED}|{V4_DENSE}": w.deepseek_v4}, POWERS),
    "DeepSeek-V4 NVFP4": Layout(
        "deepseek_v4",
        "nvfp4",
        {ROUTED: w.modelopt_nvfp4, V4_DENSE: w.deepseek_v4},
        POWERS | mixed(NVFP4=r"(.*\.experts)\.") | {"ignore": ["*.attn.*", "*.ffn.shared_experts.*", "head"]},
    ),
    "DeepSeek-V3.1 NVFP4": Layout(
        "deepseek_v3",
        "nvfp4",
        {f"{ROUTED}|{SHARED}": w.modelopt_nvfp4},
        None,
        own_file=NVFP4 | {"exclude_modules": ["lm_head", "model.layers.1.self_attn*", "model.layers.10*"]},
    ),
    "GLM-5.1 NVFP4": Layout(
        "glm_moe_dsa",
        "nvfp4",
        {ROUTED: w.modelopt_nvfp4},
        MODELOPT | {"ignore": ["model.layers.1.mlp.shared_experts*"]},
    ),
    "Gemma 4 NVFP4": Layout("gemma4_text", "nvfp4", {ROUTED: w.modelopt_nvfp4}, MODELOPT, layer="model_type"),
    "Nemotron 3 Super FP8": Layout(
        "nemotron_h",
        "fp8",
        {f"{ROUTED}|{SHARED}|latent": w.modelopt_fp8},
        None,
        own_file={"quant_algo": "FP8"},
        layer=0,
    ),
    "Qwen3.6 mixed": Layout(
        "qwen3_5_moe_text",
        "nvfp4",
        {f"{ROUTED}|{SHARED}|lm_head": w.modelopt_nvfp4, "out_proj": w.modelopt_fp8},
        None,
        own_file=mixed(W4A16_NVFP4=r"(.*\.experts|.*shared_expert\.\w+|lm_head)\.", FP8=r"(.*out_proj)\."),
    ),
    "Llama 4 NVFP4": Layout("llama4_text", "nvfp4", {f"{ROUTED}|{SHARED}": w.modelopt_nvfp4}, None, own_file=NVFP4),
    "Llama 4 FP8": Layout("llama4_text", "fp8", {ROUTED: w.modelopt_fp8}, MODELOPT | {"quant_algo": "FP8"}),
    "gpt-oss NVFP4": Layout("gpt_oss", "nvfp4", {ROUTED: w.modelopt_nvfp4}, MODELOPT),
    "AutoGPTQ": Layout("mixtral", "int4", {f"{ROUTED}|{ATTENTION}": w.gptq}, GPTQ),
    "GPTQModel 7.7": Layout(
        "qwen3_moe",
        "int4",
        {ROUTED: partial(w.gptq, zeros="words")},
        GPTQ | {"meta": {"quantizer": ["gptqmodel:7.7.0"]}},
    ),
    "later GPTQModel": Layout(
        "qwen3_moe", "int4", {ROUTED: w.gptq}, GPTQ | {"meta": {"quantizer": "gptqmodel:7.10.0"}}
    ),
    "AutoRound": Layout(
        "qwen2_moe",
        "int4",
        {f"{ROUTED}|{ATTENTION}": partial(w.gptq, symmetric=True)},
        ROUND | {"sym": True, "packing_format": "auto_round:auto_gptq", "extra_config": {".*shared.*": {"bits": 16}}},
    ),
    "AutoRound's own zeros": Layout(
        "qwen3_moe", "int4", {ROUTED: partial(w.gptq, zeros="nowhere")}, ROUND | {"packing_format": "auto_round"}
    ),
    "AutoRound as AWQ": Layout("qwen3_moe", "int4", {ROUTED: w.awq}, ROUND | {"packing_format": "auto_round:auto_awq"}),
}
CHANGES = {
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"], "n_shared_experts": 1},
    "gpt_oss": {"swiglu_limit": 7.0},
    "nemotron_h": {"moe_latent_size": 32},
    "qwen3_5_moe_text": {"shared_expert_intermediate_size": 32, "layer_types": ["linear_attention", "full_attention"]},
}


def one_by_one(tensors):
    """Split `[E, out, in]` stacks as ModelOpt's export does."""
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        home, _, kind = name.rpartition(".")
        for expert, matrix in enumerate(tensors.pop(name)):
            parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
            tensors |= {f"{home}.{expert}.{n}.weight": m for n, m in zip(parts, matrix.chunk(len(parts)), strict=True)}


def publish(layout, folder):
    """Write the checkpoint, and give Transformers' model of the weights that it means."""
    width = (
        "intermediate_size"
        if layout.model_type in ("mixtral", "minimax_m2", "llama4_text", "gpt_oss")
        else "moe_intermediate_size"
    )
    model = tiny_model(layout.model_type, **{width: 160}, **CHANGES.get(layout.model_type, {}))
    model.save_pretrained(folder)
    meant = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    if layout.model_type == "gemma4_text":
        one_by_one(meant)
    stored = {}
    for name, tensor in meant.items():
        write = next((write for pattern, write in layout.writers.items() if re.search(pattern, name)), None)
        if write is None or tensor.dim() < 2 or name.endswith("bias"):
            stored[name] = tensor
        elif tensor.dim() == 3:
            parts, meant[name] = w.as_stack(write, tensor)
            stored |= {name if part == "weight" else f"{name}_{part}": held for part, held in parts.items()}
        else:
            parts, meant[name] = write(tensor)
            stored |= {f"{name.removesuffix('.weight')}.{part}": held for part, held in parts.items()}
    for name in [name for name in meant if layout.model_type == "gemma4_text" and ".experts.0.down" in name]:
        home = name.partition("0.down")[0]
        take = [[meant.pop(f"{home}{e}.{kind}_proj.weight") for kind in ("gate", "up", "down")] for e in range(8)]
        meant[f"{home}gate_up_proj"] = torch.stack([torch.cat(mlp[:2]) for mlp in take])
        meant[f"{home}down_proj"] = torch.stack([mlp[2] for mlp in take])
    stock = type(model).from_pretrained(None, config=model.config, state_dict=meant, experts_implementation="eager")

    def filled(section):
        patterns = section.get("quantized_layers", {})
        found = ((re.match(pattern, name), algo) for name in stored for algo, pattern in patterns.items())
        return section | (
            {"quantized_layers": {m[1]: {"quant_algo": algo} for m, algo in found if m}} if patterns else {}
        )

    config = json.loads((folder / "config.json").read_text()) | (layout.config or {})
    if layout.quantization:
        config["quantization_config"] = filled(layout.quantization)
    if layout.own_file:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": filled(layout.own_file)}))
        stored["model.layers.0.self_attn.k_proj.k_scale"] = torch.ones(())
    (folder / "config.json").write_text(json.dumps(config))
    stored["mtp.layers.0.mlp.experts.down_proj"] = torch.ones(8, 4, 4)
    save_file({name: tensor.contiguous().clone() for name, tensor in stored.items()}, folder / "model.safetensors")
    return stock


@pytest.mark.parametrize("name", LAYOUTS)
@torch.no_grad()
def test_it_opens_with_the_weights_that_it_means(name, tmp_path):
    layout = LAYOUTS[name]
    stock = publish(layout, tmp_path)
    model = moefuse.load(tmp_path)
    assert {layer.format for layer in moefuse.enable(model).layers} == {layout.format}
    assert_same_logits(model, stock)
    if isinstance(layout.layer, str):
        with pytest.raises(ValueError, match=layout.layer):
            MoE.from_pretrained(tmp_path, layer=0)
        return
    layer, x = MoE.from_pretrained(tmp_path, layer=layout.layer), torch.randn(1, 9, 64)
    assert layer.down.format == layout.format and all(part.is_contiguous() for part in layer.state_dict().values())
    expected = blocks_of(stock)[layout.layer](x)
    expected = expected[0] if isinstance(expected, tuple) else expected
    assert (layer(x) - expected).norm() <= 1e-5 * expected.norm()


def test_a_hash_layer_is_refused_by_its_key(tmp_path):
    publish(LAYOUTS["DeepSeek-V4"], tmp_path)
    with pytest.raises(ValueError, match=r"tid2eid .*num_hash_layers"):
        MoE.from_pretrained(tmp_path, layer=0)


def test_an_expert_that_calibration_never_reached(tmp_path):
    stock, lost = publish(LAYOUTS["GLM-5.1 NVFP4"], tmp_path), "model.layers.1.mlp.experts.3.down_proj.input_scale"
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    del tensors[lost]
    save_file(tensors, tmp_path / "model.safetensors")
    assert_same_logits(moefuse.load(tmp_path), stock)
    scales = MoE.from_pretrained(tmp_path, layer=1).down.input_scale
    assert scales[3] == max(*scales[:3], *scales[4:])
    with moefuse.options(precision="a4"), pytest.raises(ValueError, match=f"{lost} is missing"):
        MoE.from_pretrained(tmp_path, layer=1)


STEP = {"model_type": "step3p7", "moe_num_experts": 4, "moe_top_k": 2, "moe_router_scaling_factor": 3.0}


@pytest.mark.parametrize("quantized", [False, True])
def test_steps_stacks_of_gates_and_of_ups(quantized):
    torch.manual_seed(0)
    tensors = {"moe.gate.weight": torch.randn(4, 64), "moe.router_bias": torch.randn(4)}
    meant = {}
    for name, shape in {"gate_proj": (160, 64), "up_proj": (160, 64), "down_proj": (64, 160)}.items():
        tensors[f"share_expert.{name}.weight"] = torch.randn(shape)
        each = [w.deepseek(matrix) if quantized else ({"weight": matrix}, matrix) for matrix in torch.randn(4, *shape)]
        tensors |= {f"moe.{name}.{part}": torch.stack([parts[part] for parts, _ in each]) for part in each[0][0]}
        meant[name] = torch.stack([matrix for _, matrix in each])
    layer = MoE.from_state_dict(tensors, STEP | {"quantization_config": BLOCKS if quantized else None}, prefix="moe")
    gate_up = layer.gate_up.dequantize(torch.float32) if quantized else layer.gate_up
    assert torch.equal(gate_up, torch.cat([meant["gate_proj"], meant["up_proj"]], 1))
    assert torch.equal(layer.shared_down, tensors["share_expert.down_proj.weight"])
    assert layer.routing == moefuse.Routing(2, scoring="sigmoid", renormalize=True, scale=3.0)


def test_steps_limits_go_by_layer():
    shapes = {"gate_proj": (8, 16), "up_proj": (8, 16), "down_proj": (16, 8)}
    block = {"moe.gate.weight": torch.randn(4, 16), "moe.router_bias": torch.randn(4)}
    block |= {f"moe.{name}.weight": torch.randn(4, *shape) for name, shape in shapes.items()}
    block |= {f"share_expert.{name}.weight": torch.randn(shape) for name, shape in shapes.items()}
    config = STEP | {"swiglu_limits": [0.0, 7, 7], "swiglu_limits_shared": [None, 7, 16]}

    def activation(home, config=config):
        tensors = {home + name: tensor for name, tensor in block.items()}
        return MoE.from_state_dict(tensors, config, prefix=f"{home}moe").activation

    clamped = moefuse.Activation("swiglu", limit=7.0, limit_after=True)
    assert (activation("layers.0."), activation("model.layers.1.")) == (moefuse.Activation("swiglu"), clamped)
    assert activation("", STEP | {"swiglu_limits": [7, 7], "swiglu_limits_shared": [7, 7]}) == clamped
    with pytest.raises(ValueError, match="swiglu_limits has 7 and its swiglu_limits_shared 16"):
        activation("layers.2.")
    for home in ("", "layers.3."):
        with pytest.raises(ValueError, match="one of its 3 layers"):
            activation(home)


K3 = {
    **{"model_type": "kimi_linear", "hidden_size": 64, "moe_intermediate_size": 32, "routed_expert_hidden_size": 32},
    **{"num_experts": 4, "num_experts_per_token": 2, "num_shared_experts": 2, "routed_scaling_factor": 1.0},
    **{"hidden_act": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0},
    **{"latent_moe_use_norm": True, "rms_norm_eps": 0.5},
}


def test_kimi_k3s_latent_soft_capped_experts(tmp_path):
    """No Transformers has this block, so it is written out here."""
    torch.manual_seed(0)
    shapes = {"gate": (4, 64), "routed_expert_down_proj": (32, 64), "routed_expert_up_proj": (64, 32)}
    shapes |= {"routed_expert_norm": (32,)} | {f"shared_experts.{n}_proj": (64, 64) for n in ("gate", "up", "down")}
    meant = {name: torch.randn(shape) / 3 for name, shape in shapes.items()}
    stored = {f"{name}.weight": tensor for name, tensor in meant.items()}
    stored["gate.e_score_correction_bias"] = bias = torch.randn(4)
    for name in (f"experts.{expert}.w{n}" for expert in range(4) for n in "123"):
        parts, meant[name] = w.compressed_mxfp4(torch.randn(32, 32))
        stored |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    home = "language_model.model.layers.1.block_sparse_moe."
    save_file({home + name: tensor.contiguous() for name, tensor in stored.items()}, tmp_path / "model.safetensors")
    text = K3 | {"quantization_config": compressed("mxfp4-pack-quantized", "float")}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "kimi_k3", "text_config": text}))

    def mlp(x, *names):
        gate, up, down = (meant[name] for name in names)
        return down @ (4 * (gate @ x / 4).tanh() * (gate @ x).sigmoid() * 25 * (up @ x / 25).tanh())

    def block(x):
        scores, narrow = (meant["gate"] @ x).sigmoid(), meant["routed_expert_down_proj"] @ x
        ids = (scores + bias).topk(2).indices
        y = sum(
            scores[e] / scores[ids].sum() * mlp(narrow, *(f"experts.{e}.w{n}" for n in "132")) for e in ids.tolist()
        )
        y = meant["routed_expert_norm"] * y * (y.square().mean() + 0.5).rsqrt()
        return meant["routed_expert_up_proj"] @ y + mlp(
            x, *(f"shared_experts.{n}_proj" for n in ("gate", "up", "down"))
        )

    layer, x = MoE.from_pretrained(tmp_path, layer=1), torch.randn(9, 64)
    expected = torch.stack([block(token) for token in x])
    assert layer.down.format == "mxfp4" and (layer(x) - expected).norm() <= 1e-5 * expected.norm()
    assert MoE.from_pretrained(tmp_path, layer=1, dtype=torch.bfloat16)(x.bfloat16()).dtype == torch.bfloat16
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(ValueError, match=r"model_type is 'own'.* never runs"):
        moefuse.load(tmp_path)
    del stored["routed_expert_norm.weight"]
    with pytest.raises(ValueError, match="routed_expert_norm"):
        MoE.from_state_dict(stored, text)


@torch.no_grad()
def test_quantize_writes_latent_experts(tmp_path):
    tiny_model("nemotron_h", moe_intermediate_size=64, moe_latent_size=32).save_pretrained(
        source := tmp_path / "source"
    )
    assert main(["quantize", str(source), str(tmp_path / "out"), "--format", "int8", "--device", "cpu"]) == 0
    assert_same_logits(moefuse.load(tmp_path / "out"), moefuse.load(source, quantize="int8"))


@pytest.mark.parametrize(
    ("config", "key"),
    [
        (STEP | {"swiglu_limits": [0, -7]}, "swiglu_limits"),
        (STEP | {"swiglu_limits_shared": 7}, "swiglu_limits_shared"),
        ({"model_type": "deepseek_v3", "routed_expert_hidden_size": 3584}, "routed_expert_hidden_size"),
        ({"model_type": "kimi_linear", "hidden_act": "situ"}, "activation_situ_beta"),
        ({"model_type": "deepseek_ref", "scoring_func": "sqrtsoftplus"}, "routed_scaling_factor"),
    ],
)
def test_a_layer_that_cannot_be_told_from_its_config_is_refused_by_its_key(config, key):
    with pytest.raises(ValueError, match=key):
        describe(config)
