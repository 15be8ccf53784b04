"""Adapters on every backend, against the float64 specification with merged weights."""

import math

import pytest
import torch
from support import (
    CPU,
    FORMATS,
    Target,
    adapted,
    assert_right,
    assert_right_gradients,
    assert_same_bits,
    experts_case,
    for_tokens,
    gradients,
    layer_case,
    module_of,
    poison,
    quantized,
    run,
)
from test_experts import VARIANTS

import moefuse
from moefuse import LoRA

FACTORS = ["gate_up_a", "gate_up_b", "down_a", "down_b"]
CASES = {
    "both": lambda target, tokens: adapted(experts_case(target, tokens), gate_up=16, down=16),
    "odd-float32": lambda target, tokens: adapted(
        experts_case(target, tokens, **VARIANTS["geglu-on-input-bias"]), torch.float32, gate_up=3, down=40
    ),
    "interleaved": lambda target, tokens: adapted(experts_case(target, tokens, interleaved=True), gate_up=8),
    "packed-layer": lambda target, tokens: quantized(
        adapted(layer_case(target, tokens, shared_width=128), gate_up=16, down=8), "int4"
    ),
}


@pytest.mark.parametrize("one_token", [True, False], ids=["one", "many"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sample("odd-float32")
def test_outputs_and_gradients(target, name, one_token):
    case = CASES[name](target, 1 if one_token else target.many)
    poison(target.device)
    assert_right(target, case)
    assert_right_gradients(target, case)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format(format):
    case = quantized(adapted(layer_case(CPU, 9), gate_up=4, down=4), format)
    assert_right(CPU, case)
    assert_right_gradients(CPU, case)


@pytest.mark.parametrize("tokens", [1, 4])
def test_a_slot_without_an_expert_contributes_nothing(target, tokens):
    case = CASES["both"](target, tokens)
    case["ids"][0, 0], case["weights"][0, 0] = -1, math.nan
    poison(target.device)
    assert_right(target, case)
    assert_right_gradients(target, case)


def test_each_factor_alone():
    case = CASES["both"](CPU, 4)
    every = gradients(run, case)
    for name in FACTORS:
        assert_same_bits(gradients(run, case, names=[name])[name], every[name])


def test_a_trained_token_has_the_bits_of_a_decoded_one(target):
    case = CASES["both"](target, target.many)
    with moefuse.options(batch_invariant=True):
        trained = run(case, down_b=case["down_b"].detach().requires_grad_())
        assert_same_bits(run(for_tokens(case, slice(5, 6))), trained[5:6])


def test_no_tokens():
    for name, grad in gradients(run, case := CASES["both"](CPU, 0)).items():
        assert grad.shape == case[name].shape and not grad.any()


def test_a_module_compiles_whole():
    plain = layer_case(CPU, 6)
    case, layer = adapted(plain, down=4), module_of(plain)
    compiled = torch.compile(
        lambda x, a, b: layer(x, down_lora=LoRA(a, b, 1.5)), backend="aot_eager", fullgraph=True, dynamic=True
    )
    names = ["x", "down_a", "down_b"]
    actual = gradients(lambda case: compiled(*(case[name] for name in names)), case, names=names)
    for name, expected in gradients(run, case, names=names).items():
        assert_same_bits(actual[name], expected)


A, B = torch.zeros(4, 2, 128), torch.zeros(4, 128, 2)


@pytest.mark.parametrize(
    ("lora", "error", "message"),
    [
        ((A, B), TypeError, "down_lora is a tuple; expected a LoRA"),
        (LoRA(None, B), TypeError, "down_lora.a is a NoneType; expected a tensor"),
        (LoRA(A[:3], B), ValueError, r"down_lora.a has shape \[3, 2, 128\]; expected \[4, r, 128\]"),
        (LoRA(A, B[..., :1]), ValueError, r"down_lora.b has shape \[4, 128, 1\]; expected \[4, 128, 2\]"),
        (LoRA(A[:, :0], B[..., :0]), ValueError, "rank 0"),
        (LoRA(A, B.int()), TypeError, "down_lora.b has dtype torch.int32"),
        (LoRA(A, B, math.nan), ValueError, "down_lora.scale is nan"),
        (LoRA(A, B, torch.ones(())), TypeError, "down_lora.scale is tensor"),
    ],
)
def test_bad_adapters(lora, error, message):
    with pytest.raises(error, match=message):
        run(experts_case(CPU), down_lora=lora)


def test_rounded_activations_are_refused():
    case = quantized(CASES["both"](CPU, 4), "fp8")
    with moefuse.options(precision="a8"), pytest.raises(ValueError, match="expected 'auto' or 'a16' with an adapter"):
        run(case)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 300])
def test_a_step_is_captured_on_whichever_backend_runs_adapters(tokens):
    case = CASES["both"](Target("auto", "cuda"), tokens)
    grad_y, graph = case["x"].clone(), torch.cuda.CUDAGraph()
    gradients(run, case, grad_y)
    with torch.cuda.graph(graph):
        grads = gradients(run, case, grad_y)
    case["ids"].copy_(3 - case["ids"])
    graph.replay()
    for name, expected in gradients(run, case, grad_y).items():
        assert_same_bits(grads[name], expected)
