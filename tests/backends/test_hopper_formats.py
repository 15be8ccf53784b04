"""The Hopper kernels on packed weights, in each schedule."""

import pytest
import torch
from packed_layers import (
    FP8_LAYERS,
    LAYERS,
    TOKENS,
    W4A8_LAYERS,
    assert_keeps_bits_beside_nan,
    assert_rounds_as_specified,
)
from support import (
    Target,
    adapted,
    allowance,
    assert_close,
    assert_right,
    assert_right_gradients,
    assert_same_bits,
    for_tokens,
    layer_case,
    module_of,
    normal,
    poison,
    run,
)

import moefuse
from moefuse import backends
from moefuse.backends.stages import Plan, fill_plan
from moefuse.functional import layer_problem

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("target", [Target("hopper", "cuda")], ids=["hopper"], indirect=True),
]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("tokens", TOKENS)
def test_dequantized_weights(target, name, tokens):
    case = LAYERS[name](target, tokens)
    poison("cuda")
    with moefuse.options(precision="a16"):
        if "router" in case:
            assert module_of(case).explain(tokens).backend == "hopper"
        assert_right(target, case)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("tokens", "ranks"), [(20, {}), (70, {"gate_up": 8}), (900, {"gate_up": 16, "down": 24})])
def test_gradients_through_quantized_weights(target, name, tokens, ranks):
    case = LAYERS[name](target, tokens)
    if name == "mxfp4_as_gpt_oss":  # The derivative jumps at the limit, which a rounded pre-activation may cross.
        case["activation"] = moefuse.Activation("swiglu", alpha=1.702, up_offset=1.0)
    poison("cuda")
    with moefuse.options(precision="a16"):
        if "router" in case and not case.get("weight_on_input"):
            assert module_of(case).explain(tokens).backward == "hopper"
        assert_right_gradients(target, adapted(case, **ranks))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [1, 9, 300])
def test_a_float32_router_keeps_its_precision(target, dtype, tokens):
    sizes = {"hidden": 1096, "experts": 130, "width": 64, "shared_width": 64, "shared_gate": True}
    case = layer_case(target, tokens, **sizes, dtype=dtype, router_dtype=torch.float32)
    y, routed = run(case, return_routing=True)
    assert_close(routed.logits, case["x"].double() @ case["router"].double().T, 2 * allowance(torch.float32))
    assert_right(target, case, y)


@pytest.mark.parametrize(("tokens", "experts"), [(1, 1), (77, 5), (3000, 130), (50_000, 1024)])
def test_the_backward_sort_is_stable(target, tokens, experts):
    ids = (normal(tokens, 3).abs() * experts / 2).int().clamp(max=experts).cuda() - 1
    actual = backends.load("hopper").backward(ids.device).sort(ids, experts)
    fill_plan(ids.cpu(), None, expected := Plan.empty(ids.cpu(), experts, experts, actual.tile_rows, 1), 1)
    for table, end in (
        ("row_of", None),
        ("bounds", None),
        ("slots", expected.bounds[-2]),
        ("tiles", expected.bounds[-1]),
    ):
        assert torch.equal(getattr(actual, table).cpu()[:end], getattr(expected, table)[:end]), table


@pytest.mark.parametrize("name", FP8_LAYERS)
@pytest.mark.parametrize("tokens", [70, 900])
def test_fp8_mma_rounds_as_specified(target, name, tokens):
    assert_rounds_as_specified(FP8_LAYERS[name](target, tokens))


@pytest.mark.parametrize("name", W4A8_LAYERS)
@pytest.mark.parametrize("tokens", [13, 900])
def test_w4a8_rounds_as_specified(target, name, tokens):
    assert_rounds_as_specified(W4A8_LAYERS[name](target, tokens))


@pytest.mark.parametrize("name", ["nvfp4_beside_a_dense_shared_expert", "w4a8_long_groups"])
def test_w4a8_keeps_a_tokens_bits_beside_any_others(target, name):
    case = W4A8_LAYERS[name](target, 3000)
    case["x"][-3] *= 1e4
    with moefuse.options(precision="a8"):
        assert_keeps_bits_beside_nan(case)


def test_w4a8_sees_scales_that_change_in_place(target):
    case = W4A8_LAYERS["w4a8_long_groups"](target, 13)
    with moefuse.options(precision="a8"):
        before = run(case)
        case["down"].scale.mul_(2**12)
        assert_same_bits(run(case), 2**12 * before)


def test_fp8_mma_takes_scales_of_zero_and_of_either_sign(target):
    case = FP8_LAYERS["fp8_blocks"](target, 70)
    case["gate_up"].scale[..., 1], case["x"][:, 256:384] = 0, 0
    case["down"].scale[..., 1:] *= -1
    assert_rounds_as_specified(case)


def test_auto_takes_fp8_mma_only_for_many_rows(target):
    for tokens, precision in ((9, "a16"), (900, "a8")):
        case = LAYERS["fp8_blocks"](target, tokens)
        with moefuse.options(precision=precision):
            expected = run(case)
        assert_same_bits(run(case), expected)


@pytest.mark.parametrize("name", ["fp8_blocks", "nvfp4_beside_a_dense_shared_expert", "integers_with_given_ids"])
def test_a_token_keeps_its_bits_beside_any_others(target, name):
    case = LAYERS[name](target, 3000)
    case["x"][-2], case["x"][-3] = torch.nan, 1e4 * case["x"][-3]
    with moefuse.options(batch_invariant=True):
        whole = run(case)
        assert whole[:-2].isfinite().all() and whole[-2].isnan().all()
        for tokens in (1, 17, 70):
            assert_same_bits(run(for_tokens(case, slice(-tokens, None))), whole[-tokens:])
        with moefuse.options(partitions=3):
            assert_same_bits(run(case), whole)


def test_fp8_mma_of_zeros_is_zero(target):
    case = FP8_LAYERS["fp8_rows_ungated"](target, 70)
    case["x"][5] = 0
    with moefuse.options(precision="a8"):
        assert not run(case)[5].any()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fp8_blocks", "mxfp4_as_gpt_oss"])
@pytest.mark.parametrize("tokens", [9, 900])
def test_the_tuners_schedules_give_the_same_bits(target, name, tokens):
    case, backend = LAYERS[name](target, tokens), backends.load("hopper")
    problem, expected = layer_problem(**case), run(case)
    for schedule in backend.schedules(problem):
        y = torch.full_like(expected, torch.nan)
        backend.prepare(problem, schedule)(problem, y, None)
        assert_same_bits(y, expected)
