"""No state, and the same bits."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import (
    assert_right,
    assert_same_bits,
    experts_case,
    for_tokens,
    layer_case,
    module_of,
    normal,
    poison,
    run,
    trainable,
)

from moefuse import Routing, backends, options, route
from moefuse.ops import prepared

both_forms = pytest.mark.parametrize("whole", [False, True], ids=["experts", "layer"])


def either_case(target, tokens, whole):
    return layer_case(target, tokens, shared_width=128) if whole else experts_case(target, tokens)


def test_repeats(target):
    tokens, repeats = (9, 2) if target.interpreted else (256, 50)
    case = layer_case(target, tokens, routing=Routing(8), experts=8)
    first = run(case)
    assert_right(target, case, first)
    for y in [run(case) for _ in range(repeats)]:
        assert_same_bits(y, first)


@both_forms
def test_inputs_and_earlier_results_stay(target, whole):
    case = either_case(target, 4, whole)
    case["y"] = run(case)
    copies = {name: value.clone() for name, value in case.items() if isinstance(value, torch.Tensor)}
    arguments = {name: value for name, value in case.items() if name != "y"}
    run(arguments, x=-case["x"])
    run(either_case(target, target.many, whole))
    for name, copy in copies.items():
        assert_same_bits(case[name], copy)


@torch.no_grad()
def test_updated_weights_are_used(target):
    case = layer_case(target)
    module = module_of(case)
    before = module(case["x"])
    module.load_state_dict({**module.state_dict(), "down": 2 * module.down})
    assert_same_bits(module(case["x"]), 2 * before)


def test_threads_do_not_meet(target):
    if target.interpreted:
        pytest.skip("Triton's interpreter keeps global state")

    def call(case):
        with options(backend=target.backend):
            return run(case)

    cases = [layer_case(target, tokens, shared_width=128, seed=tokens) for tokens in (1, 3, 17, target.many)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call, cases * 8))
    for y, expected in zip(results, [run(case) for case in cases] * 8, strict=True):
        assert_same_bits(y, expected)


@both_forms
@pytest.mark.sample("experts")
def test_batch_invariance(target, whole):
    counts = (1, 17, 300, 8192) if target.device == "cuda" else (1, 17, 40) if target.interpreted else (1, 17, 300)
    case = either_case(target, counts[-1], whole)
    with options(batch_invariant=True):
        y = run(case)
        assert_right(target, for_tokens(case, slice(17)), y[:17])
        for count in counts[:-1]:
            for rows in (slice(count), slice(-count, None)):
                assert_same_bits(run(for_tokens(case, rows)), y[rows])
        assert_same_bits(run(trainable(for_tokens(case, slice(17)))[0]), y[:17])


def test_batch_invariant_routing(target):
    logits, routing = normal(target.many, 47).to(target.device), Routing(6, scoring="sigmoid", renormalize=True)
    with options(batch_invariant=True):
        weights = route(logits, routing)[0]
        for rows in (slice(1), slice(5, 6), slice(2, 19)):
            assert_same_bits(route(logits[rows], routing)[0], weights[rows])


@both_forms
def test_long_batches_run_in_chunks(target, whole, monkeypatch):
    backend, case, sizes = backends.load(target.backend), either_case(target, 11, whole), []
    prepare = backend.prepare

    def counted(problem, out, routed):
        sizes.append(len(problem.x))
        prepare(problem)(problem, out, routed)

    monkeypatch.setattr(backend, "tokens_per_call", lambda problem: 4)
    monkeypatch.setattr(backend, "prepare", lambda problem, schedule: counted)
    poison(target.device)
    y = run(case)
    assert sizes == [4, 4, 3]
    assert_right(target, case, y)
    if whole:
        chunked = run(case, return_routing=True)[1]
        monkeypatch.undo()
        prepared._prepared.clear()
        torch.testing.assert_close(chunked, run(case, return_routing=True)[1])
    else:
        assert_same_bits(run(case, out=case["x"]), y)
