"""`moefuse quantize`, read back by `load` and by the compressed-tensors package."""

import json
import shutil

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from support import FORMATS
from tiny_models import assert_same_logits, blocks_of, quantizable_model, rounded, tiny_model
from torch import nn
from transformers import AutoTokenizer

import moefuse
from moefuse.checkpoints import writing
from moefuse.cli import main

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def run(source, out, format):
    return main(["quantize", str(source), str(out), "--format", format, "--device", "cpu"])


def tensors_in(folder):
    return {name: t.clone() for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}


@pytest.mark.parametrize(
    ("model_type", "format"),
    [
        ("granitemoe", "nvfp4"),
        ("mixtral", "int4"),
        ("qwen2_moe", "mxfp4"),
        ("llama4_text", "int8"),
        ("nemotron_h", "fp8"),
    ],
)
def test_load_gives_the_rounded_model(model_type, format, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(writing, "_SHARD_BYTES", 100_000)
    stock, source, out = quantizable_model(model_type), tmp_path / "source", tmp_path / "out"
    stock.save_pretrained(source)
    (source / "tokenizer.json").write_text("{}")
    assert run(source, out, format) == 0
    assert f"2 MoE layers in {format}" in capsys.readouterr().out
    assert (out / "tokenizer.json").read_text() == "{}"
    assert sorted(tmp_path.iterdir()) == [out, source]
    model = moefuse.load(out)
    assert {layer.format for layer in moefuse.enable(model).layers} == {format}
    assert_same_logits(model, rounded(stock, format))


def assert_compressed_tensors_agrees(out, matrices, mlp, ours):
    """It decompresses the named matrices of `out`. Those of `mlp`'s experts must be the module `ours`'s."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    theirs = nn.Module()
    for name, shape in matrices.items():
        *steps, last = name.split(".")
        parent = theirs
        for step in steps:
            parent = parent._modules.setdefault(step, nn.Module())
        parent.add_module(last, nn.Linear(*shape[::-1], bias=False, dtype=torch.bfloat16))
    config = json.loads((out / "config.json").read_text())["quantization_config"]
    apply_quantization_config(theirs, QuantizationConfig.model_validate(config | {"quantization_status": "frozen"}))
    compressor = ModelCompressor.from_pretrained_model(theirs)
    compressor.compress_model(theirs)
    written = {name: tensor for name, tensor in tensors_in(out).items() if name.rpartition(".")[0] in matrices}
    theirs.requires_grad_(False).load_state_dict(written, assign=True)
    compressor.decompress_model(theirs)
    for expert, own in enumerate(theirs.get_submodule(f"{mlp}.experts").children()):
        gate_up = torch.cat([own.gate_proj.weight, own.up_proj.weight])
        for stack, expected in ((ours.gate_up_proj, gate_up), (ours.down_proj, own.down_proj.weight)):
            # They may round to bfloat16, whose unit roundoff is 2⁻⁸.
            torch.testing.assert_close(stack[expert].dequantize(torch.float32), expected.float(), rtol=2**-8, atol=0)


@pytest.mark.parametrize("format", FORMATS)
def test_compressed_tensors_reads_the_same_weights(format, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    tiny_model("qwen3_moe", hidden_size=128, moe_intermediate_size=256).bfloat16().save_pretrained(source)
    assert run(source, out, format) == 0
    matrices = {name.removesuffix(".weight"): t.shape for name, t in tensors_in(source).items() if t.dim() == 2}
    assert_compressed_tensors_agrees(out, matrices, "model.layers.1.mlp", blocks_of(moefuse.load(out))[1].experts)


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
@torch.no_grad()
def test_granite_survives_and_compressed_tensors_reads_it(format, tmp_path):
    try:
        snapshot_download(GRANITE, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"cannot download {GRANITE}: {error}")
    out, mlp = tmp_path / "out", "model.layers.11.block_sparse_moe"
    assert run(GRANITE, out, format) == 0
    model, tokenizer = moefuse.load(out), AutoTokenizer.from_pretrained(out)
    assert {layer.format for layer in moefuse.enable(model).layers} == {format}
    turn = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=8, do_sample=False)[0])

    ours, source = model.get_submodule(mlp).experts, moefuse.MoE.from_pretrained(GRANITE, layer=11)
    for stack, original in ((ours.gate_up_proj, source.gate_up), (ours.down_proj, source.down)):
        expected = moefuse.quantize(original[-1], format).dequantize(torch.float32)
        # NVFP4's global scale is stored inverted, which may change its last bit.
        torch.testing.assert_close(stack[31].dequantize(torch.float32), expected, rtol=2**-21, atol=0)
    shapes = {"gate_proj": (512, 1024), "up_proj": (512, 1024), "down_proj": (1024, 512)}
    matrices = {f"{mlp}.experts.{expert}.{name}": shape for expert in range(32) for name, shape in shapes.items()}
    assert_compressed_tensors_agrees(out, matrices, mlp, ours)
    shutil.rmtree(out)  # a gigabyte, which pytest would keep


def test_a_failure_leaves_nothing(tmp_path, capsys):
    source, out = tmp_path / "source", tmp_path / "out"

    def error(*arguments):
        before = sorted(tmp_path.rglob("*"))
        assert run(*arguments) != 0
        assert sorted(tmp_path.rglob("*")) == before
        return capsys.readouterr().err.splitlines()[-1]

    tiny_model("qwen3_moe").save_pretrained(source)
    assert "it exists" in error(source, source, "int8")
    assert "parent folder is missing" in error(source, out / "inner", "int8")
    assert "neither a folder" in error(tmp_path / "absent", out, "int8")
    assert "nvfp4" in error(source, out, "fp3")
    assert "down_proj: weight has 48 columns" in error(source, out, "int4")
    (tmp_path / "done").mkdir()
    assert run(source, tmp_path / "done", "int8") == 0
    assert "already quantized" in error(tmp_path / "done", out, "fp8")
    tensors = tensors_in(source)
    tensors["model.layers.1.mlp.experts.5.down_proj.weight"][0, 0] = torch.nan
    save_file(tensors, source / "model.safetensors")
    assert "layers.1.mlp.experts.5.down_proj: weight holds NaN" in error(source, out, "int8")
    tiny_model("gpt_oss").save_pretrained(source)
    assert "have biases" in error(source, out, "int8")
