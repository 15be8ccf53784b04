"""The Triton kernels compile for each GPU family, and fit its shared memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
from compile_triton import SHARED_MEMORY

KERNELS = {"logits", "select", "up", "down", "count", "sort", "place", "gemm", "sum"}
TARGETS = [("cuda", "80"), pytest.param("cuda", "86", marks=pytest.mark.slow), ("cuda", "90"), ("cuda", "100")]


def compiled(*arguments):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, Path(__file__).with_name("compile_triton.py"), *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert not [kernel["name"] for kernel in kernels if kernel["races"]]
    return kernels


@pytest.mark.parametrize(("backend", "arch"), [*TARGETS, ("hip", "gfx942")])
def test_every_kernel_compiles(backend, arch):
    kernels = compiled(backend, arch, "every")
    assert {kernel["name"] for kernel in kernels} == {f"_{name}_kernel" for name in KERNELS}
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[arch]


@pytest.mark.parametrize(("backend", "arch"), [("cuda", "80"), ("cuda", "90"), ("hip", "gfx942")])
def test_every_format_compiles(backend, arch):
    kernels = compiled(backend, arch, "formats")
    assert {kernel["name"] for kernel in kernels} >= {"_up_kernel", "_down_kernel", "_gemm_kernel"}
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[arch]


@pytest.mark.parametrize(
    ("backend", "arch", "job"),
    [
        ("cuda", "90", "q4_k_m"),
        *(pytest.param(*own, "gguf", marks=pytest.mark.slow) for own in (("cuda", "86"), ("hip", "gfx942"))),
    ],
)
def test_ggufs_formats_compile(backend, arch, job):
    kernels = compiled(backend, arch, job)
    assert {kernel["name"] for kernel in kernels} >= {"_up_kernel", "_down_kernel", "_gemm_kernel"}
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[arch]


@pytest.mark.parametrize(
    ("backend", "arch"),
    [
        ("cuda", "90"),
        ("hip", "gfx942"),
        *(pytest.param("cuda", a, marks=pytest.mark.slow) for a in ("80", "86", "100")),
    ],
)
def test_every_precision_compiles(backend, arch):
    kernels = compiled(backend, arch, "precisions")
    assert sum(kernel["fp8_cores"] for kernel in kernels) == (0 if arch in ("80", "86") else 4)  # two layers in a8
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[arch]


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "arch"), [("cuda", "89"), ("cuda", "100"), ("cuda", "120"), ("hip", "gfx950")])
@pytest.mark.parametrize(("format", "native"), [("nvfp4", ("100", "120")), ("mxfp4", ("100", "120", "gfx950"))])
def test_a4_takes_the_fp4_cores(backend, arch, format, native):
    gemms = [kernel for kernel in compiled(backend, arch, format) if kernel["name"] == "_gemm_kernel"]
    assert [kernel["fp4_cores"] for kernel in gemms] == [arch in native] * 6
    assert max(kernel["shared"] for kernel in gemms) <= SHARED_MEMORY[arch]


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "arch"), [("cuda", "89"), ("cuda", "120"), ("hip", "gfx950")])
@pytest.mark.parametrize("job", ["every", "formats", "precisions", "training"])
def test_newer_gpus_compile(backend, arch, job):
    assert max(kernel["shared"] for kernel in compiled(backend, arch, job)) <= SHARED_MEMORY[arch]


def test_a_dense_shared_expert_takes_no_more_shared_memory_than_4_bit_weights():
    sizes = [kernel["shared"] for kernel in compiled("cuda", "90", "4 bits") if kernel["name"] == "_gemm_kernel"]
    assert all(beside < 1.1 * alone for alone, beside in zip(sizes[:6], sizes[6:], strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["80", "86", "89", "90", "100", "120"])
def test_the_forward_main_loops_do_not_spill(arch):
    assert {kernel["spilled"] for kernel in compiled("cuda", arch, "spills") if kernel["name"] == "_gemm_kernel"} == {0}


def test_the_backward_gemms_use_hoppers_units():
    gemms = [k for k in compiled("cuda", "90", "training") if k["name"] in ("_dgrad_kernel", "_wgrad_kernel")]
    assert len(gemms) >= 4 and all(kernel["wgmma"] and kernel["tma"] for kernel in gemms)
    assert not any(kernel["narrow_loads"] for kernel in gemms)
    assert max(kernel["spilled"] for kernel in gemms) <= 32  # a few of an epilogue's addresses
    assert max(kernel["shared"] for kernel in gemms) <= SHARED_MEMORY["90"]


@pytest.mark.parametrize(
    ("backend", "arch", "job"),
    [
        ("hip", "gfx942", "training"),
        pytest.param("cuda", "90", "training variants", marks=pytest.mark.slow),
        pytest.param("hip", "gfx942", "training variants", marks=pytest.mark.slow),
        *(
            pytest.param("cuda", arch, job, marks=pytest.mark.slow)
            for arch in ("80", "86", "100")
            for job in ("training", "training variants")
        ),
    ],
)
def test_training_compiles(backend, arch, job):
    kernels = compiled(backend, arch, job)
    assert {kernel["name"] for kernel in kernels} >= {"_dgrad_kernel", "_wgrad_kernel", "_routing_gradient_kernel"}
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[arch]


def test_token_counts_share_a_few_variants_that_load_whole_vectors():
    kernels = compiled("cuda", "90", "sweep")
    assert len(kernels) <= 20  # over nine kernels
    assert [kernel["name"] for kernel in kernels if kernel["narrow_loads"]] == []
