"""Activations in 8 and 4 bits: the specification against its formulas, and every backend against the specification."""

import pytest
import torch
from support import (
    CPU,
    GPT_OSS,
    Target,
    assert_close,
    assert_same_bits,
    exact,
    experts_case,
    for_tokens,
    gradients,
    layer_case,
    normal,
    poison,
    quantized,
    run,
)

import moefuse
from moefuse import Activation, QuantizedWeight, quantize, stages
from moefuse.formats.activation import to_fp8, to_mxfp4, to_nvfp4, values_of

FORMATS = {"a8": "fp8", "a4": "nvfp4"}
both_precisions = pytest.mark.parametrize("precision", FORMATS)
RAGGED = {"hidden": 160, "width": 144}
pytestmark = pytest.mark.usefixtures("not_hopper")


@pytest.fixture
def not_hopper(request):
    if "target" in request.fixturenames and request.getfixturevalue("target").backend in ("hopper", "mma"):
        pytest.skip("The CUDA kernels' precisions have their own tests")


def run_in(precision, case, **options):
    with moefuse.options(precision=precision, **options):
        return run(case)


def assert_rounds_as_specified(precision, case):
    """A last bit may flip a code, so the measure is the rounding's own effect: leaving out x's or h's costs half."""
    y, expected = run_in(precision, case).double().cpu(), run_in(precision, case, backend="reference").double().cpu()
    effect = (expected - exact(case)).norm() / expected.norm()
    assert effect > 0.01 and (y - expected).norm() < effect / 4 * expected.norm()
    assert_close(y, expected, effect / 2)


def test_fp8_rows_have_a_scale_for_each_128_columns():
    rows = torch.zeros(2, 131)
    rows[0, :3], rows[0, 128:] = torch.tensor([3.5, -1, 0.3]), torch.tensor([7.0, -2, 0.6])
    data, scale = to_fp8(rows)[:2]
    assert data.view(torch.uint8)[0, [0, 1, 2, 128, 129, 130]].tolist() == [0x7E, 0xF0, 0x62] * 2
    assert scale[0].tolist() == [2**-7, 2**-6] and not values_of(to_fp8(rows))[1].any()


def test_nvfp4_rows_round_as_weights_do():
    rows = normal(8, 64)
    expected = quantize(rows, "nvfp4")
    data, scale = to_nvfp4(rows, expected.global_scale)[:2]
    assert torch.equal(data, expected.data) and torch.equal(scale.float(), expected.scale.float())
    for gain in (2.0**-30, 1, 2.0**30):
        assert torch.equal(values_of(to_nvfp4(gain * rows, None)), gain * values_of(to_nvfp4(rows, torch.ones(()))))


def test_mxfp4_rows_round_as_weights_do():
    rows = normal(8, 64) * torch.logspace(-40, 37, 8)[:, None]
    expected, (data, scale) = quantize(rows, "mxfp4"), to_mxfp4(rows)[:2]
    assert torch.equal(data, expected.data) and torch.equal(scale, expected.scale)
    assert torch.equal(values_of(to_mxfp4(rows)), expected.dequantize(torch.float32))
    rows[0, 3], rows[1, 40] = torch.nan, -torch.inf
    assert values_of(to_mxfp4(rows)).isnan().view(16, 32).all(1).nonzero().flatten().tolist() == [0, 3]


@pytest.mark.parametrize("shared_format", ["fp8", "int8"])
def test_the_reference_rounds_x_and_float32_h(shared_format):
    def rounded(rows):
        scale = rows.abs().amax(1, keepdim=True) / 448
        return (rows / scale).to(torch.float8_e4m3fn).float() * scale

    def expert(gate_up, down, x_of, h_of):
        preact = x_of(case["x"].float()) @ gate_up.dequantize(torch.float32).T
        return h_of(Activation("swiglu")(preact)) @ down.dequantize(torch.float32).T

    case = layer_case(CPU, experts=1, routing=moefuse.Routing(1), shared_width=128)
    case = quantized(case, "fp8", shared_down=shared_format)
    roundings = (rounded, rounded) if shared_format == "fp8" else (torch.clone, lambda h: h.bfloat16().float())
    expected = expert(case["gate_up"][0], case["down"][0], rounded, rounded)
    expected += expert(case["shared_gate_up"], case["shared_down"], *roundings)
    assert_close(run_in("a8", case, backend="reference"), expected, 2**-8)


@pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4"])
def test_w4a8_has_one_scale_for_a_token_and_fp8_weights(format):
    def rounded(rows):
        scale = rows.abs().amax(1, keepdim=True) / 448
        return (rows / scale).to(torch.float8_e4m3fn).float() * scale

    def in_fp8(weight):
        whole = 1 if weight.global_scale is None else weight.global_scale
        values = QuantizedWeight(format, weight.data, weight.scale, None if format != "nvfp4" else whole / whole)
        gain = 2 ** (7 - (values := values.dequantize(torch.float32)).abs().max().log2().floor())
        return (values * gain).to(torch.float8_e4m3fn).float() / gain * whole

    case = quantized(layer_case(CPU, hidden=256, width=256, experts=1, routing=moefuse.Routing(1)), format)
    h = Activation("swiglu")(rounded(case["x"].float()) @ in_fp8(case["gate_up"][0]).T)
    expected = rounded(h.bfloat16().float()) @ in_fp8(case["down"][0]).T
    assert_close(run_in("a8", case, backend="reference"), expected, 2**-8)
    if format == "mxfp4":
        assert torch.equal(in_fp8(case["down"][0]), case["down"][0].dequantize(torch.float32))


@pytest.mark.sample("few-a8")
@both_precisions
@pytest.mark.parametrize("tokens", [1, 4, 300], ids=["one", "few", "many"])
def test_ragged_layers(target, precision, tokens):
    case = quantized(layer_case(target, tokens, **RAGGED, shared_width=48), FORMATS[precision])
    poison(target.device)
    assert_rounds_as_specified(precision, case)


@pytest.mark.sample("few")
@pytest.mark.parametrize("tokens", [1, 5, 70], ids=["one", "few", "many"])
def test_mxfp4_weights_take_mxfp4_activations(target, tokens):
    options = {"activation": GPT_OSS, "interleaved": True, "bias": True, "shared_width": 96}
    case = quantized(layer_case(target, tokens, hidden=160, width=224, **options), "mxfp4")
    poison(target.device)
    assert_rounds_as_specified("a4", case)


def test_mxfp4_activations_keep_zeros_and_ignore_their_neighbours(target):
    case = quantized(experts_case(target, 5, hidden=160, width=96), "mxfp4")
    case["x"][1], case["x"][2, 7], case["x"][3] = 0, torch.nan, 1e4 * case["x"][3]
    y = run_in("a4", case, batch_invariant=True)
    assert not y[1].any() and y[2].isnan().all() and y[3:].isfinite().all()
    assert_same_bits(run_in("a4", for_tokens(case, slice(1)), batch_invariant=True), y[:1])
    assert_same_bits(run_in("a4", case, batch_invariant=True, partitions=2)[3:], y[3:])


def test_stages_round_a_plain_h_to_mxfp4(target):
    case = quantized(experts_case(target, hidden=160, width=96, dtype=torch.float32), "mxfp4")
    with moefuse.options(precision="a4"):
        plan = stages.plan(case["ids"], 4)
        h = stages.gather_gemm_activation(case["x"], case["gate_up"], plan)
        assert_close(stages.gemm_finalize(h, case["down"], plan, case["weights"]), run(case).cpu(), 2**-12)
        for format in ("mxfp4", "int8"):
            with pytest.raises(ValueError, match="expected None, 'fp8' or 'nvfp4'"):
                stages.gather_gemm_activation(case["x"], case["gate_up"], plan, out_format=format)


@pytest.mark.sample("int4")
@pytest.mark.parametrize("format", ["int8", "int4", "mxfp4", "nvfp4"])
def test_fp8_activations_meet_weights_of_any_format(target, format):
    assert_rounds_as_specified("a8", quantized(layer_case(target, hidden=160, width=160, shared_width=160), format))


@pytest.mark.parametrize("formats", [("fp8", "int4"), ("nvfp4", "fp8")], ids="-".join)
def test_fp8_activations_meet_8_and_4_bits_in_one_expert(target, formats):
    case = layer_case(target, hidden=160, width=160, shared_width=160)
    case = quantized(case, "fp8", gate_up=formats[0], down=formats[1], shared_down=formats[1])
    assert_rounds_as_specified("a8", case)


@pytest.mark.sample
def test_fp8_blocks_take_scales_of_zero_and_of_either_sign(target):
    case = quantized(layer_case(target, hidden=416, width=256), "fp8")
    case["gate_up"].scale[..., 1], case["x"][:, 256:384] = 0, 0
    case["down"].scale[..., 1:] *= -1
    assert_rounds_as_specified("a8", case)


def test_stages_round_for_w4a8_as_the_layer_does(target):
    case = quantized(experts_case(target, hidden=160, width=160), "nvfp4")
    with moefuse.options(precision="a8"):
        plan = stages.plan(case["ids"], 4)
        h = stages.gather_gemm_activation(case["x"], case["gate_up"], plan)
        assert_close(stages.gemm_finalize(h, case["down"], plan, case["weights"]), run(case).cpu(), 2**-8)


@pytest.mark.sample("a8")
@both_precisions
def test_beside_a_dense_shared_expert_with_every_option(target, precision):
    options = {"activation": GPT_OSS, "interleaved": True, "bias": True, "shared_gate": True, "dtype": torch.float16}
    case = layer_case(target, **RAGGED, shared_width=48, **options)
    assert_rounds_as_specified(precision, quantized(case, gate_up=FORMATS[precision], down=FORMATS[precision]))


@pytest.mark.sample
def test_fp8_with_short_groups_and_one_scale_for_each_expert(target):
    case = experts_case(target, **RAGGED, activation="relu2", weight_on_input=True)
    down = QuantizedWeight(
        "fp8", (64 * case["down"]).to(torch.float8_e4m3fn), torch.full((4,), 2**-6).to(target.device)
    )
    assert_rounds_as_specified("a8", {**case, "gate_up": quantize(case["gate_up"], "fp8", group_size=48), "down": down})


@pytest.mark.sample
def test_static_scales_are_each_experts_own(target):
    case = quantized(experts_case(target, **RAGGED), "nvfp4")
    case["ids"][0, 0] = 3
    free = run_in("a4", case)
    pairs = [[1e-4, 2e-3], [3e-3, 1e-4], [0, 0], [1e-4, 1e-4]]  # the third is not calibrated, and the last saturates
    case["gate_up"].input_scale = torch.tensor(pairs, device=target.device)
    case["down"].input_scale = torch.tensor(3e-3, device=target.device)
    assert_rounds_as_specified("a4", case)
    assert (run_in("a4", case) - free)[0].norm() > 0.3 * free[0].norm()


@pytest.mark.sample
@pytest.mark.parametrize(("format", "global_scale"), [("fp8", None), ("nvfp4", 1.0), ("nvfp4", 0.003)])
def test_an_exact_h_gets_the_specified_codes(target, format, global_scale):
    """Through identity weights. The values include ties, subnormal codes and scales, and saturation."""
    x = (normal(16, 128) * torch.logspace(-4, 4, 16)[:, None] * torch.logspace(-5, 0, 128)).abs().bfloat16()
    x[8], x[9] = torch.arange(128) * 3.5, torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]).repeat(16)
    x[8, 0] = 448
    scaled = None if global_scale is None else torch.tensor(global_scale)
    expected = to_fp8(-x.float()) if scaled is None else to_nvfp4(-x.float(), scaled)
    plan = stages.plan(torch.zeros(16, 1, dtype=torch.int32, device=target.device), 1)
    gate_up = torch.cat([torch.eye(128), torch.zeros(128, 128)])[None].to(target.device, x.dtype)
    negated = Activation("reglu", up_offset=-1.0)
    keywords = {"activation": negated, "out_format": format, "global_scale": scaled and scaled.to(target.device)}
    h = stages.gather_gemm_activation(x.to(target.device), gate_up, plan, **keywords)
    for actual, wanted in zip(h, expected[:2], strict=True):
        assert torch.equal(actual.view(torch.uint8).view(plan.rows, -1)[:16].cpu(), wanted.view(torch.uint8))


@pytest.mark.sample("a8")
@both_precisions
def test_zeros_stay_exact_and_a_token_ignores_its_neighbours(target, precision):
    case = quantized(layer_case(target, 5, **RAGGED, shared_width=48), FORMATS[precision])
    case["x"][1], case["x"][2, 7], case["x"][3] = 0, torch.nan, 1e4 * case["x"][3]
    y = run_in(precision, case, batch_invariant=True)
    assert not y[1].any() and y[2].isnan().all() and y[3:].isfinite().all()
    assert_same_bits(run_in(precision, for_tokens(case, slice(1)), batch_invariant=True), y[:1])


@both_precisions
def test_no_tokens_and_weights_of_zeros(target, precision):
    dense = layer_case(target, **RAGGED, shared_width=48)
    dense["gate_up"].zero_(), dense["shared_down"].zero_()
    case = quantized(dense, FORMATS[precision])
    assert run_in(precision, for_tokens(case, slice(0))).shape == (0, 160)
    assert not run_in(precision, case).any()


@both_precisions
def test_stages_round_as_the_layer_does(target, precision):
    format, scale = FORMATS[precision], torch.tensor(3e-3, device=target.device)
    case = quantized(experts_case(target, **RAGGED), format)
    case["down"].input_scale, static = scale, {"global_scale": scale} if precision == "a4" else {}
    with moefuse.options(precision=precision):
        plan = stages.plan(case["ids"], 4)
        h = stages.gather_gemm_activation(case["x"], case["gate_up"], plan, out_format=format, **static)
        assert_close(stages.gemm_finalize(h, case["down"], plan, case["weights"], **static), run(case).cpu(), 2**-8)


@both_precisions
def test_gradients_pass_straight_through(precision):
    case = quantized(experts_case(CPU), FORMATS[precision])
    for name, grad in gradients(lambda case: run_in(precision, case), case).items():
        assert_same_bits(grad, gradients(run, case)[name])


def test_auto_keeps_xs_dtype(target):
    case = quantized(experts_case(target, hidden=160, width=96), "fp8")
    assert_same_bits(run_in("auto", case), run_in("a16", case))


@pytest.mark.gpu
@pytest.mark.parametrize("target", [Target("triton", "cuda")], ids=["triton"], indirect=True)
def test_auto_takes_tritons_fp8_mma_for_many_rows(target):
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs NVIDIA's FP8 tensor cores")
    case = quantized(layer_case(target, 300, **RAGGED, shared_width=48), gate_up="fp8", down="fp8")
    assert_same_bits(run_in("auto", case), run_in("a8", case))
    assert_rounds_as_specified("a8", case)


def test_a_precision_needs_weights_in_its_format():
    with pytest.raises(ValueError, match=r"gate_up is torch\.bfloat16; expected fp8 or .*int4 .*, for precision='a8'"):
        run_in("a8", experts_case(CPU))
    with pytest.raises(ValueError, match="down is int4; expected mxfp4 or nvfp4, for precision='a4'"):
        run_in("a4", quantized(experts_case(CPU), "nvfp4", down="int4"))
    with pytest.raises(ValueError, match="the experts are nvfp4 and mxfp4; expected formats that take the same a4"):
        run_in("a4", quantized(experts_case(CPU), "nvfp4", down="mxfp4"))


def test_amds_fp8_means_half_of_every_code():
    triton = pytest.importorskip("triton")
    import triton.language as tl

    from moefuse.backends.triton.formats import fnuz_bits

    @triton.jit
    def convert(codes, conversion: tl.constexpr):
        tl.store(codes + tl.arange(0, 256), conversion(tl.load(codes + tl.arange(0, 256))))

    codes = torch.arange(256, device="cuda" if torch.cuda.is_available() else "cpu").byte()
    expected = codes.cpu().view(torch.float8_e4m3fn).float()
    convert[(1,)](codes, fnuz_bits)
    torch.testing.assert_close(2 * codes.cpu().view(torch.float8_e4m3fnuz).float(), expected, equal_nan=True)
