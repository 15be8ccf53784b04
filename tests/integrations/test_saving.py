"""What `save_pretrained` and `moefuse quantize` write, as moefuse maps it and as plain Transformers reads it."""

import copy
import json
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import FORMATS
from tiny_models import assert_same_logits, blocks_of, quantizable_model, rounded, tiny_model, tokens

import moefuse
from moefuse import QuantizedWeight
from moefuse.checkpoints.families import ALIASES, FAMILIES
from moefuse.checkpoints.output import ShardWriter
from moefuse.cli import main
from moefuse.formats.weight import replace
from moefuse.integrations.transformers.stack import PackedStack, put_stack


def packed(model_type, format):
    model = quantizable_model(model_type)
    moefuse.enable(model, quantize=format)
    return model


def stacks_of(model):
    return [module for module in model.modules() if isinstance(module, QuantizedWeight)]


def assert_same_experts(model, expected):
    """NVFP4's global scale is stored inverted, which may change its last bit."""
    for ours, theirs in zip(stacks_of(model), stacks_of(expected), strict=True):
        assert ours.format == theirs.format
        allowed = 2**-21 if ours.format == "nvfp4" else 0
        torch.testing.assert_close(
            ours.dequantize(torch.float32), theirs.dequantize(torch.float32), rtol=allowed, atol=0
        )


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("model_type", "format"),
    [
        *(("qwen3_moe", format) for format in FORMATS),
        ("mixtral", "int4"),
        ("granitemoeshared", "nvfp4"),
        ("nemotron_h", "fp8"),
        ("llama4_text", "int8"),
        ("gpt_oss", "mxfp4"),
        ("gemma4_text", "int4"),
    ],
)
def test_a_packed_model_is_saved_packed(model_type, format, tmp_path):
    model = quantizable_model(model_type)
    if model_type == "gpt_oss":
        for block in blocks_of(model):
            block.experts.limit = model.config.swiglu_limit = 7.0  # Transformers 5.17 loads no other.
    moefuse.enable(model, quantize=format)
    model.save_pretrained(tmp_path / "first", max_shard_size="100KB")
    again = moefuse.load(tmp_path / "first")
    assert_same_experts(again, model)
    assert_same_logits(again, model)
    again.save_pretrained(tmp_path / "first")  # It has these files mapped.
    assert_same_logits(again, model)
    assert_same_logits(moefuse.load(tmp_path / "first"), model)
    index = json.loads((tmp_path / "first" / "model.safetensors.index.json").read_text())
    assert {file.name for file in (tmp_path / "first").glob("*.safetensors")} == set(index["weight_map"].values())
    assert not hasattr(model.config, "quantization_config")


def with_zeros(w):
    return replace(w, zero=torch.randint(16, w.scale.shape, dtype=torch.uint8))


def by_tensor(w):
    scale, inputs = torch.rand(2, w.shape[0]) / 1000
    return QuantizedWeight("fp8", w.data, scale, input_scale=inputs)


def with_pairs(w):
    pair = w.global_scale[:, None] * torch.tensor([1, 1.5]) if w.shape[1] > w.shape[2] * 2 else w.global_scale
    return replace(w, global_scale=pair, input_scale=torch.rand(w.shape[0]))


@pytest.mark.parametrize(
    ("format", "change"),
    [
        ("int4", with_zeros),
        ("fp8", by_tensor),
        ("nvfp4", with_pairs),
        ("int8", lambda w: moefuse.quantize(w.dequantize(torch.float32), "mxfp4" if w.shape[1] == 64 else "int4")),
        ("int8", lambda w: moefuse.quantize(w.dequantize(torch.float32), "fp8", group_size=w.shape[2])),
    ],
    ids=["zero points", "fp8 by tensor", "two global scales", "mixed", "fp8 by row"],
)
def test_what_other_writers_store_is_saved_too(format, change, tmp_path):
    model = packed("qwen3_moe", format)
    for experts in (block.experts for block in blocks_of(model)):
        for name in ("gate_up_proj", "down_proj"):
            put_stack(experts, name, PackedStack(change(getattr(experts, name)), torch.empty(0), False))
    model.save_pretrained(tmp_path)
    again = moefuse.load(tmp_path)
    assert_same_experts(again, model)
    for ours, theirs in zip(stacks_of(again), stacks_of(model), strict=True):
        if theirs.input_scale is not None:
            torch.testing.assert_close(ours.input_scale.reshape(8, -1)[:, 0], theirs.input_scale)
    moefuse.disable(model)
    assert_right_or_an_error(tmp_path, model)


def test_copies_and_models_around_the_packed_part_are_saved_alike(tmp_path):
    model = quantizable_model("granitemoe")
    moefuse.enable(model.model, quantize="int4")
    torch.save(model, tmp_path / "pickled")
    for number, saved in enumerate((model, copy.deepcopy(model), torch.load(tmp_path / "pickled", weights_only=False))):
        saved.save_pretrained(tmp_path / str(number), state_dict=saved.state_dict())
        assert_same_logits(moefuse.load(tmp_path / str(number)), model)


def test_a_failed_save_changes_nothing(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="in int4: experts with biases"):
        packed("gpt_oss", "int4").save_pretrained(tmp_path / "new")
    quantizable_model("mixtral").save_pretrained(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}

    def full_disk(*arguments):
        raise OSError("no space left")

    monkeypatch.setattr(ShardWriter, "finish", full_disk)
    for folder in (tmp_path, tmp_path / "new"):
        with pytest.raises(OSError, match="no space left"):
            packed("mixtral", "int4").save_pretrained(folder)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def quantized(stock, format, tmp_path):
    stock.save_pretrained(tmp_path / "source")
    assert main(["quantize", str(tmp_path / "source"), str(tmp_path / "out"), "--format", format, "--device=cpu"]) == 0
    return tmp_path / "out"


def is_mapped(tensor, folder):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return str(folder) in line


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mappings")
@pytest.mark.parametrize("format", ["int4", "nvfp4", "mxfp4", "fp8"])
def test_weights_stay_mapped(format, tmp_path):
    stock = tiny_model("qwen3_moe", moe_intermediate_size=128, num_experts=12)  # Expert 10 sorts before expert 2.
    out = quantized(stock, format, tmp_path)
    model = moefuse.load(out)
    weights = [*model.parameters(), *(part for stack in stacks_of(model) for part in (stack.data, stack.scale))]
    assert all(is_mapped(tensor, out) for tensor in weights)
    assert all(stack.data.data_ptr() % 64 == 0 for stack in stacks_of(model))
    assert not any(is_mapped(tensor, out) for tensor in moefuse.load(out, disable_mmap=True).state_dict().values())
    before = {file: file.read_bytes() for file in out.iterdir()}
    torch.save(model, tmp_path / "pickled")
    assert_same_logits(model, rounded(stock, format))
    for tensor in weights:
        tensor.detach().zero_()
    assert {file: file.read_bytes() for file in out.iterdir()} == before
    assert_same_logits(torch.load(tmp_path / "pickled", weights_only=False), rounded(stock, format))
    assert all(load_file(file) for file in out.glob("*.safetensors"))


def in_transformers(folder, expected):
    """Plain Transformers' model, and whether its experts are right to bfloat16's rounding."""
    pytest.importorskip("compressed_tensors")
    with warnings.catch_warnings(action="ignore"):
        model = type(expected).from_pretrained(folder)
        model(tokens(), use_cache=False)  # Linear layers are decompressed at the first call.
    for ours, theirs in zip(blocks_of(expected), blocks_of(model), strict=True):
        linears = isinstance(theirs.experts, torch.nn.ModuleList)
        down = torch.stack([mlp.down_proj.weight.T for mlp in theirs.experts]) if linears else theirs.experts.down_proj
        if not (down - ours.experts.down_proj).norm() <= 2**-7 * ours.experts.down_proj.norm():
            return model, False
    return model, True


def assert_right_or_an_error(folder, expected):
    """Gives whether it was right."""
    try:
        model, right = in_transformers(folder, expected)
    except (ValueError, RuntimeError):
        return False
    assert right
    moefuse.enable(model)
    return True


NO_TEXT_MODEL = {*ALIASES, "deepseek_ref", "glm4v_moe", "qwen3_vl_moe", "step3p7"}
TEXT = {"llama4", "minimax_m3_vl", "qwen3_5_moe"}
OTHERS = [f"{name}_text" if name in TEXT else name for name in sorted(set(FAMILIES) - NO_TEXT_MODEL - {"gpt_oss"})]


@pytest.mark.parametrize(
    ("model_type", "format"),
    [
        *((model_type, format) for model_type in ("qwen3_moe", "granitemoe") for format in FORMATS),
        *(pytest.param(name, format, marks=pytest.mark.slow) for name in OTHERS for format in ("mxfp4", "nvfp4")),
    ],
)
def test_transformers_is_right_or_raises(model_type, format, tmp_path, capsys):
    stock = quantizable_model(model_type).bfloat16()
    out = quantized(stock, format, tmp_path)
    warned = "Transformers would misread" in capsys.readouterr().err
    assert warned == ("transformers_weights" in (out / "config.json").read_text())
    right = assert_right_or_an_error(out, rounded(stock, format))
    if model_type in ("qwen3_moe", "granitemoe"):
        assert right == (not warned) == (model_type == "qwen3_moe" and format != "nvfp4")


@pytest.mark.parametrize(("model_type", "format"), [("granitemoe", "int4"), ("qwen3_moe", "nvfp4")])
def test_enable_refuses_a_model_that_transformers_misread(model_type, format, tmp_path):
    stock = quantizable_model(model_type).bfloat16()
    out = quantized(stock, format, tmp_path)
    with pytest.raises(ValueError, match=r"open this checkpoint with moefuse\.load"):
        type(stock).from_pretrained(out)
    edit_config(out, lambda config: config.pop("transformers_weights"))  # Other writers' configs have no such key.
    model, right = in_transformers(out, rounded(stock, format))
    assert not right
    for part in (model, model.model):
        with pytest.raises(ValueError, match=r"Transformers misread .*layers\.0\..*gate_up_proj"):
            moefuse.enable(part)
    assert model.config._experts_implementation != "moefuse"
