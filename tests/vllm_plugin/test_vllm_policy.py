"""Layers that moefuse cannot run, or is not known to run faster, stay exactly as vLLM builds them."""

from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from vllm_checkpoints import SCHEMES, packed
from vllm_models import Served, gpt_oss, qwen3
from vllm_worker import CHOICES, on_cpu

# isort: split
import vllm
from vllm.config import KernelConfig, LoadConfig, OffloadConfig, UVAOffloadConfig
from vllm.config.quantization import resolve_quantization_config
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.experts.flashinfer_cutlass_moe import FlashInferExperts
from vllm.platforms import PlatformEnum, current_platform

from moefuse import backends
from moefuse.integrations.vllm import experts, policy, weights
from moefuse.integrations.vllm.method import MoefuseMethod
from moefuse.settings import current_options

pytestmark = [pytest.mark.slow, on_cpu, pytest.mark.usefixtures("in_a_worker")]
EXPERTS = "vllm.model_executor.layers.fused_moe.experts"


def assert_left(log, reason, *model, **engine):
    served = Served(*model, loaded=False, **engine)
    assert type(served.experts.quant_method).__module__.startswith("vllm.") and not served.runner.model_gates
    (line,) = log()
    assert line.startswith("moefuse leaves the") and reason in line
    return served


def assert_taken_only_if_forced(log, monkeypatch, reason, *model, **engine):
    assert_left(log, reason, *model, **engine)
    assert log()[0].endswith("(MOEFUSE_VLLM=always takes them anyway)")
    monkeypatch.setenv("MOEFUSE_VLLM", "always")
    Served(*model, **engine).assert_right(4)


def test_what_is_taken_is_logged_once(log):
    for _ in range(2):
        Served(qwen3, "ct-int4", loaded=False)
    assert log() == ["moefuse takes the INT4 experts of 256 x 256 from MarlinExperts"]


UNTIMED = {"ct-fp8-block": "it keeps 16-bit activations", "ct-w8a8": "8-bit activations"}
UNTIMED |= dict.fromkeys(("ct-int8", "ct-int8-channel", "gptq-8"), "its INT8 kernels have not been timed")


@pytest.mark.parametrize("scheme", SCHEMES)
def test_by_default_it_takes_the_formats_that_were_timed(log, scheme):
    if scheme in UNTIMED:
        assert_left(log, UNTIMED[scheme], qwen3, scheme)
    else:
        assert Served(qwen3, scheme, loaded=False).runner.taken


def test_weights_that_vllm_quantizes_as_it_loads_them_are_left(log):
    settings = resolve_quantization_config("fp8_per_block", {"ignore": ["re:.*self_attn.*", "re:.*mlp.gate$"]})
    assert_left(log, "as it loads them", online={"quantization": "fp8_per_block", "quantization_config": settings})


def test_only_hopper_is_known_to_be_faster(log, monkeypatch):
    monkeypatch.setattr(policy, "why_not_hopper", backends.load("hopper").unavailable)
    assert_taken_only_if_forced(log, monkeypatch, "only known to be faster on Hopper", gpt_oss, "mxfp4")


def test_a_layer_that_would_fall_to_slower_kernels_is_left(log, monkeypatch):
    assert_taken_only_if_forced(
        log, monkeypatch, "Hopper kernels decline them: the hidden", qwen3, "modelopt-nvfp4", 48
    )


def test_a_kernel_that_was_never_compared_with_keeps_its_layer(log, monkeypatch):
    monkeypatch.setitem(CHOICES, "fp8", (CHOICES["fp8"][0], FlashInferExperts))
    assert_taken_only_if_forced(log, monkeypatch, "not been timed against FlashInferExperts", qwen3, "fp8-block")


def test_a_model_with_a_package_of_its_own_keeps_its_layers(log, monkeypatch):
    monkeypatch.setattr(policy, "get_model_cls", lambda _: type("Tuned", (), {"__module__": "vllm.models.tuned.model"}))
    assert_taken_only_if_forced(log, monkeypatch, "Tuned may run kernels of its own")


def test_the_kernels_that_were_compared_with_are_where_they_are_expected():
    missing = [name for name in policy.MEASURED if not find_spec(f"{EXPERTS}.{name}")]
    assert missing == ([] if vllm.__version_tuple__ >= (0, 36) else ["flashinfer_cutedsl_sm90_moe"])


def test_16_bit_experts_are_taken_from_flashinfers_cute_kernels(log, monkeypatch):
    stock = pytest.importorskip(f"{EXPERTS}.flashinfer_cutedsl_sm90_moe").FlashInferCuteDSLSm90Experts
    monkeypatch.setitem(CHOICES, "unquantized", (CHOICES["unquantized"][0].__class__.FLASHINFER_CUTEDSL, stock))
    Served(qwen3).assert_right(4)
    assert log()[0] == "moefuse takes the unquantized experts of 256 x 256 from FlashInferCuteDSLSm90Experts"


@pytest.mark.parametrize(("scheme", "variable"), [("ct-w8a8", None), ("ct-int4", "VLLM_HUMMING_INPUT_QUANT_CONFIG")])
def test_8_bit_activations_that_moefuse_would_not_use_are_left(log, monkeypatch, scheme, variable):
    if variable:
        monkeypatch.setenv(variable, '{"dtype": "float8e4m3"}')
    assert_taken_only_if_forced(log, monkeypatch, "8-bit activations", qwen3, scheme)


def test_4_bit_experts_take_fp8_activations_on_long_batches_if_asked(log, monkeypatch):
    monkeypatch.setenv("VLLM_HUMMING_INPUT_QUANT_CONFIG", '{"dtype": "float8e4m3"}')
    monkeypatch.setenv("MOEFUSE_VLLM_PRECISION", "a8")
    served, seen, run = Served(qwen3, "ct-int4"), [], experts.fused_experts
    monkeypatch.setattr(experts, "fused_experts", lambda *a, **k: seen.append(current_options()) or run(*a, **k))
    served.assert_right(16)
    assert "moefuse takes the" in log()[0] and "FP8 activations from 513 tokens" in log()[1]
    own = served.experts.quant_method.moe_kernel.fused_experts
    first, top_k = own.first_w4a8_tokens, own.moe_config.experts_per_token
    for tokens in (first - 1, first):
        x = torch.ones(tokens, own.stored()["down"].shape[1], dtype=torch.bfloat16)
        assert own.run(x, torch.ones(tokens, top_k), torch.zeros(tokens, top_k, dtype=torch.int32)).isfinite().all()
    assert [options.precision for options in seen] == ["auto", "a8"]


@pytest.mark.parametrize(
    ("engine", "reason"),
    [
        ({"kernel_config": KernelConfig(moe_backend="triton")}, "--moe-backend asks for triton"),
        ({"load_config": LoadConfig(load_format="ipc_cache")}, "the weight cache"),
        ({"offload_config": OffloadConfig(uva=UVAOffloadConfig(cpu_offload_gb=1))}, "offloaded weights"),
    ],
)
def test_engine_options_that_need_vllms_own_kernel(log, engine, reason):
    assert_left(log, reason, **engine)


def test_8_bit_weights_with_zero_points_are_left(log):
    assert_left(log, "the 8-bit weights have zero points", qwen3, packed(8, 64, symmetric=False))


def test_an_unknown_quantization_method_is_left(log, monkeypatch):
    monkeypatch.delitem(weights.LAYOUTS, "GptOssMxfp4MoEMethod")
    assert_left(log, "it does not read the weights of GptOssMxfp4MoEMethod", gpt_oss, "mxfp4")


def test_parameters_of_an_unexpected_kind_are_left(log, monkeypatch):
    monkeypatch.setitem(weights.LAYOUTS, "ModelOptNvFp4FusedMoE", weights.Mxfp4)
    assert_left(log, "it cannot read them: mxfp4 scale", qwen3, SCHEMES["modelopt-nvfp4"])


@pytest.mark.parametrize(
    ("changes", "parallel", "reason"),
    [
        ({"activation": MoEActivation.SWIGLUSTEP}, {}, "the activation swiglustep"),
        ({"is_lora_enabled": True}, {}, "LoRA"),
        ({"num_local_experts": 1025}, {}, "at most 1024 experts"),
        ({}, {"all2all_backend": "passthrough"}, "the dispatch of passthrough"),
        ({}, {"use_ep": True, "dp_size": 2, "all2all_backend": "moonep"}, "the dispatch of moonep"),
        ({}, {"use_ep": True, "dp_size": 2, "all2all_backend": "alltoall_batched"}, "the batched layout"),
        ({}, {"use_ep": True, "dp_size": 2, "all2all_backend": "deepep_high_throughput"}, "behind DeepEP"),
        ({}, {"dp_size": 2}, "dispatched in FP8"),
    ],
)
def test_layers_and_deployments(changes, parallel, reason, monkeypatch):
    monkeypatch.setattr(all2all_utils, "maybe_roundup_layer_hidden_size", lambda size, *_: size)  # It imports DeepEP.
    served = Served(qwen3, "fp8-block", loaded=False)
    method, config = served.experts.quant_method, served.experts.moe_config
    assert isinstance(method, MoefuseMethod)
    vars(config).update(changes, moe_parallel_config=replace(config.moe_parallel_config, **parallel))
    with served.building():
        assert reason in policy.why_left(served.experts, method, method.layout)


def test_other_platforms_are_left(monkeypatch):
    served = Served(loaded=False)
    method = served.experts.quant_method
    with served.building(), monkeypatch.context() as patch:
        patch.setattr(policy, "current_platform", type(current_platform)())
        patch.setattr(policy.current_platform, "_enum", PlatformEnum.TPU)
        assert "neither a CPU nor an NVIDIA GPU" in policy.why_left(served.experts, method, method.layout)
