"""`moefuse quantize`, read back by `load` and by the compressed-tensors package."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import assert_same_logits, blocks_of, quantisable_model, rounded, tiny_model
from torch import nn

import moefuse
from moefuse.checkpoints import writing
from moefuse.cli import main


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
    stock, source, out = quantisable_model(model_type), tmp_path / "source", tmp_path / "out"
    stock.save_pretrained(source)
    (source / "tokenizer.json").write_text("{}")
    assert run(source, out, format) == 0
    assert f"2 MoE layers in {format}" in capsys.readouterr().out
    assert (out / "tokenizer.json").read_text() == "{}"
    assert sorted(tmp_path.iterdir()) == [out, source]
    model = moefuse.load(out)
    assert {layer.format for layer in moefuse.enable(model).layers} == {format}
    assert_same_logits(model, rounded(stock, format))


@pytest.mark.parametrize("format", ["fp8", "int8", "int4", "nvfp4", "mxfp4"])
def test_compressed_tensors_reads_the_same_weights(format, tmp_path):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    tiny_model("qwen3_moe", hidden_size=128, moe_intermediate_size=256).bfloat16().save_pretrained(tmp_path / "source")
    assert run(tmp_path / "source", tmp_path / "out", format) == 0
    theirs = nn.Module()  # a Linear for every matrix of the source
    for name, weight in tensors_in(tmp_path / "source").items():
        if weight.dim() == 2:
            *steps, last, _ = name.split(".")
            parent = theirs
            for step in steps:
                parent = parent._modules.setdefault(step, nn.Module())
            parent.add_module(last, nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype))
    config = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
    apply_quantization_config(theirs, QuantizationConfig.model_validate(config | {"quantization_status": "frozen"}))
    compressor = ModelCompressor.from_pretrained_model(theirs)
    compressor.compress_model(theirs)
    written = {name: tensor for name, tensor in tensors_in(tmp_path / "out").items() if "norm" not in name}
    theirs.requires_grad_(False).load_state_dict(written, assign=True)
    compressor.decompress_model(theirs)
    ours = blocks_of(moefuse.load(tmp_path / "out"))[1].experts
    for expert, mlp in enumerate(theirs.get_submodule("model.layers.1.mlp.experts").children()):
        gate_up = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
        for stack, expected in ((ours.gate_up_proj, gate_up), (ours.down_proj, mlp.down_proj.weight)):
            # They may round to bfloat16, whose unit roundoff is 2⁻⁸.
            torch.testing.assert_close(stack[expert].dequantize(torch.float32), expected.float(), rtol=2**-8, atol=0)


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
    assert "already quantised" in error(tmp_path / "done", out, "fp8")
    tensors = tensors_in(source)
    tensors["model.layers.1.mlp.experts.5.down_proj.weight"][0, 0] = torch.nan
    save_file(tensors, source / "model.safetensors")
    assert "layers.1.mlp.experts.5.down_proj: weight holds NaN" in error(source, out, "int8")
    tiny_model("gpt_oss").save_pretrained(source)
    assert "have biases" in error(source, out, "int8")
