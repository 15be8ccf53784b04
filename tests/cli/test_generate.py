import io
import re

import pytest
import torch
from huggingface_hub import snapshot_download
from word_models import WORDS, save_model, transformers

from moefuse import MoE, reference
from moefuse.cli import main


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    return folder, save_model(folder, "mixtral")


@pytest.mark.parametrize(("flags", "ids"), [([], [7, 3, 4, 8]), (["--raw"], [3, 4])])
def test_the_answer_is_the_stock_models(saved, capsys, flags, ids):
    folder, model = saved
    assert main(["generate", str(folder), "w3 w4", "-n", "6", "--compare", "--device", "cpu", *flags]) == 0
    out, err = capsys.readouterr()
    expected = model.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :]
    assert out.split() == [WORDS[token] for token in expected]
    for name in ("moefuse", "stock"):
        assert re.search(rf"{name}: +prefill {len(ids)} tokens at [\d.]+ tokens/s; decode 5 tokens at [\d.]+", err)
    assert "the same text" in err


def test_control_characters_in_the_answer_are_shown_as_escapes(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("word_models.WORDS", ["w0", *(f"\x1b[2J{word}" for word in WORDS[1:])])
    save_model(tmp_path, "mixtral")
    assert main(["generate", str(tmp_path), "w0", "-n", "3", "--device", "cpu"]) == 0
    out = capsys.readouterr().out
    assert r"\x1b[2Jw" in out and "\x1b" not in out


def test_one_token_from_standard_input_has_no_decode_rate(saved, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("w3 w4 w5\n"))
    assert main(["generate", str(saved[0]), "-", "-n", "1", "--compare", "--device", "cpu"]) == 0
    err = capsys.readouterr().err
    assert "prefill 5 tokens" in err and "decode" not in err


def test_quantize_is_reported_and_checked(tmp_path, capsys):
    save_model(tmp_path, "mixtral")
    arguments = ["generate", str(tmp_path), "w3 w4", "-n", "3", "--compare", "--device", "cpu"]
    assert main([*arguments, "--quantize", "nvfp4"]) == 0
    err = capsys.readouterr().err
    assert "quantized experts: nvfp4" in err and "the same text" in err
    assert "expected a multiple of 32" in fails(capsys, tmp_path, "w1", "--quantize", "mxfp4")
    assert "nvfp4" in fails(capsys, tmp_path, "w1", "--quantize", "fp3")


def test_the_precision_reaches_the_experts(tmp_path, capsys, monkeypatch):
    save_model(tmp_path, "mixtral")
    rounded, folded = [], reference.folded
    monkeypatch.setattr(reference, "folded", lambda weight: rounded.append(weight.format) or folded(weight))
    arguments = ["generate", str(tmp_path), "w3 w4", "-n", "2", "--device", "cpu", "--quantize", "nvfp4"]
    assert main(arguments) == 0 and not rounded
    assert main([*arguments, "--precision", "a8"]) == 0 and set(rounded) == {"nvfp4"}
    assert "for precision='a8'" in fails(capsys, tmp_path, "w1", "--precision", "a8")
    assert "expected one of auto, a16, a8, a4" in fails(capsys, tmp_path, "w1", "--precision", "a2")


def fails(capsys, *arguments):
    capsys.readouterr()
    assert main(["generate", *map(str, arguments), "--device", "cpu"]) != 0
    out, err = capsys.readouterr()
    assert out == ""
    return err.splitlines()[-1]


def test_user_errors(saved, tmp_path, capsys):
    assert "prompt is empty" in fails(capsys, saved[0], " ")
    assert "prompt" in fails(capsys, saved[0]).lower()
    assert "neither a folder nor a Hub id" in fails(capsys, tmp_path / "absent", "w1")
    save_model(tmp_path, "llama")
    assert "no layer that moefuse can run" in fails(capsys, tmp_path, "w1")


@pytest.fixture(scope="module")
def granite():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    try:
        snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    except Exception as error:
        pytest.skip(f"cannot download {name}: {error}")
    return name


@pytest.mark.slow
def test_granite_answers_a_question(granite, capsys):
    assert main(["generate", granite, "What is the capital of France?", "-n", "12"]) == 0
    out, err = capsys.readouterr()
    assert "Paris" in out and "moefuse runs 24 of 24" in err


@pytest.mark.slow
def test_a_granite_layer_by_hub_id_is_the_models(granite):
    block = transformers.AutoModelForCausalLM.from_pretrained(granite).model.layers[11].block_sparse_moe.float()
    x = torch.randn(1, 32, 1024, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        torch.testing.assert_close(MoE.from_pretrained(granite, layer=11, dtype=torch.float32)(x), block(x))
