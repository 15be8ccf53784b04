"""NVRTC builds the `mma` kernels for each architecture without a GPU, and their schedules follow the device."""

import re

import packed_layers
import pytest
import torch
from machine_code import loops_around
from support import CPU, GGUF_FORMATS, layer_case, quantized
from test_hopper_compiles import LAYERS, problem_of, with_adapters

from moefuse import backends
from moefuse.backends.base import Needs
from moefuse.backends.cuda import nvrtc, sm80
from moefuse.backends.cuda.matrices import Gemms, Role
from moefuse.backends.cuda.variant import variant_of
from moefuse.functional import layer_problem
from moefuse.settings import Options

A100, SMALL_GPU = sm80.Gpu(108, 40 * 2**20), sm80.Gpu(20, 2 * 2**20)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def built(problem, schedule, target="sm_80", role=Role.INFERENCE):
    assert sm80.backend.declines(problem) is None
    architecture, gemms = sm80.built_for(target), Gemms.forward(problem)._replace(role=role)
    binary, report = nvrtc.build(architecture, variant_of(architecture, problem, gemms, schedule, 108).header())
    assert "warning" not in report
    return binary, report


def schedules(problem, tokens, gpu=A100, fp8_cores=False, **options):
    batch = problem.replace(x=problem.x[:1].expand(tokens, -1), options=Options(**options))
    return sm80.schedules(batch, gpu, fp8_cores)


@pytest.mark.parametrize(
    "name", [slow(name) for name in (*LAYERS, "given ids", *packed_layers.LAYERS, *packed_layers.GGUF_LAYERS)]
)
def test_every_schedule_fits_and_compiles(name):
    problem = problem_of(name)
    for schedule in {schedule for tokens in (1, 9, 20, 900) for schedule in schedules(problem, tokens)}:
        _, report = built(problem, schedule)
        static = re.search(r"for experts\n.*\n.*?(\d+) bytes smem", report)
        assert (int(static[1]) if static else 0) + sm80.backend.pipeline_bytes(schedule) <= 99 * 1024


@pytest.mark.parametrize("target", ["sm_80", *map(slow, ("sm_86", "sm_89", "sm_100a", "sm_120a"))])
@pytest.mark.parametrize("format", ["nvfp4", *map(slow, (None, "fp8", "int8", "int4", "mxfp4", *GGUF_FORMATS))])
def test_the_main_loops_do_not_spill(format, target, tmp_path):
    problem = layer_problem(**quantized(layer_case(CPU, hidden=512, width=256), format))
    assert_no_spills("HMMA", built(problem, schedules(problem, 900)[0], target)[0], tmp_path)


@pytest.mark.parametrize("target", ["sm_89", slow("sm_120a")])
@pytest.mark.parametrize("name", packed_layers.FP8_LAYERS)
def test_fp8_mma_takes_the_fp8_cores_and_does_not_spill(name, target, tmp_path):
    for schedule in schedules(problem := problem_of(name), 900, fp8_cores=True):
        assert_no_spills("QMMA", built(problem, schedule, target)[0], tmp_path)


def assert_no_spills(opcode, binary, folder):
    loops = loops_around(opcode, binary, "experts", folder)
    assert loops and not [opcode for loop in loops for opcode in loop if opcode.startswith(("LDL", "STL"))]


@pytest.mark.parametrize(("name", "target"), [("gpt-oss", "compute_80"), slow("mxfp4_as_gpt_oss", "compute_89")])
def test_adapters_and_saving_build_to_ptx(name, target):
    ptx, _ = built(with_adapters(problem_of(name), gate_up=64, down=8), sm80.DECODE, target, Role.SAVES)
    assert f".target sm_{target[-2:]}".encode() in ptx and ptx.endswith(b"\0")
    assert not re.search(rb"griddepcontrol|stmatrix|try_wait|cluster|cp\.async\.bulk", ptx)


def test_the_target_is_the_devices_own_unless_told(monkeypatch):
    monkeypatch.delenv("MOEFUSE_MMA_PTX", raising=False)
    assert sm80.target_of(120) == "sm_120a" and sm80.built_for("sm_120a").pdl
    monkeypatch.setenv("MOEFUSE_MMA_PTX", "compute_89")
    assert sm80.target_of(90) == "compute_89" and not sm80.built_for("compute_89").pdl
    with pytest.raises(ValueError, match="MOEFUSE_MMA_PTX is 'compute_89'; on sm_86 expected compute_80"):
        sm80.target_of(86)


def test_schedules_follow_the_device_and_the_options():
    problem = layer_problem(**quantized(layer_case(CPU, hidden=32, width=512, experts=8), "int4"))
    assert [schedules(problem, tokens, SMALL_GPU)[0].tile_tokens for tokens in (9, 20, 900)] == [16, 32, 64]
    assert [schedules(problem, 20, gpu)[0].consumers for gpu in (A100, SMALL_GPU)] == [1, 2]
    assert schedules(problem, 20, max_sms=20)[0].consumers == 2
    assert schedules(problem, 1)[0].gemv
    assert all(own.tiled_logits and not own.gemv for own in schedules(problem, 1, batch_invariant=True))


def test_fp8_mma_is_for_fp8_weights_on_many_rows_from_sm_89(monkeypatch):
    problem, mma = problem_of("fp8_blocks"), backends.load("mma")
    taken = [schedules(problem, tokens, fp8_cores=True)[0].fp8_mma for tokens in (9, 20, 900)]
    assert taken == [False, False, True] and not schedules(problem, 900)[0].fp8_mma
    assert not schedules(problem, 900, fp8_cores=True, batch_invariant=True)[0].fp8_mma
    assert schedules(problem, 1, fp8_cores=True, precision="a8")[0].fp8_mma
    a8 = Options(precision="a8")
    assert "precision='a8' with mxfp4" in mma.lacks(Needs.of(problem_of("mxfp4_as_gpt_oss").replace(options=a8)))
    for target, reason in {"sm_86": "precision='a8' needs compute capability 8.9", "sm_89": None}.items():
        monkeypatch.setattr(mma, "architecture", lambda device, target=target: sm80.built_for(target))
        assert mma.declines(problem.replace(options=a8)) == reason
    assert "not on a GPU" in mma.unavailable(torch.device("cpu"))


def test_auto_leaves_long_batches_that_it_does_not_dequantize_to_triton_without_a_warning(monkeypatch, caplog):
    for name, absent in {"mma": None, "cpu": "absent", "triton": None}.items():
        monkeypatch.setattr(backends.load(name), "unavailable", lambda device, absent=absent: absent)

    def chosen(tokens, format=None, target="sm_89", **options):
        monkeypatch.setattr(backends.load("mma"), "architecture", lambda device: sm80.built_for(target))
        case = quantized(layer_case(CPU, tokens, hidden=256, width=128), format)
        problem = layer_problem(**case).replace(options=Options(**options))
        choice = backends.dispatch(problem.options.backend, problem.x.device, problem)
        backends.log_fallback(choice, problem)
        return choice.backend

    assert [chosen(96), chosen(97), chosen(1, batch_invariant=True)] == ["mma", "triton", "triton"]
    assert chosen(900, "int4") == chosen(900, backend="mma") == "mma"
    assert [chosen(96, "fp8"), chosen(97, "fp8"), chosen(97, "fp8", precision="a8")] == ["mma", "triton", "triton"]
    assert chosen(900, "fp8", "sm_86") == chosen(900, "fp8", precision="a16") == "mma"
    assert chosen(900, "fp8", precision="a8", batch_invariant=True) == "mma"
    monkeypatch.setattr(backends.load("triton"), "unavailable", lambda device: "absent")
    assert chosen(900) == "mma" and not caplog.text
