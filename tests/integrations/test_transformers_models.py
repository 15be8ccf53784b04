"""An enabled model is still an ordinary one: it compiles, copies, moves, saves, generates and can be disabled."""

import copy
import gc
import os
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from tiny_models import (
    EXPERTS_ONLY,
    NO_SHARED,
    WHOLE,
    assert_match,
    blocks_of,
    fused_calls,
    results,
    tiny_model,
    tokens,
)

import moefuse
import moefuse.integrations.transformers
from moefuse.integrations.transformers import experts

transformers = pytest.importorskip("transformers")


def enabled(model_type, implementation="eager", **changes):
    model = tiny_model(model_type, implementation, **changes)
    moefuse.enable(model)
    return model


def parts_run(model):
    with fused_calls() as calls, torch.no_grad():
        model(tokens().to(model.device))
    return calls


def test_transformers_is_optional():
    script = """if True:
        import sys
        from moefuse import *
        import moefuse
        assert "transformers" not in sys.modules
        sys.modules["transformers"] = None
        moefuse.enable
    """
    environment = {**os.environ, "PYTHONPATH": str(Path(moefuse.__file__).parents[1])}
    ended = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert "ImportError: moefuse.enable needs Transformers" in ended.stderr


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
@pytest.mark.parametrize("model_type", ["qwen2_moe", "gemma4"])
def test_disable_undoes_enable(model_type, implementation):
    model = tiny_model(model_type, implementation)

    def state():
        modules = [(name, type(module), sorted(vars(module))) for name, module in model.named_modules()]
        return modules, model.get_experts_implementation(), model(tokens()).logits.tolist()

    before = state()
    for switch in (moefuse.enable, moefuse.enable, moefuse.disable, moefuse.disable):
        switch(model)
    assert state() == before


def test_choosing_another_implementation_turns_fusion_off():
    model = enabled("qwen2_moe")
    model.set_experts_implementation("batched_mm")
    assert parts_run(model) == []
    moefuse.enable(model)
    assert parts_run(model) == [WHOLE] * 2
    moefuse.disable(model)
    assert model.get_experts_implementation() == {"": "batched_mm"}


def test_disable_under_a_wrapper_class():
    model = enabled("llama4_text")
    for block in blocks_of(model):
        block.__class__ = type("Sharded", (type(block),), {})  # as FSDP does
    assert parts_run(model) == [WHOLE] * 2
    moefuse.disable(model)
    assert parts_run(model) == []


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_enabled_and_independent(duplicate):
    model, expected = enabled("qwen2_moe"), results(tiny_model("qwen2_moe"))
    replica = duplicate(model)
    moefuse.disable(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert parts_run(replica) == [WHOLE] * 2
    assert_match(results(replica), expected)
    moefuse.disable(replica)
    assert parts_run(replica) == []


def test_weights_are_freed_without_the_garbage_collector():
    model = enabled("qwen2_moe")
    weight = weakref.ref(blocks_of(model)[0].experts.down_proj)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_live_weights_are_used():
    stock, model = tiny_model("qwen2_moe"), enabled("qwen2_moe")
    model(tokens())
    doubled = {name: 2 * weight if "mlp" in name else weight for name, weight in stock.state_dict().items()}
    for each in (stock, model):
        each.load_state_dict(copy.deepcopy(doubled), assign=True)
    assert_match(results(model), results(stock))


@pytest.mark.parametrize(("dtype", "calls"), [(torch.bfloat16, 2), (torch.float16, 2), (torch.float64, 0)])
def test_moving_to_another_dtype(dtype, calls):
    """Every expert is chosen, so that no rounding changes the choice."""
    stock, model = (build("qwen2_moe", num_experts_per_tok=8).to(dtype) for build in (tiny_model, enabled))
    assert parts_run(model) == [WHOLE] * calls
    assert_match(results(model), results(stock), allowed=8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("build", [enabled, lambda *args, **changes: tiny_model(*args, "moefuse", **changes)])
def test_autocast(build):
    stock, model = (each("qwen2_moe", num_experts_per_tok=8) for each in (tiny_model, build))
    with torch.autocast("cpu", torch.bfloat16):
        assert_match(results(model), results(stock), allowed=8 * torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize("model_type", ["qwen2_moe", "gpt_oss", "llama4_text"])
def test_saved_files_do_not_change(model_type, tmp_path):
    stock, model = tiny_model(model_type), enabled(model_type)
    assert repr(model) == repr(stock)
    stock.save_pretrained(tmp_path / "stock")
    model.save_pretrained(tmp_path / "enabled")
    files = [{path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("stock", "enabled")]
    assert files[0] == files[1]


def test_from_pretrained_takes_the_name(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moefuse")
    assert parts_run(model) == [EXPERTS_ONLY] * 2


def test_generate():
    stock, model = tiny_model("granitemoe"), enabled("granitemoe")
    with fused_calls() as calls:
        assert torch.equal(*(each.generate(tokens(), max_new_tokens=5, do_sample=False) for each in (stock, model)))
    assert calls == [NO_SHARED] * 10


@pytest.mark.parametrize(
    ("model_type", "parts"),
    [
        ("qwen2_moe", WHOLE),
        ("deepseek_v3", WHOLE),
        ("deepseek_v4", WHOLE),
        ("llama4_text", WHOLE),
        ("gpt_oss", NO_SHARED),
        ("gpt_oss", EXPERTS_ONLY),
    ],
)
def test_blocks_compile_whole_for_any_length(model_type, parts):
    torch.compiler.reset()
    model = tiny_model(model_type, "moefuse") if parts == EXPERTS_ONLY else enabled(model_type)
    block, stock = blocks_of(model)[0], blocks_of(tiny_model(model_type))[0]
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")

    def block_results(function, x):
        y = output[0] if isinstance(output := function(x), tuple) else output
        return dict(enumerate((y, *torch.autograd.grad(y.square().sum(), [x, *function.parameters()]))))

    for length, stance in ((5, "default"), (9, "fail_on_recompile")):
        x = torch.randn(2, length, model.config.hidden_size, requires_grad=True)
        with fused_calls() as calls, torch.compiler.set_stance(stance):
            assert_match(block_results(compiled, x), block_results(stock, x))
        assert calls == [parts]


@torch.no_grad()
def test_a_compiled_model_records_logits_and_follows_disable():
    torch.compiler.reset()
    model = enabled("qwen2_moe", "batched_mm")
    expected = model(tokens(), use_cache=False, output_router_logits=True)  # installs Transformers' hooks
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for calls_expected in ([WHOLE] * 2, []):
        with fused_calls() as calls:
            output = compiled(tokens(), use_cache=False, output_router_logits=True)
        assert calls == calls_expected
        torch.testing.assert_close((output.logits, output.router_logits), (expected.logits, expected.router_logits))
        moefuse.disable(model)


def test_the_report_groups_layers_and_gives_reasons():
    model = tiny_model("qwen2_moe", num_hidden_layers=5)
    blocks_of(model)[2].shared_expert.register_forward_hook(lambda *_: None)
    with moefuse.options(backend="reference"):
        assert str(moefuse.enable(model)).splitlines() == [
            "moefuse runs 5 of 5 MoE layers",
            "model.layers.{0-1,3-4}.mlp",
            "  fused: router, experts, shared expert",
            "  backend: reference",
            "model.layers.2.mlp",
            "  fused: router, experts",
            "  unfused shared expert: Qwen2MoeMLP has a hook",
            "  backend: reference",
        ]
    assert "\n  backend: cpu\n    not hopper: " in str(moefuse.enable(model))


def test_models_that_moefuse_cannot_run():
    assert str(moefuse.enable(torch.nn.Linear(2, 2))) == "moefuse found no MoE layer"
    config = transformers.SwitchTransformersConfig(
        d_model=8, d_ff=8, num_layers=2, num_sparse_encoder_layers=1, vocab_size=8
    )
    report = str(moefuse.enable(transformers.SwitchTransformersEncoderModel(config)))
    assert "runs 0 of 1" in report and "take no experts_implementation" in report
    with pytest.raises(TypeError, match="model is a str; expected a Transformers model"):
        moefuse.enable("ibm-granite/granite-3.1-1b-a400m-instruct")


@pytest.mark.parametrize(("model_type", "setting"), [("mixtral", "hidden_act"), ("nemotron_h", "mlp_hidden_act")])
def test_an_unknown_activation_runs_between_the_gemms(model_type, setting):
    stock, model, named = (tiny_model(model_type, name, **{setting: "mish"}) for name in ("eager", "eager", "moefuse"))
    assert "gated MishActivation, so the model's own runs between two grouped GEMMs" in str(moefuse.enable(model))
    assert_match(results(model), results(stock))
    assert_match(results(named), results(stock))


def test_a_step_that_a_later_release_adds_to_experts_is_never_skipped(monkeypatch):
    def later_decorator(experts_class=None, *, has_bias=False, has_gate=True, has_extra_step=False): ...

    monkeypatch.setattr(experts, "_UNKNOWN_FLAGS", experts._unknown_flags(later_decorator))
    model = tiny_model("mixtral")
    blocks_of(model)[1].experts.has_extra_step = True
    first, second = moefuse.enable(model).layers
    assert first.fused and not second.fused and "sets has_extra_step" in second.reasons[-1]
    with fused_calls() as calls:
        model(tokens())
    assert calls == [first.fused]
    named = tiny_model("mixtral", "moefuse")
    blocks_of(named)[1].experts.has_extra_step = True
    with pytest.raises(ValueError, match="cannot run MixtralExperts: MixtralExperts sets has_extra_step"):
        named(tokens())


def test_quantized_experts_keep_their_implementation():
    model = tiny_model("qwen3_moe")
    blocks_of(model)[1].experts.to(torch.float8_e4m3fn)
    report = moefuse.enable(model)
    assert [layer.fused for layer in report.layers] == [(), ()]
    assert "float8_e4m3fn" in str(report)
    assert model.get_experts_implementation() == {"": "eager"}
