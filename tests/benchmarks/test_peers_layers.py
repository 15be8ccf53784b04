"""The comparison of layers runs here on a CPU, with a small shape and a stand-in for CUDA's clock and graphs."""

import itertools
import os
import sys
from functools import partial

import pytest
import torch
from peers import environment, measure, precompile, results, run, timing
from peers.cases import SHAPES, W4A16_MODES, Shape, token_counts
from peers.contenders import CONTENDERS, Contender, flashinfer
from peers.layer import Layer
from peers.roofline import roofline_us

SMALL = Shape(128, 128, 4, 2, 1, ("bf16", "fp8", *W4A16_MODES, "train"))
RATES = {"bytes": 1e3, "bf16": 1e6, "fp8": 2e6}


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setitem(SHAPES, "small", SMALL)
    monkeypatch.setattr(timing, "elapsed_us", lambda action, repeats=1: 100.0)
    monkeypatch.setattr(measure, "capture", lambda action: action)
    for name in ("memory_allocated", "max_memory_allocated", "reset_peak_memory_stats"):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)


@pytest.mark.parametrize("mode", SMALL.modes)
def test_moefuse_agrees_with_the_benchmarks_own_reference(on_cpu, mode):
    case = measure.Contest("small", mode, {"moefuse": CONTENDERS["moefuse"].make}, "cpu").measure(17, RATES)
    assert not case.failed
    assert 0 < case.measured["moefuse"].error < 0.012


@pytest.mark.parametrize("mode", ["bf16", "train"])
def test_transformers_agrees_with_it_too(on_cpu, monkeypatch, mode):
    monkeypatch.setitem(SHAPES, "small", SMALL._replace(shared_experts=0))  # A peer's shared expert needs CUDA streams.
    case = measure.Contest("small", mode, {"peer": CONTENDERS["transformers"].make}, "cpu").measure(17, RATES)
    assert not case.failed
    assert 0 < case.measured["peer"].error < 0.012


def test_a_run_records_who_declined_failed_or_replayed_a_stale_result(on_cpu, monkeypatch, tmp_path, capsys):
    def declines(layer):
        raise NotImplementedError("not this layer")

    def stale(layer):
        first = {}
        return lambda x: first.setdefault(id(x), layer.reference(x, x)[0])

    def capture(action):
        action()
        return action

    makers = {"vllm_triton": stale, "triton_kernels": declines, "transformers": lambda layer: lambda x: 1 / 0}
    makers["flashinfer"] = declines
    for name, make in makers.items():
        monkeypatch.setitem(CONTENDERS, name, Contender(make))
    monkeypatch.setattr(measure, "capture", capture)
    monkeypatch.setattr(run, "Contest", partial(measure.Contest, device="cpu"))
    monkeypatch.setattr(run, "peak_rates", lambda: RATES)
    monkeypatch.setattr(run, "prepare_for_kernels", lambda: None)
    monkeypatch.setattr(run, "precompile", lambda *arguments: None)
    monkeypatch.setattr(run.moefuse, "set_options", lambda backend: None)
    monkeypatch.setattr(run, "find_gpu", lambda: "A card")
    path = tmp_path / "run.json"

    assert run.main(["--layers", "small", "--modes", "bf16", "--tokens", "17", "--commit", "abc", "--json", str(path)])

    recorded = results.read(path)
    assert recorded["provenance"].items() >= {"commit": "abc", "gpu": "A card"}.items()
    assert recorded["provenance"]["versions"]["torch"].startswith("2.")
    (case,) = results.cases_of([recorded])
    assert case.measured["moefuse"].rounds == [25.0] * 7  # A call of the stand-in clock covers four batches.
    report = capsys.readouterr().out
    assert "triton_kernels declines small/bf16: not this layer" in report
    assert "Transformers failed on small/bf16/17: ZeroDivisionError" in report
    assert "vLLM is wrong on small/bf16/17" in report


def test_the_flush_of_l2_is_subtracted_in_each_round(monkeypatch):
    monkeypatch.setattr(timing, "elapsed_us", lambda action, repeats=1: action())
    flushes = iter(range(1, 9))
    rounds = timing.time_in_turns({"a": lambda: 10, "b": lambda: 20}, lambda: next(flushes))
    assert rounds == {"a": [8, 7, 6, 5, 4, 3, 2], "b": [18, 17, 16, 15, 14, 13, 12]}


def test_the_roofline_reads_only_the_touched_experts():
    layer = Layer(SMALL._replace(shared_experts=0), "bf16", "cpu")
    batches, expert, router = [layer.tokens(1)], 3 * 128 * 128, 4 * 128
    assert roofline_us(layer, batches, {"bytes": 1, "bf16": 1e9}) == 2 * (2 * expert + router + 2 * 128)
    assert roofline_us(layer, batches, {"bytes": 1e9, "bf16": 1}) == 2 * (2 * expert + router)


def test_flashinfers_search_finds_each_gemms_best_without_timing_every_pair():
    tactics, timed = list(itertools.product((64, 128), range(12), range(6))), set()

    def time_of(tactic):
        timed.add(tactic)
        return abs(tactic[0] - 128) + abs(tactic[1] - 7) + abs(tactic[2] - 4)

    assert flashinfer.fastest(tactics, time_of) == (128, 7, 4)
    assert len(timed) == 2 * (12 + 6 - 1)


def test_the_default_run_has_the_published_cases():
    args = run.parse([])
    assert sum(len(token_counts(mode, args.tokens)) for _, mode in args.contests) == 83
    jobs = precompile.jobs_of(args.contests)
    assert sorted(mode for _, mode, name in jobs if name == "marlin") == sorted(W4A16_MODES)
    assert {(layer, mode) for layer, mode, name in jobs if name == "moefuse"} == set(args.contests)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--modes train", "the serving suite has no mode train"),
        ("--layers tilelang --modes fp8", "no case has"),
        ("--tokens 0", "positive integer"),
        ("--backend abacus", "abacus"),
    ],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit):
        run.parse(arguments.split())
    assert message in capsys.readouterr().err


def test_vllm_borrows_only_the_tile_tables_that_the_h100_lacks(tmp_path, monkeypatch):
    configs = tmp_path / "vllm/model_executor/layers/fused_moe/configs"
    configs.mkdir(parents=True)
    (tmp_path / "vllm/__init__.py").touch()
    for name in ("E=1,NVIDIA_H200.json", "E=2,NVIDIA_H200.json", "E=2,NVIDIA_H100_80GB_HBM3.json"):
        (configs / name).touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    monkeypatch.delenv("VLLM_TUNED_CONFIG_FOLDER", raising=False)
    with environment.h200_tile_tables():
        assert os.listdir(os.environ["VLLM_TUNED_CONFIG_FOLDER"]) == ["E=1,NVIDIA_H100_80GB_HBM3.json"]
    assert "VLLM_TUNED_CONFIG_FOLDER" not in os.environ
