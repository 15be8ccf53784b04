"""The torch path multiplies in several ways, all tested whichever this machine would choose."""

import pytest
from support import CPU, assert_right, assert_right_gradients, layer_case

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
