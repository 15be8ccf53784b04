"""PEFT's LoRA on experts runs in low-rank form, and gives what PEFT gives."""

import copy
from unittest import mock

import pytest
import torch
from tiny_models import (
    EXPERTS_ONLY,
    assert_match,
    assert_same_logits,
    blocks_of,
    fused_calls,
    quantizable_model,
    results,
    rounded,
    tiny_model,
    tokens,
)

import moefuse

peft = pytest.importorskip("peft")


def config(first="gate_up_proj", rank=4):
    targets = [f"experts.{first}", "experts.down_proj"]
    return peft.LoraConfig(r=rank, lora_alpha=6, init_lora_weights=False, target_modules=[], target_parameters=targets)


def adapted(model, first="gate_up_proj"):
    torch.manual_seed(2)
    return peft.get_peft_model(model, config(first))


def never_merging():
    return mock.patch("torch.nn.utils.parametrize.register_parametrization", side_effect=AssertionError("W + BA"))


@pytest.mark.parametrize("model_type", ["qwen3_moe", "granitemoe", "gpt_oss", "llama4_text", "nemotron_h"])
def test_outputs_and_gradients_are_pefts(model_type):
    stock = adapted(tiny_model(model_type), "up_proj" if model_type == "nemotron_h" else "gate_up_proj")
    model, expected = copy.deepcopy(stock), results(stock)
    report = moefuse.enable(model)
    assert report.layers[0].adapted == ("down", "gate_up") and "low-rank adapters" in str(report)
    with never_merging():
        assert_match(results(model), expected)
    moefuse.disable(model)
    assert [type(module) for module in model.modules()] == [type(module) for module in stock.modules()]


def test_hooks_still_run():
    stock = adapted(tiny_model("qwen3_moe"))
    model = copy.deepcopy(stock)
    moefuse.enable(model)
    for block in (*blocks_of(stock), *blocks_of(model)):
        block.experts.get_base_layer().register_forward_hook(lambda _, args, output: output / 2)
    expected = results(stock)
    with never_merging(), fused_calls() as calls:
        assert_match(results(model), expected)
    assert calls == [EXPERTS_ONLY] * 2


def test_adapters_that_are_several_disabled_or_merged():
    stock = adapted(tiny_model("qwen3_moe"))
    stock.add_adapter("second", config(rank=2))
    stock.base_model.set_adapter(["default", "second"])
    moefuse.enable(model := copy.deepcopy(stock))
    assert_match(results(model), results(stock))
    with model.disable_adapter(), stock.disable_adapter():
        assert_same_logits(model, stock)
    model.merge_adapter()
    assert_same_logits(model, stock)
    with model.disable_adapter(), stock.disable_adapter():
        assert_same_logits(model, stock)


def test_it_compiles_whole():
    moefuse.enable(model := adapted(tiny_model("qwen3_moe")))
    block, x = blocks_of(model)[0], torch.randn(1, 5, model.config.hidden_size)
    assert torch.equal(torch.compile(block, backend="aot_eager", fullgraph=True)(x), block(x))


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_on_packed_experts_in_pefts_file_format(model_type, tmp_path):
    base = quantizable_model(model_type)
    base.save_pretrained(tmp_path / "base")
    base = type(base).from_pretrained(tmp_path / "base")  # without the tiny model's lowered limit
    stock, model = adapted(rounded(base, "int4")), adapted(copy.deepcopy(base))
    moefuse.enable(model, quantize="int4")
    assert_match(results(model), results(stock))

    model.save_pretrained(tmp_path / "adapter")
    assert_same_logits(peft.PeftModel.from_pretrained(rounded(base, "int4"), tmp_path / "adapter"), stock)
    assert_same_logits(moefuse.load(tmp_path / "base", quantize="int4", adapter=tmp_path / "adapter"), stock)
    fresh = moefuse.load(tmp_path / "base", quantize="int4", adapter=config())
    fresh(tokens(), labels=tokens()).loss.backward()
    trained = {name: parameter.shape for name, parameter in fresh.named_parameters() if parameter.grad is not None}
    assert trained == {name: parameter.shape for name, parameter in stock.named_parameters() if parameter.requires_grad}


def test_a_bad_adapter(tmp_path):
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    with pytest.raises(TypeError, match="adapter is a int; expected a PEFT config"):
        moefuse.load(tmp_path, adapter=16)
