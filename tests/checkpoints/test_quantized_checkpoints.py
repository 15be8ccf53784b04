"""FP8, ModelOpt, gpt-oss, GPTQ and AWQ checkpoints: worked examples, random codes, and Transformers' own decoders."""

import json
from functools import partial

import pytest
import torch
from quantized_blocks import (
    BLOCK,
    FIRST,
    HOMES,
    E,
    assert_damage_is_named,
    assert_means,
    block_of,
    config_of,
    dense,
    read,
)
from saved_checkpoints import save_checkpoint

from moefuse import MoE

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
DEEPSEEK = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 16, "sym": False, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 16, "version": "GEMM", "zero_point": True}


def block_fp8(rows, columns, block=(128, 128), encode=None):
    data, scale = torch.randn(rows, columns).to(E4M3), torch.rand(-(-rows // block[0]), -(-columns // block[1]))
    if encode:
        scale = scale.log2().ceil().exp2()
    meant = data.float() * scale[torch.arange(rows) // block[0]][:, torch.arange(columns) // block[1]]
    return {"weight": data, "weight_scale_inv": encode(scale) if encode else scale}, meant


def tensor_fp8(rows, columns):
    data, scale = torch.randn(rows, columns).to(E4M3), torch.rand(())
    return {"weight": data, "weight_scale": scale, "input_scale": torch.rand(())}, data.float() * scale


def nvfp4(rows, columns):
    codes, scale, outer = torch.randint(16, (rows, columns)), torch.rand(rows, columns // 16).to(E4M3), torch.rand(())
    data = (codes[:, ::2] + 16 * codes[:, 1::2]).byte()
    parts = {"weight": data, "weight_scale": scale, "weight_scale_2": outer, "input_scale": torch.rand(())}
    return parts, E2M1[codes] * (scale.float() * outer).repeat_interleave(16, 1)


def words(codes, bits=4, order=None):
    fields = codes.unflatten(1, (-1, 32 // bits))
    return sum(fields[..., source] << bits * n for n, source in enumerate(order or range(32 // bits))).int()


def integers(rows, columns, bits, group, symmetric):
    codes, scale = torch.randint(2**bits, (columns, rows)), torch.rand(-(-columns // group), rows).half()
    zero = torch.full(scale.shape, 2 ** (bits - 1)) if symmetric else torch.randint(1, 2**bits, scale.shape)
    groups = torch.arange(columns) // group
    return codes, zero, scale, groups, ((codes - zero[groups]) * scale[groups].float()).T


def gptq(rows, columns, bits=4, group=16, symmetric=False, offset=1):
    codes, zero, scale, groups, meant = integers(rows, columns, bits, group, symmetric)
    packed = {"qweight": words(codes.T, bits).T, "qzeros": words(zero - offset, bits)}
    return packed | {"scales": scale, "g_idx": groups.int()}, meant


def awq(rows, columns):
    codes, zero, scale, _, meant = integers(rows, columns, 4, 16, False)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": words(codes, 4, order), "qzeros": words(zero, 4, order), "scales": scale}, meant


def e8m0(scale):
    return scale.to(torch.float8_e8m0fnu)


KINDS = {
    "deepseek": (block_fp8, DEEPSEEK, "fp8"),
    "other blocks": (partial(block_fp8, block=(24, 16)), DEEPSEEK | {"weight_block_size": [24, 16]}, "fp8"),
    "e8m0": (partial(block_fp8, encode=e8m0), DEEPSEEK | {"scale_fmt": "ue8m0"}, "fp8"),
    "bytes": (partial(block_fp8, encode=lambda s: e8m0(s).view(torch.uint8)), DEEPSEEK | {"scale_fmt": "ue8m0"}, "fp8"),
    "fp8 by tensor": (tensor_fp8, {"quant_method": "fp8", "activation_scheme": "static"}, "fp8"),
    "modelopt fp8": (tensor_fp8, NVFP4 | {"quant_algo": "FP8"}, "fp8"),
    "modelopt nvfp4": (nvfp4, NVFP4, "nvfp4"),
    "gptq": (gptq, GPTQ, "int4"),
    "gptq v2": (partial(gptq, offset=0), GPTQ | {"checkpoint_format": "gptq_v2"}, "int4"),
    "gptq by row": (partial(gptq, group=64, symmetric=True), GPTQ | {"group_size": -1, "sym": True}, "int4"),
    "gptq short group": (partial(gptq, group=24), GPTQ | {"group_size": 24, "desc_act": True}, "int4"),
    "gptq 8": (partial(gptq, bits=8, symmetric=True), GPTQ | {"bits": 8}, "int8"),
    "awq": (awq, AWQ, "int4"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind(kind, tmp_path):
    write, quantization, format = KINDS[kind]
    tensors, meant = block_of(write)
    assert_means(read(tensors, quantization, hidden=None, width=None), meant, format, format)
    assert_damage_is_named(tensors, quantization, optional=() if quantization.get("desc_act") else ("g_idx",))
    tensors, meant = block_of(write, shared=dense)
    save_checkpoint(tmp_path, tensors, config_of(quantization), shards=2)
    assert_means(MoE.from_pretrained(tmp_path, layer=0), meant, format, None)


def hexadecimal(text, dtype=torch.uint8):
    return torch.tensor(list(bytes.fromhex(text)), dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize(
    ("kind", "starts", "expected"),
    [
        ("deepseek", {"weight": hexadecimal("7E F0 62", E4M3), "weight_scale_inv": 2**-7}, [[3.5, -1, 0.3125]]),
        (
            "modelopt nvfp4",
            {"weight": hexadecimal("D7 41"), "weight_scale": hexadecimal("7E", E4M3), "weight_scale_2": 2**-10},
            [[2.625, -1.3125, 0.21875, 0.875]],
        ),
        ("gptq", {"qweight": 0x76543210, "qzeros": 0x77777777, "scales": 0.5}, [[n / 2 - 4 for n in range(8)]]),
        ("awq", {"qweight": 0x75316420, "qzeros": 0x77777777, "scales": 0.5}, [[n / 2 - 3.5] for n in range(8)]),
    ],
)
def test_worked_examples(kind, starts, expected):
    write, quantization, _ = KINDS[kind]
    tensors, expected = block_of(write)[0], torch.tensor(expected)
    for part, start in starts.items():
        if isinstance(start, torch.Tensor):
            tensors[f"{FIRST}.{part}"][0, : len(start)] = start
        else:
            tensors[f"{FIRST}.{part}"].fill_(start)
    gate = read(tensors, quantization).gate_up.dequantize(torch.float32)[0]
    assert torch.equal(gate[: len(expected), : expected.shape[1]], expected)


@pytest.mark.parametrize(("width", "scale_rows"), [(256, 4), (192, 384), (96, 192)])
def test_blocks_stay_blocks_only_if_they_stack_evenly(width, scale_rows):
    tensors, meant = block_of(block_fp8, hidden=160, width=width)
    layer = read(tensors, DEEPSEEK, hidden=160, width=width)
    assert_means(layer, meant, "fp8", "fp8")
    assert layer.gate_up.scale.shape == (E, scale_rows, 2) and layer.down.scale.shape[1] == 2


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_fp8_is_shared_unless_the_kernels_need_it_transposed(transposed):
    def tensors_of(width):
        tensors, meant = {"gate.weight": torch.randn(E, 160)}, {}
        for name, shape in (("gate_up_proj", (2 * width, 160)), ("down_proj", (160, width))):
            parts, weights = zip(*(block_fp8(*shape) for _ in range(E)), strict=True)
            meant[name] = torch.stack(weights)
            for part, ending in (("weight", ""), ("weight_scale_inv", "_scale_inv")):
                stack = torch.stack([one[part] for one in parts])
                tensors[f"experts.{name}{ending}"] = stack.mT.contiguous() if transposed else stack
        return tensors, meant

    config = {"model_type": "qwen3_vl_moe", "num_experts_per_tok": 1, "quantization_config": DEEPSEEK}
    tensors, meant = tensors_of(128)
    layer = MoE.from_state_dict(tensors, config)
    assert (layer.down.data.data_ptr() == tensors["experts.down_proj"].data_ptr()) != transposed
    assert all(part.is_contiguous() for part in layer.state_dict().values())
    assert torch.equal(layer.gate_up.dequantize(torch.float32), meant["gate_up_proj"])
    assert torch.equal(layer.down.dequantize(torch.float32), meant["down_proj"])
    with pytest.raises(ValueError, match="gate_up_proj_scale_inv fits both"):
        MoE.from_state_dict(tensors_of(96)[0], config)


def test_gpt_oss_as_transformers_decodes_it(tmp_path):
    decode = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors
    torch.manual_seed(0)
    packed, plain = {}, {}
    rest = {f"{BLOCK}router.weight": torch.randn(E, 96), f"{BLOCK}router.bias": torch.randn(E)}
    for name, rows, groups in ((f"{BLOCK}experts.gate_up_proj", 128, 3), (f"{BLOCK}experts.down_proj", 96, 2)):
        blocks, scales = (
            torch.randint(256, (E, rows, groups, 16)).byte(),
            torch.randint(120, 126, (E, rows, groups)).byte(),
        )
        blocks[0, 0, 0, :2], scales[0, 0, 0] = hexadecimal("21 F7"), 125
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name], rest[f"{name}_bias"] = decode(blocks, scales).cpu().float(), torch.randn(E, rows)
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.mlp.router", "lm_head"]}
    config = {"model_type": "gpt_oss", "num_experts_per_tok": 2, "quantization_config": quantization}
    save_checkpoint(tmp_path, packed | rest, config)
    layer, dequantized = MoE.from_pretrained(tmp_path, layer=0), MoE.from_state_dict(plain | rest, config, prefix=BLOCK)
    assert layer.down.dequantize(torch.float32)[0, 0, :4].tolist() == [0.125, 0.25, 1.5, -1.5]
    assert torch.equal(layer.gate_up.dequantize(torch.float32), dequantized.gate_up)
    x = torch.randn(5, 96)
    assert (layer(x) - dequantized(x)).norm() <= 1e-5 * dequantized(x).norm()
    for name, tensor in packed.items():
        for broken in (packed | {name: tensor[:, 1:]}, {key: packed[key] for key in packed.keys() - {name}}):
            with pytest.raises(ValueError, match=name):
                MoE.from_state_dict(broken | rest, config | {"intermediate_size": 64}, prefix=BLOCK)


@pytest.mark.parametrize("stub", [None, {"quant_method": "modelopt"}])
def test_modelopts_own_file_and_mixed_precision(tmp_path, stub):
    tensors, meant = block_of(nvfp4, shared=tensor_fp8)
    save_checkpoint(tmp_path, tensors, config_of(stub))
    with pytest.raises(ValueError, match=r"_scale.*hf_quant_config\.json|quant_algo is missing"):
        MoE.from_pretrained(tmp_path, layer=0)
    layers = {f"{BLOCK}experts": {"quant_algo": "NVFP4", "group_size": 16}}
    layers |= {module: {"quant_algo": "FP8"} for module in meant if "shared" in module}
    own = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers, "exclude_modules": ["*.mlp.gate", "lm_head"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"producer": {"name": "modelopt"}, "quantization": own}))
    layer = MoE.from_pretrained(tmp_path, layer=0)
    assert_means(layer, meant, "nvfp4", "fp8")
    assert layer.gate_up.input_scale[1, 1] == tensors[f"{HOMES[1]}up_proj.input_scale"]


def test_gptqs_rules_by_name_and_its_empty_biases():
    tensors, meant = block_of(gptq, shared=partial(gptq, bits=8, group=32, symmetric=True))
    quantization = GPTQ | {"dynamic": {"-:.*attn.*": {}, "+:.*shared.*": {"bits": 8, "group_size": 32}}}
    assert_means(read(tensors | {f"{FIRST}.bias": torch.zeros(32)}, quantization), meant, "int4", "int8")
    with pytest.raises(ValueError, match=f"{FIRST}.bias is not all zero"):
        read(tensors | {f"{FIRST}.bias": torch.ones(32)}, quantization)
    with pytest.raises(ValueError, match=f"{FIRST}.g_idx reorders"):
        read(tensors | {f"{FIRST}.g_idx": tensors[f"{FIRST}.g_idx"].flip(0)}, quantization)


def test_transformers_config_objects():
    transformers = pytest.importorskip("transformers")
    tensors, meant = block_of(awq)
    quantization = transformers.AwqConfig(group_size=16, modules_to_not_convert=["gate"])
    assert_means(read(tensors, quantization), meant, "int4", "int4")
    tensors, meant = block_of(block_fp8)
    assert_means(read(tensors, transformers.FineGrainedFP8Config()), meant, "fp8", "fp8")


@pytest.mark.parametrize(
    ("write", "quantization", "message"),
    [
        (block_fp8, "fp8", "quantization_config is 'fp8'"),
        (block_fp8, {"bits": 8}, "quant_method is missing"),
        (block_fp8, DEEPSEEK | {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        (block_fp8, DEEPSEEK | {"weight_block_size": [128]}, r"weight_block_size is \[128\]"),
        (block_fp8, DEEPSEEK | {"modules_to_not_convert": ["shared_experts"]}, "'shared_experts' in .* excludes"),
        (KINDS["bytes"][0], DEEPSEEK, "weight_scale_inv has dtype torch.uint8"),
        (tensor_fp8, DEEPSEEK, "weight_scale_inv is missing"),
        (nvfp4, NVFP4 | {"quant_algo": "NVFP4_AWQ"}, "quant_algo is 'NVFP4_AWQ'"),
        (nvfp4, NVFP4 | {"group_size": 32}, "group_size is 32"),
        (nvfp4, NVFP4 | {"ignore": ["model.layers.0*"]}, "ignore excludes"),
        (nvfp4, NVFP4 | {"quant_algo": "MIXED_PRECISION", "quantized_layers": {}}, f"layers.{FIRST} is missing"),
        (gptq, GPTQ | {"bits": 3}, "bits is 3"),
        (gptq, GPTQ | {"group_size": None}, "group_size is missing"),
        (gptq, GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (gptq, GPTQ | {"sym": True}, "qzeros gives other zero points than 8"),
        (gptq, GPTQ | {"dynamic": {"-:.*experts": {}}}, "dynamic excludes"),
        (gptq, AWQ, "qweight has shape"),
        (partial(gptq, bits=8), GPTQ | {"bits": 8}, "8-bit weights must be symmetric"),
        (awq, AWQ | {"version": "gemv"}, "version is 'gemv'"),
        (awq, AWQ | {"zero_point": False}, "zero_point is False"),
    ],
)
def test_a_scheme_that_does_not_fit_is_named(write, quantization, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read(block_of(write)[0], quantization)


def test_experts_in_different_formats_are_refused():
    tensors = block_of(nvfp4)[0]
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(FIRST)}
    layers = {"model": {"quant_algo": "NVFP4"}, FIRST: {"quant_algo": "FP8"}}
    quantization = NVFP4 | {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    with pytest.raises(ValueError, match=f"{FIRST} are missing"):
        read(tensors, quantization)
    with pytest.raises(ValueError, match=f"up_proj is nvfp4 .* {FIRST} is fp8"):
        read(tensors | {f"{FIRST}.{part}": tensor for part, tensor in tensor_fp8(32, 64)[0].items()}, quantization)


@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_dtype_reaches_only_what_is_not_quantized(tmp_path, device):
    save_checkpoint(tmp_path, block_of(nvfp4, shared=dense)[0], config_of(NVFP4))
    layer = MoE.from_pretrained(tmp_path, layer=0, device=device, dtype=torch.bfloat16)
    assert (layer.shared_down.dtype, layer.down.global_scale.dtype) == (torch.bfloat16, torch.float32)
    assert {tensor.device.type for tensor in layer.state_dict().values()} == {device}


def test_a_quantized_router_is_refused():
    tensors = block_of(gptq)[0]
    del tensors[f"{BLOCK}gate.weight"]
    with pytest.raises(ValueError, match=r"gate\.qweight is part of a quantized matrix; expected routers"):
        read(tensors | {f"{BLOCK}gate.qweight": torch.zeros(8, E).int()}, GPTQ)


@pytest.mark.parametrize(("writer", "expected"), [(None, [3] * 8), ("gptqmodel:5.4.2", [3] + [2] * 7)])
def test_a_stored_zero_point_of_all_ones_wraps(writer, expected):
    tensors = block_of(gptq)[0]
    for part, value in {"qweight": 0x33333333, "qzeros": -1, "scales": 1}.items():
        tensors[f"{FIRST}.{part}"].fill_(value)
    gate = read(tensors, GPTQ | {"meta": {"quantizer": [writer]}}).gate_up.dequantize(torch.float32)[0]
    assert gate[:8, 0].tolist() == expected
