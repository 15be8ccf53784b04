"""Every backend on quantized weights. A GPU compiles for each format, so the tests share a few shapes."""

import pytest
import torch
from support import (
    FORMATS,
    GPT_OSS,
    allowance,
    assert_close,
    assert_right,
    assert_right_gradients,
    assert_same_bits,
    exact,
    experts_case,
    for_tokens,
    gradients,
    layer_case,
    module_of,
    normal,
    poison,
    quantized,
    run,
)

import moefuse
from moefuse import Activation, QuantizedWeight, quantize

every_format = pytest.mark.parametrize("format", FORMATS)
both_schedules = pytest.mark.parametrize("tokens", [1, 4], ids=["one", "few"])
RAGGED = {"hidden": 160, "width": 96}
MIXED = {"gate_up": "nvfp4", "down": "int4", "shared_gate_up": "fp8", "shared_down": "mxfp4"}


def mixed_case(target, tokens=4):
    options = {"shared_width": 96, "shared_gate": True, "bias": True, "router_bias": True}
    return quantized(layer_case(target, tokens, **RAGGED, **options), **MIXED)


def before_0xff(tensor):
    """A view that NaN follows, in every float type and as an exponent."""
    memory = torch.full((tensor.nbytes + 256,), 255, dtype=torch.uint8, device=tensor.device)
    return memory[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.sample
@every_format
@both_schedules
def test_ragged_sizes(target, format, tokens):
    case = quantized(experts_case(target, tokens, **RAGGED), format)
    case["ids"][0] = torch.tensor([3, -1])  # the last expert, and none
    for weight in (case["gate_up"], case["down"]):
        weight.data, weight.scale = before_0xff(weight.data), before_0xff(weight.scale)
    poison(target.device)
    assert_right(target, case)


@pytest.mark.sample("one")
@pytest.mark.parametrize("tokens", [1, 40], ids=["one", "many"])
def test_mxfp4_as_gpt_oss_has_it(target, tokens):
    sizes = {"hidden": 2880, "width": 32, "experts": 2, "top_k": 1} if not target.interpreted else RAGGED
    case = quantized(experts_case(target, tokens, **sizes, activation=GPT_OSS, interleaved=True, bias=True), "mxfp4")
    case["gate_up"].scale = before_0xff(case["gate_up"].scale)
    assert_right(target, case)


@pytest.mark.sample
@pytest.mark.parametrize("tokens", [1, 4, None], ids=["one", "few", "many"])
def test_each_matrix_in_its_own_format(target, tokens):
    assert_right(target, mixed_case(target, tokens or target.many))


@pytest.mark.sample("one")
@both_schedules
def test_dense_beside_quantized_and_ungated_in_float16(target, tokens):
    case = layer_case(target, tokens, shared_width=64, activation="relu2", dtype=torch.float16, weight_on_input=True)
    assert_right(target, quantized(case, gate_up="int4", shared_down="nvfp4"))


@pytest.mark.sample
@both_schedules
@pytest.mark.declines("x is float32")
def test_zero_points_and_odd_groups_in_strided_tensors(target, tokens):
    case = experts_case(target, tokens, hidden=94, width=47, dtype=torch.float32)
    up, down = quantize(case["gate_up"], "int4", group_size=24), quantize(case["down"], "int8", group_size=7)
    zero = (normal(*up.scale.shape) * 3 + 8).clamp(0, 15).to(up.data)
    data, scale = (tensor.mT.contiguous().mT for tensor in (up.data, up.scale))
    up = QuantizedWeight("int4", data, scale, zero=zero, group_size=24)
    assert_right(target, {**case, "gate_up": up, "down": down})


@pytest.mark.sample
@both_schedules
@pytest.mark.declines("x is float32")
def test_every_fp8_code_with_one_scale_for_each_expert(target, tokens):
    case = experts_case(target, tokens, hidden=256, width=16, activation="relu", dtype=torch.float32, top_k=1)
    codes = torch.arange(256, device=target.device).byte().view(torch.float8_e4m3fn)
    scale = torch.tensor([1.0, 2.0, 4.0, 8.0], device=target.device)
    down = QuantizedWeight("fp8", codes[:, None].repeat(4, 1, 16), scale)
    ones = {name: torch.ones_like(case[name]) for name in ("x", "gate_up", "weights")}
    y = run(case, down=down, **ones)
    torch.testing.assert_close(y, 256 * 16 * scale[case["ids"]] * codes.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.sample
@both_schedules
def test_gate_and_up_use_their_own_global_scales(target, tokens):
    case = experts_case(target, tokens, **RAGGED)
    gate, up = (
        quantize(half * gain, "nvfp4") for half, gain in zip(case["gate_up"].chunk(2, 1), (4, 0.25), strict=True)
    )
    data, scale = (torch.cat([getattr(gate, part), getattr(up, part)], 1) for part in ("data", "scale"))
    both = QuantizedWeight("nvfp4", data, scale, torch.stack([gate.global_scale, up.global_scale], 1))
    expected = exact(case, gate_up=torch.cat([half.dequantize(torch.float64) for half in (gate, up)], 1))
    assert_close(run(case, gate_up=both), expected, allowance(torch.bfloat16, target))
    with pytest.raises(ValueError, match="gate_up has two global scales"):
        run(case, gate_up=both, interleaved=True)


def test_fp8_blocks_cut_into_row_groups_sum_to_the_whole(target):
    case = quantized(experts_case(target, width=384), "fp8")
    up, down, total = case["gate_up"], case["down"], 0
    up_scale, down_scale = up.scale.repeat_interleave(128, 1), down.scale.repeat_interleave(128, 1)
    for own in torch.arange(384, device=target.device).chunk(2):
        rows = torch.cat([own, own + 384])
        up_share = QuantizedWeight("fp8", up.data[:, rows], up_scale[:, rows])
        down_share = QuantizedWeight("fp8", down.data[..., own], down_scale[..., own[::64] // 128], group_size=64)
        total += run(case, gate_up=up_share, down=down_share).float()
    assert_right(target, case, total.bfloat16())


@every_format
@pytest.mark.declines("x is float32")
def test_the_limit_applies_after_the_scales(target, format):
    case = experts_case(target, 1, dtype=torch.float32, top_k=1, activation=Activation("swiglu", limit=10.0))
    case["gate_up"].fill_(20 / 128)
    case = quantized({**case, "down": torch.eye(128).to(case["x"]).repeat(4, 1, 1)}, gate_up=format)
    y = run(case, x=torch.ones_like(case["x"]), weights=torch.ones_like(case["weights"]))
    torch.testing.assert_close(y, torch.full_like(y, 99.99546))


@every_format
def test_no_tokens_and_zeros(target, format):
    case = quantized(experts_case(target, **RAGGED), format)
    assert run(for_tokens(case, slice(0))).shape == (0, 160)
    assert gradients(run, for_tokens(case, slice(0)))["x"].shape == (0, 160)
    assert not run(case, x=torch.zeros_like(case["x"])).any()
    assert not run(case, gate_up=quantize(case["x"].new_zeros(case["gate_up"].shape), format)).any()


@pytest.mark.sample
def test_gradients(target):
    case = mixed_case(target)
    grads = gradients(run, case)
    assert set(grads) == {"x", "router", "router_bias", "gate_up_bias", "down_bias", "shared_gate"}
    assert_right_gradients(target, case, grads)


def test_gradients_of_given_weights_and_a_dense_matrix(target):
    assert_right_gradients(target, quantized(experts_case(target, **RAGGED), gate_up="int8"))


def test_a_token_keeps_its_bits_in_any_batch(target):
    case = mixed_case(target, target.many)
    case["x"][1], case["x"][2] = torch.nan, 1e4 * case["x"][2]
    with moefuse.options(batch_invariant=True):
        assert_same_bits(run(for_tokens(case, slice(1))), run(case)[:1])


def test_out_may_be_x(target):
    case = quantized(experts_case(target, **RAGGED), "fp8")
    expected = run(case)
    assert_same_bits(run(case, out=torch.empty_like(expected)), expected)
    assert_same_bits(run(case, out=case["x"]), expected)


@torch.no_grad()
def test_loaded_weights_reach_calls_and_replays(target):
    case = mixed_case(target)
    del case["down_bias"]
    module, graph = module_of(case), torch.cuda.CUDAGraph() if target.device == "cuda" else None
    before, state = module(case["x"]), module.state_dict()
    if graph:
        with torch.cuda.graph(graph):
            replayed = module(case["x"])
    doubled = {"down.scale": 2 * state["down.scale"], "shared_down.scale": state["shared_down.scale"] + 1}
    module.load_state_dict({**state, **doubled})
    assert_same_bits(module(case["x"]), 2 * before)
    if graph:
        graph.replay()
        assert_same_bits(replayed, 2 * before)


def test_no_matrix_is_widened_on_a_gpu(gpu_target):
    case = quantized(experts_case(gpu_target, hidden=1024, width=1024), "nvfp4")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gradients(run, case)
    assert torch.cuda.max_memory_allocated() - before < 2 * 1024 * 1024


def test_triton_runs_what_hopper_declines(gpu_target):
    case = layer_case(gpu_target, **RAGGED)
    with moefuse.options(backend="auto"):
        dispatch = module_of({**case, "down": quantize(case["down"], "int4", group_size=48)}).explain()
    assert dispatch.backend == "triton" and "hopper" in dispatch.declined
