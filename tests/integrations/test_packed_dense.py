"""Packed projections, embeddings and heads: their gradients, their adapters, and decoding from a plan."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from gguf_files import write_gguf
from tiny_models import assert_match, assert_same_logits, quantizable_model, tiny_model, tokens

import moefuse
from moefuse.backends.cpu import extension
from moefuse.integrations.transformers import planning
from moefuse.integrations.transformers.dense import PackedMatrix


@pytest.fixture
def opened(tmp_path):
    def open(model_type="granitemoe", **keywords):
        stock = write_gguf(tmp_path / f"{model_type}.gguf", model_type)
        return moefuse.load(tmp_path / f"{model_type}.gguf", **keywords), stock

    return open


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_projection_passes_gradients_to_its_input(opened, backend):
    found = []
    for model in opened():
        x = torch.randn(2, 3, 64, generator=torch.Generator().manual_seed(0), requires_grad=True)
        with moefuse.options(backend=backend):
            (y := model.model.layers[0].self_attn.k_proj(x)).square().sum().backward()
        found.append({"y": y, "x": x.grad})
    assert_match(*found)


def test_a_packed_weight_can_be_read_and_not_written(opened):
    model, stock = opened()
    weight = model.model.layers[0].self_attn.q_proj.weight
    assert torch.equal(weight * 1, stock.model.layers[0].self_attn.q_proj.weight)
    for write in (weight.zero_, lambda: weight.data.add_(1), lambda: setattr(weight, "data", weight * 1)):
        with pytest.raises(ValueError, match="is packed"):
            write()
    for ids in ([96], [-1]):
        with pytest.raises(IndexError):
            model.model.embed_tokens(torch.tensor(ids))


@pytest.mark.parametrize("model_type", ["granitemoe", "gpt_oss"])
def test_lora_trains_and_merges_as_on_the_stock_model(opened, model_type):
    peft = pytest.importorskip("peft")
    stacks, saved = ["experts.gate_up_proj", "experts.down_proj"], ["lm_head"] if model_type == "gpt_oss" else None
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "o_proj"], target_parameters=stacks, modules_to_save=saved)
    ours, theirs = (peft.get_peft_model(model, copy.deepcopy(config)) for model in opened(model_type))
    found = []
    for model in (ours, theirs):
        trained = dict(sorted((name, p) for name, p in model.named_parameters() if p.requires_grad))
        torch.manual_seed(0)
        for parameter in trained.values():
            parameter.data.normal_(std=0.1)
        model(tokens(), labels=tokens()).loss.backward()
        found.append({name: parameter.grad for name, parameter in trained.items()})
    assert_match(*found)
    assert torch.equal(*(model.generate(tokens(), max_new_tokens=3) for model in (ours, theirs)))
    assert_same_logits(ours.merge_and_unload(), theirs)


@pytest.mark.parametrize("format", ["q8_0", "int4", "nvfp4"])
def test_dense_matrices_are_packed_on_request(format):
    model = quantizable_model("qwen2_moe")
    expected = copy.deepcopy(model)
    moefuse.enable(model, quantize_dense=format)
    packed = [name for name, module in model.named_modules() if isinstance(module, PackedMatrix)]
    assert {"lm_head", "model.embed_tokens", "model.layers.1.self_attn.o_proj"} <= set(packed)
    assert not any(name.endswith("gate") for name in packed)
    for name in packed:
        weight = expected.get_submodule(name).weight
        weight.data = moefuse.quantize(weight, format).dequantize(weight.dtype)
    assert_same_logits(model, expected)


def test_a_matrix_that_cannot_be_quantized_leaves_the_model_as_it_was():
    model = quantizable_model("qwen2_moe")
    model.lm_head.weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="cannot quantize lm_head"):
        moefuse.enable(model, quantize_dense="q8_0")
    assert not any(isinstance(module, PackedMatrix) for module in model.modules())


@pytest.fixture
def planned():
    """The steps that a plan has run."""
    if extension.missing():
        pytest.skip("needs the C++ kernels")
    with mock.patch.object(planning._Plan, "__call__", autospec=True, side_effect=planning._Plan.__call__) as call:
        yield call


def generated(model, batch=1, **keywords):
    mask = torch.ones(batch, 7, dtype=torch.long)
    mask[1:, :2] = 0
    keywords |= {"max_new_tokens": 6, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    return {"logits": torch.stack(model.generate(tokens(batch=batch), attention_mask=mask, **keywords).logits)}


@pytest.mark.parametrize("model_type", planning.LAYERS)
def test_a_plan_decodes_as_the_stock_layers_do(opened, planned, model_type, monkeypatch):
    monkeypatch.setattr(planning, "_ROOM", 2)
    model, stock = opened(model_type)
    for keywords in ({}, {"batch": 2}, {"num_beams": 2}):
        planned.reset_mock()
        assert_match(generated(model, **keywords), generated(stock, **keywords))
        assert planned.call_count == 2 * 5
    assert planned.call_args.args[0].kernel.runs_block or model_type == "qwen2_moe"  # Its shared expert is packed.
    assert_match(*(generated(own, cache_implementation="static") for own in (model, stock)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kernels", extension.instruction_sets())
@torch.no_grad()
def test_a_plan_attends_to_a_long_cache_in_each_dtype(planned, kernels, dtype, monkeypatch, request):
    """Its error against float32 is no larger than that of the stock layers in that dtype."""
    monkeypatch.setenv(extension.VARIABLE, kernels)
    model = tiny_model("qwen3_moe", head_dim=80, attention_bias=True, num_key_value_heads=2)
    for name, parameter in model.named_parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.2 * ("norm" in name or "bias" in name))
    moefuse.enable(model.to(dtype), quantize_dense="int8")
    moefuse.disable(stock := copy.deepcopy(model))
    moefuse.disable(exact := copy.deepcopy(model).float())
    ids, mask = tokens(71, 3), torch.arange(71) >= torch.tensor([[0], [5], [69]])

    def last_logits(own):
        past = own(ids[:, :-1], mask[:, :-1]).past_key_values
        return own(ids[:, -1:], mask, past_key_values=past).logits.float()

    theirs, expected = map(last_logits, (stock, exact))
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    ours = last_logits(model)
    assert planned.call_count == 2
    assert (ours - expected).norm() <= 1.5 * (theirs - expected).norm() + 1e-5 * expected.norm()


def _double_attention(model):
    model.model.layers[0].self_attn.v_proj.register_forward_hook(lambda module, arguments, y: 2 * y)


def _replace_norm(model):
    model.model.layers[0].input_layernorm.weight.data = torch.full((64,), 2.0)


CHANGES = [
    _double_attention,
    _replace_norm,
    lambda model: model.model.layers[1].block_sparse_moe.router.weight.data.neg_(),
    lambda model: setattr(model.model.layers[1].block_sparse_moe.router, "top_k", 1),
    lambda model: setattr(model.model.layers[1], "residual_multiplier", 2.0),
    lambda model: setattr(model.model.layers[1], "post_attention_layernorm", torch.nn.Identity()),
    lambda model: model.model.layers[1].block_sparse_moe.register_forward_hook(lambda module, arguments, y: -y),
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_plan_follows_changes_to_the_model(opened, planned, change):
    model, stock = opened()
    generated(model)
    change(model), change(stock)
    assert_match(generated(model), generated(stock))


def test_a_plan_records_its_routing(opened, planned):
    found = []
    for model in opened():
        moefuse.enable(model), generated(model)
        with moefuse.record_routing(model) as record:
            generated(model)
        found.append(record.ids)
    assert planned.called and torch.equal(*found)


@torch.no_grad()
def test_caches_that_share_their_keys_do_not_disturb_each_other(opened, planned):
    found = []
    for model in opened():
        past, ids = model(tokens(batch=1)).past_key_values, tokens(4, 1).T[:, None]
        model(ids[0], past_key_values=past)
        fork = copy.copy(past)
        fork.layers = list(map(copy.copy, past.layers))
        model(ids[1], past_key_values=past), model(ids[2], past_key_values=fork)
        steps = [model(ids[3], past_key_values=own).logits for own in (past, fork)]
        past.crop(-2)
        found.append({"logits": torch.cat([*steps, model(ids[0], past_key_values=past).logits])})
    assert_match(*found)
