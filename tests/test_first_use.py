"""On an untried GPU a kernel is checked before it is trusted. `MOEFUSE_FIRST_USE_CHECK=1` makes any device such."""

import pytest
import torch
from support import (
    CPU,
    Target,
    adapted,
    assert_right,
    assert_right_gradients,
    experts_case,
    layer_case,
    module_of,
    quantized,
    run,
)

import moefuse
from moefuse import backends
from moefuse.ops import first_use, prepared


def as_a_new_process():
    for state in (first_use._verdicts, backends._withdrawn, prepared._prepared):
        state.clear()
    backends._warn_once.cache_clear()


@pytest.fixture(autouse=True)
def untried(monkeypatch, tmp_path):
    monkeypatch.setenv(first_use.VARIABLE, "1")
    monkeypatch.setenv("MOEFUSE_CACHE_DIR", str(tmp_path))
    as_a_new_process()
    yield
    as_a_new_process()


@pytest.fixture
def checks(monkeypatch):
    """The token counts of the checks that have run."""
    counts, checker = [], first_use.checker
    monkeypatch.setattr(first_use, "checker", lambda call: counts.append(call.tokens) or checker(call))
    return counts


def corrupt(monkeypatch, change=lambda out: out[:, :8].zero_()):
    prepare = backends.load("cpu").prepare

    def corrupted(problem, schedule=None):
        forward = prepare(problem, schedule)
        return lambda p, out, *rest: (forward(p, out, *rest), change(out))

    monkeypatch.setattr(backends.load("cpu"), "prepare", corrupted)
    monkeypatch.setattr(backends.load("triton"), "unavailable", lambda device: "its interpreter is slow")


def test_right_kernels_pass(target, checks, caplog):
    assert_right(target, layer_case(target))
    assert checks == [4] * (target.backend != "reference") and not caplog.text


def test_every_kind_of_call_can_be_checked(checks, caplog):
    replaying = layer_case(CPU, 600) | {"ids": experts_case(CPU, 600)["ids"]}
    for case in (replaying, quantized(experts_case(CPU), "int4"), adapted(layer_case(CPU), down=8)):
        with torch.autocast("cpu"):
            assert_right(CPU, case)
    assert_right_gradients(CPU, layer_case(CPU, shared_width=32))
    assert checks[:2] == [512, 4] and not backends._withdrawn and "check" not in caplog.text


def test_a_variant_is_checked_once_for_all_batches_and_processes(checks):
    run(layer_case(CPU, 40)), run(layer_case(CPU, 41))
    as_a_new_process()
    run(layer_case(CPU, 42))
    assert checks == [40]
    run(layer_case(CPU, 42, width=64))
    assert checks == [40, 42]


def test_other_sources_are_checked_again(checks, monkeypatch):
    run(layer_case(CPU))
    as_a_new_process()
    monkeypatch.setattr(first_use, "_source_digest", lambda: "another release")
    run(layer_case(CPU))
    assert checks == [4, 4]


def test_a_wrong_kernel_is_logged_once_and_replaced(checks, monkeypatch, caplog):
    corrupt(monkeypatch)
    for _ in range(2):
        for tokens in (4, 5):
            assert_right(CPU, layer_case(CPU, tokens))
        assert caplog.text.count("'cpu' declines it: its kernels gave wrong results at their first use") == 1
        assert "wrong results" in module_of(layer_case(CPU)).explain().declined["cpu"]
        as_a_new_process(), caplog.clear()
    assert checks == [4]
    with moefuse.options(backend="cpu"), pytest.raises(ValueError, match=r"backend='cpu' cannot run.*wrong results"):
        run(layer_case(CPU))


def test_two_wrong_backends_are_logged_once_each(monkeypatch, caplog):
    corrupt(monkeypatch)
    load = backends.load
    monkeypatch.setattr(backends, "load", lambda name: load("cpu" if name == "mma" else name))
    assert_right(CPU, layer_case(CPU))
    assert [record.message.split(" declines")[0] for record in caplog.records] == [
        f"moefuse runs a call on 'reference', since {name!r}" for name in ("mma", "cpu")
    ]


def test_a_kernel_that_raises_is_replaced_for_this_process_alone(monkeypatch, caplog):
    with monkeypatch.context() as broken:
        corrupt(broken, lambda out: 1 / 0)
        assert_right(CPU, layer_case(CPU))
    assert "its kernels failed at their first use. ZeroDivisionError" in caplog.text
    as_a_new_process()
    run(layer_case(CPU))
    assert not backends._withdrawn


def test_a_capture_puts_the_check_off(checks, monkeypatch):
    corrupt(monkeypatch)
    with monkeypatch.context() as capturing:
        capturing.setattr(first_use, "_is_capturing", lambda device: True)
        assert not run(layer_case(CPU))[:, :8].any() and not checks
    assert_right(CPU, layer_case(CPU))


def test_weights_that_show_nothing_give_no_verdict(caplog, tmp_path):
    case = layer_case(CPU)
    assert not run(case, down=torch.zeros_like(case["down"])).any()
    assert "could not check 'cpu'" in caplog.text and not backends._withdrawn and not list(tmp_path.glob("checked/*"))


def test_experts_that_a_call_does_not_use_may_hold_anything(checks, caplog):
    case = experts_case(CPU, 40)
    case["ids"].clamp_(max=1), case["down"][2:].fill_(torch.nan)
    assert run(case).isfinite().all() and checks == [40] and not caplog.text


def test_the_variable_is_checked(checks, monkeypatch):
    for setting in ("0", "auto", ""):
        monkeypatch.setenv(first_use.VARIABLE, setting)
        as_a_new_process(), run(layer_case(CPU))
    assert not checks
    monkeypatch.setenv(first_use.VARIABLE, "yes")
    with pytest.raises(ValueError, match="MOEFUSE_FIRST_USE_CHECK is 'yes'; expected auto, 0 or 1"):
        run(layer_case(CPU, 5))


@pytest.mark.parametrize(("capability", "hip", "untried"), [((9, 0), None, 0), ((8, 9), None, 1), ((9, 0), "7.0", 1)])
def test_only_hopper_has_been_tried(capability, hip, untried, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert first_use.is_untried.__wrapped__(torch.device("cuda:0")) == untried


def test_a_packed_pair_of_halves_is_checked(checks, monkeypatch):
    case = quantized(layer_case(CPU), down="q8_0")
    case["gate_up"] = tuple(moefuse.quantize(half, "q4_0") for half in case["gate_up"].chunk(2, 1))
    with moefuse.options(backend="reference"):
        expected = run(case)
    corrupt(monkeypatch)
    assert torch.equal(run(case), expected) and checks == [4]


@pytest.mark.gpu
def test_a_corrupted_cuda_kernel_is_caught_after_a_capture(checks, monkeypatch, caplog):
    from moefuse.backends.cuda import nvrtc

    gpu, sources = Target("auto", "cuda"), nvrtc.kernel_sources
    case = layer_case(gpu, width=120)  # No other test has this width, so none is handed these kernels.
    if (name := module_of(case).explain(4).backend) == "triton":
        pytest.skip("this GPU does not run the CUDA kernels")

    def corrupted(folder):
        combine = sources(folder)["common/combine.cuh"].replace("fmaf(weight, wide[i]", "fmaf(weight, wide[i ^ 1]")
        return {**sources(folder), "common/combine.cuh": combine}

    monkeypatch.setattr(nvrtc, "kernel_sources", corrupted)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        run(case)
    assert not checks
    assert_right(gpu, case)
    assert module_of(case).explain(4).backend == "triton" and caplog.text.count(f"{name!r} declines it: its kern") == 1
