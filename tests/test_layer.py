"""The whole layer, from router to sum, on every backend."""

import math

import pytest
import torch
from support import (
    CPU,
    GPT_OSS,
    allowance,
    assert_close,
    assert_right,
    assert_same_bits,
    exact,
    layer_case,
    module_of,
    normal,
    poison,
    run,
)

from moefuse import LoRA, Routing

GROUPED = Routing(4, scoring="sigmoid", renormalize=True, groups=4, top_groups=2, scale=2.5)
MODELS = {
    "deepseek": {"routing": GROUPED, "experts": 16, "width": 64, "selection_bias": True, "shared_width": 64},
    "qwen": {"routing": Routing(3), "experts": 6, "hidden": 136, "width": 72, "shared_width": 200, "shared_gate": True},
    "gpt-oss": {"activation": GPT_OSS, "interleaved": True, "bias": True, "transposed": True, "router_bias": True},
    "llama4": {
        "routing": Routing(1, scoring="sigmoid"),
        "weight_on_input": True,
        "transposed": True,
        "shared_width": 128,
    },
    "nemotron": {
        "routing": Routing(2, scoring="sqrt_softplus"),
        "activation": "relu2",
        "shared_width": 40,
        "dtype": torch.float16,
    },
    "float32-router": {
        "router_dtype": torch.float32,
        "hidden": 47,
        "width": 33,
        "shared_width": 5,
        "shared_gate": True,
    },
}


@pytest.mark.parametrize("tokens", [1, 40])
def test_many_experts_per_token_beside_a_shared_expert(target, tokens):
    assert_right(target, layer_case(target, tokens, experts=32, routing=Routing(22), shared_width=128))


@pytest.mark.parametrize("many", [False, True], ids=["few", "many"])
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.sample("qwen-few", "gpt-oss-few", "llama4-many", "float32-router-many")
@pytest.mark.declines("no multiple of 8")
def test_model(target, model, many):
    case = layer_case(target, target.many if many else 3, **MODELS[model])
    poison(target.device)
    y, (logits, weights, ids, counts) = run(case, return_routing=True)
    expected = exact(case, return_routing=True)[1]
    assert (logits.dtype, weights.dtype, ids.dtype) == (torch.float32, torch.float32, torch.int32)
    assert_close(logits, expected.logits, allowance(torch.float32), "logits")
    assert ids.tolist() == expected.ids.tolist()
    assert_close(weights, expected.weights, allowance(torch.float32), "weights")
    assert counts.tolist() == expected.ids.flatten().bincount(minlength=len(case["router"])).tolist()
    assert_right(target, case, y)
    assert_same_bits(run(case), y)


@pytest.mark.parametrize("tokens", [1, 3, 16, 17, 100, 300, 1025], ids="{}-tokens".format)
@pytest.mark.sample("-1-tokens")
def test_token_count(target, tokens):
    if target.interpreted and tokens > 100:
        pytest.skip("too slow under Triton's interpreter")
    assert_right(target, layer_case(target, tokens, shared_width=128))


@pytest.mark.parametrize("shared", [0, 1, 2])
@pytest.mark.parametrize("top_k", [1, 2])
@torch.no_grad()
def test_a_module_is_right_call_after_call(target, top_k, shared):
    case = layer_case(target, routing=Routing(top_k, renormalize=top_k > 1), shared_width=128 * shared)
    module, x = module_of(case), case["x"]
    inputs = [x, x, normal(4, 128, seed=50).to(x), normal(1, 128, seed=51).to(x), x]
    if shared == top_k - 1:
        inputs.insert(3, normal(target.many, 128, seed=52).to(x))
    outputs = [module(x) for x in inputs]
    for x, y in zip(inputs, outputs, strict=True):
        assert_right(target, {**case, "x": x}, y)
    assert_same_bits(outputs[1], outputs[0])
    assert_same_bits(outputs[-1], outputs[0])


@pytest.mark.parametrize("shape", [(128,), (2, 2, 128), (1, 2, 1, 128), (0, 128), (2, 0, 128)], ids=str)
def test_leading_dimensions(target, shape):
    case = layer_case(target, math.prod(shape[:-1]), shared_width=128)
    y, (logits, weights, ids, counts) = run(case, x=case["x"].view(shape), return_routing=True)
    tokens = len(case["x"])
    assert (y.shape, logits.shape, weights.shape, ids.shape) == (shape, (tokens, 4), (tokens, 2), (tokens, 2))
    assert counts.sum() == 2 * tokens
    assert_right(target, case, y.view(tokens, 128))


def test_scale_leaves_the_shared_expert_alone(target):
    case = layer_case(target, 3, **MODELS["deepseek"])
    unscaled = Routing(4, scoring="sigmoid", renormalize=True, groups=4, top_groups=2)
    routed = exact(case, routing=unscaled, shared_gate_up=None, shared_down=None)
    shared = exact(case, down=torch.zeros_like(case["down"]))
    assert_close(run(case), 2.5 * routed + shared, allowance(torch.bfloat16, target))


def test_shared_expert_as_a_pair(target):
    case = layer_case(target, shared_width=128)
    gate, up = case["shared_gate_up"].chunk(2)
    up, gate = up.clone(), gate.clone()
    assert_same_bits(run(case, shared_gate_up=(gate, up)), run(case))


def test_equal_logits_choose_the_lowest_ids(target):
    for tokens in (1, 17, target.many):
        case = layer_case(target, tokens, shared_width=128)
        ids = run(case, router=torch.zeros_like(case["router"]), return_routing=True)[1][2]
        assert ids.tolist() == [[0, 1]] * tokens


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_bad_token_stays_in_its_row(target, bad):
    for tokens in (8, target.many):
        case = layer_case(target, tokens, shared_width=128)
        expected, good = run(case), [row for row in range(tokens) if row not in (5, 6, 7)]
        case["x"][5:7], case["x"][7, 3] = bad, bad
        y, (_, _, ids, _) = run(case, return_routing=True)
        assert all(len(set(row) & {0, 1, 2, 3}) == 2 for row in ids.tolist())
        assert_same_bits(y[good], expected[good])


def test_strided_x_gives_the_bits_of_a_contiguous_one(target):
    for tokens in (4, target.many):
        case = layer_case(target, tokens, shared_width=128)
        x = case["x"].new_full((tokens, 131), math.nan)[:, 1:129].copy_(case["x"])
        assert_same_bits(run(case, x=x), run(case))


def test_weights_made_in_inference_mode_are_frozen():
    with torch.inference_mode():
        case = layer_case(CPU, shared_width=128)
        built_inside = module_of(case)
    for layer in (built_inside, module_of(case)):
        assert not any(parameter.requires_grad for parameter in layer.parameters())
        assert_right(CPU, case, layer(case["x"]))


def test_explain_refuses_what_the_call_would():
    layer = module_of(layer_case(CPU))
    for tokens in (-1, 1.5):
        with pytest.raises(ValueError, match=f"tokens is {tokens}; expected an int of at least 0"):
            layer.explain(tokens)
    with pytest.raises(ValueError, match=r"down_lora.a has shape \[4, 2, 5\]; expected \[4, r, 128\]"):
        layer.explain(down_lora=LoRA(normal(4, 2, 5), normal(4, 128, 2)))
