"""Adapters and the backward pass run on the C++ kernels."""

import pytest
import torch
from cpu_support import EVERYTHING, instruction_set, kernel
from support import (
    CPU,
    FORMATS,
    adapted,
    assert_right,
    assert_right_gradients,
    assert_same_bits,
    experts_case,
    gradients,
    layer_case,
    quantized,
    run,
)

from moefuse import options
from moefuse.backends.cpu import backward

__all__ = ["instruction_set", "kernel"]  # These are fixtures.


@pytest.fixture(autouse=True)
def no_steps_in_torch(monkeypatch):
    for step in ("recompute", "down_dgrad", "gate_up_dgrad", "wgrad", "shrink"):
        monkeypatch.setattr(backward.Backward, step, lambda *_, step=step: pytest.fail(f"{step} ran in torch"))


@pytest.mark.parametrize(
    ("dtype", "factors"), [(torch.float32,) * 2, (torch.bfloat16, torch.float32), (torch.float16,) * 2], ids=str
)
@pytest.mark.parametrize(
    "choices", [{}, {"interleaved": True, "weight_on_input": True}, {"activation": "gelu"}], ids=str
)
def test_adapters_of_ragged_ranks(kernel, dtype, factors, choices):
    case = adapted(
        layer_case(CPU, 11, hidden=70, width=45, dtype=dtype, **EVERYTHING, **choices), factors, gate_up=3, down=19
    )
    case["down_a"] = case["down_a"].mT.contiguous().mT
    assert_right(CPU, case)
    assert_right_gradients(CPU, case)


@pytest.mark.parametrize("format", [*FORMATS, "q4_0", "q5_k", "q6_k"])
def test_dgrads_read_packed_weights(format):
    hidden, width = (512, 256) if format.endswith("_k") else (288, 160)
    case = quantized(experts_case(CPU, 9, hidden=hidden, width=width, experts=2, dtype=torch.float32), format)
    if format == "nvfp4":
        case["gate_up"].global_scale = case["gate_up"].global_scale[:, None] * torch.tensor([1, 2.0])
    assert_right_gradients(CPU, adapted(case, gate_up=8))


@pytest.mark.parametrize("transposed", [False, True])
def test_many_rows_in_chunks_beside_empty_slots_and_experts(monkeypatch, transposed):
    monkeypatch.setattr(backward, "CHUNK_FLOATS", 270 * 100)
    case = experts_case(CPU, 210, hidden=270, width=67, dtype=torch.float32, bias=True, transposed=transposed)
    case["ids"][:, 0], case["ids"][:, 1] = 3, case["ids"][:, 1] % 3 - 1
    assert_right_gradients(CPU, adapted(case, gate_up=4, down=4))


def test_threads_change_no_bit_of_a_gradient():
    case, before = adapted(experts_case(CPU, 20, hidden=300, width=96), gate_up=8, down=8), torch.get_num_threads()
    expected = gradients(run, case)
    try:
        torch.set_num_threads(3)
        for name, grad in gradients(run, case).items():
            assert_same_bits(grad, expected[name])
    finally:
        torch.set_num_threads(before)


def test_gradients_pass_straight_through_a8():
    case = quantized(experts_case(CPU, bias=True, weight_on_input=True), "q4_0")
    with options(precision="a8"):
        actual = gradients(run, case)
    assert_right_gradients(CPU, case, actual)
