"""What `autotune` times, what it chooses, and what it leaves alone."""

import threading
from functools import partial

import pytest
import torch
from support import CPU, assert_right, assert_same_bits, experts_case, for_tokens, layer_case, module_of, quantized, run
from toy_schedules import forget, toy  # noqa: F401

import moefuse
from moefuse import autotune, backends
from moefuse.autotuning import Layer, trials
from moefuse.autotuning.keys import buckets, key_of
from moefuse.problem import Problem
from moefuse.settings import Options

# ruff: noqa: F811 (a fixture's name is imported, then taken as an argument)

small_layer = partial(layer_case, CPU, hidden=32, width=32)
small_experts = partial(experts_case, CPU, hidden=32, width=32)


def tuned(case):
    with autotune() as tuner:
        run(case)
    return tuner.tuned, tuner.hits


@pytest.mark.parametrize("make", [small_layer, small_experts])
def test_a_choice_takes_effect_at_once_and_for_its_bucket_alone(toy, make):
    case = make(9)
    assert toy.taken(lambda: run(for_tokens(case, slice(5)))) == "plain" and not toy.file.parent.exists()
    assert tuned(for_tokens(case, slice(5))) == (1, 0) and toy.ran[-1][0] == "quick"
    taken = {tokens: toy.taken(partial(run, for_tokens(case, slice(tokens)))) for tokens in (4, 5, 8, 9)}
    assert taken == {4: "plain", 5: "quick", 8: "quick", 9: "plain"}


def test_every_count_from_1000_to_1100_tunes_once_a_bucket_and_never_again(toy):
    case = small_experts(1100)
    for expected in ((2, 0), (0, 2)):
        toy.ran.clear()
        with autotune() as tuner:
            for tokens in range(1000, 1101):
                run(for_tokens(case, slice(tokens)))
        assert (tuner.tuned, tuner.hits) == expected
        assert {len(problem.x) for name, problem in toy.ran if name != "quick"} == (
            {1024, 2048} if tuner.tuned else set()
        )
        forget()
    assert len(toy.ran) == 101


def test_an_output_argument_does_not_enter_the_key(toy):
    case = small_experts(7)
    with autotune() as tuner:
        run(case)
        run(case, out=torch.empty_like(case["x"]))
        run(for_tokens(case, slice(5)), out=torch.empty_like(case["x"][:5]))
    assert (tuner.tuned, tuner.hits) == (1, 0)


def test_there_are_as_many_keys_as_buckets():
    given, router = Problem(**small_experts(4096)), small_layer()
    routed = given.replace(weights=None, ids=None, router=router["router"], routing=router["routing"])
    keys = [{key_of(Layer("cpu", p.for_tokens(slice(tokens)))) for tokens in range(1, 4097)} for p in (given, routed)]
    assert len(keys[0]) == len(keys[1]) == len(buckets(given.x.device)) and not keys[0] & keys[1]


def test_whatever_changes_the_work_changes_the_key():
    changes = [{"dtype": torch.float16}, {"hidden": 64}, {"width": 64}, {"experts": 8}, {"top_k": 1}]
    changes += [{"transposed": True}, {"interleaved": True}, {"expert_map": torch.arange(8)}]
    options = [{"partitions": 2}, {"max_sms": 8}, {"batch_invariant": True}, {"precision": "a16"}]
    cases = [small_experts(**change) for change in ({}, *changes, *({"options": Options(**o)} for o in options))]
    cases += [quantized(cases[0], format) for format in ("fp8", "nvfp4", "int4")]
    cases.append({**cases[-1], "down": moefuse.quantize(cases[0]["down"], "int4", group_size=16)})
    keys = {key_of(Layer(backend, Problem(**case))) for case in cases for backend in ("cpu", "triton")}
    assert len(keys) == 2 * len(cases)


def fail(out):
    raise RuntimeError("out of registers")


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (torch.Tensor.zero_, "1.0e.00 away from the reference"),
        (lambda out: out.mul_(1.1), "away from the reference"),
        (lambda out: out[1].zero_(), "away from an earlier candidate's"),  # a token that is not in the sample
        (lambda out: out[1].fill_(torch.nan), "nan away"),
        (fail, "RuntimeError: out of registers"),
    ],
)
def test_the_fastest_candidate_is_skipped_and_reported_if_it_is_wrong(toy, fault, report):
    toy.seconds["cheat"], toy.faults["cheat"], case = 0.1, fault, small_layer(128)
    with pytest.warns(RuntimeWarning, match=f"skipped 'cheat' for reference at 128 tokens.*{report}"):
        assert tuned(case) == (1, 0)
    assert toy.taken(lambda: assert_right(CPU, case)) == "quick"


def test_a_wrong_default_gives_way_to_a_slower_candidate(toy):
    toy.faults, case = {"plain": torch.Tensor.zero_, "quick": fail}, small_layer()
    with pytest.warns(RuntimeWarning, match="skipped"):
        tuned(case)
    forget()
    assert toy.taken(lambda: run(case)) == "slow"


def test_nothing_is_stored_if_nothing_can_be_checked(toy):
    case = small_layer()
    with pytest.warns(RuntimeWarning, match="all zero or not finite"):
        assert tuned({**case, "down": torch.zeros_like(case["down"])}) == (0, 0)
    toy.faults = dict.fromkeys(toy.seconds, torch.Tensor.zero_)
    with pytest.warns(RuntimeWarning, match="skipped"):
        assert tuned(case) == (0, 0)
    assert not toy.file.exists()


@pytest.mark.parametrize(("precision", "expected"), [("auto", "quick"), ("a16", "plain")])
def test_fp8_weights_may_take_the_error_of_fp8_activations(toy, precision, expected, recwarn):
    toy.faults["quick"], case = lambda out: out.mul_(1.06), quantized(small_layer(), "fp8")
    with moefuse.options(precision=precision):
        tuned(case)
        assert toy.taken(lambda: run(case)) == expected


def test_batch_invariance_admits_only_the_same_bits(toy):
    toy.faults["quick"], case = lambda out: out.mul_(1.01), small_layer(1)
    with moefuse.options(batch_invariant=True), pytest.warns(RuntimeWarning, match="skipped 'quick'"):
        tuned(case)
        assert toy.taken(lambda: run(case)) == "plain"


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ([9.0, 9.1, 9.2], "other"),
        ([9.85, 9.86, 9.87], "untuned"),
        ([7.0, 8.0, 12.0], "untuned"),
        ([11.0] * 3, "untuned"),
    ],
)
def test_the_default_stays_unless_beaten_by_more_than_the_noise(other, expected):
    assert trials.winner({"other": other, "untuned": [9.9, 10.0, 10.1]}, "untuned", 0.02) == expected


def test_a_choice_that_this_count_is_not_offered_is_passed_over(toy, monkeypatch):
    offer = lambda problem: ["plain", "quick"] if len(problem.x) == 8 else ["plain"]  # noqa: E731
    monkeypatch.setitem(vars(backends.load("reference")), "schedules", offer)
    case = small_layer(8)
    assert [tuned(for_tokens(case, slice(7))) for _ in range(2)] == [(1, 0), (0, 1)]
    assert [toy.taken(partial(run, for_tokens(case, slice(tokens)))) for tokens in (7, 8)] == ["plain", "quick"]


def test_the_callers_tensors_and_random_numbers_are_left_alone(toy):
    case = small_experts(4, expert_map=torch.tensor([-1] * 60 + [0, 1, 2, 3]))
    case["x"][0] = torch.nan
    tensors = {name: value for name, value in case.items() if isinstance(value, torch.Tensor)}
    before, state = {name: tensor.clone() for name, tensor in tensors.items()}, torch.get_rng_state()
    assert tuned(case) == (1, 0)
    for name, tensor in tensors.items():
        assert_same_bits(tensor, before[name])
    assert torch.equal(torch.get_rng_state(), state)
    assert sum(problem.x is case["x"] or problem.ids is case["ids"] for _, problem in toy.ran) == 1


@pytest.mark.parametrize("routed", [False, True])
def test_its_routing_is_skewed_but_reaches_every_expert(routed):
    problem = Problem(**(small_layer if routed else small_experts)(experts=32))
    problem = problem.replace(router=problem.router * 0) if routed else problem
    own = Layer("reference", problem).with_own_inputs(4096).problem
    ids = moefuse.route(own.x.float() @ own.router.float().T, own.routing)[1] if routed else own.ids
    loads = ids.flatten().bincount(minlength=32) / (4096 * 2 / 32)
    assert loads.min() > 0 and 1.5 < loads.max() < 6


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, partial(torch.autocast, "cpu")])
def test_a_module_tunes_in_any_mode(toy, mode):
    case = small_layer(dtype=torch.float32, shared_width=32, selection_bias=True, router_bias=True)
    layer = module_of(case)
    with mode(), autotune() as tuner:
        layer(case["x"])
    assert tuner.tuned == 1 and toy.ran[-1][0] == "quick" and layer.down.grad is None


def test_another_thread_neither_times_nor_hides_a_call(toy):
    case, taken = small_layer(), []

    def elsewhere():
        with moefuse.options(backend="reference"):
            taken.append(toy.taken(lambda: run(case)))

    with autotune() as tuner:
        for step in (lambda: run(case), lambda: None):
            (thread := threading.Thread(target=elsewhere)).start()
            thread.join()
            step()
    assert taken == ["plain", "quick"] and tuner.tuned == 1


def test_an_error_ends_the_block(toy):
    case = small_layer(8)
    with pytest.raises(ZeroDivisionError), autotune():
        run(case)
        raise ZeroDivisionError
    assert [toy.taken(partial(run, for_tokens(case, slice(tokens)))) for tokens in (2, 8)] == ["plain", "quick"]
    with pytest.raises(TypeError, match="group is a str"), autotune(group="world"):
        pass


@pytest.mark.sample
@pytest.mark.filterwarnings("error:moefuse.autotune")
def test_a_backends_own_candidates_pass(target, tmp_path, monkeypatch):
    monkeypatch.setenv("MOEFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(trials, "_ROUNDS", 2)
    case = layer_case(target, 4)
    assert [tuned(case) for _ in range(2)] == [(1, 0), (0, 1)]
    assert_right(target, case)


def test_a_first_call_under_graph_capture_is_not_timed(gpu_target, tmp_path, monkeypatch):
    monkeypatch.setenv("MOEFUSE_CACHE_DIR", str(tmp_path))
    case, graph = layer_case(gpu_target, 4), torch.cuda.CUDAGraph()
    with autotune() as tuner:
        with torch.cuda.graph(graph):
            y = run(case)
        assert tuner.tuned == 0
        run(case)
    assert tuner.tuned == 1
    graph.replay()
    assert_right(gpu_target, case, y)
