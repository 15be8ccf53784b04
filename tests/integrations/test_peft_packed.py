"""PEFT's calls, in their usual order, give on packed experts what they give on the dequantized model."""

import copy

import pytest
import torch
from tiny_models import (
    assert_match,
    assert_same_logits,
    blocks_of,
    quantizable_model,
    results,
    rounded,
    tokens,
    transformers,
)

import moefuse

peft = pytest.importorskip("peft")
accelerate = pytest.importorskip("accelerate")

STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def config(**changes):
    targets = {"target_modules": ["q_proj"], "target_parameters": STACKS}
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "init_lora_weights": False, **targets, **changes})


def pair(model_type="qwen3_moe", format="nvfp4"):
    """A packed model, and a stock one with the same values."""
    stock = rounded(model := quantizable_model(model_type), format)
    moefuse.enable(model, quantize=format)
    return model, stock


def on_both(models, change):
    return [change(model) for model in models if torch.manual_seed(2)]


def adapted_pair(model_type="qwen3_moe", **changes):
    return on_both(pair(model_type), lambda model: peft.get_peft_model(model, config(**changes)))


def packed_stacks(model):
    return [module for module in model.modules() if isinstance(module, moefuse.QuantizedWeight)]


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("qwen3_moe", {}),
        ("llama4_text", {}),
        ("granitemoe", {"rank_pattern": {"down_proj": 2}, "use_rslora": True}),
        ("nemotron_h", {"target_parameters": ["experts.up_proj", "experts.down_proj"]}),
        ("gpt_oss", {"target_parameters": [*STACKS, "experts.gate_up_proj_bias"]}),
        ("qwen3_moe", {"target_modules": "all-linear", "target_parameters": None}),
        ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"], "target_parameters": None}),
        ("qwen3_moe", {"target_parameters": ["layers.1.mlp.experts.down_proj", "mlp.gate.weight"]}),
        ("qwen3_moe", {"target_parameters": None, "modules_to_save": ["experts"]}),
    ],
)
def test_adapting_training_and_merging(model_type, changes):
    model, stock = adapted_pair(model_type, **changes)
    assert len(packed_stacks(model)) == 4
    assert_match(results(model), results(stock))
    assert_same_logits(model.merge_and_unload(), stock.merge_and_unload())


def test_a_saved_adapter_loads(tmp_path):
    model, stock = adapted_pair()
    model.save_pretrained(tmp_path)
    for fresh in pair():
        assert_match(results(peft.PeftModel.from_pretrained(fresh, tmp_path, is_trainable=True)), results(stock))
    assert_same_logits(peft.PeftModel.from_pretrained(pair()[0], tmp_path, low_cpu_mem_usage=True), stock)
    (fresh := pair()[0]).load_adapter(str(tmp_path))  # This is Transformers' own method.
    assert_same_logits(fresh, stock)


def test_a_second_adapter():
    model, stock = models = adapted_pair()
    on_both(models, lambda each: (each.add_adapter("ref", config(r=2)), each.set_adapter("ref")))
    assert_match(results(model), results(stock))
    on_both(models, lambda each: (each.set_adapter("default"), each.delete_adapter("ref")))
    assert_match(results(model), results(stock))
    assert_same_logits(unloaded := model.unload(), stock.unload())
    assert len(packed_stacks(unloaded)) == 4


@pytest.mark.parametrize("model_type", ["qwen3_moe", "llama4_text"])
def test_unmerging_puts_the_packed_stacks_back(model_type):
    model, stock = adapted_pair(model_type, target_modules=[])
    stacks, before = set(packed_stacks(model)), model(tokens()).logits
    model.merge_adapter()
    assert_same_logits(model, stock)
    model.unmerge_adapter()
    assert set(packed_stacks(model)) == stacks and torch.equal(model(tokens()).logits, before)
    model.merge_adapter()
    with model.disable_adapter(), stock.disable_adapter():
        assert_same_logits(model, stock)


def test_a_merged_model_is_an_ordinary_one(tmp_path):
    model, stock = (each.merge_and_unload() for each in adapted_pair(target_parameters=STACKS[:1]))
    assert list(model.state_dict()) == list(stock.state_dict())
    model.save_pretrained(tmp_path)
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), stock)


def test_a_refusal_leaves_the_experts_packed():
    model, stock = pair()
    with pytest.raises(ValueError, match="lora_dropout"):
        peft.get_peft_model(model, config(lora_dropout=0.1))
    assert len(packed_stacks(model)) == 4
    assert_same_logits(model, stock)

    model = peft.get_peft_model(pair()[0], config())
    blocks_of(model)[1].experts.get_base_layer().to("meta")
    before = dict(model.named_modules())
    for merge in (model.merge_adapter, model.merge_and_unload):
        with pytest.raises(ValueError, match=r"cannot merge into model\.layers\.1\.mlp\.experts: .* offloaded"):
            merge()
        assert dict(model.named_modules()) == before and not any(getattr(m, "merged", False) for m in before.values())


@pytest.mark.parametrize(
    ("model_type", "format", "buffers"),
    [
        ("qwen3_moe", "nvfp4", False),
        ("qwen3_moe", "fp8", True),
        ("gpt_oss", "mxfp4", True),
        ("llama4_text", "int4", False),
    ],
)
def test_accelerate_offloads_a_packed_model(model_type, format, buffers, tmp_path):
    model, stock = models = pair(model_type, format)
    assert all(isinstance(value, torch.Tensor) for value in model.state_dict().values())
    places = dict.fromkeys(("lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb", "model.layers.0"), "cpu")
    accelerate.dispatch_model(model, places | {"model.layers.1": "disk"}, offload_dir=tmp_path, offload_buffers=buffers)
    assert_same_logits(model, stock)
    assert [stack.data.is_meta for stack in packed_stacks(model)] == [False, False, buffers, buffers]
    model, stock = on_both(models, lambda each: peft.get_peft_model(each, config(target_modules=[])))
    assert_match(results(model), results(stock))


def test_accelerate_offloads_a_packed_layer():
    gate_up, down = (moefuse.quantize(torch.randn(4, rows, 32), "fp8") for rows in (64, 32))
    moe = moefuse.MoE.from_weights(router=torch.randn(4, 32), gate_up=gate_up, down=down, routing=moefuse.Routing(2))
    offloaded, x = accelerate.cpu_offload(copy.deepcopy(moe), "cpu", offload_buffers=True), torch.randn(3, 32)
    assert torch.equal(offloaded(x), moe(x)) and offloaded.down.data.is_meta
