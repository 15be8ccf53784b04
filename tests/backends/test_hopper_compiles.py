"""NVRTC builds each schedule of the Hopper kernels without a GPU, and the host's view of a layer is right."""

import re

import pytest
import torch
from support import CPU, GPT_OSS, experts_case, layer_case

from moefuse import Routing, backends
from moefuse.backends.hopper import source
from moefuse.backends.hopper.matrices import matrices_of, transposed_mask
from moefuse.functional import layer_problem
from moefuse.problem import Problem
from moefuse.settings import Options
from moefuse.tuning import hopper as tuning

pytest.importorskip("cuda.bindings.nvrtc")
from moefuse.backends.hopper import compiler

GROUPED = Routing(6, scoring="sigmoid", groups=4, top_groups=2, renormalize=True)
LAYERS = {
    "deepseek": {"experts": 160, "routing": GROUPED, "selection_bias": True, "shared_width": 72, "shared_gate": True},
    "gpt-oss": {"activation": GPT_OSS, "interleaved": True, "transposed": True, "bias": True, "router_bias": True},
    "ungated": {"activation": "gelu", "dtype": torch.float16, "shared_width": 256, "weight_on_input": True},
}


def problem_of(name):
    if name == "given ids":
        return Problem(**experts_case(CPU), expert_map=torch.arange(9))
    return layer_problem(**layer_case(CPU, **LAYERS[name]))


@pytest.mark.parametrize("name", [*LAYERS, "given ids"])
@pytest.mark.parametrize("schedule", ["STREAM", "DECODE", "BATCH", "PREFILL"])
def test_compiles_with_a_pipelined_main_loop(name, schedule):
    binary, report = compiler.build(source.variant_of(problem_of(name), getattr(tuning, schedule), 132).headers())
    assert binary.startswith(b"\x7fELF")
    assert not re.search("warning|Performance Loss", report)  # the second: ptxas serialised the wgmma instructions


def test_token_counts_share_four_variants():
    problem = problem_of("deepseek")
    batches = [problem._replace(x=problem.x[:1].expand(tokens, -1)) for tokens in range(1, 8193)]
    assert len({source.variant_of(p, tuning.schedule(p, False), 132) for p in batches}) == 4
    invariant = {tuning.schedule(p._replace(options=Options(batch_invariant=True)), False) for p in batches}
    assert invariant == {tuning.BATCH, tuning.PREFILL}


@pytest.mark.parametrize("interleaved", [False, True])
def test_matrices_part_gate_and_up(interleaved):
    problem = layer_problem(**layer_case(CPU, width=24, interleaved=interleaved))
    halves = problem.gate_up.unflatten(1, (-1, 2)).unbind(2) if interleaved else problem.gate_up.chunk(2, 1)
    for matrix, half in zip(matrices_of(problem), halves, strict=False):
        assert torch.equal(problem.gate_up.as_strided(matrix.shape, matrix.strides, matrix.offset), half)
    assert transposed_mask(problem) == 0


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"dtype": torch.float32}, "x is float32"),
        ({"width": 47}, "no multiple of 8"),
        ({"router_dtype": torch.float32}, "another dtype"),
        ({"experts": 1025, "hidden": 8, "width": 8}, "at most 1024 experts"),
    ],
)
def test_declines_with_a_reason(changes, reason):
    assert reason in backends.load("hopper").declines(layer_problem(**layer_case(CPU, **changes)))


def test_the_cache_spares_a_build_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEFUSE_CACHE_DIR", str(tmp_path))
    builds = []
    monkeypatch.setattr(compiler, "build", lambda headers: builds.append(headers) or (repr(headers).encode(), ""))
    first, second = {"a": "1"}, {"a": "2"}
    assert [compiler.cached_binary(headers) for headers in (first, first)] == [repr(first).encode()] * 2
    assert builds == [first]
    (file,) = tmp_path.rglob("*.cubin")
    file.write_bytes(file.read_bytes()[:-2])
    assert compiler.cached_binary(first) == compiler.cached_binary(first) == repr(first).encode()
    assert compiler.cached_binary(second) == repr(second).encode()
    assert builds == [first, first, second]

    monkeypatch.setenv("MOEFUSE_CACHE_DIR", str(file))  # cannot be written to, even by root
    assert compiler.cached_binary(first) == repr(first).encode()
