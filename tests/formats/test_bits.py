"""Each format's bytes: worked examples, and agreement with compressed-tensors and torchao."""

import pytest
import torch
import torch.nn.functional as F
from support import FORMATS, assert_same_bits, normal

from moefuse import QuantizedWeight, quantize


def row(*values, columns=None):
    return F.pad(torch.tensor([values]), (0, (columns or len(values)) - len(values)))


def hex_of(tensor):
    return tensor.contiguous().view(torch.uint8).numpy().tobytes().hex(" ").upper()


def from_hex(text):
    return torch.tensor([list(bytes.fromhex(text))], dtype=torch.uint8)


def uneven(rows=256, columns=384):
    """Rows and columns of many sizes."""
    return normal(rows, columns) * normal(rows, 1, seed=1).exp() * normal(columns, seed=2).exp()


def test_e2m1_rounds_ties_to_even_and_saturates():
    weight = row(0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.9, columns=32)
    expected = row(0.0, 1.0, 1.0, 2.0, 2.0, 4.0, 4.0, 6.0, columns=32)
    for sign in (1, -1):
        assert_same_bits(quantize(sign * weight, "mxfp4").dequantize(torch.float32), sign * expected)


def test_nvfp4_example():
    blocks = row(2.625, -1.3125, 0.21875, 1.0, columns=16), row(0.75, -0.375, 0.3125, -0.01, columns=16)
    q = quantize(torch.cat(blocks, 1), "nvfp4")
    assert (q.global_scale.item(), hex_of(q.scale)) == (2**-10, "7E 70")
    assert hex_of(q.data) == "D7 41 00 00 00 00 00 00 D7 84 00 00 00 00 00 00"
    blocks = row(2.625, -1.3125, 0.21875, 0.875, columns=16), row(0.75, -0.375, 0.25, -0.0, columns=16)
    assert_same_bits(q.dequantize(torch.float32), torch.cat(blocks, 1))


def test_mxfp4_example():
    q = QuantizedWeight("mxfp4", from_hex("21 F7" + " 00" * 14), from_hex("7D"))
    assert_same_bits(q.dequantize(torch.float32), row(0.125, 0.25, 1.5, -1.5, columns=32))
    q = quantize(row(7.0, columns=32), "mxfp4")
    assert (q.scale.item(), q.dequantize(torch.float32)[0, 0].item()) == (128, 8)


@pytest.mark.parametrize("group_size", [None, 3])
def test_fp8_example(group_size):
    q = quantize(row(3.5, -1.0, 0.3), "fp8", group_size=group_size)
    assert (q.scale.tolist(), hex_of(q.data)) == ([[2**-7]], "7E F0 62")
    assert q.dequantize(torch.float32).tolist() == [[3.5, -1, 0.3125]]


def test_int4_example():
    data, scale = torch.tensor([[-54880144]], dtype=torch.int32).view(torch.uint8), row(0.5).half()
    values = [-4, -0.5, 0, 0.5, 1, 1.5, 2, 3.5]
    assert QuantizedWeight("int4", data, scale).dequantize(torch.float32).tolist() == [values]
    assert hex_of(quantize(row(-3.75, *values[1:]), "int4").data) == hex_of(data)
    shifted = QuantizedWeight("int4", from_hex("33"), scale, zero=from_hex("07"))
    assert shifted.dequantize(torch.float32).tolist() == [[-2, -2]]


def test_int8_example():
    q = quantize(row(1.9921875, -1.9921875, 0.5, -0.26), "int8")
    assert (q.scale.item(), q.data.tolist()) == (2**-6, [[127, -128, 32, -17]])
    assert q.dequantize(torch.float32).tolist() == [[1.984375, -2, 0.5, -0.265625]]


def test_edge_blocks_are_short():
    scale = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    weight = QuantizedWeight("fp8", torch.ones(192, 192).to(torch.float8_e4m3fn), scale).dequantize(torch.float32)
    assert torch.equal(weight[127:129, 127:129], scale)


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_stay_zeros(format):
    weight = normal(2, 128, 256)
    weight[0], weight[1, :, 128:] = 0, 0
    assert not quantize(weight, format).dequantize(torch.float32)[weight == 0].any()


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_a_gpu_gives_the_same_bits(format):
    on_cpu, on_gpu = (quantize(uneven().to(device), format) for device in ("cpu", "cuda"))
    assert_same_bits(on_gpu.dequantize(torch.float32).cpu(), on_cpu.dequantize(torch.float32))


THEIR_ARGUMENTS = {
    "fp8": {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128]},
    "int8": {"num_bits": 8, "type": "int", "strategy": "channel"},
    "nvfp4": {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16},
    "mxfp4": {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32},
    "int4": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32},
}
THEIR_FORMATS = {"fp8": "float", "int8": "int", "nvfp4": "nvfp4-pack", "mxfp4": "mxfp4-pack", "int4": "pack"}


def by_compressed_tensors(weight, format, **changes):
    """The tensors that it would save, and the weight that it reads from them."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scale_dtype = {"nvfp4": torch.float8_e4m3fn, "mxfp4": torch.uint8}.get(format)
    args = QuantizationArgs(**THEIR_ARGUMENTS[format], scale_dtype=scale_dtype, **changes)
    height, length = args.block_structure or (1, args.group_size or weight.shape[1])
    groups = weight.unflatten(1, (-1, length)).unflatten(0, (-1, height))
    state = {"weight_global_scale": generate_gparam(weight.min(), weight.max())} if format == "nvfp4" else {}
    scale, zero = calculate_qparams(groups.amin((1, 3)), groups.amax((1, 3)), args, *state.values())
    scale = scale.bfloat16().float() if format == "int4" else scale
    state |= {"weight": weight, "weight_scale": scale, "weight_zero_point": zero}
    compressor = BaseCompressor.get_value_from_registry(f"{THEIR_FORMATS[format]}-quantized")
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    saved = compressor.compress(state, scheme)
    return saved, compressor.decompress(saved, scheme)["weight"]


@pytest.mark.parametrize("format", FORMATS)
def test_compressed_tensors_writes_and_reads_the_same_bytes(format):
    weight = uneven().clamp(-42, 42)  # makes NVFP4's global scale a power of two, which it holds as the reciprocal
    (saved, read), ours = by_compressed_tensors(weight, format), quantize(weight, format)
    assert hex_of(ours.data) == hex_of(saved["weight_packed" if format.endswith("4") else "weight"])
    assert torch.equal(ours.scale.float(), saved["weight_scale"].float())
    assert torch.equal(ours.dequantize(read.dtype), read)


def test_zero_points_mean_what_they_do_in_compressed_tensors():
    saved, read = by_compressed_tensors(uneven() + 1, "int4", symmetric=False)
    zero = (saved["weight_zero_point"][:, None] >> torch.arange(0, 32, 4)[:, None] & 15).flatten(0, 1).byte()
    ours = QuantizedWeight(
        "int4", saved["weight_packed"].view(torch.uint8), saved["weight_scale"].bfloat16(), zero=zero
    )
    assert zero.unique().numel() > 8 and torch.equal(ours.dequantize(read.dtype), read)


def test_torchao_writes_and_reads_the_same_nvfp4():
    module, weight = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor"), normal(64, 256)
    theirs = module.NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=module.per_tensor_amax_to_scale(weight.abs().max()))
    ours = quantize(weight, "nvfp4")
    assert (hex_of(ours.data), hex_of(ours.scale)) == (hex_of(theirs.qdata), hex_of(theirs.scale))
    assert torch.equal(ours.dequantize(torch.float32), theirs.dequantize(torch.float32))


def test_torchao_writes_and_reads_the_same_mxfp4():
    module, weight = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor"), uneven()
    theirs = module.MXTensor.to_mx(weight, torch.float4_e2m1fn_x2, 32, module.ScaleCalculationMode.EVEN)
    ours = quantize(weight, "mxfp4")
    assert (hex_of(ours.data), hex_of(ours.scale)) == (hex_of(theirs.qdata), hex_of(theirs.scale))
    assert torch.equal(ours.dequantize(torch.float32), theirs.dequantize(torch.float32))
