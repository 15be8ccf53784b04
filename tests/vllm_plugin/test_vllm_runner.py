"""The router, the experts and the shared expert as one call, in vLLM's own MoE blocks."""

import pytest
import torch
import torch.nn.functional as F
from support import allowance, assert_close, assert_same_bits, exact, normal
from vllm_models import EXPERTS, HIDDEN, Served, deepseek, gpt_oss, mixtral, qwen3, qwen3_shared
from vllm_worker import on_cpu

# isort: split
from torch._dynamo.backends.common import aot_autograd
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import activation as activations
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe.router import grouped_topk_router
from vllm.model_executor.layers.linear import ReplicatedLinear

import moefuse
from moefuse import Routing
from moefuse.backends.cuda import sm90, variant
from moefuse.backends.cuda.matrices import Gemms
from moefuse.functional import layer_problem
from moefuse.integrations.vllm import experts, runner, structure, warmup
from moefuse.settings import current_options

pytestmark = [pytest.mark.slow, on_cpu, pytest.mark.usefixtures("in_a_worker")]
FAMILIES = [qwen3, qwen3_shared, deepseek, gpt_oss, mixtral]
ROUNDING = allowance(torch.bfloat16)


@pytest.fixture
def calls(monkeypatch):
    """Record the arguments and options of each call of moefuse. vLLM's grouped top-k runs without Inductor."""
    made = []

    def watch(module, name):
        def watched(x, **keywords):
            made.append({"name": name, "x": x, "options": current_options(), **keywords})
            return getattr(moefuse, name)(x, **keywords)

        monkeypatch.setattr(module, name, watched)

    watch(runner, "fused_moe"), watch(experts, "fused_experts")
    monkeypatch.setattr(grouped_topk_router, "grouped_topk", grouped_topk_router.grouped_topk.__wrapped__)
    monkeypatch.setattr(activations.SiluAndMul, "forward", lambda _, x: activations.SiluAndMul.forward_native(x))
    return made


@pytest.mark.parametrize("family", FAMILIES)
def test_a_short_batch_is_one_call_and_a_long_one_keeps_vllms_router(family, calls):
    served = Served(family)
    served.assert_right(512)
    x, expected = served.tokens(513)
    assert_close(served(x), expected, 2 * ROUNDING)  # vLLM rounds the logits, the shared expert and their sum too.
    assert [call["name"] for call in calls] == ["fused_moe", "fused_experts"]
    assert ("shared_down" in calls[0]) == ("shared_down" in served.case)


def test_a_shared_expert_that_is_not_recognized_still_runs_once(calls, log, monkeypatch):
    monkeypatch.setattr(structure, "SHARED_EXPERTS", ())
    served = Served(qwen3_shared)
    for count in (1, 16):
        x, expected = served.tokens(count)
        assert_close(served(x), expected, 2 * ROUNDING)
    assert [(call["name"], "shared_down" in call) for call in calls] == [("fused_moe", False)] * 2
    assert log()[-1] == "moefuse leaves the shared expert to vLLM: it does not know Qwen3MoeMLP"


def test_padding_tokens_load_no_further_experts_whatever_they_hold(calls):
    served = Served()
    (x, expected), is_padding = served.tokens(8), torch.arange(32) >= 3
    x[3:] = torch.nan
    assert_close(served(x, is_padding=is_padding)[:3], expected[:3], ROUNDING)
    assert_same_bits(calls[0]["x"][3:], x[:1].expand(5, -1))


def test_padding_ids_from_vllms_router_add_nothing():
    served = Served()
    (x, expected), is_padding = served.tokens(520), torch.arange(520) >= 500
    x[500:] = torch.nan
    y = served(x, is_padding=is_padding)
    assert_close(y[:500], expected[:500], ROUNDING)
    assert not y[500:].any()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_compiled_block_is_one_operator_for_every_batch_size(family, calls):
    served, graphs = Served(family), []
    if not served.runner.adds_shared:  # This is vLLM's choice on a GPU.
        served.runner._forward_entry = torch.ops.vllm.moe_forward

    def record(graph, _):
        graphs.append(graph.code)
        return graph

    block = torch.compile(served.block, fullgraph=True, dynamic=True, backend=aot_autograd(fw_compiler=record))
    for count in (520, 16):
        x, expected = served.tokens(count)
        assert_close(served(x, block), expected, 2 * ROUNDING)
    torch._dynamo.reset()
    (code,) = graphs
    assert code.count("vllm.moe_forward") == 1 and "mm" not in code and "aten.add" not in code


def test_vllm_sees_the_routing_once_it_records_it():
    served, seen = Served(gpt_oss), []
    served.assert_right(4)
    served.runner.router.set_capture_fn(seen.append)
    x, _ = served.tokens(4)
    served(x)
    assert seen[0].sort().values.tolist() == exact(served.case, x=x, return_routing=True)[1].ids.sort().values.tolist()


def test_vllms_batch_invariance_turns_on_ours_and_keeps_one_router(calls, log, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    served = Served(qwen3, "fp8-block")
    x, _ = served.tokens(70)
    assert_same_bits(served(x[:1]), served(x)[:1])
    assert [(call["name"], call["options"].batch_invariant) for call in calls] == [("fused_experts", True)] * 2
    assert "leaves the router to vLLM: under VLLM_BATCH_INVARIANT" in log()[-1]


def test_the_routers_can_be_left_to_vllm(calls, monkeypatch):
    monkeypatch.setenv("MOEFUSE_VLLM", "experts")
    Served(gpt_oss).assert_right(4)
    assert [call["name"] for call in calls] == ["fused_experts"]


def bare_layer(monkeypatch, **keywords):
    """Return a function of x, and the layer with random weights that vLLM's factory makes."""
    with set_current_vllm_config(config := VllmConfig()), monkeypatch.context() as patch:
        patch.setattr(moe_config.current_platform, "is_xpu", lambda: "no_mul" in keywords.get("activation", ""))
        patch.setenv("MOEFUSE_VLLM", "always")  # The layer is in float32.
        gate = ReplicatedLinear(HIDDEN, EXPERTS, bias=False)
        layer = FusedMoEFactory(EXPERTS, keywords.pop("top_k", 2), HIDDEN, 64, gate=gate, prefix="experts", **keywords)
        for seed, parameter in enumerate(layer.parameters()):
            parameter.data.copy_(normal(*parameter.shape, seed=seed) * parameter.shape[-1] ** -0.5)
        layer.routed_experts.quant_method.process_weights_after_loading(layer.routed_experts)

    @torch.inference_mode()
    def forward(x):
        with set_forward_context(None, config):
            return layer(x, x)

    return forward, layer


@pytest.mark.parametrize(
    ("name", "constants", "theirs"),
    [
        ("silu", {"swiglu_limit": 0.0}, lambda: activations.SiluAndMul.forward_native),
        (
            "silu",
            {"swiglu_limit": 2.0},
            lambda: activations.SiluAndMulWithClamp(2.0, compile_native=False).forward_native,
        ),
        ("gelu", {}, lambda: activations.GeluAndMul().forward_native),
        ("gelu_tanh", {}, lambda: activations.GeluAndMul("tanh").forward_native),
        ("swigluoai", {}, lambda: activations.SwigluOAIAndMul().forward_native),
        (
            "swigluoai_uninterleave",
            {"swiglu_limit": 2.0, "swiglu_alpha": 1.5, "swiglu_beta": 0.5},
            lambda: activations.SiluAndMulWithClamp(2.0, 1.5, 0.5, compile_native=False).forward_native,
        ),
        ("silu_no_mul", {}, lambda: F.silu),
        ("gelu_no_mul", {}, lambda: F.gelu),
        ("relu2_no_mul", {}, lambda: activations.ReLUSquaredActivation().forward_native),
    ],
)
def test_activations_mean_what_they_do_in_vllm(name, constants, theirs, monkeypatch):
    names = ("up_proj", "down_proj", None) if "no_mul" in name else ("gate_proj", "down_proj", "up_proj")
    forward, layer = bare_layer(monkeypatch, top_k=1, activation=name, ckpt_names=names, **constants)
    x = 4 * normal(4, HIDDEN)  # This passes every limit.
    ids = (x @ layer.gate.weight.T).argmax(1)
    gate_up, down = (w[ids].double() for w in (layer.routed_experts.w13_weight, layer.routed_experts.w2_weight))
    activated = theirs()(torch.einsum("tnh,th->tn", gate_up, x.double()))
    assert_close(forward(x), torch.einsum("thi,ti->th", down, activated), allowance(torch.float32))


GROUPS = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
SCALES_OUTPUT = (
    {"routed_scale_mode": moe_config.RoutedScaleMode.OUTPUT}
    if hasattr(moe_config, "RoutedScaleMode")  # This is from 0.35 on.
    else {"apply_routed_scale_to_output": True}
)
BIAS = {"e_score_correction_bias": normal(EXPERTS) / 8}


@pytest.mark.parametrize(
    "keywords",
    [
        {"renormalize": False},
        {"top_k": 1, "renormalize": False, "apply_router_weight_on_input": True},
        GROUPS,
        {**GROUPS, **BIAS, "scoring_func": "sigmoid"},
        {**GROUPS, **BIAS, "scoring_func": "sigmoid", **SCALES_OUTPUT},
    ],
)
def test_the_fused_router_agrees_with_vllms(keywords, calls, monkeypatch):
    (forward, _), x = bare_layer(monkeypatch, **keywords), normal(513, HIDDEN)
    assert_close(forward(x[:64]), forward(x)[:64], allowance(torch.float32))
    assert [call["name"] for call in calls] == ["fused_moe", "fused_experts"]


@pytest.mark.parametrize(("theirs", "ours"), [("sigmoid", "sigmoid"), ("sqrtsoftplus", "sqrt_softplus")])
def test_a_biased_router_without_groups_is_read(theirs, ours, calls, monkeypatch):
    """vLLM has only a GPU kernel for it."""
    forward, _ = bare_layer(monkeypatch, **BIAS, scoring_func=theirs, routed_scaling_factor=1.5)
    forward(normal(4, HIDDEN))
    assert calls[0]["routing"] == Routing(2, scoring=ours, renormalize=True, scale=1.5)
    assert_same_bits(calls[0]["selection_bias"], BIAS["e_score_correction_bias"])


def test_a_models_own_routing_function_is_kept(log, monkeypatch):
    def first_two(hidden_states, **_):
        return torch.ones(len(hidden_states), 2), torch.tensor([[0, 1]], dtype=torch.int32).repeat(
            len(hidden_states), 1
        )

    (forward, layer), x = bare_layer(monkeypatch, custom_routing_function=first_two), normal(4, HIDDEN)
    case = {"gate_up": layer.routed_experts.w13_weight.data, "down": layer.routed_experts.w2_weight.data}
    weights, ids = first_two(x)
    assert_close(forward(x), exact(case, x=x, weights=weights, ids=ids), allowance(torch.float32))
    assert log()[-1].endswith("leaves the router to vLLM: it does not know this CustomRoutingRouter")


@pytest.mark.parametrize("scheme", ["bf16", "fp8-block", "modelopt-nvfp4"])
def test_the_variants_compiled_at_the_start_are_those_of_every_batch_size(scheme):
    served = Served(qwen3, scheme)
    x, _ = served.tokens(1)
    served(x)
    calls = (
        (layer_problem(x, **served.runner._keywords()), range(1, 513)),
        (served.runner._experts_problem(x), range(513, 2500)),
    )
    problems = [p.replace(x=x.expand(tokens, -1)) for p, sizes in calls for tokens in sizes]
    met = {variant.variant_of(sm90.backend, p, Gemms.forward(p), sm90.backend.schedules(p)[0], 132) for p in problems}
    assert warmup.headers_of(calls, 132) == {own.header() for own in met}
