"""vLLM's own layers and loaders on a CPU, with moefuse as their experts kernel."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from support import (
    CPU,
    allowance,
    assert_close,
    assert_right,
    assert_same_bits,
    experts_case,
    for_tokens,
    normal,
    quantized,
)
from vllm_layers import DEVICE, SECOND_OF_TWO_RANKS, block_fp8, config_of, empty_layer, forward, layer_of, load, worker

# isort: split
from vllm.model_executor.layers import activation as activations
from vllm.model_executor.layers.fused_moe.oracle import fp8, unquantized
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.platforms import PlatformEnum, current_platform

import moefuse
from moefuse import QuantizedWeight
from moefuse.integrations.vllm import experts, register, selection
from moefuse.settings import current_options

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(DEVICE != "cpu", reason="vLLM has one platform, and here it is a GPU"),
]


@pytest.fixture(scope="module", autouse=True)
def in_a_worker():
    with worker():
        yield


@pytest.fixture
def log(caplog, monkeypatch):
    selection._log_once.cache_clear()
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    with caplog.at_level(logging.INFO, "vllm.moefuse"):
        yield caplog


def scaled_fp8(case, shape_of_scale, group_size=None):
    """With scales that differ everywhere, so that one read from the wrong place shows."""
    case = dict(case)
    for seed, name in enumerate(("gate_up", "down")):
        scale = normal(*shape_of_scale(*case[name].shape), seed=seed).sigmoid() + 0.5
        case[name] = QuantizedWeight("fp8", case[name].to(torch.float8_e4m3fn), scale, group_size=group_size)
    return case


def compressed_tensors(weights, inputs):
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": {**fp8, "dynamic": False, **weights},
        "input_activations": {**fp8, "dynamic": True, **inputs},
    }
    return CompressedTensorsConfig.from_config({"format": "float-quantized", "config_groups": {"group_0": group}})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("tokens", [0, 1, 70])
def test_unquantized_experts(dtype, tokens):
    case = experts_case(CPU, tokens, width=96, dtype=dtype, bias=True)
    assert_right(CPU, case, forward(layer_of(case), case))


@pytest.mark.parametrize(
    ("name", "constants", "theirs"),
    [
        ("silu", {"swiglu_limit": 0.0}, lambda: activations.SiluAndMul.forward_native),
        (
            "silu",
            {"swiglu_limit": 2.0},
            lambda: activations.SiluAndMulWithClamp(2.0, compile_native=False).forward_native,
        ),
        ("gelu", {}, lambda: activations.GeluAndMul().forward_native),
        ("gelu_tanh", {}, lambda: activations.GeluAndMul("tanh").forward_native),
        ("swigluoai", {}, lambda: activations.SwigluOAIAndMul().forward_native),
        (
            "swigluoai_uninterleave",
            {"swiglu_limit": 2.0, "swiglu_alpha": 1.5, "swiglu_beta": 0.5},
            lambda: activations.SiluAndMulWithClamp(2.0, 1.5, 0.5, compile_native=False).forward_native,
        ),
        ("silu_no_mul", {}, lambda: F.silu),
        ("gelu_no_mul", {}, lambda: F.gelu),
        ("relu2_no_mul", {}, lambda: activations.ReLUSquaredActivation().forward_native),
    ],
)
def test_activations_mean_what_they_do_in_vllm(name, constants, theirs):
    case = experts_case(CPU, top_k=1, dtype=torch.float32, activation="relu" if "no_mul" in name else "swiglu")
    case["x"] *= 4  # past every limit
    y = forward(layer_of(case, config_of(case, name), **constants), case)
    gate_up, down = (case[name][case["ids"][:, 0]].double() for name in ("gate_up", "down"))
    activated = theirs()(torch.einsum("tnh,th->tn", gate_up, case["x"].double()))
    assert_close(y, case["weights"] * torch.einsum("thi,ti->th", down, activated), allowance(torch.float32))


@pytest.mark.parametrize("loader", ["fp8", "compressed-tensors"])
def test_fp8_blocks(loader):
    case = scaled_fp8(experts_case(CPU, hidden=256, width=384), lambda e, n, k: (e, n // 128, k // 128))
    blocks = {"strategy": "block", "block_structure": [128, 128]}, {"strategy": "group", "group_size": 128}
    layer = layer_of(case, quant_config=block_fp8() if loader == "fp8" else compressed_tensors(*blocks))
    assert_right(CPU, case, forward(layer, case))


def test_fp8_blocks_of_a_size_that_the_selector_is_not_told():
    case = scaled_fp8(experts_case(CPU), lambda e, n, k: (e, n, k // 32))
    stored = dict(case)
    for name in ("gate_up", "down"):
        scale = case[name].scale[:, ::64].contiguous()
        case[name].scale.copy_(scale.repeat_interleave(64, 1))
        stored[name] = copy.copy(case[name])
        stored[name].scale = scale
    blocks = {"strategy": "block", "block_structure": [64, 32]}, {"strategy": "group", "group_size": 32}
    assert_right(CPU, case, forward(layer_of(stored, quant_config=compressed_tensors(*blocks)), case))


def test_fp8_with_a_scale_for_each_channel():
    case = scaled_fp8(experts_case(CPU, width=96), lambda e, n, k: (e, n, 1))
    layer = layer_of(case, quant_config=compressed_tensors({"strategy": "channel"}, {"strategy": "token"}))
    assert_right(CPU, case, forward(layer, case))


@pytest.mark.parametrize("inputs", ["static", "dynamic"])
def test_fp8_with_a_scale_for_each_matrix(inputs):
    """Ungated, since vLLM merges the scales of gate and up with a GPU kernel."""
    case = scaled_fp8(experts_case(CPU, activation="relu2", bias=True), lambda e, n, k: (e,))
    loader = Fp8Config(is_checkpoint_fp8_serialized=True, activation_scheme=inputs)
    assert_right(CPU, case, forward(layer_of(case, config_of(case, "relu2_no_mul"), loader), case))


@pytest.mark.parametrize("format", [None, "fp8"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_padding_and_other_ranks_experts_add_nothing(format, dtype):
    case = quantized(experts_case(CPU), format)
    case["ids"] = torch.tensor([[3, 2], [0, 2], [-1, -1], [1, 0]], dtype=dtype)
    case["x"][2] = case["weights"][2] = torch.nan  # a padding token holds anything
    layer = layer_of(case, config_of(case, parallel=SECOND_OF_TWO_RANKS), format and block_fp8())
    y = forward(layer, case)
    assert layer.expert_map.tolist() == [-1, -1, 0, 1] and not y[2:].any()
    assert_right(CPU, {**case, "ids": case["ids"].masked_fill(case["ids"] < 2, -1)}, y)


def test_a_weight_on_the_input_is_applied_once():
    case = experts_case(CPU, top_k=1, dtype=torch.float32, weight_on_input=True)
    assert_right(CPU, case, forward(layer_of(case, apply_router_weight_on_input=True), case))


def test_the_result_is_written_straight_into_vllms_buffer(monkeypatch):
    case, outs = experts_case(CPU), []

    def watched(*arguments, out, **keywords):
        outs.append(out.fill_(torch.nan))
        moefuse.fused_experts(*arguments, out=out, **keywords)

    monkeypatch.setattr(experts, "fused_experts", watched)
    y = forward(layer_of(case), case)
    assert [out.data_ptr() for out in outs] == [y.data_ptr()]
    assert_right(CPU, case, y)


@pytest.mark.parametrize("format", [None, "fp8"])
def test_weights_reloaded_in_place_are_the_ones_used(format):
    first, second = (quantized(experts_case(CPU, seed=seed), format) for seed in (0, 50))
    layer = layer_of(first, quant_config=format and block_fp8())
    forward(layer, first)
    load(layer, second)
    assert_right(CPU, second, forward(layer, second))


def test_vllms_batch_invariance_turns_on_ours(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    case = quantized(experts_case(CPU, 70), "fp8")
    layer = layer_of(case, quant_config=block_fp8())
    seen = []

    def watched(*arguments, **keywords):
        seen.append(current_options().batch_invariant)
        moefuse.fused_experts(*arguments, **keywords)

    monkeypatch.setattr(experts, "fused_experts", watched)
    assert_same_bits(forward(layer, for_tokens(case, slice(1))), forward(layer, case)[:1])
    assert seen == [True, True]


def test_what_runs_is_logged_once(log):
    for _ in range(2):
        empty_layer(config_of(experts_case(CPU, width=96)))
    assert [line for line in log.messages if "moefuse" in line] == ["moefuse runs the unquantized experts of 128 x 96"]


def outcome(select, *arguments):
    """On a CPU, vLLM itself has no kernel for some of these."""
    try:
        return select(*arguments)
    except (NotImplementedError, ValueError) as error:
        return repr(error)


def assert_left_to_vllm(log, reason, select, *arguments):
    assert outcome(select, *arguments) == outcome(select.__wrapped__, *arguments)
    (line,) = (line for line in log.messages if "moefuse" in line)
    assert line.startswith("moefuse leaves the") and reason in line


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"activation": "swiglustep"}, "SWIGLUSTEP activation"),
        ({"activation": "gelu_tanh_no_mul"}, "GELU_TANH_NO_MUL activation"),
        ({"is_lora_enabled": True}, "LoRA"),
        ({"moe_backend": "triton"}, "--moe-backend asks for triton"),
        ({"experts_per_token": 65}, "top-65 of 4 experts"),
        ({"num_local_experts": 8193}, "top-2 of 8193 experts"),
        ({"parallel": {"dp_size": 2}}, "parallel config"),
        ({"parallel": {**SECOND_OF_TWO_RANKS, "sp_size": 2}}, "parallel config"),
    ],
)
def test_unsupported_layers_get_vllms_own_choice_and_a_reason(log, changes, reason):
    config = config_of(experts_case(CPU), **changes)
    assert_left_to_vllm(log, reason, unquantized.select_unquantized_moe_backend, config)


def test_other_fp8_blocks_are_left_to_vllm(log):
    keys = quant_utils.create_fp8_quant_key(True, quant_utils.GroupShape(64, 64)), quant_utils.kFp8Dynamic128Sym
    assert_left_to_vllm(log, "quantization scheme", fp8.select_fp8_moe_backend, config_of(experts_case(CPU)), *keys)


def test_other_platforms_are_left_to_vllm(log, monkeypatch):
    config = config_of(experts_case(CPU))
    monkeypatch.setattr(current_platform, "_enum", PlatformEnum.TPU)
    assert_left_to_vllm(log, "current device", unquantized.select_unquantized_moe_backend, config)


def test_registering_again_wraps_nothing_again():
    before = fp8.select_fp8_moe_backend
    register()
    assert fp8.select_fp8_moe_backend is before
