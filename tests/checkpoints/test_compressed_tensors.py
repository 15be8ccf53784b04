"""Checkpoints that the compressed-tensors package writes, against the weights that it reads back from them."""

import json
from functools import cache

import pytest
import torch
from quantized_blocks import (
    BLOCK,
    FIRST,
    HOMES,
    E,
    assert_damage_is_named,
    assert_means,
    config_of,
    read,
    router,
    sizes_of,
)
from saved_checkpoints import save_checkpoint
from torch import nn

from moefuse import MoE

pytest.importorskip("compressed_tensors")
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

SIZES = {"hidden": 256, "width": 128}
FORMATS = {
    **dict.fromkeys(("NVFP4", "NVFP4A16"), "nvfp4"),
    "MXFP4A16": "mxfp4",
    **dict.fromkeys(("FP8", "FP8_DYNAMIC", "FP8_BLOCK"), "fp8"),
    **dict.fromkeys(("W8A8", "W8A16"), "int8"),
    **dict.fromkeys(("W4A16", "W4A16_ASYM"), "int4"),
}


def calibrate(linear):
    args, weight = linear.quantization_scheme.weights, linear.weight.data
    rows, columns = args.block_structure or (len(weight) if args.strategy == "tensor" else 1, None)
    columns = columns or args.group_size or weight.shape[1]
    padded = nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
    groups = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    global_scale = None
    if hasattr(linear, "weight_global_scale"):  # a power of two, so that its reciprocal is exact
        global_scale = generate_gparam(weight.min(), weight.max()).log2().floor().exp2()
        linear.weight_global_scale.data.copy_(global_scale)
    scale, zero = calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), args, global_scale)
    for name, value in (("weight_scale", scale), ("weight_zero_point", zero)):
        getattr(linear, name).data.copy_(value.reshape(getattr(linear, name).shape))
    for name in ("input_scale", "input_global_scale"):
        if hasattr(linear, name):
            getattr(linear, name).data.fill_(4)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @cache
    def write(preset, shared=None, ignore=None, hidden=256, width=128, dtype=torch.bfloat16, **changes):
        torch.manual_seed(0)
        model, folder = nn.Module(), tmp_path_factory.mktemp("written")
        for number, (name, (rows, columns)) in enumerate(sizes_of(hidden, width).items()):
            parent = model
            for step in name.split(".")[:-1]:
                parent = parent._modules.setdefault(step, nn.Module())
            linear = nn.Linear(columns, rows, bias=False, dtype=dtype)
            linear.weight.data.normal_(0.01, 0.02).mul_(2 ** (number % 3))
            parent.add_module(name.split(".")[-1], linear)
        groups = {"group_0": preset_name_to_scheme(preset, ["Linear"])}
        groups["group_0"].weights = groups["group_0"].weights.model_validate(
            groups["group_0"].weights.model_dump() | changes
        )
        if shared:
            groups["group_1"] = preset_name_to_scheme(shared, ["re:.*shared_experts.*"])
        apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=[ignore] if ignore else []))
        for linear in model.modules():
            if hasattr(linear, "quantization_scheme"):
                calibrate(linear)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        tensors = router(hidden) | {name: tensor.clone() for name, tensor in model.state_dict().items()}
        (folder / "config.json").write_text("{}")
        compressor.update_config(str(folder))
        compressor.decompress_model(model)
        meant = {name: model.get_submodule(name).weight.data for name in sizes_of()}
        return tensors, json.loads((folder / "config.json").read_text())["quantization_config"], meant

    return write


@pytest.mark.parametrize("preset", FORMATS)
def test_each_preset(written, preset, tmp_path):
    tensors, quantization, meant = written(preset)
    save_checkpoint(tmp_path, tensors, config_of(quantization, **SIZES), shards=3)
    assert_means(MoE.from_pretrained(tmp_path, layer=0), meant, FORMATS[preset], FORMATS[preset])
    sizeless = read(tensors, quantization, hidden=None, width=None)
    assert_means(sizeless, meant, FORMATS[preset], FORMATS[preset])
    assert_damage_is_named(tensors, quantization, **SIZES)


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("FP8_BLOCK", {"hidden": 160, "width": 192}),
        ("FP8_BLOCK", {"hidden": 128, "width": 128}),
        ("FP8_BLOCK", {"hidden": 96, "width": 48, "block_structure": (32, 64)}),
        ("W4A16_ASYM", {"hidden": 36, "width": 12, "group_size": 12}),
        ("W4A16", {"hidden": 36, "width": 12, "group_size": None, "strategy": "channel"}),
        ("W8A16", {"hidden": 30, "width": 7, "group_size": None, "strategy": "channel"}),
        ("W8A8", {"hidden": 30, "width": 7, "strategy": "tensor"}),
    ],
)
def test_ragged_sizes(written, preset, changes):
    tensors, quantization, meant = written(preset, **changes)
    layer = read(tensors, quantization, hidden=changes["hidden"], width=changes["width"])
    assert_means(layer, meant, FORMATS[preset], FORMATS[preset])


def test_global_scales_are_inverted_and_kept_apart(written):
    tensors, quantization, _ = written("NVFP4")
    stored = torch.tensor([[tensors[f"{h}{p}_proj.weight_global_scale"] for p in ("gate", "up")] for h in HOMES[:E]])
    gate_up = read(tensors, quantization, **SIZES).gate_up
    assert (stored[:, 0] != stored[:, 1]).all() and torch.equal(gate_up.global_scale, 1 / stored)
    assert gate_up.input_scale.tolist() == [[0.25, 0.25]] * E
    with pytest.raises(ValueError, match="weight_global_scale holds zero"):
        read(tensors | {f"{FIRST}.weight_global_scale": torch.zeros(1)}, quantization, **SIZES)


def test_a_shared_expert_in_another_format_or_none(written):
    tensors, quantization, meant = written("NVFP4A16", shared="FP8_DYNAMIC")
    assert_means(read(tensors, quantization, **SIZES), meant, "nvfp4", "fp8")
    tensors, quantization, meant = written("W4A16", ignore="re:.*shared_experts.*", group_size=32)
    assert_means(read(tensors, quantization, **SIZES), meant, "int4", None)


def test_one_excluded_expert_is_refused(written):
    tensors, quantization, _ = written("W4A16", ignore=f"{HOMES[1]}up_proj")
    with pytest.raises(ValueError, match=r"experts\.1\.up_proj\.weight is not quantized"):
        read(tensors, quantization, **SIZES)


def test_float32_scales_of_int4_are_rounded_with_a_warning(written):
    tensors, quantization, meant = written("W4A16", dtype=torch.float32)
    with pytest.warns(UserWarning, match="rounded to float16"):
        down = read(tensors, quantization, **SIZES).down.dequantize(torch.float32)
    torch.testing.assert_close(down[0], meant[f"{HOMES[0]}down_proj"], rtol=2**-11, atol=0)
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="beyond float16's range"):
        read(tensors | {f"{HOMES[1]}up_proj.weight_scale": torch.full((128, 2), 1e6)}, quantization, **SIZES)


def test_stacked_experts(written):
    tensors, quantization, meant = written("W4A16_ASYM")
    stacks = {f"{BLOCK}gate.weight": tensors[f"{BLOCK}gate.weight"]}
    for stack, halves in (("input_linear", ("gate", "up")), ("output_linear", ("down",))):
        for part in ("weight_packed", "weight_scale", "weight_zero_point"):
            each = [torch.cat([tensors[f"{home}{half}_proj.{part}"] for half in halves]) for home in HOMES[:E]]
            stacks[f"{BLOCK}{stack}.{part}"] = torch.stack(each)
        stacks[f"{BLOCK}{stack}.weight_shape"] = torch.tensor([E, 256, 128 * len(halves)])
    layer = MoE.from_state_dict(stacks, {"model_type": "granitemoe", "quantization_config": quantization}, prefix=BLOCK)
    assert torch.equal(layer.gate_up.dequantize(torch.bfloat16)[1, 128:], meant[f"{HOMES[1]}up_proj"])
    assert torch.equal(layer.down.dequantize(torch.bfloat16)[1], meant[f"{HOMES[1]}down_proj"])


@pytest.mark.parametrize(
    ("outer", "group", "weights", "message"),
    [
        ({}, {}, {"num_bits": 3}, "group_0.weights.num_bits is 3"),
        ({}, {}, {"num_bits": 8, "symmetric": False}, "symmetric is False"),
        ({}, {}, {"symmetric": False}, "weight_zero_point is missing"),
        ({}, {}, {"group_size": 64}, "weight_scale has shape"),
        ({}, {}, {"actorder": "group"}, "weight_g_idx is missing"),
        ({}, {"format": "marlin-24"}, {}, "format is 'marlin-24'"),
        ({}, {"targets": ["re:.*self_attn"]}, {}, "expected a target"),
        ({"ignore": ["re:.*experts"]}, {}, {}, "ignore excludes it"),
        ({"ignore": ["re:("]}, {}, {}, "ignore holds .* regular expression"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, {}, "sparsity_config.format"),
        ({"transform_config": {"config_groups": {"u": {"apply": [{"location": "input"}]}}}}, {}, {}, "location is"),
    ],
)
def test_a_scheme_that_does_not_fit_is_named(written, outer, group, weights, message):
    tensors, quantization, _ = written("W4A16")
    own = quantization["config_groups"]["group_0"]
    groups = {"config_groups": {"group_0": own | group | {"weights": own["weights"] | weights}}}
    with pytest.raises(ValueError, match=message):
        read(tensors, quantization | outer | groups, **SIZES)


@pytest.mark.parametrize(
    ("part", "tensor", "message"),
    [
        ("weight_g_idx", torch.arange(256, dtype=torch.int32) % 2, "reorders"),
        ("weight_zero_point", torch.ones(16, 2, dtype=torch.int32), "is not all zero"),
        ("weight_shape", torch.tensor([128, 250]), "holds"),
    ],
)
def test_a_tensor_that_changes_the_meaning_is_named(written, part, tensor, message):
    tensors, quantization, _ = written("W4A16")
    with pytest.raises(ValueError, match=f"{FIRST}.{part} {message}"):
        read(tensors | {f"{FIRST}.{part}": tensor}, quantization, **SIZES)
