"""Quantized layers that between them take every path of the Hopper kernels' formats. Few sizes fill a tile.

`python packed_layers.py BACKEND NAME` checks one.
"""

import sys

import torch
from support import (
    GPT_OSS,
    Target,
    allowance,
    assert_close,
    assert_same_bits,
    exact,
    experts_case,
    for_tokens,
    layer_case,
    normal,
    poison,
    quantized,
    random_blocks,
    run,
)

import moefuse
from moefuse import QuantizedWeight, quantize

SIZES = {"hidden": 544, "width": 352, "experts": 5}
TOKENS = (1, 9, 20, 70, 900)  # one for each width of the tiles


def with_zero_points(weight, group_size):
    w = quantize(weight, "int4", group_size=group_size)
    zero = (normal(*w.scale.shape) * 2 + 8).clamp(0, 15).to(w.data)
    return QuantizedWeight("int4", w.data, w.scale, zero=zero, group_size=group_size)


def fp8_with_scales(weight, shape, group_size=None):
    scale = (normal(*shape).exp() / 64 * weight.shape[-1] ** -0.5).to(weight.device)
    data = (weight.float() * weight.shape[-1] ** 0.5 * 64).to(torch.float8_e4m3fn)
    return QuantizedWeight("fp8", data, scale, group_size=group_size)


def nvfp4_beside_a_dense_shared_expert(target, tokens):
    case = layer_case(target, tokens, **SIZES, shared_width=96, shared_gate=True, bias=True)
    case = quantized(case, gate_up="nvfp4", down="nvfp4")
    up = case["gate_up"]
    both = torch.stack([2 * up.global_scale, up.global_scale / 2], 1)
    return {**case, "gate_up": QuantizedWeight("nvfp4", up.data, up.scale, both)}


def mxfp4_as_gpt_oss(target, tokens):
    return quantized(layer_case(target, tokens, **SIZES, activation=GPT_OSS, interleaved=True, bias=True), "mxfp4")


def mxfp4_scales_in_pairs(target, tokens):
    """Their rows are aligned to two bytes, and the last K steps are one line long."""
    return quantized(layer_case(target, tokens, hidden=576, width=320, experts=5), "mxfp4")


def zero_points_in_float16(target, tokens):
    case = layer_case(target, tokens, **SIZES, activation="relu2", dtype=torch.float16, shared_width=160)
    case = quantized(case, shared_gate_up="int8", shared_down="int8")
    return {**case, **{name: with_zero_points(case[name], 32) for name in ("gate_up", "down")}}


def integers_with_given_ids(target, tokens):
    case = experts_case(target, tokens, **SIZES, weight_on_input=True)
    case["ids"][0, 1] = -1
    up, down = quantize(case["gate_up"], "int4", group_size=128), quantize(case["down"], "int8", group_size=64)
    return {**case, "gate_up": up, "down": down}


def whole_rows_with_zero_points(target, tokens):
    case = experts_case(target, tokens, **SIZES)
    return {**case, "gate_up": with_zero_points(case["gate_up"], 544), "down": quantize(case["down"], "int8")}


def aligned_scales(target, tokens):
    """Their rows allow the widest copies and loads."""
    case = layer_case(target, tokens, hidden=512, width=256, experts=3, shared_width=256, interleaved=True)
    case = quantized(case, shared_gate_up="nvfp4", shared_down="nvfp4")
    return {**case, **{name: with_zero_points(case[name], 32) for name in ("gate_up", "down")}}


def floats_in_float16(target, tokens):
    case = layer_case(target, tokens, **SIZES, dtype=torch.float16, shared_width=96)
    return quantized(case, gate_up="nvfp4", down="mxfp4", shared_gate_up="fp8")


def fp8_blocks(target, tokens):
    case = layer_case(target, tokens, **{**SIZES, "width": 320}, shared_width=192, bias=True, weight_on_input=True)
    return quantized(case, "fp8")


def fp8_rows_ungated(target, tokens):
    case = layer_case(target, tokens, **SIZES, activation="gelu", shared_width=96, dtype=torch.float16)
    up, down = fp8_with_scales(case["gate_up"], (5, 352, 1)), fp8_with_scales(case["down"], (5,))
    return {**case, "gate_up": up, "down": down}


def in_blocks(case, **formats):
    """With random codes and scales, in GGUF's formats."""
    for seed, (name, format) in enumerate(formats.items()):
        case[name] = random_blocks(format, *case[name].shape, seed=seed).to(case["x"].device)
    return case


def ggufs(gate_up, down, **keywords):
    sizes = SIZES if gate_up[-1] in "01l" and down[-1] in "01l" else {"hidden": 768, "width": 256, "experts": 5}
    return lambda target, tokens: in_blocks(layer_case(target, tokens, **sizes | keywords), gate_up=gate_up, down=down)


def q4_k_m(target, tokens):
    case = layer_case(target, tokens, hidden=512, width=768, experts=5, shared_width=256, shared_gate=True)
    return in_blocks(case, gate_up="q4_k", down="q6_k", shared_gate_up="q4_k", shared_down="q4_k")


GGUF_LAYERS = {
    "q4_k_m": q4_k_m,
    "q4_0 and q4_1": ggufs("q4_0", "q4_1", shared_width=96),
    "q5_0 and q5_1": ggufs("q5_0", "q5_1", activation="relu2"),
    "q8_0 and iq4_nl": ggufs("q8_0", "iq4_nl", dtype=torch.float16),
    "q3_k and q2_k": ggufs("q3_k", "q2_k", interleaved=True),
    "q5_k and iq4_xs": ggufs("q5_k", "iq4_xs", dtype=torch.float16),
    "gguf_mxfp4": ggufs("gguf_mxfp4", "gguf_mxfp4", hidden=576, width=320, activation=GPT_OSS, bias=True),
}


def w4a8_shared_expert(target, tokens):
    """Its rows are so long that they are quantized in two passes, and its scales span ten binades."""
    case = layer_case(target, tokens, hidden=4256, width=96, experts=3, shared_width=4128, weight_on_input=True)
    case["gate_up"][:, ::3] *= torch.logspace(-3, 0, 4256).to(case["x"])
    case["x"][::2] *= 64
    return quantized(case, gate_up="mxfp4", down="int4", shared_gate_up="int4", shared_down="mxfp4")


def w4a8_long_groups(target, tokens):
    case = experts_case(target, tokens, **SIZES)
    case["ids"][0, 1] = -1
    up, down = quantize(case["gate_up"], "int4", group_size=128), quantize(case["down"], "int4", group_size=352)
    return {**case, "gate_up": up, "down": down}


FP8_LAYERS = {make.__name__: make for make in (fp8_blocks, fp8_rows_ungated)}
LAYERS = {
    make.__name__: make
    for make in (
        nvfp4_beside_a_dense_shared_expert,
        mxfp4_as_gpt_oss,
        mxfp4_scales_in_pairs,
        zero_points_in_float16,
        integers_with_given_ids,
        whole_rows_with_zero_points,
        aligned_scales,
        floats_in_float16,
        *FP8_LAYERS.values(),
    )
}
W4A8_LAYERS = {
    make.__name__: make
    for make in (
        nvfp4_beside_a_dense_shared_expert,
        mxfp4_as_gpt_oss,
        zero_points_in_float16,
        aligned_scales,
        floats_in_float16,
        w4a8_shared_expert,
        w4a8_long_groups,
    )
}


def assert_rounds_as_specified(case):
    """A last bit may flip a code, so the measure is the rounding's own effect: leaving out x's or h's costs half.

    One flip can exceed the mean's bound in its own token.
    """
    poison("cuda")
    with moefuse.options(precision="a8"):
        y = run(case).double().cpu()
    with moefuse.options(precision="a8", backend="reference"):
        expected = run(case).double().cpu()
    effect = (expected - exact(case)).norm() / expected.norm()
    assert effect > 0.01 and (y - expected).norm() < effect / 4 * expected.norm()
    assert_close(y, expected, effect / 2)


def assert_keeps_bits_beside_nan(case):
    """The last tokens have the same bits alone, in the whole batch and in partitions."""
    case["x"][-2] = torch.nan
    with moefuse.options(batch_invariant=True):
        whole = run(case)
        assert whole[:-2].isfinite().all() and whole[-2].isnan().all()
        for tokens in (1, 17):
            assert_same_bits(run(for_tokens(case, slice(-tokens, None))), whole[-tokens:])
        with moefuse.options(partitions=3):
            assert_same_bits(run(case), whole)


if __name__ == "__main__":
    backend, name = sys.argv[1:]
    moefuse.set_options(backend=backend)
    for tokens in (1, 9, 70):
        case = (LAYERS | GGUF_LAYERS)[name](Target(backend, "cuda"), tokens)
        assert_close(run(case), exact(case), 0.06 if name in FP8_LAYERS else allowance(case["x"].dtype))
    if backend == "hopper" and name in W4A8_LAYERS:
        assert_rounds_as_specified(case)
