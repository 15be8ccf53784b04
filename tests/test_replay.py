"""Routing replay, the routing's record, and the state that balances the load."""

import math

import pytest
import torch
from support import (
    CPU,
    assert_close,
    assert_right,
    assert_right_gradients,
    assert_same_bits,
    gradients,
    layer_case,
    module_of,
    normal,
    run,
    trainable,
)

import moefuse
from moefuse import MoE, Routing, route, update_selection_bias

ROUTINGS = {
    "softmax": Routing(2),
    "sigmoid": Routing(3, scoring="sigmoid", renormalize=True, scale=2.5),
}


def other_ids(case):
    ids = normal(len(case["x"]), len(case["router"]), seed=77).topk(case["routing"].top_k).indices
    return ids.to(case["x"].device)


@pytest.mark.sample("sigmoid-4")
@pytest.mark.parametrize("tokens", [1, 4, None])
@pytest.mark.parametrize("routing", ROUTINGS)
def test_replay_weighs_the_given_experts_with_the_live_router(target, routing, tokens):
    case = layer_case(target, tokens or target.many, routing=ROUTINGS[routing], experts=6, selection_bias=True)
    case["ids"] = other_ids(case)
    y, routed = run(case, return_routing=True)
    assert_right(target, case, y)
    assert torch.equal(routed.ids, case["ids"].int())
    scores = routed.logits.softmax(1) if routing == "softmax" else routed.logits.sigmoid()
    weights = scores.gather(1, case["ids"])
    assert_close(routed.weights, weights if routing == "softmax" else 2.5 * weights / weights.sum(1, True), 1e-5)
    assert_right_gradients(target, case)


@pytest.mark.parametrize("tokens", [1, 4])
def test_replayed_ids_may_repeat_or_be_out_of_range(target, tokens):
    case = layer_case(target, tokens, routing=ROUTINGS["sigmoid"], experts=6, selection_bias=True)
    case["ids"] = torch.tensor([[2, 2**32 + 1, 2], [-1, -1, -1], [0, 6, 5], [1, 1, 1]], device=target.device)[:tokens]
    y, routed = run(case, return_routing=True)
    assert routed.ids.tolist() == [[2, -1, 2], [-1, -1, -1], [0, -1, 5], [1, 1, 1]][:tokens]
    assert not routed.weights[routed.ids < 0].any() and routed.counts.sum() == (routed.ids >= 0).sum()
    assert_right(target, case, y)
    assert_right_gradients(target, case)


def test_a_trainer_that_replays_gets_the_samplers_bits(target):
    case = layer_case(target, 19, routing=ROUTINGS["sigmoid"], experts=6, selection_bias=True)
    moe = module_of(case)
    with moefuse.options(batch_invariant=True):
        with torch.no_grad():
            sampled = [moe(row, return_routing=True) for row in case["x"][:3].split(1)]
        ids = other_ids(case)
        ids[:3] = torch.cat([routed.ids for _, routed in sampled])
        moe.selection_bias.neg_()  # The live router would now choose otherwise.
        assert_same_bits(moe(case["x"][None], ids=ids[None])[0, :3], torch.cat([y for y, _ in sampled]))


def test_route_replays_and_compiles():
    logits, ids = normal(5, 6).requires_grad_(), torch.tensor([[4, 0]] * 5)
    for function in (route, torch.compile(route, backend="aot_eager", fullgraph=True)):
        weights, same = function(logits, Routing(2), ids=ids)
        expected = logits.softmax(1)[:, [4, 0]]
        assert same.tolist() == ids.tolist()
        assert_close(*(torch.autograd.grad(w.square().sum(), logits)[0] for w in (weights, expected)), 1e-5)


@pytest.mark.parametrize("ids", [torch.zeros(4, 3, dtype=torch.int32), torch.zeros(4, 2), torch.zeros(3, 2).long()])
def test_ids_that_do_not_fit_are_refused(ids):
    with pytest.raises((TypeError, ValueError), match="ids has"):
        run(layer_case(CPU), ids=ids)


@pytest.mark.parametrize("tokens", [1, 4, None])
def test_a_bias_on_the_logits(target, tokens):
    routing = Routing(2, scoring="sigmoid", bias_on="logits")
    case = layer_case(target, tokens or target.many, routing=routing, experts=6, selection_bias=True)
    case["selection_bias"] *= 8
    y, routed = run(case, return_routing=True)
    assert torch.equal(routed.ids.long(), (routed.logits + case["selection_bias"]).topk(2).indices)
    assert_right(target, case, y)


def test_an_infinite_bias_makes_a_shared_expert_that_is_normalized_with_the_routed(target):
    case = layer_case(target, routing=ROUTINGS["sigmoid"], experts=6, selection_bias=True)
    case["selection_bias"][5] = math.inf
    y, routed = run(case, return_routing=True)
    scores = routed.logits.sigmoid()
    best = (scores + case["selection_bias"])[:, :5].topk(2).indices
    assert torch.equal(routed.ids.long(), torch.cat([torch.full_like(best[:, :1], 5), best], 1))
    assert_right(target, case, y)


def test_routing_state_stays_float32_through_casts():
    moe = MoE(32, 32, 4, routing=Routing(2), selection_bias=True, router_bias=True, router_dtype=torch.float32)
    moe.selection_bias.fill_(2**-20 + 1)
    moe(normal(3, 32)).sum().backward()
    for cast in (lambda: moe.to(torch.bfloat16), moe.half, lambda: torch.nn.Sequential(moe).bfloat16()):
        cast()
        assert {t.dtype for t in (moe.selection_bias, moe.router, moe.router.grad, moe.router_bias)} == {torch.float32}
        assert moe.down.dtype != torch.float32 and moe.selection_bias[0] == 2**-20 + 1
    assert moe.to("meta", torch.float16).selection_bias.is_meta
    assert MoE(32, 32, 4, routing=Routing(2)).bfloat16().router.dtype == torch.bfloat16


@pytest.mark.parametrize("compiled", [False, True])
def test_the_bias_may_be_updated_before_backward(compiled):
    case = layer_case(CPU, selection_bias=True)
    expected, (case, leaves) = gradients(run, case, case["x"]), trainable(case)
    y = (torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run)(case)
    case["selection_bias"].neg_()
    y.backward(case["x"].detach())
    for name, grad in expected.items():
        assert_same_bits(leaves[name].grad, grad)


def test_the_balancing_update_evens_out_the_load():
    bias = torch.tensor([0.0, 0.0, 0.0, math.inf])
    update_selection_bias(bias, torch.tensor([9, 3, 6, 18], dtype=torch.int32), rate=0.5)
    assert bias.tolist() == [-0.5, 0.5, 0, math.inf]
    case = layer_case(CPU, 256, routing=Routing(1, scoring="sigmoid"), router_bias=True, selection_bias=True)
    case["router_bias"][0] += 2
    first = run(case, return_routing=True)[1].counts
    for _ in range(100):
        update_selection_bias(case["selection_bias"], counts := run(case, return_routing=True)[1].counts, rate=0.005)
    assert first.max() > 128 and counts.max() < 80
    with pytest.raises(TypeError, match=r"selection_bias has dtype torch\.bfloat16"):
        update_selection_bias(bias.bfloat16(), first)
