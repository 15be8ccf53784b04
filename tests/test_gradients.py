"""Gradients on every backend, against autograd through the float64 specification."""

import math

import pytest
import torch
from support import (
    CPU,
    allowance,
    assert_close,
    assert_right_gradients,
    assert_same_bits,
    exact,
    experts_case,
    gradients,
    layer_case,
    normal,
    poison,
    run,
    trainable,
    widened,
)
from test_experts import VARIANTS
from test_layer import MODELS

from moefuse import Activation, Routing, route
from moefuse.routing import choose


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.declines("x is float32")
def test_experts(target, variant):
    case = experts_case(target, target.many, **VARIANTS[variant])
    poison(target.device)
    assert_right_gradients(target, case)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.declines("no multiple of 8")
def test_layer(target, model):
    assert_right_gradients(target, layer_case(target, target.many, **MODELS[model]))


def test_one_token(target):
    assert_right_gradients(target, experts_case(target, 1))


@pytest.mark.parametrize("output", [0, 1], ids=["logits", "weights"])
def test_through_the_returned_routing(target, output):
    case, names = layer_case(target, 8, shared_width=128), ["x", "router"]
    actual = gradients(lambda case: run(case, return_routing=True)[1][output], case, names=names)
    expected = gradients(lambda case: exact(case, return_routing=True)[1][output], widened(case), names=names)
    assert_right_gradients(target, case, actual, expected)


@pytest.mark.parametrize("variant", ["gpt-oss", "geglu-on-input-bias"])
@pytest.mark.sample("gpt-oss")
def test_repeated_fake_and_mapped_ids(target, variant):
    case = experts_case(target, target.many, **VARIANTS[variant])
    case["expert_map"] = torch.tensor([3, -1, 0, 2, 1], dtype=torch.int32, device=target.device)
    case["ids"][:4] = torch.tensor([[3, 3], [-1, 4], [5, 1], [0, 99]])
    case["weights"][1, 0], case["weights"][2], case["x"][2] = math.nan, math.inf, math.nan
    poison(target.device)
    grads = gradients(run, case)
    assert_right_gradients(target, case, grads)
    assert not grads["x"][2].any() and not grads["weights"][2].any()


@pytest.mark.sample
def test_an_idle_expert_gets_zeros(target):
    case = experts_case(target, **VARIANTS["gelu-bias-top1"])
    case["ids"][:, 0] = torch.tensor([0, 0, 2, 2])
    poison(target.device)
    grads = gradients(run, case)
    assert_right_gradients(target, case, grads)
    assert not any(grads[name][1::2].any() for name in ("gate_up", "down", "gate_up_bias", "down_bias"))


@pytest.mark.sample
def test_no_tokens_give_zeros(target):
    for case in (experts_case(target, 0, **VARIANTS["gpt-oss"]), layer_case(target, 0, **MODELS["qwen"])):
        poison(target.device)
        for name, grad in gradients(run, case).items():
            assert grad.shape == case[name].shape and not grad.any()


def test_the_gradient_of_a_sum_is_a_broadcast(target):
    case, leaves = trainable(experts_case(target))
    run(case).sum().backward()
    expected = gradients(exact, widened(case), torch.ones(4, 128))
    assert_right_gradients(target, case, {name: leaf.grad for name, leaf in leaves.items()}, expected)


def test_the_same_bits_every_time(target):
    case = layer_case(target, target.many, shared_width=128)
    first, second = gradients(run, case), gradients(run, case)
    for name in first:
        assert_same_bits(second[name], first[name])


def test_each_argument_alone():
    flags = dict.fromkeys(("bias", "router_bias", "shared_gate"), True)
    for case in (layer_case(CPU, shared_width=24, **flags), experts_case(CPU, bias=True)):
        for name, grad in gradients(run, case).items():
            assert_same_bits(gradients(run, case, names=[name])[name], grad)


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrt_softplus"])
def test_route(scoring, renormalize):
    routing = Routing(3, scoring=scoring, renormalize=renormalize, groups=2, top_groups=1, scale=2.5)
    case = {"logits": 3 * normal(9, 8), "routing": routing, "selection_bias": normal(8, seed=1)}
    actual = gradients(lambda case: route(**case)[0], case)["logits"]
    expected = gradients(lambda case: choose(**case)[0], widened(case))["logits"]
    assert_close(actual, expected, allowance(torch.float32))


@pytest.mark.parametrize("scoring", ["sigmoid", "sqrt_softplus"])
@pytest.mark.parametrize(("shift", "renormalize"), [(-80, True), (15, False)])
def test_route_with_saturated_scores(scoring, shift, renormalize):
    case = {"logits": normal(9, 8) + shift, "routing": Routing(3, scoring=scoring, renormalize=renormalize)}
    grad = 2**20 * normal(9, 3, seed=1)  # as under loss scaling
    actual = gradients(lambda case: route(**case)[0], case, grad)["logits"]
    expected = gradients(lambda case: choose(**case)[0], widened(case), grad)["logits"]
    assert_close(actual, expected, allowance(torch.float32))


@pytest.mark.parametrize("limit_after", [False, True])
def test_the_slope_at_a_limit_is_the_inner_one_in_every_torch(limit_after):
    activation = Activation("reglu", limit=2.0, limit_after=limit_after)
    projected = torch.tensor([[2.0, 2.0], [2.0, -2.0], [3.0, 3.0]], requires_grad=True)
    expected = torch.tensor([[2.0, 2.0], [-2.0, 2.0], [0.0, 0.0]])
    assert torch.equal(torch.autograd.grad(activation(projected).sum(), projected)[0], expected)
    assert torch.equal(activation.backward(torch.ones(3, 1), projected.detach()), expected)
