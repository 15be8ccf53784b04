"""Projections outside a layer run on the C++ kernels."""

import pytest
import torch
from cpu_support import DTYPES, instruction_set
from support import (
    FORMATS,
    allowance,
    assert_close,
    assert_same_bits,
    normal,
)

from moefuse import QuantizedWeight, quantize
from moefuse.backends.cpu.linear import Linear, unsupported

__all__ = ["instruction_set"]  # This is a fixture.


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [1, 5, 200])
def test_matrices_of_any_formats_share_an_input(dtype, tokens):
    dense = [normal(rows, 256, seed=rows) / 16 for rows in (600, 3, 33, 40, 41, 42, 43, 44, 45)]
    weights = [dense[0].to(dtype), dense[1].T.contiguous().T, *map(quantize, dense[2:], ("q4_0", "q6_k", *FORMATS))]
    biases = [None if at % 2 else normal(len(weight), seed=at).to(dtype) for at, weight in enumerate(dense)]
    x, linear = normal(tokens, 256).to(dtype), Linear(weights, biases)
    y = linear(x[None])
    assert (y.shape, y.dtype) == ((1, tokens, sum(map(len, dense))), dtype)
    for own, weight, bias in zip(y[0].split(linear.sizes, 1), weights, biases, strict=True):
        values = weight.double() if isinstance(weight, torch.Tensor) else weight.dequantize(torch.float64)
        assert_close(own, x.double() @ values.T + (0 if bias is None else bias), allowance(dtype))


def test_each_half_has_its_own_global_scale():
    packed, x = quantize(normal(20, 64), "nvfp4"), normal(2, 64)
    weight = QuantizedWeight("nvfp4", packed.data, packed.scale, torch.tensor([1.0, 3]))
    assert_close(Linear([weight])(x), x.double() @ weight.dequantize(torch.float64).T, allowance(torch.float32))


@pytest.mark.parametrize("format", ["q4_0", "q8_0", "fp8"])
def test_neither_threads_nor_an_invariant_batch_change_a_bit(format):
    x, linear = normal(30, 256).bfloat16(), Linear([quantize(normal(700, 256), format)], batch_invariant=True)
    expected, before = linear(x), torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        assert_same_bits(linear(x), expected)
        assert_same_bits(linear(x[:1]), expected[:1])
    finally:
        torch.set_num_threads(before)


def test_it_keeps_its_memory_and_takes_any_rows():
    weight, x = torch.nn.Parameter(torch.eye(64)), normal(64, 3).T
    linear = Linear([weight])
    weight.data = torch.zeros(1)
    assert torch.equal(linear(x), x) and linear(x[:0]).shape == (0, 64)


def test_what_does_not_fit_is_refused():
    weight = normal(4, 64)
    assert unsupported([weight]) is None and "torch.float64" in unsupported([weight.double()])
    with pytest.raises(ValueError, match=r"a weight has shape \[4, 32\]; expected matrices with the same columns"):
        Linear([weight, weight[:, :32]])
    with pytest.raises(ValueError, match=r"a bias is torch.float32 \[3\] on cpu; expected 4 floats"):
        Linear([weight], [normal(3)])
    for x in (normal(2, 32), normal(2, 64).double(), normal(2, 64).to("meta")):
        with pytest.raises(ValueError, match="expected rows of 64 16- or 32-bit floats on the CPU"):
            Linear([weight])(x)
