"""`enable(model, quantize=...)`, against stock models that hold the rounded weights."""

import copy
import weakref

import pytest
import torch
from tiny_models import (
    assert_match,
    assert_same_logits,
    blocks_of,
    fused_calls,
    quantizable_model,
    results,
    rounded,
    tiny_model,
    tokens,
    transformers,
)

import moefuse

CASES = [
    ("qwen2_moe", "nvfp4"),
    ("gpt_oss", "mxfp4"),
    ("llama4_text", "fp8"),
    ("nemotron_h", "int8"),
    ("phimoe", "int4"),
]


@pytest.mark.parametrize(("model_type", "format"), CASES)
def test_a_quantized_model_is_the_rounded_one_until_and_after_disable(model_type, format):
    model = quantizable_model(model_type)
    stock, parts = rounded(model, format), moefuse.enable(copy.deepcopy(model)).layers[0].fused
    original = weakref.ref(blocks_of(model)[0].experts.down_proj)
    report = moefuse.enable(model, quantize=format)
    assert original() is None
    assert {(layer.format, layer.fused) for layer in report.layers} == {(format, parts)}
    assert f"quantized experts: {format}" in str(report)
    with fused_calls() as calls:
        found = results(model)
    assert set(calls) == {parts}
    assert_match(found, {name: t for name, t in results(stock).items() if not name.endswith("_proj")})
    moefuse.disable(model)
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert_match(results(model), results(stock))


def test_disable_makes_saving_ordinary_again(tmp_path):
    model = quantizable_model("mixtral")
    stock = rounded(model, "int4")
    moefuse.enable(model, quantize="int4")
    moefuse.disable(model)
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), stock)


def test_copies_casts_and_compilation(tmp_path):
    model = quantizable_model("qwen3_moe")
    stock = rounded(model, "nvfp4")
    moefuse.enable(model, quantize="nvfp4")
    torch.save(model, tmp_path / "model")
    other = torch.load(tmp_path / "model", weights_only=False)
    blocks_of(other)[0].experts.down_proj.data.zero_()
    other.load_state_dict(model.state_dict())
    assert_same_logits(other, stock)
    block, x = blocks_of(model)[0], torch.randn(1, 3, 64)
    with torch.no_grad():
        assert torch.equal(torch.compile(block, fullgraph=True, backend="eager")(x), block(x))
    assert model.bfloat16()(tokens()).logits.dtype == torch.bfloat16
    moefuse.disable(model)
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}


def test_a_refusal_changes_nothing():
    model = tiny_model("qwen3_moe")
    with pytest.raises(ValueError, match="format is 'fp3'"):
        moefuse.enable(model, quantize="fp3")
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.experts\.down_proj: weight has 48 columns"):
        moefuse.enable(model, quantize="mxfp4")
    blocks_of(model)[1].experts.down_proj.data[3, 0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"layers\.1.*down_proj: weight\[3\] holds NaN"):
        moefuse.enable(model, quantize="int8")
    blocks_of(model)[1].experts.to("meta")
    with pytest.raises(ValueError, match=r"layers\.1.*meta device"):
        moefuse.enable(model, quantize="int8")
    assert isinstance(blocks_of(model)[0].experts.gate_up_proj, torch.Tensor)
    assert model.get_experts_implementation() == {"": "eager"}
    with pytest.raises(ValueError, match="no MoE layer"):
        moefuse.enable(torch.nn.Linear(2, 2), quantize="int8")


def test_packed_experts_are_never_rounded_twice_or_left_to_transformers():
    model = tiny_model("qwen3_moe")
    moefuse.enable(model, quantize="int8")
    assert moefuse.enable(model, quantize="int8").layers == moefuse.enable(model).layers
    with pytest.raises(ValueError, match="already int8"):
        moefuse.enable(model, quantize="fp8")
    blocks_of(model)[0].experts.act_fn.register_forward_hook(lambda *_: None)
    assert_same_logits(model, rounded(tiny_model("qwen3_moe"), "int8"))
    vars(blocks_of(model)[0].experts)["_moefuse_differs"] = "they failed a probe"
    with pytest.raises(ValueError, match=r"only moefuse can run packed experts.*failed a probe"):
        model(tokens())
