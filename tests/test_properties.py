"""Seeded draws of shapes, strides, dtypes and ids."""

import math
import random

import pytest
import torch
from support import (
    assert_right,
    assert_right_gradients,
    assert_same_bits,
    experts_case,
    for_tokens,
    gradients,
    layer_case,
    poison,
    run,
)

from moefuse import Routing, options
from moefuse.activations import ACTIVATIONS
from moefuse.routing import SCORINGS

CUDA_BACKENDS = ("hopper", "mma")
DRAWS = {"reference": 40, "cpu": 40, "triton": 4, "hopper": 4, "mma": 4}  # each draw has kernels of its own
SCALAR_SUMS = ("router", "router_bias", "shared_gate", "weights")
four_shares = pytest.mark.parametrize("share", range(4))


def draws(target, share):
    for seed in range(share, DRAWS[target.backend], 4):
        print(f"seed {seed}")
        yield random.Random(seed)


def draw_layer(rng, target):
    """Keywords of either kind of case. Hopper is given only the sizes and dtypes that it takes."""
    narrow = target.backend in CUDA_BACKENDS
    return {
        "tokens": rng.choice([1, 2, 7, 16, target.many - 1]),
        "hidden": 8 * rng.randint(3, 24) if narrow else rng.randint(24, 150),
        "width": 8 * rng.randint(3, 24) if narrow else rng.randint(24, 150),
        "dtype": rng.choice([torch.bfloat16, torch.float16, torch.float32][: 2 if narrow else 3]),
        "activation": rng.choice(list(ACTIVATIONS)),
        "seed": rng.randrange(10**6),
        **{flag: rng.random() < 0.4 for flag in ("bias", "transposed", "interleaved", "weight_on_input")},
    }


def scattered(rng, case, target):
    """The same values at random offsets and strides, among bytes that would spoil the result."""

    def relaid(tensor):
        order = rng.sample(range(tensor.dim()), tensor.dim())
        cuts = [(rng.randrange(3), rng.randint(1, 2), tensor.shape[axis]) for axis in order]
        filler = math.nan if tensor.is_floating_point() else 1
        larger = tensor.new_full([start + step * size for start, step, size in cuts], filler)
        view = larger[tuple(slice(start, None, step) for start, step, _ in cuts)]
        return view.permute([order.index(axis) for axis in range(tensor.dim())]).copy_(tensor)

    fixed = ("gate_up", "down", "router", "shared_gate_up", "shared_down") if target.backend in CUDA_BACKENDS else ()
    movable = [name for name, value in case.items() if isinstance(value, torch.Tensor) and name not in fixed]
    return {**case, **{name: relaid(case[name]) for name in movable if rng.random() < 0.5}}


def check(target, case):
    poison(target.device)
    assert_right(target, case)
    grads = gradients(run, case)
    if len(case["x"]) <= 2:  # these are then a dot product or two, which may cancel to far below their error
        grads = {name: grad for name, grad in grads.items() if name not in SCALAR_SUMS}
    assert_right_gradients(target, case, grads)
    if target.device == "cpu" and not target.interpreted:
        with options(batch_invariant=True):
            assert_same_bits(run(for_tokens(case, slice(-1, None))), run(case)[-1:])


@four_shares
def test_experts(target, share):
    for rng in draws(target, share):
        experts, top_k = rng.choice([1, 3, 8, 33]), rng.randint(1, 6)
        case = experts_case(target, experts=experts, top_k=1, **draw_layer(rng, target))
        tokens, dtype, known = len(case["x"]), rng.choice([torch.int32, torch.int64]), experts
        if rng.random() < 0.5:
            known += rng.randrange(4)
            case["expert_map"] = torch.tensor([rng.randint(-1, experts) for _ in range(known)]).to(target.device, dtype)
        favourite = rng.randrange(known)
        if "expert_map" in case:
            case["expert_map"][favourite] = experts - 1
        ids = [rng.choice([favourite, rng.randint(-2, known + 1)]) for _ in range(tokens * top_k - 1)] + [favourite]
        case["ids"] = torch.tensor(ids).view(tokens, top_k).to(target.device, dtype)
        case["weights"] = torch.tensor([rng.uniform(-1, 2) for _ in ids]).view(tokens, top_k).to(target.device)
        check(target, scattered(rng, case, target))


@four_shares
def test_layer(target, share):
    for rng in draws(target, share):
        groups, size = rng.randint(1, 4), rng.randint(3, 9)
        top_groups = rng.randint(1, groups)
        top_k = rng.randint(1, min(6, top_groups * size))
        routing = Routing(
            top_k,
            scoring=rng.choice(SCORINGS),
            renormalize=rng.random() < 0.5 and top_k > 1,
            groups=groups,
            top_groups=top_groups,
            scale=rng.choice([1, 2.5]),
        )
        shared_width = rng.choice([0, 24, 168] if target.backend in CUDA_BACKENDS else [0, 23, 170])
        flags = {flag: rng.random() < 0.5 for flag in ("router_bias", "selection_bias")}
        flags["shared_gate"] = shared_width > 0 and rng.random() < 0.5
        keywords = {"experts": groups * size, "shared_width": shared_width, **flags, **draw_layer(rng, target)}
        check(target, scattered(rng, layer_case(target, routing=routing, **keywords), target))
