"""Cutting and joining change no weight's value."""

import pytest
import torch
from support import FORMATS, normal

from moefuse import QuantizedWeight, quantize
from moefuse.formats.slicing import concatenate, kind_of, select_columns, select_rows

WIDTH = 384
LAYOUTS = (*FORMATS, "fp8 by row", "fp8 by matrix", "two global scales", "zero points")


def stack(layout):
    dense = normal(2, 2 * WIDTH, WIDTH)
    if layout == "fp8 by row":
        return quantize(dense, "fp8", group_size=80)
    if layout == "fp8 by matrix":
        scale = torch.tensor([0.5, 3.0])
        return QuantizedWeight("fp8", dense.to(torch.float8_e4m3fn), scale, input_scale=scale[0])
    if layout == "two global scales":
        w, pairs = quantize(dense, "nvfp4"), normal(2, 2).abs()
        return QuantizedWeight("nvfp4", w.data, w.scale, pairs, input_scale=pairs)
    if layout == "zero points":
        w = quantize(dense, "int4", group_size=72)
        zero = (normal(*w.scale.shape) * 3 + 8).clamp(0, 15).byte()
        return QuantizedWeight("int4", w.data.mT.contiguous().mT, w.scale, zero=zero, group_size=72)
    return quantize(dense, layout)


def values(weight):
    return weight.dequantize(torch.float32)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_cuts_and_joins(layout):
    whole = stack(layout)
    expected = values(whole)
    for start, stop in ((0, 128), (128, 384), (0, 192), (192, 384), (160, 192), (96, 288)):
        rows = [*range(start, stop), *range(WIDTH + start, WIDTH + stop)]
        assert torch.equal(values(select_rows(whole, rows)), expected[:, rows])
        assert torch.equal(values(select_columns(whole, range(start, stop))), expected[..., start:stop])
    for width in (96, 128, 192):
        pieces = [select_columns(whole, range(first, first + width)) for first in range(0, WIDTH, width)]
        assert torch.equal(values(concatenate(pieces)), torch.cat(expected.split(width, 2)))


def test_blocks_stay_blocks_where_cut_on_their_edges():
    whole = stack("fp8")
    assert select_rows(whole, [*range(128, 256), *range(512, 640)]).scale.shape == (2, 2, 3)
    assert select_columns(whole, range(128, 384)).scale.shape == (2, 6, 2)
    assert concatenate([whole, whole]).scale.shape == (4, 6, 3)


def test_fp8_scales_of_every_layout_share_a_stack():
    by_matrix = stack("fp8 by matrix")
    stacks = [stack("fp8"), stack("fp8 by row"), QuantizedWeight("fp8", by_matrix.data, by_matrix.scale)]
    assert len(set(map(kind_of, stacks))) == 1
    assert torch.equal(values(concatenate(stacks)), torch.cat([values(weight) for weight in stacks]))


def test_what_cannot_share_a_stack_is_of_another_kind():
    layouts = (*FORMATS, "fp8 by matrix", "two global scales", "zero points")
    assert len({kind_of(stack(layout)) for layout in layouts}) == len(layouts)
