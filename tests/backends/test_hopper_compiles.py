"""NVRTC builds each schedule of the Hopper kernels without a GPU, and the host's view of a layer is right."""

import re

import packed_layers
import pytest
import torch
from machine_code import innermost_loops
from support import CPU, GPT_OSS, experts_case, layer_case, quantized

from moefuse import Activation, LoRA, QuantizedWeight, Routing, backends, quantize
from moefuse.backends.hopper import heuristics, source
from moefuse.backends.hopper.matrices import matrices_of, transposed_mask
from moefuse.functional import layer_problem
from moefuse.problem import Problem
from moefuse.settings import Options

pytest.importorskip("cuda.bindings.nvrtc")
from moefuse.backends.hopper import compiler, wgrad
from moefuse.backends.hopper.backward import mirrored_down, mirrored_gate_up

GROUPED = Routing(6, scoring="sigmoid", groups=4, top_groups=2, renormalize=True)
LAYERS = {
    "deepseek": {"experts": 160, "routing": GROUPED, "selection_bias": True, "shared_width": 72, "shared_gate": True},
    "gpt-oss": {"activation": GPT_OSS, "interleaved": True, "transposed": True, "bias": True, "router_bias": True},
    "ungated": {"activation": "gelu", "dtype": torch.float16, "shared_width": 256, "weight_on_input": True},
}


def problem_of(name):
    if name == "given ids":
        return Problem(**experts_case(CPU), expert_map=torch.arange(9))
    if name in packed_layers.LAYERS:
        case = packed_layers.LAYERS[name](CPU, 4)
        return layer_problem(**case) if "router" in case else Problem(**case)
    return layer_problem(**layer_case(CPU, **LAYERS[name]))


def with_adapters(problem, dtype=torch.bfloat16, **ranks):
    def lora(name):
        experts, rows, columns = getattr(problem, name).shape
        return LoRA(
            *(torch.empty(experts, *sizes, dtype=dtype) for sizes in ((ranks[name], columns), (rows, ranks[name])))
        )

    return problem.replace(**{f"{name}_lora": lora(name) for name in ranks})


def default_schedules(problem, **options):
    hopper, problem = backends.load("hopper"), problem.replace(options=Options(**options))
    batches = (problem.replace(x=problem.x[:1].expand(tokens, -1)) for tokens in range(1, 2049))
    return list(dict.fromkeys(hopper.schedules(batch)[0] for batch in batches))


def assert_compiles_with_a_pipelined_main_loop(problem, schedule, role=source.INFERENCE, undone=None):
    assert backends.load("hopper").declines(problem) is None
    assert_pipelined(*compiler.build(source.variant_of(problem, schedule, 132, role, undone).headers()))


def assert_pipelined(binary, report):
    assert binary.startswith(b"\x7fELF")
    assert not re.search("warning|Performance Loss", report)  # the second: ptxas serialised the wgmma instructions


@pytest.mark.parametrize("name", [*LAYERS, "given ids"])
@pytest.mark.parametrize("schedule", ["STREAM", "DECODE", "BATCH", "PREFILL"])
def test_dense_weights_compile(name, schedule):
    assert_compiles_with_a_pipelined_main_loop(problem_of(name), getattr(heuristics, schedule))


@pytest.mark.parametrize("name", packed_layers.LAYERS)
@pytest.mark.parametrize("schedule", ["STREAM", "PACKED_DECODE"])
def test_every_format_compiles(name, schedule):
    assert_compiles_with_a_pipelined_main_loop(problem_of(name), getattr(heuristics, schedule))


@pytest.mark.parametrize(
    ("name", "schedule"),
    [
        ("mxfp4_as_gpt_oss", "PACKED_NARROW"),
        ("fp8_blocks", "FP8_PRODUCTS"),
        ("fp8_rows_ungated", "FP8_PRODUCTS"),
        pytest.param("zero_points_in_float16", "PACKED_BATCH", marks=pytest.mark.slow),
        pytest.param("nvfp4_beside_a_dense_shared_expert", "PACKED_PREFILL", marks=pytest.mark.slow),
    ],
)
def test_wide_tiles_of_packed_weights_compile(name, schedule):
    assert_compiles_with_a_pipelined_main_loop(problem_of(name), getattr(heuristics, schedule))


@pytest.mark.parametrize(
    ("name", "schedule"),
    [("ungated", "STREAM"), ("gpt-oss", "DECODE"), ("deepseek", "PREFILL"), ("mxfp4_as_gpt_oss", "PACKED_DECODE")],
)
def test_saving_compiles(name, schedule):
    assert_compiles_with_a_pipelined_main_loop(problem_of(name), getattr(heuristics, schedule), source.Role(saves=True))


@pytest.mark.parametrize(
    ("name", "schedule", "ranks"),
    [
        ("deepseek", "STREAM", {"gate_up": 16, "down": 24}),
        ("ungated", "STREAM", {"gate_up": 3}),
        ("fp8_blocks", "STREAM", {"down": 64}),
        ("gpt-oss", "BATCH", {"gate_up": 64}),
        ("nvfp4_beside_a_dense_shared_expert", "PACKED_DECODE", {"gate_up": 8, "down": 40}),
        pytest.param("deepseek", "PREFILL", {"gate_up": 64, "down": 16}, marks=pytest.mark.slow),
        pytest.param("zero_points_in_float16", "PACKED_PREFILL", {"down": 16}, marks=pytest.mark.slow),
    ],
)
def test_adapters_compile(name, schedule, ranks):
    problem = with_adapters(problem_of(name), torch.float32, **ranks)
    assert_compiles_with_a_pipelined_main_loop(problem, getattr(heuristics, schedule))


@pytest.mark.parametrize(
    ("activation", "schedule"),
    [(GPT_OSS, "PREFILL"), *((Activation(name), "DECODE") for name in ("geglu", "geglu_tanh", "reglu", "relu2"))],
)
def test_the_gradient_of_the_pre_activations_compiles(activation, schedule):
    problem = mirrored_down(with_adapters(problem_of("given ids"), down=16).replace(interleaved=True))
    schedule = getattr(heuristics, schedule)._replace(few_tokens=False)
    assert_compiles_with_a_pipelined_main_loop(problem, schedule, source.Role(first_only=True), activation)


def test_the_gradient_of_x_compiles():
    problem = mirrored_gate_up(with_adapters(problem_of("given ids"), gate_up=16))
    assert_compiles_with_a_pipelined_main_loop(
        problem, heuristics.PREFILL, source.Role(second_only=True, adds_to_out=True)
    )


@pytest.mark.parametrize(("gathers_left", "dtype"), [(False, torch.bfloat16), (True, torch.float16)])
def test_the_weights_gradient_compiles(gathers_left, dtype):
    assert_pipelined(*compiler.build(wgrad.Variant(12, 328, 520, 3, gathers_left, dtype).headers(), "outer.cu"))


@pytest.mark.parametrize(
    ("name", "schedule"),
    [("deepseek", "PREFILL"), ("fp8_blocks", "FP8_PREFILL"), ("mxfp4_as_gpt_oss", "PACKED_NARROW")],
)
def test_no_wide_multiply_runs_beside_the_layers_products(name, schedule, tmp_path):
    binary, _ = compiler.build(source.variant_of(problem_of(name), getattr(heuristics, schedule), 132).headers())
    assert_main_loops_have_no_wide_multiply(innermost_loops(binary, "experts", tmp_path))


def test_no_wide_multiply_runs_beside_the_gradients_products(tmp_path):
    binary, _ = compiler.build(wgrad.Variant(12, 328, 520, 4, False, torch.bfloat16).headers(), "outer.cu")
    assert_main_loops_have_no_wide_multiply(innermost_loops(binary, "outer", tmp_path))


def assert_main_loops_have_no_wide_multiply(loops):
    """Each holds up the tensor cores, whichever warp runs it."""
    for work in ("LDGSTS", "GMMA"):
        opcodes = {opcode for loop in loops if any(work in opcode for opcode in loop) for opcode in loop}
        assert opcodes
        assert not [opcode for opcode in opcodes if opcode.startswith(("IMAD.WIDE", "IMAD.HI"))]


def test_partitions_compile():
    problem = problem_of("deepseek").replace(options=Options(partitions=3))
    assert_compiles_with_a_pipelined_main_loop(problem, backends.load("hopper").schedules(problem)[0])


def test_token_counts_share_a_few_variants():
    dense, fp8, nvfp4 = map(problem_of, ("ungated", "fp8_blocks", "nvfp4_beside_a_dense_shared_expert"))
    assert default_schedules(dense) == [heuristics.STREAM, heuristics.DECODE, heuristics.BATCH, heuristics.PREFILL]
    assert default_schedules(dense, batch_invariant=True) == [heuristics.BATCH, heuristics.PREFILL]
    assert [schedule.tile_tokens for schedule in default_schedules(nvfp4)] == [16, 16, 32, 64, 160, 160]
    assert default_schedules(fp8) == [heuristics.STREAM, heuristics.DECODE, heuristics.FP8_PRODUCTS]
    assert default_schedules(fp8, batch_invariant=True) == [heuristics.FP8_PRODUCTS]
    assert heuristics.FP8_PRODUCTS not in default_schedules(fp8, precision="a16")
    assert heuristics.FP8_PRODUCTS not in default_schedules(with_adapters(fp8, down=8))
    longer = dense.replace(x=dense.x[:1].expand(999, -1))
    assert source.variant_of(longer, heuristics.BATCH, 132) == source.variant_of(dense, heuristics.BATCH, 132)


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


def test_declines_adapters_that_it_cannot_run():
    hopper, problem = backends.load("hopper"), problem_of("given ids")
    assert "rank 64 at most" in hopper.declines(with_adapters(problem, down=65))
    assert "in partitions" in hopper.declines(with_adapters(problem, down=8).replace(options=Options(partitions=2)))


def test_declines_packed_weights_that_it_cannot_read():
    case, hopper = quantized(layer_case(CPU, hidden=256, width=96), "int4"), backends.load("hopper")
    up, dense = case["gate_up"], case["gate_up"].dequantize(torch.bfloat16)
    unreadable = {
        "groups of 96": quantize(dense, "int4", group_size=96),
        "groups of 16": quantize(dense, "int8", group_size=16),
        "not dense along a row": QuantizedWeight("int4", up.data, up.scale.mT.contiguous().mT),
        "not dense along one dimension": QuantizedWeight("int4", up.data.mT.contiguous().mT, up.scale),
    }
    for reason, weight in unreadable.items():
        assert reason in hopper.declines(layer_problem(**{**case, "gate_up": weight}))
    assert "no multiple of 32" in hopper.declines(layer_problem(**quantized(layer_case(CPU, width=48), "int8")))
    ragged_blocks = layer_problem(**quantized(layer_case(CPU, hidden=256, width=96), "fp8"))
    assert hopper.declines(ragged_blocks) is None
    assert "multiple of 64" in hopper.declines(ragged_blocks.replace(options=Options(precision="a8")))


def test_the_cache_spares_a_build_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEFUSE_CACHE_DIR", str(tmp_path))
    builds = []
    monkeypatch.setattr(compiler, "build", lambda headers, main: builds.append(headers) or (repr(headers).encode(), ""))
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
