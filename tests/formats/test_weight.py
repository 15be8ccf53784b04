"""`QuantizedWeight` and `quantize`: indexing, group sizes and refusals."""

import pytest
import torch
from support import CPU, FORMATS, layer_case, normal, quantized, run

import moefuse
from moefuse import QuantizedWeight, quantize

E4M3, BYTE = torch.float8_e4m3fn, torch.uint8


def empty(*shape, dtype=torch.float32, device=None):
    return torch.empty(shape, dtype=dtype, device=device)


@pytest.mark.parametrize("format", FORMATS)
def test_experts_are_quantized_and_indexed_alone(format):
    weight = normal(3, 130, 160) * torch.tensor([1e-3, 1, 1e3])[:, None, None]
    q = quantize(weight, format)
    whole = q.dequantize(torch.float32)
    assert q.shape == weight.shape and q.nbytes < weight.numel() * (0.57 if format.endswith("4") else 1.03)
    errors = (whole - weight).norm(dim=(1, 2)) / weight.norm(dim=(1, 2))
    assert errors.max() < {"fp8": 0.03, "int8": 0.01}.get(format, 0.12)
    for index in (1, -1, slice(1, None), [2, 0], torch.tensor([1, 1])):
        assert torch.equal(q[index].dequantize(torch.float32), whole[index])
    assert torch.equal(quantize(weight[2], format)[None].dequantize(torch.bfloat16), whole[2:].bfloat16())
    moved = q.to("meta")
    assert moved.scale.is_meta and moved.scale.dtype == q.scale.dtype and not q.scale.is_meta
    assert quantize(weight.to("meta"), format).dequantize(torch.float16).shape == weight.shape


@pytest.mark.parametrize(("columns", "groups", "size"), [(768, 6, 128), (2880, 23, 128), (47, 1, 47), (480, 5, 96)])
def test_the_group_size_is_inferred(columns, groups, size):
    assert QuantizedWeight("int8", empty(2, 4, columns, dtype=torch.int8), empty(2, 4, groups)).group_size == size


NIBBLES, BYTES = empty(2, 4, 96, dtype=BYTE), empty(2, 4, 192, dtype=E4M3)
HALVES, BLOCKS = empty(2, 4, 6, dtype=torch.float16), empty(2, 4, 12, dtype=E4M3)
REFUSALS = {
    "format is 'fp4'; expected one of fp8, .*int4": lambda: QuantizedWeight("fp4", NIBBLES, BLOCKS),
    "fp8 data has dtype torch.uint8; expected torch.float8_e4m3fn": lambda: QuantizedWeight("fp8", NIBBLES, empty(2)),
    "mxfp4 scale has dtype torch.float8_e4m3fn": lambda: QuantizedWeight("mxfp4", NIBBLES, BLOCKS),
    "data has shape .96.; expected a stack": lambda: QuantizedWeight("int4", NIBBLES[0, 0], HALVES),
    "scale has shape .2, 4, 6.; expected .2, 4, 12.": lambda: QuantizedWeight("nvfp4", NIBBLES, BLOCKS[..., :6]),
    "expected .2, 4, groups., .2, 1, 2. for blocks": lambda: QuantizedWeight("fp8", BYTES, empty(2, 2, 2)),
    "fits groups of 96 or of 128; expected a group_size": lambda: QuantizedWeight("fp8", BYTES, empty(2, 4, 2)),
    "fits no equal groups": lambda: QuantizedWeight("fp8", BYTES, empty(2, 4, 5)),
    "for 192 columns in groups of 64": lambda: QuantizedWeight("int4", NIBBLES, HALVES, group_size=64),
    "global_scale is a NoneType": lambda: QuantizedWeight("nvfp4", NIBBLES, BLOCKS),
    "global_scale has shape .3.; expected .2. or .2, 2.": lambda: QuantizedWeight("nvfp4", NIBBLES, BLOCKS, empty(3)),
    "since int4 has none": lambda: QuantizedWeight("int4", NIBBLES, HALVES, empty(2)),
    "zero was given; expected None, since fp8 has none": lambda: QuantizedWeight("fp8", BYTES, empty(2), zero=NIBBLES),
    "zero has shape .2, 4, 96.; expected .2, 4, 6.": lambda: QuantizedWeight("int4", NIBBLES, HALVES, zero=NIBBLES),
    "input_scale has shape .5.": lambda: QuantizedWeight("fp8", BYTES, empty(2), input_scale=empty(5)),
    "scale is on meta; expected cpu": lambda: QuantizedWeight("fp8", BYTES, empty(2, device="meta")),
    "`dequantize` is what changes the dtype": lambda: QuantizedWeight("fp8", BYTES, empty(2)).to(torch.float16),
    "dtype is torch.int8": lambda: QuantizedWeight("fp8", BYTES, empty(2)).dequantize(torch.int8),
    "expected experts alone": lambda: QuantizedWeight("fp8", BYTES, empty(2))[:, :2],
    "one matrix has no experts": lambda: QuantizedWeight("fp8", BYTES, empty(2))[0][0],
    "47 columns; expected a multiple of 2": lambda: quantize(normal(2, 47), "int4"),
    "48 columns; expected a multiple of 32": lambda: quantize(normal(2, 48), "mxfp4"),
    "group_size is 32; expected 16": lambda: quantize(normal(2, 64), "nvfp4", group_size=32),
    "group_size is 0": lambda: quantize(normal(2, 64), "int8", group_size=0),
    "weight.1. holds NaN": lambda: quantize(torch.tensor([[[1.0]], [[torch.inf]]]), "fp8"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSALS[message]()


def test_a_layer_refuses_what_does_not_fit():
    case = quantized(layer_case(CPU, shared_width=64), "nvfp4", gate_up=None)
    down, shared = case["down"], case["shared_gate_up"]
    paired = QuantizedWeight("nvfp4", down.data, down.scale, torch.ones(4, 2))
    for message, changes in {
        r"gate_up has shape \[4, 128, 128\] once unpacked; expected \[4, 256, 128\]": {"gate_up": down},
        r"shared_gate_up has shape \[128, 64\] once unpacked": {"shared_gate_up": case["shared_down"]},
        "gate_up has dtype torch.bfloat16; expected torch.float32": {"x": case["x"].float()},
        "shared_down is on meta": {"shared_down": case["shared_down"].to("meta")},
        "router is a QuantizedWeight; expected a tensor": {"router": shared},
        "x is a QuantizedWeight; expected a tensor": {"x": shared},
        r"gate half has shape \[128, 128\] once unpacked": {"shared_gate_up": (shared, shared)},
        "down has two global scales": {"down": paired},
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            run(case, **changes)
    with (
        moefuse.options(precision="a4"),
        pytest.raises(ValueError, match="expected mxfp4 or nvfp4, for precision='a4'"),
    ):
        run(case)
    run(case)
    down.scale = down.scale[:, :, :4]
    with pytest.raises(ValueError, match=r"scale has shape \[4, 128, 4\]"):
        run(case)
