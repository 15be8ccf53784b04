"""The specification, which every other test trusts, against a loop over tokens."""

import pytest
import torch
from loops import layer_by_token
from support import CPU, assert_close, exact, experts_case, layer_case, normal, widened

from moefuse import Activation, Routing
from moefuse.activations import ACTIVATIONS

ACTIVATIONS = [
    *(Activation(name) for name in ACTIVATIONS),
    *(Activation(name, limit=0.7) for name in ACTIVATIONS),
    Activation("swiglu", limit=0.7, alpha=1.702, up_offset=1.0),
]
SIZES = {"hidden": 11, "width": 7, "experts": 6}
every_activation = pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda a: f"{a.name}-{a.limit}-{a.alpha}")


@every_activation
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("on_input", [False, True])
def test_experts(activation, interleaved, on_input):
    keywords = {"activation": activation, "interleaved": interleaved, "weight_on_input": on_input, "bias": True}
    case = widened(experts_case(CPU, 9, top_k=3, **SIZES, **keywords))
    case["ids"][:3] = torch.tensor([[2, 2, 2], [-1, 6, 7], [8, 0, -9]])
    for mapped in (case, {**case, "expert_map": torch.tensor([5, -1, 0, 6, 1, 1, 3])}):
        assert_close(exact(mapped), layer_by_token(mapped), 1e-13)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrt_softplus"])
@pytest.mark.parametrize("name", ["swiglu", "relu2"])
@pytest.mark.parametrize("extras", [False, True])
def test_layer(scoring, name, extras):
    routing = Routing(3, scoring=scoring, renormalize=extras, groups=3, top_groups=2, scale=2.5)
    flags = dict.fromkeys(("shared_gate", "router_bias", "selection_bias", "interleaved", "weight_on_input"), extras)
    case = widened(layer_case(CPU, 9, routing=routing, activation=Activation(name), shared_width=5, **SIZES, **flags))
    assert_close(exact(case), layer_by_token(case), 1e-13)


@every_activation
@pytest.mark.parametrize("interleaved", [False, True])
def test_an_activations_derivative_is_autograds(activation, interleaved):
    preact = normal(9, 14).double().requires_grad_()
    h = activation(preact, interleaved)
    grad = normal(*h.shape, seed=1).double()
    assert_close(activation.backward(grad, preact, interleaved), torch.autograd.grad(h, preact, grad)[0], 1e-13)
