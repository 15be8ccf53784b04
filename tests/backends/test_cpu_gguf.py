"""GGUF's formats run in the C++ kernels, in each instruction set that this machine has."""

import math

import pytest
import torch
from cpu_support import DTYPES, EVERYTHING, instruction_set, kernel, product_case, with_outliers
from support import (
    CPU,
    GGUF_FORMATS,
    allowance,
    assert_close,
    assert_right,
    assert_right_gradients,
    assert_same_bits,
    exact,
    experts_case,
    gradients,
    layer_case,
    normal,
    quantized,
    random_blocks,
    run,
)

from moefuse import options, quantize
from moefuse.backends.cpu.linear import Linear
from moefuse.formats.activation import to_int8, values_of
from moefuse.formats.base import FORMATS as REGISTRY

__all__ = ["instruction_set", "kernel"]  # These are fixtures.
every_format = pytest.mark.parametrize("format", GGUF_FORMATS)


def of_blocks(case, format):
    names = [name for name in ("gate_up", "down", "shared_gate_up", "shared_down") if name in case]
    return {**case, **{name: random_blocks(format, *case[name].shape, seed=at) for at, name in enumerate(names)}}


@every_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_any_codes_and_scales(kernel, format, dtype):
    assert_right(CPU, of_blocks(experts_case(CPU, 7, hidden=768, width=256, experts=2, dtype=dtype), format))


@every_format
@pytest.mark.parametrize("precision", ["a16", "a8"])
def test_a_token_has_the_same_bits_in_any_batch(format, precision):
    """One token takes the integer GEMV, and more take its GEMM, in tiles of every height."""
    x, weight = normal(6, 768).bfloat16(), random_blocks(format, 37, 768)
    linear = Linear([weight], precision=precision)
    y, rounded = linear(x), values_of(to_int8(x.float())) if precision == "a8" else x
    assert_close(y, rounded.double() @ weight.dequantize(torch.float64).T, allowance(x.dtype) / 2)
    for tokens in range(1, 6):
        assert_same_bits(linear(x[:tokens]), y[:tokens])


@every_format
def test_a8_is_exact_but_for_its_rounding(format):
    x, weight = normal(15, 512).bfloat16().float(), random_blocks(format, 70, 512)
    expected = values_of(to_int8(x)).double() @ weight.dequantize(torch.float64).T
    assert_close(Linear([weight], precision="a8")(x), expected, allowance(torch.float32))


@every_format
@pytest.mark.parametrize("fill", [0x00, 0xFF, 0x80, 0x7F, 0x77])
def test_the_largest_integer_sums_do_not_overflow(format, fill):
    weight = random_blocks(format, 3, 256)
    is_code = torch.tensor([field.name == "codes" for field in REGISTRY[format].layout for _ in range(field.bytes)])
    weight.data.view(-1, len(is_code))[:, is_code] = fill
    x, values = torch.tensor([[127.0], [-127]]).expand(2, 256), weight.dequantize(torch.float64)
    error = Linear([weight], precision="a8")(x) - x.double() @ values.T
    assert error.abs().max() <= 1e-5 * 127 * 256 * random_blocks(format, 3, 256).dequantize(torch.float64).abs().max()


@pytest.mark.parametrize("format", ["q4_0", "q8_0", "q6_k"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_outliers_cost_the_other_activations_no_accuracy(kernel, format, dtype):
    down = normal(1, 512, 512, seed=1) / 256
    down[..., [5, 300]] = 0
    assert_right(CPU, product_case(with_outliers(dtype), quantize(down, format)))


def test_tokens_of_many_digits_wait_for_a_second_pass():
    x, weight = normal(6, 256), normal(40, 256, seed=1)
    x[:, :4], weight[:, :4] = x[:, :4] * torch.logspace(2, 9, 4), 0
    weight = quantize(weight, "q4_0")
    assert_close(Linear([weight])(x), x.double() @ weight.dequantize(torch.float64).T, allowance(torch.float32))


@pytest.mark.parametrize("shared_format", ["q4_0", "int4", None])
@pytest.mark.parametrize("tokens", [1, 30])
def test_a_layer_under_a8_rounds_as_specified(kernel, shared_format, tokens):
    case = layer_case(CPU, tokens, hidden=256, width=96, dtype=torch.float32, **EVERYTHING)
    case = quantized(case, shared_format, gate_up="q4_k", down="q4_0")
    with options(precision="a8", backend="reference"):
        expected = run(case)
    with options(precision="a8"):  # A last bit may flip a code of h.
        assert (run(case) - expected).norm() < (exact(case) - expected).norm() / 8


@pytest.mark.parametrize("precision", ["a16", "a8"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_one_bad_element_spoils_its_token_alone(kernel, precision, bad):
    case, good = quantized(layer_case(CPU, 9, hidden=256, width=96), gate_up="q4_k", down="q8_0"), torch.arange(9) != 4
    with options(precision=precision):
        expected = run(case)
        case["x"][4, 77] = bad
        y = run(case)
    assert_same_bits(y[good], expected[good])
    assert not y[4].isfinite().any()


@pytest.mark.parametrize("format", ["q4_k", "int4", None])
def test_gate_and_up_lie_apart(kernel, format):
    case = layer_case(CPU, 9, hidden=256, width=96, dtype=torch.float32, **EVERYTHING)
    joined, apart = dict(case), dict(case)
    for name in ("gate_up", "shared_gate_up"):
        gate, up = case[name].chunk(2, -2)
        apart[name] = (quantize(gate, format), quantize(up, format)) if format else (gate, up)
        halves = [half if isinstance(half, torch.Tensor) else half.dequantize(torch.float32) for half in apart[name]]
        joined[name] = torch.cat(halves, -2)
    assert_right(CPU, joined, run(apart))
    assert_right_gradients(CPU, joined, gradients(run, apart, names=["x", "router", "gate_up_bias"]))
