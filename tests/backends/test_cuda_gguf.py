"""The CUDA kernels on GGUF's formats, in each schedule."""

import pytest
import torch
from packed_layers import GGUF_LAYERS, TOKENS
from support import (
    Target,
    adapted,
    assert_right,
    assert_right_gradients,
    assert_same_bits,
    for_tokens,
    module_of,
    poison,
    run,
)

import moefuse
from moefuse import QuantizedWeight

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize(
        "target", [Target(name, "cuda") for name in ("hopper", "mma")], ids=lambda t: t.backend, indirect=True
    ),
]


@pytest.mark.parametrize("name", GGUF_LAYERS)
@pytest.mark.parametrize("tokens", TOKENS)
def test_any_codes_and_scales(target, name, tokens):
    case = GGUF_LAYERS[name](target, tokens)
    poison("cuda")
    assert module_of(case).explain(tokens).backend == target.backend
    assert_right(target, case)


@pytest.mark.parametrize("tokens", [1, 70])
def test_gate_and_up_may_lie_apart(target, tokens):
    case = GGUF_LAYERS["q4_0 and q4_1"](target, tokens)
    halves = tuple(QuantizedWeight("q4_0", half.contiguous()) for half in case["gate_up"].data.chunk(2, 1))
    assert_right(target, case, run(case, gate_up=halves))


@pytest.mark.parametrize("tokens", [1, 70])
def test_adapters_train(target, tokens):
    case = adapted(GGUF_LAYERS["q4_k_m"](target, tokens), gate_up=16, down=8)
    assert_right(target, case)
    assert_right_gradients(target, case)


def test_a_token_keeps_its_bits_beside_any_others(target):
    case = GGUF_LAYERS["q4_k_m"](target, 900)
    case["x"][-2] = torch.nan
    with moefuse.options(batch_invariant=True):
        whole = run(case)
        assert whole[:-2].isfinite().all()
        for tokens in (1, 70):
            assert_same_bits(run(for_tokens(case, slice(-tokens, None))), whole[-tokens:])
