"""The torch path multiplies in several ways, all tested whichever this machine would choose."""

import pytest
from support import CPU, assert_right, assert_right_gradients, layer_case, quantized, run

from moefuse import quantize
from moefuse.backends.cpu import extension
from moefuse.backends.torch import gemm


@pytest.mark.parametrize("has_units", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("tokens", [1, 3, 70])
def test_native_and_upcast_in_blocks(monkeypatch, has_units, transposed, tokens):
    monkeypatch.setenv(extension.VARIABLE, "torch")
    monkeypatch.setattr(gemm, "HAS_BFLOAT16_UNITS", has_units)
    monkeypatch.setattr(gemm, "UPCAST_PER_THREAD", 1)
    case = layer_case(CPU, tokens, width=168, shared_width=100, bias=True, transposed=transposed)
    assert_right(CPU, case)
    assert_right_gradients(CPU, case)


@pytest.mark.parametrize("format", [None, "q4_0", "int4"])
@pytest.mark.parametrize("tokens", [1, 70])
def test_gate_and_up_may_lie_apart(monkeypatch, format, tokens):
    monkeypatch.setenv(extension.VARIABLE, "torch")
    case = layer_case(CPU, tokens, shared_width=128, bias=True)
    halves = {name: case[name].chunk(2, -2) for name in ("gate_up", "shared_gate_up")}
    halves = {name: tuple(quantize(half, format) if format else half for half in pair) for name, pair in halves.items()}
    case = quantized(case, format)
    assert_right(CPU, case, run(case, **halves))
