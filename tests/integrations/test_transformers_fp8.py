"""Transformers' FP8 experts, against a stock model that holds the weights that they mean."""

import copy

import pytest
import torch
from tiny_models import NO_SHARED, assert_same_logits, blocks_of, fused_calls, tiny_model, tokens, transformers
from transformers.integrations import finegrained_fp8

import moefuse


@torch.no_grad()
def fp8_pair(block, model_type="qwen3_moe", width=128, **settings):
    """Built by hand, since without a GPU Transformers dequantizes FP8 as it loads."""
    stock = tiny_model(model_type, hidden_size=256, moe_intermediate_size=width)
    model = copy.deepcopy(stock)
    kept = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    config = transformers.FineGrainedFP8Config(weight_block_size=block, **settings)
    finegrained_fp8.replace_with_fp8_linear(model, kept, config)
    for ours, theirs in zip(blocks_of(model), blocks_of(stock), strict=True):
        ours.experts.to_empty(device="cpu")
        for name in ("gate_up_proj", "down_proj"):
            data, scale = getattr(ours.experts, name), getattr(ours.experts, f"{name}_scale_inv")
            data.copy_(torch.randn(data.shape))
            scale.copy_(2.0 ** torch.randint(-5, -2, scale.shape))
            rows, columns = block or (data.shape[1] // scale.shape[1], data.shape[2])
            spread = scale.float().repeat_interleave(rows, 1).repeat_interleave(columns, 2)
            getattr(theirs.experts, name).copy_(data.float() * spread[:, : data.shape[1], : data.shape[2]])
    return model, stock


@pytest.mark.parametrize(
    ("block", "settings"),
    [
        ((128, 128), {}),
        ((64, 32), {"scale_fmt": "ue8m0"}),
        (None, {"activation_scheme": "static"}),
        ((128, 128), {"model_type": "deepseek_v4"}),
    ],
)
def test_fp8_experts_are_taken_over(block, settings):
    model, stock = fp8_pair(block, **settings)
    before = {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}
    report = moefuse.enable(model)
    assert {(layer.format, layer.fused[:2]) for layer in report.layers} == {("fp8", NO_SHARED)}
    with fused_calls() as calls:
        assert_same_logits(model, stock)
    assert set(calls) == {report.layers[0].fused}
    moefuse.disable(model)
    assert model.get_experts_implementation() == {"": "eager"}
    assert {name: tensor.data_ptr() for name, tensor in model.state_dict().items()} == before


@pytest.mark.skipif(transformers.__version__.startswith("5.17."), reason="its FP8 experts have neither")
@pytest.mark.parametrize("model_type", ["step3p5", "inkling2_text"])
@torch.no_grad()
def test_fp8_experts_keep_a_clamp_after_silu_and_soft_caps(model_type):
    model, stock = fp8_pair((128, 128), model_type)
    assert {layer.format for layer in moefuse.enable(model).layers} == {"fp8"}
    x = torch.randn(1, 5, 256)
    torch.testing.assert_close(blocks_of(model)[1](x), blocks_of(stock)[1](x), rtol=1e-4, atol=1e-4)


def test_fp8_experts_compile_and_are_not_quantized_again():
    model, _ = fp8_pair((128, 128))
    with pytest.raises(ValueError, match="already quantized"):
        moefuse.enable(model, quantize="int4")
    moefuse.enable(model)
    block, x = blocks_of(model)[0], torch.randn(1, 3, 256)
    with torch.no_grad():
        assert torch.equal(torch.compile(block, fullgraph=True, backend="eager")(x), block(x))


def test_what_moefuse_cannot_run_is_left_to_transformers(monkeypatch):
    model, _ = fp8_pair((128, 128), width=192)
    report = moefuse.enable(model)
    assert [layer.fused for layer in report.layers] == [(), ()] and "not whole blocks of 128" in str(report)
    assert model.get_experts_implementation() == {"": "eager"}

    model, seen = fp8_pair((128, 128))[0], []
    moefuse.enable(model)
    blocks_of(model)[0].experts.act_fn.register_forward_hook(lambda module, *_: seen.append(module))
    monkeypatch.setattr(finegrained_fp8, "fp8_linear", lambda x, weight, *_, **__: x @ weight.float().T)  # needs a GPU
    with torch.no_grad():
        model(tokens())
    assert seen
