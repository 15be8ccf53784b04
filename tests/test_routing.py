"""`route` on every backend, against a loop in Python's floats."""

import math

import pytest
import torch
from loops import route_token
from support import allowance, assert_close, assert_same_bits, normal

from moefuse import Routing, route

PLAIN, RENORMALIZED = Routing(2), Routing(2, scoring="sigmoid", renormalize=True)
GROUPED = Routing(2, scoring="sigmoid", groups=2, top_groups=1)
ROUTINGS = {  # routing, experts, whether there is a selection bias
    "softmax": (PLAIN, 4, False),
    "sigmoid": (RENORMALIZED, 4, False),
    "two-groups": (GROUPED, 4, True),
    "sqrt_softplus-bias": (Routing(6, scoring="sqrt_softplus", renormalize=True, scale=1.5), 47, True),
    "softmax-groups-max": (Routing(6, groups=8, top_groups=3, scale=16.0), 160, False),
    "softmax-bias": (Routing(5, renormalize=True), 5, True),
    "deepseek": (Routing(8, scoring="sigmoid", renormalize=True, groups=8, top_groups=4, scale=2.5), 256, True),
    "groups-bias-max": (Routing(3, scoring="sigmoid", groups=3, top_groups=2, group_score="max"), 15, True),
    "groups-top2": (Routing(3, scoring="sigmoid", groups=3, top_groups=1, group_score="top2"), 9, False),
    "groups-of-one": (Routing(2, groups=4, top_groups=2), 4, True),
    "limits": (Routing(64), 8192, False),
}


def assert_routes_as_the_loop(logits, routing, bias=None):
    weights, ids = route(logits, routing, selection_bias=bias)
    rows = [route_token(row, routing, None if bias is None else bias.tolist()) for row in logits.tolist()]
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    assert ids.tolist() == [row_ids for _, row_ids in rows]
    assert_close(weights, torch.tensor([row for row, _ in rows], dtype=torch.float64), allowance(torch.float32))


def inputs(target, name, tokens):
    routing, experts, biased = ROUTINGS[name]
    bias = (normal(experts, seed=1) / 8).to(target.device) if biased else None
    return normal(tokens, experts).to(target.device), routing, bias


@pytest.mark.parametrize("name", ROUTINGS)
@pytest.mark.sample("two-groups", "sqrt_softplus", "groups-top2", "-softmax")
def test_routing(target, name):
    assert_routes_as_the_loop(*inputs(target, name, 2 if name == "limits" else target.many))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_logits_are_routed_in_float32(target, dtype):
    assert_routes_as_the_loop(normal(33, 4).to(target.device, dtype), PLAIN)


@pytest.mark.parametrize("name", ["softmax", "softmax-groups-max", "deepseek", "two-groups"])
def test_ties_go_to_the_lower_id(target, name):
    logits, routing, bias = inputs(target, name, 17)
    bias = None if bias is None else torch.zeros_like(bias)
    assert_routes_as_the_loop(logits.round().clamp(-1, 1), routing, bias)  # with zeros of both signs
    for tokens in (1, 17):
        ids = route(torch.zeros_like(logits[:tokens]), routing, selection_bias=bias)[1]
        assert ids.tolist() == [list(range(routing.top_k))] * tokens


@pytest.mark.sample
def test_a_rejected_group_never_wins(target):
    bias = torch.tensor([-1.0, -1, -2, -2], device=target.device)
    weights, ids = route(torch.zeros(4, 4, device=target.device), GROUPED, selection_bias=bias)
    assert ids.tolist() == [[0, 1]] * 4
    assert weights.flatten().tolist() == pytest.approx([0.5] * 8)


@pytest.mark.parametrize("routing", [PLAIN, RENORMALIZED], ids=["softmax", "sigmoid"])
@pytest.mark.sample
def test_saturated_scores_keep_their_order(target, routing):
    logits = torch.tensor([[30.0, 50, 40, 20], [-300, -200, 500, -250], [-60, -50, -55, -70]], device=target.device)
    assert_routes_as_the_loop(logits, routing)


@pytest.mark.sample
def test_zero_scores_renormalize_to_zeros(target):
    weights, ids = route(torch.full((4, 4), -math.inf, device=target.device), RENORMALIZED)
    assert (weights.tolist(), ids.tolist()) == ([[0, 0]] * 4, [[0, 1]] * 4)


def test_masked_experts_lose(target):
    assert_routes_as_the_loop(torch.tensor([[-math.inf, 1, -math.inf, 0]] * 4, device=target.device), PLAIN)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", ["softmax", "sqrt_softplus-bias", "softmax-groups-max", "deepseek", "groups-top2"])
@pytest.mark.sample("top2")
def test_any_logits_give_distinct_ids_in_range(target, name, bad):
    logits, routing, bias = inputs(target, name, 8)
    expected = route(logits, routing, selection_bias=bias)
    logits[5], logits[6, ::2], logits[7, 1:] = bad, bad, bad
    weights, ids = route(logits, routing, selection_bias=bias)
    assert all(len(set(row) & set(range(logits.shape[1]))) == routing.top_k for row in ids.tolist())
    assert_same_bits(weights[:5], expected[0][:5])
    assert_same_bits(ids[:5], expected[1][:5])


def test_strided_logits_give_the_bits_of_contiguous_ones(target):
    logits, routing, bias = inputs(target, "two-groups", 8)
    expected = route(logits, routing, selection_bias=bias)
    for strided in (logits.repeat(1, 3)[:, :4], logits.T.contiguous().T):
        actual = route(strided, routing, selection_bias=bias.repeat_interleave(2)[::2])
        assert_same_bits(actual[0], expected[0])
        assert_same_bits(actual[1], expected[1])


def test_no_tokens(target):
    weights, ids = route(torch.empty(0, 4, device=target.device), PLAIN)
    assert (weights.shape, weights.dtype, ids.shape, ids.dtype) == ((0, 2), torch.float32, (0, 2), torch.int32)
