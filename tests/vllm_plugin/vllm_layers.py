"""vLLM's own experts layer, built and loaded as its models do it, from one of `support`'s cases.

Importing vLLM changes torch's settings for the whole process, so `make test-all` runs this folder apart.
"""

# ruff: noqa: E402
import contextlib
import dataclasses
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

if find_spec("vllm") is None:
    pytest.skip("needs vLLM 0.33 on the path, as in `make test-all`", allow_module_level=True)


class UnusedParts:
    """vLLM's MoE code imports its chat parsers and attention kernels, and never calls them. They need most of its
    dependencies, so they alone are left empty."""

    PACKAGES = (
        "vllm.parser",
        "vllm.reasoning",
        "vllm.tool_parsers",
        "vllm.v1.structured_output",
        "vllm.vllm_flash_attn",
    )

    def find_spec(self, name, path=None, target=None):
        return ModuleSpec(name, self, is_package=True) if name.startswith(self.PACKAGES) else None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def empty_class(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return type(name, (), {})

        module.__getattr__ = empty_class


sys.meta_path.insert(0, UnusedParts())

import vllm.platforms

if not torch.cuda.is_available():  # the wheel is built for CUDA, and finds no platform by itself
    from vllm.platforms.cpu import CpuPlatform

    vllm.platforms._current_platform = CpuPlatform()

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig, FusedMoEParallelConfig, RoutingMethodType
from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.v1.worker.workspace import init_workspace_manager, reset_workspace_manager

from moefuse import QuantizedWeight
from moefuse.integrations.vllm import register
from moefuse.integrations.vllm.experts import MoefuseExperts

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SECOND_OF_TWO_RANKS = {"use_ep": True, "ep_size": 2, "ep_rank": 1}


@contextlib.contextmanager
def worker():
    """What a vLLM worker has set up by the time it builds its model, with the plug-in on."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_PLUGINS", "moefuse")
        patch.setattr(parallel_state, "_TP", SimpleNamespace(world_size=1, rank_in_group=0))  # asked only for its size
        register()
        init_workspace_manager(torch.device(DEVICE))
        with set_current_vllm_config(VllmConfig()):
            yield
        reset_workspace_manager()


def block_fp8():
    return Fp8Config(is_checkpoint_fp8_serialized=True, activation_scheme="dynamic", weight_block_size=[128, 128])


def config_of(case, activation="silu", parallel=None, **changes):
    experts, hidden, width = case["down"].shape
    parallel = dataclasses.replace(FusedMoEParallelConfig.make_no_parallel(), **parallel or {})
    fields = {
        "num_experts": experts,
        "num_logical_experts": experts,
        "num_local_experts": experts // parallel.ep_size,
        "experts_per_token": case["ids"].shape[1],
        "hidden_dim": hidden,
        "intermediate_size": width,
        "activation": MoEActivation.SILU,
        "device": DEVICE,
        "routing_method": RoutingMethodType.Renormalize,
        "moe_parallel_config": parallel,
        "in_dtype": case["x"].dtype,
        "has_bias": "down_bias" in case,
    }
    config = FusedMoEConfig(**{**fields, **changes})
    config.activation = MoEActivation(activation)  # afterwards, since on a CPU the constructor refuses ungated ones
    return config


def empty_layer(config, quant_config=None, name="experts", **keywords):
    placement = ExpertMapManager(
        max_num_batched_tokens=config.max_num_tokens,
        top_k=config.experts_per_token,
        global_num_experts=config.num_experts,
        num_redundant_experts=0,
        num_expert_group=None,
        moe_parallel_config=config.moe_parallel_config,
        placement_strategy="linear",
        enable_eplb=False,
    )
    up = "up_proj" if config.is_act_and_mul else None
    with torch.device(DEVICE):
        layer = RoutedExperts(name, config.in_dtype, config, quant_config, placement, ckpt_up_proj_name=up, **keywords)
    return layer.to(DEVICE)


def layer_of(case, config=None, quant_config=None, **keywords):
    layer = empty_layer(config or config_of(case), quant_config, **keywords)
    load(layer, case)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def load(layer, case):
    """Copy this rank's experts into the layer's parameters, in place."""
    owned = slice(None) if layer.expert_map is None else (layer.expert_map >= 0).nonzero().flatten()
    stored = {}
    for ours, theirs in (("gate_up", "w13"), ("down", "w2")):
        weight = case[ours]
        if isinstance(weight, QuantizedWeight):
            weight, stored[f"{theirs}_weight_scale"] = weight.data, weight.scale
        stored[f"{theirs}_weight"], stored[f"{theirs}_bias"] = weight, case.get(f"{ours}_bias")
    for name, parameter in layer.named_parameters():
        if not name.endswith("input_scale"):
            parameter.data.copy_(stored[name.removesuffix("_inv")][owned].view(parameter.shape))


@torch.inference_mode()
def forward(layer, case):
    assert isinstance(layer.quant_method.moe_kernel.fused_experts, MoefuseExperts)
    return layer.quant_method.apply(layer, case["x"], case["weights"].float(), case["ids"], None, None)
