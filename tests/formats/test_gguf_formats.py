"""GGUF's formats mean what the `gguf` package says, and run through all that any format does."""

import pytest
import torch
from support import (
    CPU,
    GGUF_FORMATS,
    adapted,
    assert_close,
    assert_right,
    assert_right_gradients,
    assert_same_bits,
    experts_case,
    layer_case,
    module_of,
    normal,
    quantized,
    random_blocks,
    run,
)

import moefuse
from moefuse import QuantizedWeight, quantize, stages
from moefuse.formats.activation import to_int8, values_of
from moefuse.formats.base import FORMATS
from moefuse.formats.slicing import concatenate, join_rows, select_columns, select_rows

every_format = pytest.mark.parametrize("format", GGUF_FORMATS)
SIZES = {"hidden": 256, "width": 256, "experts": 3}


def gguf():
    return pytest.importorskip("gguf")


def gguf_type(format):
    return gguf().GGMLQuantizationType[format.removeprefix("gguf_").upper()]


def oracle(weight):
    return torch.from_numpy(gguf().dequantize(weight.data.numpy(), gguf_type(weight.format)))


@every_format
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_any_bytes_mean_what_gguf_says(format):
    spec = FORMATS[format]
    assert (spec.block_columns, spec.block_bytes) == gguf().GGML_QUANT_SIZES[gguf_type(format)]
    data = torch.randint(256, (2, 300, 3 * spec.block_bytes + 1), generator=torch.Generator().manual_seed(0)).byte()
    weight = QuantizedWeight(format, data[..., 1:])
    assert weight.shape == (2, 300, 3 * spec.block_columns)
    torch.testing.assert_close(weight.dequantize(torch.float32), oracle(weight), rtol=0, atol=0, equal_nan=True)


@every_format
def test_quantizing_has_the_error_of_its_bits(format):
    weight = normal(2, 16, 512) / 50
    weight[0, 0], weight[0, 1, :32] = 0, 0
    packed = quantize(weight, format)
    bits = sum(field.bits for field in FORMATS[format].layout if field.name == "codes")
    assert (oracle(packed) - weight).norm() < 2 ** (1 - bits) * weight.norm()
    assert not oracle(packed)[0, 0].any() and not oracle(packed)[0, 1, :32].any()


@pytest.mark.parametrize("format", ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "gguf_mxfp4"])
def test_quantizing_is_as_good_as_ggufs(format):
    weight = normal(64, 256)
    theirs = QuantizedWeight(format, torch.from_numpy(gguf().quantize(weight.numpy(), gguf_type(format))))
    assert (oracle(quantize(weight, format)) - weight).norm() < 1.02 * (oracle(theirs) - weight).norm()


def test_what_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="weight has 128 columns; expected a multiple of 256 for q4_k"):
        quantize(normal(2, 128), "q4_k")
    with pytest.raises(ValueError, match="data has rows of 20 bytes; expected a multiple of 18 for q4_0"):
        QuantizedWeight("q4_0", torch.zeros(2, 20, dtype=torch.uint8))
    with pytest.raises(ValueError, match=r"weight reaches 1e\+09; expected what q4_0's float16 scales hold"):
        quantize(torch.full((1, 32), 1e9), "q4_0")


@every_format
def test_slices_keep_their_weights(format):
    weight = random_blocks(format, 2, 5, 512)
    assert torch.equal(oracle(select_rows(weight, [4, 1])), oracle(weight)[:, [4, 1]])
    assert torch.equal(oracle(select_columns(weight, range(256, 512))), oracle(weight)[..., 256:])
    assert torch.equal(oracle(concatenate([weight[1:], weight[:1]])), oracle(weight).flip(0))


@every_format
@pytest.mark.sample("q4_k")
def test_layers_and_their_gradients(target, format):
    case = quantized(layer_case(target, **SIZES, shared_width=256), format, down="q6_k")
    assert_right(target, case)
    assert_right_gradients(target, case)


@every_format
@pytest.mark.sample("one-q4_k", "one-iq4_nl", "few-q5_0")
@pytest.mark.parametrize("tokens", [1, 3], ids=["one", "few"])
@pytest.mark.declines("x is float32")
def test_any_codes_and_scales_in_two_halves(target, format, tokens):
    """A row ends within a tile where its blocks allow that, and no row of `up` is aligned."""
    block = FORMATS[format].block_columns
    hidden, width = max(2 * block, 160), max(block, 96)
    case = experts_case(target, tokens, hidden=hidden, width=width, experts=2, top_k=1, dtype=torch.float32)
    shapes = (width, hidden), (width, hidden), (hidden, width)
    gate, up, down = (random_blocks(format, 2, *shape, seed=at).to(target.device) for at, shape in enumerate(shapes))
    up = QuantizedWeight(format, torch.nn.functional.pad(up.data, (1, 0), value=255)[..., 1:])
    case |= {"gate_up": join_rows(gate, up), "down": down}
    assert_right(target, case, run(case, gate_up=(gate, up)))


def test_a_module_keeps_the_blocks_and_trains_adapters():
    case = quantized(layer_case(CPU, **SIZES), "q4_k")
    module = module_of(case).to(torch.bfloat16)
    assert module.state_dict()["down.data"].data_ptr() == case["down"].data.data_ptr()
    assert_same_bits(module(case["x"]), run(case))
    assert_right_gradients(CPU, adapted(case, gate_up=4, down=4))


def test_int8_rows_have_a_scale_for_each_32_columns():
    rows = torch.zeros(3, 64)
    rows[0, :4], rows[0, 32:34], rows[2, 40] = torch.tensor([127, -1.5, 2.5, 0.4]), torch.tensor([-254, 3]), torch.inf
    data, scale = to_int8(rows)[:2]
    assert data[0, [0, 1, 2, 3, 32, 33]].tolist() == [127, -2, 2, 0, -127, 2] and scale[0].tolist() == [1, 2]
    assert not values_of(to_int8(rows))[1].any() and values_of(to_int8(rows))[2, 32:].isnan().all()


def test_a8_rounds_x_and_float32_h_to_int8():
    case = quantized(experts_case(CPU, hidden=256, width=256, experts=1, top_k=1, dtype=torch.float32), "q4_k")
    gate_up, down = (oracle(case[name])[0] for name in ("gate_up", "down"))
    h = moefuse.Activation("swiglu")(values_of(to_int8(case["x"])) @ gate_up.T)
    expected = case["weights"] * (values_of(to_int8(h)) @ down.T)
    with moefuse.options(precision="a8", backend="reference"):
        assert_close(run(case), expected, 2**-12)
        plan = stages.plan(case["ids"], 1)
        h = stages.gather_gemm_activation(case["x"], case["gate_up"], plan)
        assert_close(stages.gemm_finalize(h, case["down"], plan, case["weights"]), expected, 2**-12)
        with moefuse.options(partitions=2):
            assert_close(run(case), expected, 2**-12)


def test_a8_needs_one_format_of_activations():
    case = quantized(experts_case(CPU), "q4_0", down="int4")
    with moefuse.options(precision="a8"), pytest.raises(ValueError, match="the experts are q4_0 and int4; expected"):
        run(case)
