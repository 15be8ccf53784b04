"""The `mma` kernels on packed weights, in each schedule and from the PTX of older GPUs."""

import pytest
import torch
from packed_layers import FP8_LAYERS, LAYERS, TOKENS, assert_keeps_bits_beside_nan, assert_rounds_as_specified
from ragged_layers import ragged_case
from support import Target, assert_right, assert_same_bits, poison, run

import moefuse
from moefuse import backends
from moefuse.functional import layer_problem

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("target", [Target("mma", "cuda")], ids=["mma"], indirect=True),
]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("tokens", [tokens for tokens in TOKENS if tokens != 70])
def test_dequantized_weights(target, name, tokens):
    case = LAYERS[name](target, tokens)
    poison("cuda")
    with moefuse.options(precision="a16"):
        assert_right(target, case)


@pytest.mark.declines("needs compute capability 8.9")
@pytest.mark.parametrize("name", FP8_LAYERS)
@pytest.mark.parametrize("tokens", [20, 900])
def test_fp8_mma_rounds_as_specified(target, name, tokens):
    assert_rounds_as_specified(FP8_LAYERS[name](target, tokens))


@pytest.mark.parametrize("tokens", [1, 9, 900])
@pytest.mark.parametrize("ptx", ["compute_80", "compute_89"])
def test_the_ptx_of_older_gpus(target, ptx, tokens, monkeypatch):
    if torch.cuda.get_device_capability() < divmod(int(ptx[-2:]), 10):
        pytest.skip(f"this GPU is older than {ptx}")
    monkeypatch.setenv("MOEFUSE_MMA_PTX", ptx)
    assert_right(target, ragged_case(target, "grouped", tokens))
    assert_right(target, LAYERS["mxfp4_as_gpt_oss"](target, tokens))


@pytest.mark.parametrize("name", ["nvfp4_beside_a_dense_shared_expert", "integers_with_given_ids"])
def test_a_token_keeps_its_bits_beside_any_others(target, name):
    assert_keeps_bits_beside_nan(LAYERS[name](target, 3000))


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [9, 20, 900])
def test_the_tuners_schedules_give_the_same_bits(target, tokens):
    case, backend = LAYERS["mxfp4_as_gpt_oss"](target, tokens), backends.load("mma")
    problem, expected = layer_problem(**case), run(case)
    for schedule in backend.schedules(problem):
        y = torch.full_like(expected, torch.nan)
        backend.prepare(problem, schedule)(problem, y, None)
        assert_same_bits(y, expected)
