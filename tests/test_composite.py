"""Layers with other code around or inside their experts, against a plain float64 loop."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import (
    CPU,
    Target,
    adapted,
    allowance,
    assert_close,
    assert_right,
    assert_right_gradients,
    assert_same_bits,
    exact,
    experts_case,
    gradients,
    layer_case,
    module_of,
    normal,
    quantized,
    run,
    widened,
)
from torch import nn

import moefuse
from moefuse import Activation, MoE, Routing

CAPPED = Activation("swiglu", gate_softcap=1.0, up_softcap=2.0)
CLAMPED_AFTER = Activation("swiglu", limit=0.75, limit_after=True)


def swiglu(gate, up):
    return F.silu(gate) * up


def test_the_soft_cap_and_the_limit_after_are_as_their_models_write_them():
    gate, up = (both := 3 * normal(5, 16).double().requires_grad_()).chunk(2, 1)
    for activation, expected in (
        (CAPPED, gate.tanh() * gate.sigmoid() * 2 * (up / 2).tanh()),
        (CLAMPED_AFTER, F.silu(gate).clamp(max=0.75) * up.clamp(-0.75, 0.75)),
    ):
        assert_close(activation(both), expected, 1e-14)
        grad = normal(5, 8, seed=1).double()
        assert_close(
            activation.backward(grad, both.detach()), torch.autograd.grad(expected, both, grad, True)[0], 1e-14
        )


@pytest.mark.sample("4-capped")
@pytest.mark.parametrize("activation", [CAPPED, CLAMPED_AFTER], ids=["capped", "clamped"])
@pytest.mark.parametrize("tokens", [1, 4, None])
def test_the_kernels_run_them(target, tokens, activation):
    case = experts_case(target, tokens or target.many, activation=activation, dtype=torch.float16)
    assert_right(target, case)
    assert_right_gradients(target, case)


@pytest.mark.parametrize(
    "wrong",
    [
        {"name": "geglu", "gate_softcap": 1.0},
        {"name": "silu", "up_softcap": 1.0},
        {"name": "swiglu", "up_softcap": 0},
        {"name": "swiglu", "limit_after": True},
    ],
)
def test_an_activation_that_makes_no_sense_is_refused(wrong):
    with pytest.raises(ValueError, match=list(wrong)[1]):
        Activation(**wrong)


FUNCTION_CASES = {
    "layer": lambda t: layer_case(t, 9, shared_width=128, shared_gate=True, bias=True, interleaved=True),
    "adapted": lambda t: adapted(quantized(experts_case(t, 9, weight_on_input=True), "nvfp4"), gate_up=8, down=4),
    "mapped": lambda t: experts_case(t, 9, transposed=True, expert_map=torch.tensor([1, -1, 0, 3], device=t.device)),
    "ungated": lambda t: experts_case(t, 9, activation="silu"),
}


@pytest.mark.sample("adapted")
@pytest.mark.parametrize("name", FUNCTION_CASES)
def test_a_function_runs_between_the_gemms(target, name):
    case, function = FUNCTION_CASES[name](target), F.silu if name == "ungated" else swiglu
    # It rounds the pre-activation too, and its own steps.
    assert_close(run(case, activation=function), exact(case), 2 * allowance(torch.bfloat16, target))
    assert_right_gradients(target, case, gradients(lambda case: run(case, activation=function), case))


class Rational(nn.Module):
    def __init__(self):
        super().__init__()
        self.slope = nn.Parameter(torch.full((128,), 0.5))

    def forward(self, gate, up):
        return gate * up / (1 + (self.slope * gate).square())


class ExpertNorm(nn.Module):
    def __init__(self, experts, hidden):
        super().__init__()
        self.gain = nn.Parameter(1 + normal(experts, hidden) / 4)

    def forward(self, outputs, ids):
        return F.rms_norm(outputs, outputs.shape[-1:], eps=1e-6) * self.gain[ids]


def loop(moe, x):
    """The layer token by token, from its own modules."""
    function = moe.activation if isinstance(moe.activation, nn.Module) else swiglu
    rows, outputs = getattr(moe, "latent_in", torch.clone)(x), []
    for token, row in zip(x, rows, strict=True):
        weights, ids = (moe.router @ token).softmax(0).topk(moe.routing.top_k)
        terms = []
        for expert in ids:
            if expert >= len(moe.down):
                terms.append(row)
            else:
                term = moe.down[expert] @ function(*(moe.gate_up[expert] @ row).chunk(2))
                terms.append(moe.expert_norm(term, expert) if hasattr(moe, "expert_norm") else term)
        outputs.append(weights @ torch.stack(terms))
    y = getattr(moe, "latent_out", torch.clone)(torch.stack(outputs))
    return y + function(*(x @ moe.shared_gate_up.T).chunk(2, 1)) @ moe.shared_down.T


def composite(target, features, dtype=torch.bfloat16):
    torch.manual_seed(0)
    case = layer_case(target, 9, routing=Routing(2), shared_width=128, dtype=dtype)
    hidden = 128
    if "latent" in features:
        case |= {name: experts_case(target, hidden=(hidden := 64), dtype=dtype)[name] for name in ("gate_up", "down")}
        case |= {"latent_in": nn.Linear(128, 64), "latent_out": nn.Sequential(nn.RMSNorm(64, 1e-6), nn.Linear(64, 128))}
    if "identity" in features:
        case |= {"router": (normal(6, 128) / 11).to(case["x"]), "identity_experts": 2}
    if "norm" in features:
        case["expert_norm"] = ExpertNorm(4, hidden)
    if "function" in features:
        case["activation"] = Rational()
    return module_of(case).to(target.device, dtype), case["x"]


@pytest.mark.sample("latent identity")
@pytest.mark.parametrize("features", ["latent", "identity", "norm", "function", "latent identity norm function"])
def test_results_and_every_gradient(target, features):
    moe, x = composite(target, features, torch.float16)
    wide, wide_x = copy.deepcopy(moe).cpu().double(), x.cpu().double().requires_grad_()
    y, expected, grad = moe(x.requires_grad_()[None])[0], loop(wide, wide_x), normal(9, 128, seed=5).half()
    assert_close(y, expected, 2 * allowance(x.dtype, target))
    y.backward(grad.to(y))
    expected.backward(grad.double())
    pairs = zip([("x", x), *moe.named_parameters()], [wide_x, *wide.parameters()], strict=True)
    for (name, tensor), exactly in pairs:
        assert_close(tensor.grad, exactly.grad, 4 * allowance(x.dtype, target), name)


def test_batch_invariance(target):
    moe, x = composite(target, "latent identity norm")
    with moefuse.options(batch_invariant=True), torch.no_grad():
        assert_same_bits(moe(x[3:4]), moe(x)[3:4])


@torch.no_grad()
def test_a_graph_with_branches_gives_the_eager_bits(gpu_target):
    moe, x = composite(gpu_target, "latent identity norm")
    moe(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = moe(moe(x))
    for _ in range(3):
        x.copy_(x.roll(1, 1))
        graph.replay()
        assert_same_bits(y, moe(moe(x)))


def test_it_compiles_whole_saves_and_explains():
    moe, x = composite(CPU, "latent identity norm function", torch.float32)
    y, routed = torch.compile(moe, backend="aot_eager", fullgraph=True)(x, return_routing=True)
    assert_close(y, moe(x), 1e-6)
    y.sum().backward()
    assert routed.counts.shape == (6,) and moe.activation.slope.grad.all()
    assert {"activation.slope", "expert_norm.gain", "latent_out.1.weight"} <= moe.state_dict().keys()
    assert "around the activation function" in str(moe.explain())
    assert moe(x[:0]).shape == (0, 128)


def test_what_does_not_fit_is_refused_by_name():
    case = layer_case(CPU)
    for changes, message in (
        ({"activation": lambda gate, up: gate[:, :5]}, r"the result of activation has shape \[8, 5\]"),
        ({"latent_in": lambda x: x[:, :5]}, r"the result of latent_in has shape \[4, 5\]; expected \[4, 128\]"),
        ({"expert_norm": 3}, "expert_norm is a int; expected a function"),
        ({"identity_experts": 1}, r"router has shape \[4, 128\]; expected \[5, 128\]"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            run(case, **changes)
    assert MoE(32, 16, 4, routing=Routing(2), activation=swiglu, identity_experts=2)(normal(3, 32)).shape == (3, 32)


def halves(case, format):
    pairs = {name: case[name].chunk(2, -2) for name in ("gate_up", "shared_gate_up")}
    if format is None:
        return {**case, **pairs}, case
    pairs = {name: tuple(moefuse.quantize(half, format) for half in pair) for name, pair in pairs.items()}
    whole = {name: torch.cat([half.dequantize(torch.float64) for half in pair], -2) for name, pair in pairs.items()}
    return {**case, **pairs}, {**case, **whole}


@pytest.mark.parametrize("where", [Target("auto", "cpu"), pytest.param(Target("auto", "cuda"), marks=pytest.mark.gpu)])
@pytest.mark.parametrize("format", [None, "fp8", "nvfp4", "int4"])
def test_gate_and_up_may_be_two_tensors(where, format):
    case = adapted(layer_case(where, shared_width=128), gate_up=4)
    paired, whole = halves(case, format)
    assert_close(run(paired), exact(whole), allowance(torch.bfloat16))
    names = ["x", "gate_up_b", "down", *["gate_up", "shared_gate_up"] * (format is None)]
    actual = gradients(lambda case: run(halves(case, format)[0]), case, names=names)
    assert_right_gradients(where, case, actual, gradients(exact, widened(whole), names=names))
    moe = module_of({name: value for name, value in paired.items() if not name.startswith("gate_up_")})
    assert any(name.startswith("up") for name in moe.state_dict())
    assert_same_bits(moe(case["x"]), run({name: v for name, v in paired.items() if not name.startswith("gate_up_")}))
