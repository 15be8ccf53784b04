"""A layer in partitions, under a cap on its SMs, and on each of Triton's schedules."""

import pytest
import torch
from support import Target, assert_right, assert_same_bits, experts_case, layer_case, poison, quantized, run

import moefuse
from moefuse import backends
from moefuse.functional import layer_problem

SIZES = {"hidden": 160, "width": 144, "shared_width": 48}
SPLITS = [{"partitions": 2}, {"partitions": 3, "max_sms": 2}, {"max_sms": 3}]
GPU = torch.cuda.is_available()
TRITON = pytest.param(Target("triton", "cuda" if GPU else "cpu"), marks=[pytest.mark.gpu] * GPU)
on_triton = pytest.mark.parametrize("target", [TRITON], ids=["triton"], indirect=True)


def run_with(case, **options):
    with moefuse.options(**options):
        return run(case)


@pytest.mark.sample("4-{'partitions': 3")
@pytest.mark.parametrize("split", SPLITS, ids=str)
@pytest.mark.parametrize("tokens", [1, 4, 150])
def test_the_result_is_right(target, tokens, split):
    case = layer_case(target, tokens, **SIZES, shared_gate=True, bias=True)
    poison(target.device)
    assert_right(target, case, run_with(case, **split))


@pytest.mark.sample("None")
@pytest.mark.declines("precision=")
@pytest.mark.parametrize(("format", "precision"), [(None, "a16"), ("fp8", "a8"), ("nvfp4", "a4")])
def test_batch_invariant_bits_are_the_unpartitioned_ones(target, format, precision):
    case = quantized(layer_case(target, 5, **SIZES), format)
    with moefuse.options(batch_invariant=True, precision=precision):
        assert_same_bits(run_with(case, partitions=2), run(case))


@pytest.mark.declines("no multiple of 8")
def test_more_partitions_than_columns(target):
    case = experts_case(target, hidden=47, width=47, interleaved=True)
    assert_right(target, case, run_with(case, partitions=5))


@pytest.mark.parametrize(("format", "precision"), [("int4", "a16"), ("fp8", "a8"), ("nvfp4", "a4")])
def test_partitions_change_no_quantized_result_on_a_cpu(format, precision):
    case = quantized(layer_case(Target("cpu", "cpu"), **SIZES, dtype=torch.float32), format)
    with moefuse.options(precision=precision):
        torch.testing.assert_close(run_with(case, partitions=2), run(case))


@pytest.mark.sample
@on_triton
def test_no_gemm_exceeds_its_share_of_the_sms(target, monkeypatch):
    from moefuse.backends.triton import gemm

    kernel, grids = gemm._gemm_kernel, []

    class Counted:
        def __getitem__(self, grid):
            grids.append(grid)
            return kernel[grid]

    monkeypatch.setattr(gemm, "_gemm_kernel", Counted())
    case = layer_case(target, 1, **SIZES, shared_gate=True, bias=True)
    run_with(case, max_sms=3)
    run_with(case, max_sms=2, partitions=2)
    assert grids == [(3,)] * 2 + [(1,)] * 4


def test_a_graph_holds_every_stream(gpu_target):
    target = gpu_target
    case, graph = layer_case(target, 150, **SIZES, shared_gate=True, bias=True), torch.cuda.CUDAGraph()
    with moefuse.options(partitions=2):
        run(case)
        with torch.cuda.graph(graph):
            y = run(case)
        for _ in range(20):
            case["x"].copy_(case["x"].roll(1, 1))
            graph.replay()
            assert_same_bits(y, run(case))
    assert_right(target, case, y)


def on_each_schedule(case, **options):
    with moefuse.options(**options):
        problem = layer_problem(**case)
    backend = backends.load("triton")
    schedules = backend.schedules(problem)
    assert 2 <= len(set(map(repr, schedules))) == len(schedules) <= 8
    outputs = [torch.full_like(case["x"], torch.nan) for _ in schedules]
    for schedule, out in zip(schedules, outputs, strict=True):
        backend.prepare(problem, schedule)(problem, out, None)
    assert_same_bits(outputs[0], run_with(case, **options))
    return outputs


@pytest.mark.slow
@on_triton
@pytest.mark.parametrize("tokens", [1, 40])
def test_every_schedule_is_right(target, tokens):
    case = layer_case(target, tokens)
    for y in on_each_schedule(case):
        assert_right(target, case, y)


@pytest.mark.sample
@on_triton
def test_batch_invariant_schedules_give_the_same_bits(target):
    first, *others = on_each_schedule(layer_case(target), batch_invariant=True)
    for y in others:
        assert_same_bits(y, first)
