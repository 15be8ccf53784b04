"""An offloaded Transformers model gives the whole model's logits and gradients."""

import copy

import pytest
import torch
from support import assert_close
from tiny_models import quantizable_model, tiny_model, tokens

import moefuse

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def part_of_experts(model, part):
    stacks = [tensor for name, tensor in model.state_dict().items() if ".experts." in name]
    return int(part * sum(tensor.nbytes for tensor in stacks))


@devices
@pytest.mark.parametrize("model_type", ["qwen2_moe", "gpt_oss", "llama4_text"])
def test_logits_and_gradients(device, model_type):
    model = tiny_model(model_type)
    stock, cache = copy.deepcopy(model).to(device), moefuse.offload(model, device, budget=part_of_experts(model, 0.5))
    for ids in (tokens(1, 1).to(device), tokens(12).to(device)):
        outputs = [own(ids).logits for own in (model, stock)]
        assert_close(*outputs, 1e-4)
    for logits in outputs:
        logits.square().sum().backward()
    for (name, ours), theirs in zip(model.named_parameters(), stock.parameters(), strict=True):
        assert ours.is_cpu if ".experts." in name else ours.device.type == device
        if ".experts." in name or "embed" in name:
            assert_close(ours.grad, theirs.grad, 1e-3, name)
    assert cache.misses > 0 and set(cache.slots) == {4}
    assert str(moefuse.enable(model)) == str(moefuse.enable(stock))


@devices
def test_load_with_a_budget_generates_and_trains_an_adapter(device, tmp_path):
    peft = pytest.importorskip("peft")
    quantizable_model("qwen3_moe").save_pretrained(tmp_path)
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=4, target_modules=[], target_parameters=stacks, init_lora_weights=False)
    whole = moefuse.load(tmp_path, quantize="int4", device=device, adapter=config)
    model = moefuse.load(
        tmp_path,
        quantize="int4",
        device=device,
        adapter=config,
        budget=(budget := part_of_experts(moefuse.load(tmp_path, quantize="int4"), 0.5)),
    )
    model.load_state_dict(whole.state_dict())
    ids = tokens(12).to(device)
    generated = [own.generate(input_ids=ids[:1], max_new_tokens=4, do_sample=False) for own in (model, whole)]
    assert torch.equal(*generated) and 0 < model.moefuse_cache.nbytes <= budget and model.moefuse_cache.hits > 0
    for own in (model, whole):
        own(input_ids=ids, labels=ids).loss.backward()
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        if ours.requires_grad:
            assert_close(ours.grad, theirs.grad, 1e-3)


def test_a_budget_that_is_too_small_leaves_the_model_as_it_was():
    model = tiny_model("qwen3_moe")
    classes = [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match="expected at least"):
        moefuse.offload(model, "cpu", budget=10)
    assert classes == [type(module) for module in model.modules()] and model.config._experts_implementation == "eager"


@pytest.mark.gpu
def test_decoding_keeps_its_graph_when_the_cpu_would_help(caplog):
    model = tiny_model("qwen3_moe")
    whole, ids = copy.deepcopy(model).cuda(), tokens(4, 1).cuda()
    moefuse.offload(model, "cuda", budget=part_of_experts(model, 0.5), misses="cpu")
    generated = model.generate(ids, max_new_tokens=8, do_sample=False, cache_implementation="static")
    assert torch.equal(generated, whole.generate(ids, max_new_tokens=8, do_sample=False))
    assert "decodes eagerly" not in caplog.text
