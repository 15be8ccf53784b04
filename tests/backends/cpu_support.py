"""Holds what the tests of the C++ kernels share."""

import pytest
import torch
from support import normal

from moefuse import Activation
from moefuse.backends.cpu import backend, extension
from moefuse.backends.cpu.heuristics import Schedule

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
SCHEDULES = {"gemv": Schedule(gemv_rows=2**30), "gemm": Schedule(gemv_rows=0)}
EVERYTHING = {"shared_width": 96, "shared_gate": True, "bias": True, "router_bias": True, "selection_bias": True}


@pytest.fixture(autouse=True, params=extension.instruction_sets() or [""])
def instruction_set(request, monkeypatch):
    if not request.param:
        pytest.skip("the C++ extension is not built")
    monkeypatch.setenv(extension.VARIABLE, request.param)


@pytest.fixture(params=SCHEDULES)
def kernel(request, monkeypatch):
    """Every call runs in that kernel, and none through torch."""
    monkeypatch.setattr(backend, "schedules", lambda problem: [SCHEDULES[request.param]])
    monkeypatch.setattr(backend, "forward", lambda problem, *_: pytest.fail(backend.why_torch(problem)))


def unit_case(x, gate_up, down, activation="relu"):
    """Every token goes to the one expert."""
    ones = torch.ones(len(x), 1)
    return {"x": x, "gate_up": gate_up, "down": down, "weights": ones, "ids": 0 * ones.int(), "activation": activation}


def product_case(x, down):
    """y is `x @ down.T / 2`, with no rounding before the product."""
    return unit_case(x, torch.eye(x.shape[1], dtype=x.dtype)[None], down, Activation("silu", alpha=0))


def with_outliers(dtype):
    """Make tokens whose outliers are from 1 to a million times the rest, as far as the dtype goes, in a mixed order."""
    x = normal(12, 512) / 16
    x[:, [5, 300]] = torch.tensor([1, 1e4, 1, 1, 300, 1, 1e6, 1e4, 30, 3000, 1e4, 1])[:, None] / 16
    return x.to(dtype)
