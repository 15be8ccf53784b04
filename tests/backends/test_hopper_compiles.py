"""NVRTC builds each schedule of the Hopper kernels without a GPU, and the host's view of a layer is right."""

import itertools
import re
import struct

import packed_layers
import pytest
import torch
from machine_code import innermost_loops
from support import CPU, GPT_OSS, experts_case, layer_case, quantized

from moefuse import Activation, LoRA, QuantizedWeight, Routing, backends, quantize
from moefuse.backends.base import Needs
from moefuse.backends.cuda import abi, sm90
from moefuse.backends.cuda.matrices import Gemms, Role
from moefuse.backends.cuda.variant import variant_of
from moefuse.functional import layer_problem
from moefuse.problem import Problem
from moefuse.settings import Options

pytest.importorskip("cuda.bindings.nvrtc")
from moefuse.backends.cuda import nvrtc, small_steps, wgrad
from moefuse.backends.cuda.backward import HopperBackward

GROUPED = Routing(6, scoring="sigmoid", groups=4, top_groups=2, renormalize=True)
LAYERS = {
    "deepseek": {"experts": 160, "routing": GROUPED, "selection_bias": True, "shared_width": 72, "shared_gate": True},
    "gpt-oss": {"activation": GPT_OSS, "interleaved": True, "transposed": True, "bias": True, "router_bias": True},
    "ungated": {"activation": "gelu", "dtype": torch.float16, "shared_width": 256, "weight_on_input": True},
}


def problem_of(name):
    if name == "given ids":
        return Problem(**experts_case(CPU), expert_map=torch.arange(9))
    if make := (packed_layers.LAYERS | packed_layers.GGUF_LAYERS | packed_layers.W4A8_LAYERS).get(name):
        case = make(CPU, 4)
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


def variant(problem, schedule, gemms=None):
    return variant_of(sm90.backend, problem, gemms or Gemms.forward(problem), schedule, 132)


def assert_compiles_with_a_pipelined_main_loop(problem, schedule, gemms=None):
    assert backends.load("hopper").declines(problem) is None
    assert_pipelined(*nvrtc.build(sm90.backend, variant(problem, schedule, gemms).header()))


def assert_pipelined(binary, report):
    assert binary.startswith(b"\x7fELF")
    assert not re.search("warning|Performance Loss", report)  # the second: ptxas serialised the wgmma instructions


@pytest.mark.parametrize("name", [*LAYERS, "given ids"])
@pytest.mark.parametrize("schedule", ["GEMV", "DECODE", "BATCH", "PREFILL"])
def test_dense_weights_compile(name, schedule):
    assert_compiles_with_a_pipelined_main_loop(problem_of(name), getattr(sm90, schedule))


@pytest.mark.parametrize("schedule", ["GEMV", "BATCH"])
def test_the_most_experts_per_token_compile_beside_a_shared_expert(schedule):
    problem = layer_problem(**layer_case(CPU, experts=64, routing=Routing(32), shared_width=128))
    assert_compiles_with_a_pipelined_main_loop(problem, getattr(sm90, schedule))


@pytest.mark.parametrize("name", packed_layers.LAYERS)
@pytest.mark.parametrize("schedule", ["GEMV", "PACKED_DECODE"])
def test_every_format_compiles(name, schedule):
    assert_compiles_with_a_pipelined_main_loop(problem_of(name), getattr(sm90, schedule))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "q4_k_m")) for name in packed_layers.GGUF_LAYERS]
)
@pytest.mark.parametrize("schedule", ["GEMV", "PACKED_DECODE"])
def test_ggufs_formats_compile(name, schedule):
    assert_compiles_with_a_pipelined_main_loop(problem_of(name), getattr(sm90, schedule))


@pytest.mark.parametrize(
    ("name", "schedule"),
    [
        ("mxfp4_as_gpt_oss", "PACKED_SMALL"),
        pytest.param("q4_k_m", "PACKED_MEDIUM", marks=pytest.mark.slow),
        ("fp8_blocks", "FP8_MMA"),
        ("fp8_rows_ungated", "FP8_MMA"),
        pytest.param("zero_points_in_float16", "PACKED_BATCH", marks=pytest.mark.slow),
        pytest.param("nvfp4_beside_a_dense_shared_expert", "PACKED_BATCH", marks=pytest.mark.slow),
        pytest.param("nvfp4_beside_a_dense_shared_expert", "PACKED_PREFILL", marks=pytest.mark.slow),
    ],
)
def test_wide_tiles_of_packed_weights_compile(name, schedule):
    assert_compiles_with_a_pipelined_main_loop(problem_of(name), getattr(sm90, schedule))


@pytest.mark.parametrize("name", packed_layers.W4A8_LAYERS)
@pytest.mark.parametrize("schedule", ["W4A8_BATCH", pytest.param("W4A8_PREFILL", marks=pytest.mark.slow)])
def test_w4a8_compiles(name, schedule):
    problem = problem_of(name).replace(options=Options(precision="a8"))
    assert variant(problem, getattr(sm90, schedule)).layouts[0].folded
    assert_compiles_with_a_pipelined_main_loop(problem, getattr(sm90, schedule))


@pytest.mark.parametrize(
    ("name", "schedule"),
    [("ungated", "GEMV"), ("gpt-oss", "DECODE"), ("deepseek", "PREFILL"), ("mxfp4_as_gpt_oss", "PACKED_DECODE")],
)
def test_saving_compiles(name, schedule):
    problem = problem_of(name)
    gemms = Gemms.forward(problem)._replace(role=Role.SAVES)
    assert_compiles_with_a_pipelined_main_loop(problem, getattr(sm90, schedule), gemms)


@pytest.mark.parametrize(
    ("name", "schedule", "ranks"),
    [
        ("deepseek", "GEMV", {"gate_up": 16, "down": 24}),
        ("ungated", "GEMV", {"gate_up": 3}),
        ("fp8_blocks", "GEMV", {"down": 64}),
        ("gpt-oss", "BATCH", {"gate_up": 64}),
        ("nvfp4_beside_a_dense_shared_expert", "PACKED_DECODE", {"gate_up": 8, "down": 40}),
        pytest.param("deepseek", "PREFILL", {"gate_up": 64, "down": 16}, marks=pytest.mark.slow),
        pytest.param("zero_points_in_float16", "PACKED_PREFILL", {"down": 16}, marks=pytest.mark.slow),
    ],
)
def test_adapters_compile(name, schedule, ranks):
    problem = with_adapters(problem_of(name), torch.float32, **ranks)
    assert_compiles_with_a_pipelined_main_loop(problem, getattr(sm90, schedule))


@pytest.mark.parametrize(
    ("activation", "schedule"),
    [(GPT_OSS, "PREFILL"), *((Activation(name), "DECODE") for name in ("geglu", "geglu_tanh", "reglu", "relu2"))],
)
def test_the_down_dgrad_compiles(activation, schedule):
    problem = with_adapters(problem_of("given ids"), down=16).replace(interleaved=True, activation=activation)
    schedule = getattr(sm90, schedule)._replace(few_tokens=False)
    assert_compiles_with_a_pipelined_main_loop(problem, schedule, Gemms.dgrad(problem, Role.DOWN_DGRAD))


def test_the_gate_up_dgrad_compiles():
    problem = with_adapters(problem_of("given ids"), gate_up=16)
    assert_compiles_with_a_pipelined_main_loop(
        problem, sm90.PREFILL, Gemms.dgrad(problem, Role.GATE_UP_DGRAD)._replace(adds_to_out=True)
    )


@pytest.mark.parametrize(
    ("name", "role", "ranks"),
    [
        ("nvfp4_beside_a_dense_shared_expert", Role.GATE_UP_DGRAD, {"gate_up": 16}),
        ("integers_with_given_ids", Role.DOWN_DGRAD, {}),
        pytest.param("zero_points_in_float16", Role.DOWN_DGRAD, {"down": 16}, marks=pytest.mark.slow),
        pytest.param("mxfp4_as_gpt_oss", Role.GATE_UP_DGRAD, {}, marks=pytest.mark.slow),
        pytest.param("fp8_rows_ungated", Role.DOWN_DGRAD, {}, marks=pytest.mark.slow),
    ],
)
def test_dgrads_of_quantized_weights_compile(name, role, ranks):
    problem = with_adapters(problem_of(name), **ranks).routed_experts(torch.ones(4, 2), torch.ones(4, 2).int())
    assert_compiles_with_a_pipelined_main_loop(problem, sm90.PACKED_SMALL, Gemms.dgrad(problem, role))


@pytest.mark.parametrize("schedule", [sm90.GEMV, sm90.DECODE._replace(tiled_logits=True)])
def test_a_float32_router_replay_and_soft_caps_compile(schedule):
    activation = Activation("swiglu", gate_softcap=4.0, up_softcap=25.0, limit=7.0, limit_after=True)
    case = layer_case(CPU, router_dtype=torch.float32, shared_width=64, shared_gate=True, activation=activation)
    assert_compiles_with_a_pipelined_main_loop(layer_problem(**case, ids=torch.ones(4, 2).long()), schedule)


def test_the_small_steps_compile():
    assert_pipelined(*nvrtc.build(sm90.backend, small_steps.header(160, GROUPED, torch.bfloat16), "small_steps.cu"))


@pytest.mark.parametrize(("gathers_left", "dtype"), [(False, torch.bfloat16), (True, torch.float16)])
def test_the_wgrad_compiles(gathers_left, dtype):
    assert_pipelined(
        *nvrtc.build(sm90.backend, wgrad.Variant(12, 328, 520, 3, gathers_left, dtype).header(), "wgrad.cu")
    )


@pytest.mark.parametrize(
    ("name", "schedule"),
    [("deepseek", "PREFILL"), ("fp8_blocks", "FP8_PREFILL"), ("mxfp4_as_gpt_oss", "PACKED_SMALL")],
)
def test_no_wide_multiply_runs_beside_the_layers_wgmma(name, schedule, tmp_path):
    binary, _ = nvrtc.build(sm90.backend, variant(problem_of(name), getattr(sm90, schedule)).header())
    assert_main_loops_have_no_wide_multiply(innermost_loops(binary, "experts", tmp_path))


def test_no_wide_multiply_runs_beside_the_wgrads_wgmma(tmp_path):
    binary, _ = nvrtc.build(sm90.backend, wgrad.Variant(12, 328, 520, 4, False, torch.bfloat16).header(), "wgrad.cu")
    assert_main_loops_have_no_wide_multiply(innermost_loops(binary, "wgrad", tmp_path))


def assert_main_loops_have_no_wide_multiply(loops):
    """Each holds up the tensor cores, whichever warp runs it."""
    for work in ("LDGSTS", "GMMA"):
        opcodes = {opcode for loop in loops if any(work in opcode for opcode in loop) for opcode in loop}
        assert opcodes
        assert not [opcode for opcode in opcodes if opcode.startswith(("IMAD.WIDE", "IMAD.HI"))]


@pytest.mark.parametrize("router_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("splits", [1, 3, 16])
def test_each_block_of_the_routers_gemm_has_tokens_that_fit_it(router_dtype, splits):
    problem = layer_problem(**layer_case(CPU, experts=160, router_dtype=router_dtype))
    for tokens in (*range(1, 1200), 8191, 40_000):
        batch = problem.replace(x=problem.x[:1].expand(tokens, -1))
        columns, blocks = sm90.backend.logits_grid(batch, splits, 132)
        share = -(-tokens // (16 * blocks)) * 16  # as logits.cuh finds it
        assert (blocks - 1) * share < tokens <= blocks * share
        assert share <= sm90.backend.router_tokens(batch)
        assert columns * blocks * splits <= 132 or blocks == -(-tokens // sm90.backend.router_tokens(batch))


def test_the_short_k_steps_that_tuning_caches_name_are_still_offered():
    default, *others = sm90.backend.schedules(problem_of("mxfp4_scales_in_pairs"))
    assert default == sm90.PACKED_DECODE
    assert default._replace(packed_bytes=64, max_stages=8) in others


def test_a_struct_that_the_compiler_lays_out_otherwise_does_not_build():
    header = wgrad.Variant(12, 328, 520, 4, False, torch.bfloat16).header()
    with pytest.raises(RuntimeError, match="static assertion failed"):
        nvrtc.build(sm90.backend, header.replace("const int* slots; ", "int more; const int* slots; "), "wgrad.cu")


def test_arguments_are_packed_by_name():
    table = abi.Struct("Table", ("int", "count"), (abi.LORA, "loras[2]"), ("float", "scale"), ("int", "last"))
    tensor, packed = torch.empty(1), table.packer(["scale", "loras[1].b", "count"])([0.5, 2**40, -3])
    table.update(packed, {"loras[0].shrunk": tensor, "loras[0].a": None, "last": 7})
    assert packed == struct.pack("i6Qfi", -3, 0, 0, tensor.data_ptr(), 0, 2**40, 0, 0.5, 7)


def test_the_backward_pass_names_what_falls_to_triton():
    def describe(case):
        return HopperBackward(sm90.backend).describe(layer_problem(**case))

    case = layer_case(CPU, hidden=256, width=128)
    assert describe(case) == "hopper"
    assert describe(quantized(case, "int8")) == "hopper"
    reason = "(the routing weights are on the input)"
    expected = f"triton for gate_up dgrad {reason}, gate_up wgrad {reason}, the rest on hopper"
    assert describe({**case, "weight_on_input": True}) == expected
    assert describe(layer_case(CPU, hidden=256, width=64)).startswith("triton for down wgrad (a size is under 128")


def test_partitions_compile():
    problem = problem_of("deepseek").replace(options=Options(partitions=3))
    assert_compiles_with_a_pipelined_main_loop(problem, backends.load("hopper").schedules(problem)[0])


def test_token_counts_share_a_few_variants():
    dense, fp8, nvfp4 = map(problem_of, ("ungated", "fp8_blocks", "nvfp4_beside_a_dense_shared_expert"))
    assert default_schedules(dense) == [sm90.GEMV, sm90.DECODE, sm90.BATCH, sm90.PREFILL]
    invariant = [sm90.DECODE._replace(tiled_logits=True), sm90.BATCH, sm90.PREFILL]
    assert default_schedules(dense, batch_invariant=True) == invariant
    assert [schedule.tile_tokens for schedule in default_schedules(nvfp4)] == [16, 16, 32, 64, 160, 160]
    assert default_schedules(fp8) == [sm90.GEMV, sm90.DECODE, sm90.FP8_MMA]
    assert default_schedules(fp8, batch_invariant=True) == [sm90.FP8_MMA]
    assert sm90.FP8_MMA not in default_schedules(fp8, precision="a16")
    assert default_schedules(nvfp4, precision="a8") == list(sm90.W4A8_LADDER)
    assert sm90.FP8_MMA not in default_schedules(with_adapters(fp8, down=8))
    longer = dense.replace(x=dense.x[:1].expand(999, -1))
    assert variant(longer, sm90.BATCH) == variant(dense, sm90.BATCH)


@pytest.mark.parametrize("interleaved", [False, True])
def test_matrices_part_gate_and_up(interleaved):
    problem = layer_problem(**layer_case(CPU, width=24, interleaved=interleaved))
    halves = problem.gate_up.unflatten(1, (-1, 2)).unbind(2) if interleaved else problem.gate_up.chunk(2, 1)
    for matrix, half in zip(Gemms.forward(problem).matrices, halves, strict=False):
        assert torch.equal(problem.gate_up.as_strided(matrix.shape, matrix.strides, matrix.offset), half)
    assert Gemms.forward(problem).transposed_mask == 0


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"dtype": torch.float32}, "x is float32"),
        ({"width": 47}, "no multiple of 8"),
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
    mixed = layer_problem(**quantized(layer_case(CPU), "fp8", down="int4"))
    assert "both matrices in 4 bits" in hopper.declines(mixed.replace(options=Options(precision="a8")))


def test_a_packed_pair_is_taken_only_in_ggufs_formats():
    case = layer_case(CPU, hidden=256, width=256)
    for format, name in itertools.product(("q4_k", "int4"), ("hopper", "triton")):
        problem = layer_problem(
            **{**case, "gate_up": tuple(quantize(half, format) for half in case["gate_up"].chunk(2, 1))}
        )
        reason = backends.load(name).lacks(Needs.of(problem)) or backends.load(name).declines(problem)
        assert reason is None if format == "q4_k" else "scaled up" in reason


def test_the_cache_spares_a_build_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("MOEFUSE_CACHE_DIR", str(tmp_path))
    builds = []
    monkeypatch.setattr(
        nvrtc, "build", lambda architecture, header, main: builds.append(header) or (repr(header).encode(), "")
    )
    first, second = "one header", "another"
    assert [nvrtc.cached_binary(sm90.backend, header) for header in (first, first)] == [repr(first).encode()] * 2
    assert builds == [first]
    (file,) = tmp_path.rglob("*.cubin")
    file.write_bytes(file.read_bytes()[:-2])
    assert nvrtc.cached_binary(sm90.backend, first) == nvrtc.cached_binary(sm90.backend, first) == repr(first).encode()
    assert nvrtc.cached_binary(sm90.backend, second) == repr(second).encode()
    assert builds == [first, first, second]

    monkeypatch.setenv("MOEFUSE_CACHE_DIR", str(file))  # cannot be written to, even by root
    assert nvrtc.cached_binary(sm90.backend, first) == repr(first).encode()
