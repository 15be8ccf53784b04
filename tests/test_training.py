"""What a training step keeps and skips, the router's balance, and a whole run against eager torch."""

import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import (
    CPU,
    FORMATS,
    assert_right_gradients,
    assert_same_bits,
    experts_case,
    for_tokens,
    gradients,
    layer_case,
    normal,
    poison,
    quantized,
    run,
    trainable,
)
from torch import nn

import moefuse
from moefuse import MoE, Routing, backends, load_balancing_loss


def test_only_the_routing_and_the_pre_activations_are_saved(target):
    case, _ = trainable(layer_case(target, 5, shared_width=128, bias=True, interleaved=True))
    saved, given = [], {value.data_ptr() for value in case.values() if isinstance(value, torch.Tensor)}
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        ids = run(case, return_routing=True, counts=False)[1][2]
    new = [tensor for tensor in saved if tensor.untyped_storage().data_ptr() not in given and tensor.numel()]
    assert [(*tensor.shape,) for tensor in new] == [(5, 4), (5, 2), (5, 2), (10, 256), (5, 256)]
    expected = torch.einsum("th,tknh->tkn", case["x"].float(), case["gate_up"][ids].float()) + case["gate_up_bias"][ids]
    torch.testing.assert_close(new[3], expected.flatten(0, 1).bfloat16(), rtol=2**-6, atol=2**-8)


@pytest.mark.parametrize("retain", [False, True])
def test_the_pre_activation_is_freed_before_the_weights_gradients(retain, monkeypatch):
    steps = backends.load("cpu").backward(torch.device("cpu"))
    preact, alive, down_dgrad, outer = [], [], steps.down_dgrad, steps.wgrad

    def noting(p, plan, grad_y, saved, *rest):
        preact.append(weakref.ref(saved.untyped_storage()))
        return down_dgrad(p, plan, grad_y, saved, *rest)

    monkeypatch.setattr(steps, "down_dgrad", noting)
    monkeypatch.setattr(steps, "wgrad", lambda *given: alive.append(preact[0]() is not None) or outer(*given))
    run(trainable(layer_case(CPU))[0]).sum().backward(retain_graph=retain)
    assert alive == [retain] * 2


def test_a_retained_graph_gives_the_same_gradients_again(target):
    case, leaves = trainable(layer_case(target, shared_width=128))
    y = run(case)
    first, second = (torch.autograd.grad(y, list(leaves.values()), y.detach(), retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "skipped"), [("x", "wgrad"), ("down", "gate_up_dgrad"), ("gate_up", "routing_backward")]
)
def test_what_is_frozen_is_skipped(name, skipped, monkeypatch):
    monkeypatch.setattr(backends.load("cpu").backward(torch.device("cpu")), skipped, None)
    case = layer_case(CPU)
    assert_right_gradients(CPU, case, gradients(run, case, names=[name]))


def test_a_transposed_stack_gets_its_own_layout():
    case = experts_case(CPU, transposed=True)
    assert gradients(run, case)["down"].stride() == case["down"].stride()


@pytest.mark.parametrize("transposed", [False, True], ids=["out-in", "in-out"])
@pytest.mark.sample("out-in")
def test_the_tiles_of_long_batches(target, transposed):
    """An average expert has over 64 rows, one is idle, and no size is a whole number of tiles."""
    case = experts_case(target, 150, hidden=136, width=72, transposed=transposed)
    case["ids"].masked_fill_(case["ids"] == 1, -1)
    poison(target.device)
    grads = gradients(run, case)
    assert_right_gradients(target, case, grads)
    assert not grads["gate_up"][1].any() and not grads["down"][1].any()


def test_a_nan_stays_in_its_token_and_its_experts(target):
    case = experts_case(target, target.many, top_k=1)
    case["ids"][3] = 2
    clean = gradients(run, case)
    case["x"][3] = math.nan
    grads, others = gradients(run, case), [0, 1, 3]
    assert_same_bits(grads["x"][4:], clean["x"][4:])
    for name in ("gate_up", "down"):
        assert_same_bits(grads[name][others], clean[name][others])


@pytest.mark.parametrize("format", FORMATS)
def test_through_every_format(target, format):
    assert_right_gradients(target, quantized(experts_case(target, 9), format))


def test_a_batch_in_chunks(target, monkeypatch):
    monkeypatch.setattr(backends.load(target.backend), "tokens_per_call", lambda problem: 4)
    assert_right_gradients(target, layer_case(target, 9, shared_width=128))


def test_a_trained_token_has_the_bits_of_a_decoded_one(target):
    case = layer_case(target, target.many, shared_width=128)
    with moefuse.options(batch_invariant=True):
        assert_same_bits(run(for_tokens(case, slice(5, 6))), run(trainable(case)[0])[5:6])


def test_frozen_tensors_compile_with_gradients_on():
    case = layer_case(CPU)
    assert_same_bits(torch.compile(run, backend="aot_eager", fullgraph=True)(case), run(case))


def test_gradients_pass_through_vmap():
    case, inputs = layer_case(CPU), normal(2, 4, 128).bfloat16().requires_grad_()
    torch.vmap(lambda x: run(case, x=x))(inputs).backward(inputs.detach())
    expected = [gradients(run, {**case, "x": x}, x, ["x"])["x"] for x in inputs.detach()]
    assert_same_bits(inputs.grad, torch.stack(expected))


class TestLoadBalancingLoss:
    def test_it_is_transformers_over_top_k(self):
        mixtral = pytest.importorskip("transformers.models.mixtral.modeling_mixtral")
        case, leaves = trainable(layer_case(CPU, 30, dtype=torch.float32), ["router"])
        logits, _, _, counts = run(case, return_routing=True)[1]
        ours = 2 * load_balancing_loss(logits, counts, case["routing"])
        theirs = mixtral.load_balancing_loss_func((case["x"] @ case["router"].T,), 4, 2)
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(*(torch.autograd.grad(loss, leaves["router"]) for loss in (ours, theirs)))

    @pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrt_softplus"])
    def test_its_range(self, scoring):
        routing, skewed = Routing(1, scoring=scoring), torch.tensor([[50.0, -50, -50, -50]] * 8)
        assert load_balancing_loss(normal(8, 4), torch.full((4,), 2), routing).item() == pytest.approx(1)
        assert load_balancing_loss(skewed, torch.tensor([8, 0, 0, 0]), routing).item() == pytest.approx(4)
        assert load_balancing_loss(skewed[:0], torch.zeros(4), routing).item() == 0

    def test_it_reads_no_value_on_the_host(self):
        layer = MoE(16, 16, 4, routing=Routing(2), device="meta")
        logits, _, _, counts = layer(torch.empty(9, 16, device="meta"), return_routing=True)[1]
        load_balancing_loss(logits, counts, layer.routing).backward()
        assert layer.router.grad.shape == (4, 16)

    def test_bad_counts(self):
        with pytest.raises(ValueError, match=r"counts has shape \[3\]; expected \[4\]"):
            load_balancing_loss(normal(8, 4), torch.ones(3), Routing(1))


class Language(nn.Module):
    """Predicts a character from the four before it, through two MoE layers."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(128, 8), nn.Linear(32, 128)
        self.layers = nn.ModuleList(MoE(32, 32, 4, routing=Routing(2, renormalize=True)) for _ in range(2))

    def forward(self, windows, experts):
        x, balance = self.embedding(windows[:, :-1]).flatten(1), 0
        for layer in self.layers:
            y, own = experts(layer, F.rms_norm(x, (32,)))
            x, balance = x + y, balance + own
        return F.cross_entropy(self.head(x), windows[:, -1]) + 0.01 * balance


def fused(layer, x):
    y, (logits, _, _, counts) = layer(x, return_routing=True)
    return y, load_balancing_loss(logits, counts, layer.routing)


def eager(layer, x):
    logits = x @ layer.router.T
    best, ids = logits.topk(2)
    gate, up = torch.einsum("th,enh->ten", x, layer.gate_up).chunk(2, -1)
    weights = torch.zeros_like(logits).scatter(1, ids, best.softmax(-1))
    y = torch.einsum("te,tei,ehi->th", weights, F.silu(gate) * up, layer.down)
    return y, 4 * logits.softmax(-1).mean(0) @ F.one_hot(ids, 4).float().mean((0, 1))


def loss_curve(experts):
    torch.manual_seed(0)
    windows = torch.tensor(list(nn.Module.__doc__.encode("ascii", "ignore"))).unfold(0, 5, 1)
    model, losses = Language(), []
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(300):
        losses.append(model(windows[torch.randint(len(windows), (64,))], experts))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


def test_a_language_model_follows_the_eager_loss_curve():
    ours, theirs = loss_curve(fused), loss_curve(eager)
    assert theirs[-20:].mean() < theirs[:20].mean() / 2
    torch.testing.assert_close(ours[:20], theirs[:20], rtol=1e-4, atol=0)
    # Later a near tie may choose another expert, and the runs drift apart.
    torch.testing.assert_close(ours.view(-1, 20).mean(1), theirs.view(-1, 20).mean(1), rtol=0.02, atol=0)
