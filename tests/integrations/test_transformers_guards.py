"""Fusing never skips what a user has attached to a model, whether that came before `enable` or after."""

import functools

import pytest
import torch
from tiny_models import (
    EXPERTS,
    EXPERTS_ONLY,
    HIDDEN,
    NO_SHARED,
    WHOLE,
    assert_match,
    blocks_of,
    fused_calls,
    results,
    tiny_model,
    tokens,
)
from torch import nn
from torch.nn.utils import parametrize
from transformers.utils.output_capturing import install_output_capuring_hook

import moefuse
from moefuse.integrations.transformers import fusion

STOCK = ()


def halved(output):
    if isinstance(output, tuple):
        return tuple(halved(item) for item in output)
    return output / 2 if output.is_floating_point() else output


def hook(module):
    module.register_forward_hook(lambda _, args, output: halved(output))


def pre_hook(module):
    module.register_forward_pre_hook(lambda _, args: halved(args))


def backward_hook(module):
    module.register_full_backward_hook(lambda _, grads, __: halved(grads))


def replace_forward(module):
    forward = module.forward
    module.forward = lambda *args: halved(forward(*args))


def subclass(module):
    """Under the same name, as remote code would have it."""
    cls = type(module)
    module.__class__ = type(cls.__name__, (cls,), {"forward": lambda self, *args: halved(cls.forward(self, *args))})


def parametrized(module):
    parametrize.register_parametrization(module, next(module.named_parameters())[0], nn.Tanh())


def own_gate(experts):
    experts._apply_gate = lambda gate_up: experts.act_fn(gate_up.chunk(2, -1)[0]) * gate_up.chunk(2, -1)[1]


def own_routing(block):
    if not hasattr(block, "route_tokens_to_experts"):
        pytest.skip("this release's Jamba routes in its router")
    route = block.route_tokens_to_experts
    block.route_tokens_to_experts = lambda *args: halved(route(*args))


def plain_tensors(module):
    """As FSDP's flat parameters leave them during a call."""
    for name, parameter in list(module.named_parameters()):
        delattr(module, name)
        setattr(module, name, parameter.detach())


def lower_top_k(router):
    router.top_k = 1


CHANGES = [
    *[
        ("qwen2_moe", "gate", change, EXPERTS_ONLY)
        for change in (hook, pre_hook, replace_forward, subclass, parametrized)
    ],
    *[("qwen2_moe", "experts", change, EXPERTS_ONLY) for change in (hook, replace_forward, subclass, parametrized)],
    *[
        ("qwen2_moe", "shared_expert.up_proj", change, NO_SHARED)
        for change in (hook, backward_hook, subclass, parametrized)
    ],
    *[("qwen2_moe", path, hook, NO_SHARED) for path in ("shared_expert", "shared_expert.act_fn", "shared_expert_gate")],
    ("qwen2_moe", "gate", lower_top_k, WHOLE),
    ("qwen2_moe", "", hook, WHOLE),
    ("gpt_oss", "router", plain_tensors, NO_SHARED),
    ("jamba", "", own_routing, EXPERTS_ONLY),
    ("afmoe", "router.gate", hook, EXPERTS_ONLY),
    ("ernie4_5_moe", "gate.moe_statics", pre_hook, EXPERTS_ONLY),
    ("llama4_text", "router", hook, EXPERTS_ONLY),
    ("llama4_text", "shared_expert", hook, NO_SHARED),
    ("llama4_text", "experts", hook, STOCK),
]
before_or_after = pytest.mark.parametrize("enable_first", [False, True], ids=["before enable", "after enable"])


def changed_pair(model_type, change, enable_first):
    """A stock model and an enabled one, with the same change."""
    stock, model = change(tiny_model(model_type)), tiny_model(model_type)
    if enable_first:
        moefuse.enable(model)
        return stock, change(model)
    moefuse.enable(model := change(model))
    return stock, model


def assert_runs_as_reported(model, expected, parts, **keywords):
    with fused_calls() as calls:
        assert_match(results(model, **keywords), expected)
    assert calls == ([parts] * 2 if parts else [])
    assert [layer.fused for layer in moefuse.enable(model).layers] == [parts] * 2


@before_or_after
@pytest.mark.parametrize(("model_type", "path", "change", "parts"), CHANGES)
def test_changed_modules_still_count(model_type, path, change, parts, enable_first):
    def change_all(model):
        for block in blocks_of(model):
            change(block.get_submodule(path))
        return model

    stock, model = changed_pair(model_type, change_all, enable_first)
    assert_runs_as_reported(model, results(stock), parts)
    most = moefuse.enable(tiny_model(model_type)).layers[0].fused
    assert bool(moefuse.enable(model).layers[0].reasons) == (parts != most)


@before_or_after
@pytest.mark.parametrize(
    ("model_type", "path", "change", "reason"),
    [
        ("qwen2_moe", "experts.act_fn", hook, "activation: SiLUActivation has a hook"),
        ("qwen2_moe", "experts", own_gate, "activation: Qwen2MoeExperts has an _apply_gate that moefuse does not know"),
        ("nemotron_h", "fc1_latent_proj", hook, None),
        ("inkling_text", "shared_experts", hook, "shared expert: InklingSharedExperts has a hook"),
    ],
)
def test_changed_modules_inside_a_fused_block_are_called(model_type, path, change, reason, enable_first):
    def change_all(model):
        for block in blocks_of(model):
            change(block.get_submodule(path))
        return model

    stock, model = changed_pair(model_type, change_all, enable_first)
    with moefuse.options(batch_invariant=True):
        assert_match(results(model), results(stock))
    layer = moefuse.enable(model).layers[0]
    assert "router" in layer.fused and (layer.reasons[-1].startswith(reason) if reason else not layer.reasons)


def test_a_subclassed_block_is_not_recognized():
    model = tiny_model("qwen2_moe")
    for block in blocks_of(model):
        subclass(block)
    expected = results(model)
    assert "has not matched the maths of Qwen2MoeSparseMoeBlock" in str(moefuse.enable(model))
    assert_runs_as_reported(model, expected, EXPERTS_ONLY)


@before_or_after
@pytest.mark.parametrize("path", ["", "gate"])
def test_a_patched_class_is_not_fused(path, enable_first, monkeypatch):
    stock, model = tiny_model("olmoe"), tiny_model("olmoe")
    cls = type(blocks_of(model)[0].get_submodule(path))
    forward = cls.forward
    if enable_first:
        moefuse.enable(model)
    monkeypatch.setattr(cls, "forward", functools.wraps(forward)(lambda *args: halved(forward(*args))))
    moefuse.enable(model)
    assert_runs_as_reported(model, results(stock), EXPERTS_ONLY)
    monkeypatch.undo()
    assert moefuse.enable(model).layers[0].fused == NO_SHARED


def test_a_class_that_was_patched_at_the_first_enable_is_fused_once_restored(monkeypatch):
    monkeypatch.setattr(fusion, "_fused_class", functools.cache(fusion._fused_class.__wrapped__))
    model = tiny_model("olmoe")
    expected, cls = results(model), type(blocks_of(model)[0].gate)
    with monkeypatch.context() as patch:
        patch.setattr(cls, "forward", lambda *args: None)
        assert moefuse.enable(model).layers[0].fused == EXPERTS_ONLY
    with fused_calls() as calls:
        assert_match(results(model), expected)
    assert set(calls) == {NO_SHARED}


def test_global_hooks_see_the_router():
    model, seen = tiny_model("qwen3_moe"), []
    moefuse.enable(model)
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(tokens())
    assert blocks_of(model)[0].gate in seen


def test_a_llama4_hook_may_choose_more_than_top_k():
    def choose_all(model):
        for block in blocks_of(model):
            block.router.register_forward_hook(lambda _, args, output: (output[1].tanh(), output[1]))
        return model

    stock, model = changed_pair("llama4_text", choose_all, enable_first=True)
    assert_runs_as_reported(model, results(stock), EXPERTS_ONLY)


@pytest.mark.parametrize("model_type", ["mixtral", "minimax_m2"])
def test_jitter_applies_in_training_only(model_type):
    stock, model = (tiny_model(model_type, router_jitter_noise=0.3) for _ in range(2))
    moefuse.enable(model)
    assert_runs_as_reported(model.train(), results(stock.train()), EXPERTS_ONLY)
    assert_runs_as_reported(model.eval(), results(stock.eval()), NO_SHARED)


@pytest.mark.parametrize(
    ("model_type", "parts"),
    [
        ("mixtral", NO_SHARED),
        ("qwen2_moe", WHOLE),
        ("gpt_oss", NO_SHARED),
        ("jamba", NO_SHARED),
        ("ernie4_5_moe", WHOLE),
    ],
)
def test_router_logits_and_auxiliary_loss_stay_fused(model_type, parts):
    stock, model = (tiny_model(model_type, router_aux_loss_coef=1.0).train() for _ in range(2))
    expected = results(stock, output_router_logits=True)
    assert expected["loss"] > results(stock)["loss"] + 0.5
    moefuse.enable(model)
    assert_runs_as_reported(model, expected, parts, output_router_logits=True)
    assert_runs_as_reported(model, results(stock), parts)  # Transformers' hooks are still there


def test_a_recorder_of_something_else_gets_the_real_router():
    model = tiny_model("qwen3_moe")
    install_output_capuring_hook(blocks_of(model)[0].gate, "chosen_experts", index=2)
    assert [layer.fused for layer in moefuse.enable(model).layers] == [EXPERTS_ONLY, NO_SHARED]


def test_auxiliary_loss_under_gradient_checkpointing():
    stock, model = (tiny_model("qwen2_moe", router_aux_loss_coef=1.0).train() for _ in range(2))
    moefuse.enable(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with fused_calls() as calls:
        assert_match(results(model, output_router_logits=True), results(stock, output_router_logits=True))
    assert calls == [WHOLE] * 4


@before_or_after
@pytest.mark.parametrize(
    ("targets", "parts"),
    [
        ({"target_modules": ["q_proj"]}, WHOLE),
        ({"target_modules": [f"model.layers.{layer}.mlp.shared_expert.down_proj" for layer in (0, 1)]}, NO_SHARED),
        ({"target_modules": ["shared_expert_gate"]}, NO_SHARED),
        ({"target_modules": ["q_proj"], "modules_to_save": ["mlp.gate"]}, EXPERTS_ONLY),
        ({"target_modules": [], "target_parameters": ["mlp.gate.weight"]}, EXPERTS_ONLY),
        ({"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}, WHOLE),
    ],
    ids=["attention", "shared expert", "shared gate", "router copy", "router", "experts"],
)
def test_lora(targets, parts, enable_first):
    peft = pytest.importorskip("peft")

    def adapt(model):
        torch.manual_seed(2)
        return peft.get_peft_model(model, peft.LoraConfig(r=4, init_lora_weights=False, **targets))

    stock, model = changed_pair("qwen2_moe", adapt, enable_first)
    assert_runs_as_reported(model, results(stock), parts)
    stock, model = (each.merge_and_unload().requires_grad_() for each in (stock, model))
    assert_runs_as_reported(model, results(stock), WHOLE)


@before_or_after
@pytest.mark.parametrize(("model_type", "offloaded"), [("qwen2_moe", [EXPERTS_ONLY]), ("llama4_text", [])])
@torch.no_grad()
def test_offloading(model_type, offloaded, enable_first, tmp_path):
    """Layer 0 stays in memory behind a hook that only moves inputs. Layer 1 is read from disk at each call."""
    accelerate = pytest.importorskip("accelerate")
    kept = ["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head", "model.layers.0"]
    device_map = {**dict.fromkeys(kept, "cpu"), "model.layers.1": "disk"}
    stock, model = changed_pair(
        model_type, lambda m: accelerate.dispatch_model(m, device_map, offload_dir=tmp_path / str(id(m))), enable_first
    )
    expected = stock(tokens()).logits
    with fused_calls() as calls:
        torch.testing.assert_close(model(tokens()).logits, expected)
    assert calls == [WHOLE, *offloaded]
    assert "is offloaded" in moefuse.enable(model).layers[1].reasons[0]
    moefuse.disable(model)
    with fused_calls() as calls:
        assert torch.equal(model(tokens()).logits, expected)
    assert not calls


def test_remote_slots_of_expert_parallelism_add_nothing():
    """Each rank holds half of the experts, and gives the others' slots the id of its count."""
    experts = blocks_of(tiny_model("qwen3_moe"))[0].experts
    x, (weights, ids), local = torch.randn(9, HIDDEN), torch.rand(9, EXPERTS).topk(3), EXPERTS // 2
    total = torch.zeros_like(x)
    for first in (0, local):
        shard = blocks_of(tiny_model("qwen3_moe", "moefuse", num_experts=local))[0].experts
        shard.load_state_dict({name: weight[first : first + local] for name, weight in experts.state_dict().items()})
        remote = (ids < first) | (ids >= first + local)
        total += shard(x, (ids - first).masked_fill(remote, local), weights.masked_fill(remote, 0))
    torch.testing.assert_close(total, experts(x, ids, weights))
