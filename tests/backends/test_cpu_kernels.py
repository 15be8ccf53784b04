"""Both C++ kernels run in each instruction set that this machine has."""

import math
from unittest import mock

import pytest
import torch
from cpu_support import DTYPES, EVERYTHING, instruction_set, kernel, product_case, unit_case, with_outliers
from support import (
    CPU,
    FORMATS,
    GPT_OSS,
    allowance,
    assert_close,
    assert_right,
    assert_same_bits,
    exact,
    experts_case,
    for_tokens,
    layer_case,
    normal,
    quantized,
    run,
)

from moefuse import Activation, QuantizedWeight, Routing, options, quantize, route
from moefuse.activations import ACTIVATIONS
from moefuse.backends.cpu import backend, extension, quantization
from moefuse.backends.cpu.heuristics import schedules
from moefuse.functional import layer_problem
from moefuse.problem import Problem
from moefuse.settings import Options

__all__ = ["instruction_set", "kernel"]  # These are fixtures.
AS_INTEGERS = ("int4", "mxfp4", "nvfp4", "int8")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("hidden", "width"), [(1, 1), (47, 33), (290, 261)])
def test_dense_weights(kernel, dtype, transposed, hidden, width):
    case = layer_case(CPU, 13, hidden=hidden, width=width, dtype=dtype, transposed=transposed, **EVERYTHING)
    assert_right(CPU, case)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("hidden", "width"), [(32, 96), (544, 288)])
def test_quantized_weights_to_float32_accuracy(kernel, format, hidden, width):
    assert_right(
        CPU, quantized(layer_case(CPU, 13, hidden=hidden, width=width, dtype=torch.float32, **EVERYTHING), format)
    )


@pytest.mark.parametrize("group_size", [8, 24, 128, 256, 999])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_zero_points_and_short_last_groups(kernel, group_size, dtype):
    case = experts_case(CPU, 7, hidden=302, width=271, dtype=dtype)
    up = quantize(case["gate_up"].half(), "int4", group_size=group_size)
    zero = (normal(*up.scale.shape) * 3 + 8).clamp(0, 15).byte()
    case["gate_up"] = QuantizedWeight("int4", up.data, up.scale, zero=zero, group_size=group_size)
    for format in ("int8", "fp8"):
        assert_right(CPU, {**case, "down": quantize(case["down"], format, group_size=group_size // 2 // 4 * 4)})


@pytest.mark.parametrize("format", AS_INTEGERS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_largest_integer_sums_do_not_overflow(kernel, format, dtype):
    signs = torch.tensor([1.0, -1])[:, None].expand(2, 64)
    sizes = (1, 1 + 2**-7, 2 - 2**-5, 2 - 2**-6, 2 - 3 * 2**-8 - 2**-23, 2 - 2**-7, 2 - 2**-10, 2 - 2**-23)
    x = torch.cat([size * signs for size in sizes]).to(dtype)
    assert_right(CPU, product_case(x, quantize((6 * signs).repeat(32, 1)[None], format)))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("weight", [0, 0.01], ids=["ignored", "used"])
def test_outliers_cost_the_other_activations_no_accuracy(kernel, format, dtype, weight):
    down = normal(1, 512, 512, seed=1) / 256
    down[..., [5, 300]] = weight
    case = product_case(with_outliers(dtype), quantize(down, format))
    y, expected = run(case), exact(case)
    errors, unavoidable = ((own.double() - expected).norm(dim=1) for own in (y, expected.to(dtype)))
    allowed = allowance(dtype) * expected.norm(dim=1) if dtype == torch.float32 else 1.02 * unavoidable
    assert (errors <= allowed).all(), errors / allowed


@pytest.mark.parametrize("format", AS_INTEGERS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_neighbours_outliers_change_no_bit(kernel, format, dtype):
    x, down = with_outliers(dtype), quantize(normal(1, 512, 512, seed=1) / 256, format)
    assert_same_bits(run(product_case(x, down)), torch.cat([run(product_case(row[None], down)) for row in x]))


@pytest.mark.parametrize("tokens", range(1, 18))
def test_every_height_of_tile(kernel, tokens):
    case = experts_case(CPU, tokens, hidden=64, width=32, experts=1, top_k=1, activation=GPT_OSS, interleaved=True)
    assert_right(CPU, quantized(case, down="mxfp4"))


def every_code(format):
    """Make rows whose first weight takes each value or scale that the format has, and whose others are zero."""
    codes = torch.arange(256).byte()[None, :, None]
    if format == "float16":
        return torch.nn.functional.pad(torch.arange(2**16).short().view(torch.float16)[None, :, None], (0, 31))
    if format in ("fp8", "int8"):
        data = torch.nn.functional.pad(codes, (0, 31)).view(torch.int8 if format == "int8" else torch.float8_e4m3fn)
        return QuantizedWeight(format, data, torch.ones(1, 256, 1))
    data = torch.nn.functional.pad(codes % 16 + (codes >= 254), (0, 15)).byte() % 16
    if format == "mxfp4":
        return QuantizedWeight(format, data, torch.where(codes == 254, 127, codes))
    return QuantizedWeight(format, data, codes.repeat(1, 1, 2).view(torch.float8_e4m3fn), torch.ones(1))


@pytest.mark.parametrize("format", ["float16", "fp8", "int8", "nvfp4", "mxfp4"])
def test_every_code_is_dequantized_exactly(kernel, format):
    down = every_code(format)
    values = down if format == "float16" else down.dequantize(torch.float32)
    x = torch.eye(1, values.shape[1], dtype=values.dtype)
    y = run(unit_case(x, torch.eye(32, values.shape[1], dtype=x.dtype)[None], down))
    torch.testing.assert_close(y, values[..., 0], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_results_are_rounded_as_torch_rounds(dtype):
    near = torch.arange(2**16).short().view(dtype).float().view(torch.int32)
    tie = 2 ** (15 if dtype == torch.bfloat16 else 12)
    sums = torch.cat([near + step for step in (0, tie - 1, tie, tie + 1)]).view(torch.float32)
    sums = torch.cat([sums, torch.arange(64) * 2.0**-26, torch.tensor([1e9, -1e9])])
    x = torch.zeros(1, len(sums), dtype=dtype)
    y = run(unit_case(x, x[None], x[..., None]), down_bias=sums[None])
    torch.testing.assert_close(y[0], sums.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_over_their_whole_range(name):
    gates = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-1e9, -200, -88, 88, 200, 1e9, math.nan])])
    activation, one = Activation(name), torch.ones(1, 1, 1)
    gate_up = torch.eye(1 + activation.gated, 1)[None]
    case = unit_case(gates[:, None], gate_up, one, activation)
    case["gate_up_bias"] = 1 - gate_up[..., 0]
    torch.testing.assert_close(run(case).double(), exact(case), rtol=1e-6, atol=5e-7, equal_nan=True)


@pytest.mark.parametrize("gain", [2.0**-80, 2.0**50])
def test_four_bit_products_keep_float32_accuracy_at_any_size(kernel, gain):
    case = quantized(experts_case(CPU, 3, dtype=torch.float32, activation="relu"), "nvfp4")
    case["x"] *= gain * normal(3, 128, seed=9).mul(3).exp()
    assert_right(CPU, case)


@pytest.mark.parametrize("format", [None, *FORMATS])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_one_bad_element_spoils_its_token_alone(kernel, format, bad):
    case = quantized(layer_case(CPU, 9, hidden=160, width=96, shared_width=32), format)
    expected = run(case)
    case["x"][4, 77] = bad
    y, good = run(case), torch.arange(9) != 4
    assert_same_bits(y[good], expected[good])
    assert not y[4].isfinite().any()


@pytest.mark.parametrize("layout", ["dense", "transposed", "int4", "fp8"])
@pytest.mark.parametrize("tokens", [2, 61])  # One thread routes and sums a few.
def test_threads_and_task_sizes_change_no_bit(kernel, layout, tokens):
    case = layer_case(CPU, tokens, hidden=160, width=224, transposed=layout == "transposed", **EVERYTHING)
    case = quantized(case, layout if layout in FORMATS else None)
    problem, expected, before = layer_problem(**case), run(case), torch.get_num_threads()
    try:
        for threads, task_tokens, task_columns in ((1, 1, 32), (2, 5, 64), (3, 384, 1024), (7, 16, 96)):
            torch.set_num_threads(threads)
            schedule = backend.schedules(problem)[0]._replace(task_tokens=task_tokens, task_columns=task_columns)
            y = torch.empty_like(expected)
            backend.prepare(problem, schedule)(problem, y, None)
            assert_same_bits(y, expected)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("tokens", [1, 8, 300])
def test_every_schedule_is_right_and_under_batch_invariance_the_same(tokens):
    case = layer_case(CPU, tokens, **EVERYTHING)
    for invariant in (False, True):
        with options(batch_invariant=invariant):
            problem, y, alone = layer_problem(**case), torch.empty_like(case["x"]), run(for_tokens(case, slice(1)))
        for schedule in backend.schedules(problem):
            backend.prepare(problem, schedule)(problem, y.fill_(math.nan), None)
            assert_right(CPU, case, y)
            if invariant:
                assert_same_bits(y[:1], alone)


ROUTINGS = [
    (Routing(5, renormalize=True), 5),
    (Routing(6, scoring="sqrt_softplus", renormalize=True, scale=1.5), 47),
    (Routing(6, groups=8, top_groups=3, scale=16.0), 160),
    (Routing(3, scoring="sigmoid", groups=3, top_groups=1, group_score="top2"), 9),
    (Routing(2, groups=4, top_groups=2), 4),
    (Routing(64, scoring="sigmoid", renormalize=True), 8192),
]


@pytest.mark.parametrize(("routing", "experts"), ROUTINGS)
@pytest.mark.parametrize("biased", [False, True])
def test_the_layer_routes_as_the_specification(routing, experts, biased):
    case = layer_case(CPU, 16, routing=routing, experts=experts, hidden=8, width=1, selection_bias=biased)
    case["x"][8], case["x"][9], case["x"][10, 0], case["x"][11, 1] = 0, math.nan, math.inf, -math.inf
    case["x"][12:] *= 100
    logits, weights, ids, _ = run(case, return_routing=True)[1]
    with options(backend="reference"):
        expected_weights, expected_ids = route(logits, routing, selection_bias=case.get("selection_bias"))
    assert_close(logits[:8], case["x"][:8].double() @ case["router"].double().T, allowance(torch.float32))
    assert ids.tolist() == expected_ids.tolist()
    torch.testing.assert_close(weights, expected_weights, equal_nan=True)


def test_what_the_kernels_cannot_read_goes_to_torch_with_a_reason(caplog):
    caplog.set_level("INFO", "moefuse")
    case = layer_case(CPU)
    packed = quantize(case["down"], "int4")
    unreadable = {
        "neither the rows nor the columns of down": case["down"].repeat_interleave(2, 2)[..., ::2],
        "down is in groups of 12, which is no multiple of 8": quantize(case["down"], "int4", group_size=12),
        "the rows of down.scale": QuantizedWeight("int4", packed.data, packed.scale.mT.contiguous().mT),
    }
    run(case)
    assert not caplog.text
    for reason, down in unreadable.items():
        assert_right(CPU, {**case, "down": down})
        assert reason in caplog.text


def test_a_strided_router_and_misaligned_parts(kernel):
    case = quantized(layer_case(CPU, 5), down="int4")
    case["router"] = case["router"].repeat_interleave(2, 1)[:, ::2]
    for part in ("data", "scale"):
        tensor = getattr(case["down"], part)
        setattr(case["down"], part, torch.nn.functional.pad(tensor, (1, 2), value=255)[..., 1:-2])
    assert_right(CPU, case)


def test_only_large_dense_groups_go_to_torch_for_its_bfloat16_units():
    def through_torch(tokens, has_units=True, dtype=torch.bfloat16, **changes):
        x, gate_up, down = (torch.empty(shape, dtype=dtype, device="meta") for shape in shapes(tokens))
        ids = torch.empty(tokens, 2, device="meta")
        return schedules(Problem(x=x, gate_up=gate_up, down=down, ids=ids, options=Options(**changes)), has_units)[
            0
        ].through_torch

    def shapes(tokens):
        return (tokens, 4096), (8, 8192, 4096), (8, 4096, 4096)

    assert through_torch(4096) and not through_torch(16)
    assert not through_torch(4096, has_units=False) and not through_torch(4096, dtype=torch.float16)
    assert not through_torch(4096, batch_invariant=True)


def test_an_instruction_set_that_is_not_there_is_refused(monkeypatch):
    monkeypatch.setenv(extension.VARIABLE, "avx9")
    with pytest.raises(ValueError, match=r"MOEFUSE_CPU_KERNELS is 'avx9'; expected torch or one of .*baseline"):
        run(layer_case(CPU))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_quantizing_to_int4_gives_the_formats_own_bits(dtype):
    sizes = torch.logspace(-44 if dtype != torch.float16 else -8, 4, 70)[:, None]
    weight = (normal(3, 70, 96) * sizes).to(dtype)
    weight[0, 5], weight[1, 40, :32] = 0, torch.arange(-15, 17).clamp(max=15) / 2  # These lie halfway between codes.
    with mock.patch.object(quantization.formats, "quantize") as in_torch:
        actual = quantization.quantize(weight, "int4")
    expected = quantize(weight, "int4")
    assert not in_torch.called and actual.scale.dtype == expected.scale.dtype
    assert torch.equal(actual.data, expected.data) and torch.equal(actual.scale, expected.scale)
    for bad in (torch.nan, -torch.inf):
        weight[2, 69, 95] = bad
        with pytest.raises(ValueError, match=r"weight\[2\] holds NaN or infinity"):
            quantization.quantize(weight, "int4")
