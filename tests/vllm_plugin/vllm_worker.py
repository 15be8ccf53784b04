"""What a vLLM worker sets up before it builds a model, in a process that may have no GPU.

Importing vLLM changes torch's settings for the whole process, so `make test-all` runs this folder apart.
"""

# ruff: noqa: E402
import contextlib
import os
import re
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

if find_spec("vllm") is None:
    pytest.skip("needs vLLM on the path, as in `make test-vllm`", allow_module_level=True)


class UnusedParts:
    """vLLM's models import its chat parsers and attention kernels, which these tests never call. They need most of its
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


os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="vLLM has one platform, and here it is a GPU")

if DEVICE == "cpu":  # The wheel is built for CUDA, and finds no platform by itself.
    sys.meta_path.insert(0, UnusedParts())
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.check_and_update_config = classmethod(lambda *_: None)  # It would want triton-cpu.
    vllm.platforms._current_platform = CpuPlatform()

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle import fp8, int8, int_wna16, mxfp4, nvfp4, unquantized
from vllm.model_executor.layers.fused_moe.router import fused_topk_router, router_factory
from vllm.model_executor.models import registry
from vllm.v1.worker.workspace import init_workspace_manager

from moefuse.integrations.vllm import policy, register

# These are choices that vLLM makes on Hopper. On a CPU it has no kernel for most formats.
CHOICES = {
    "unquantized": (unquantized.UnquantizedMoeBackend.TRITON, TritonExperts),
    "fp8": (fp8.Fp8MoeBackend.TRITON, TritonExperts),
    "int8": (int8.Int8MoeBackend.TRITON, TritonExperts),
    "wna16": (int_wna16.WNA16MoEBackend.MARLIN, MarlinExperts),
    "nvfp4": (nvfp4.NvFp4MoeBackend.MARLIN, MarlinExperts),
    "mxfp4": (mxfp4.Mxfp4MoeBackend.MARLIN, MarlinExperts),
    "deepseek_v4_mxfp4": (mxfp4.Mxfp4MoeBackend.MARLIN, MarlinExperts),
}
SCHEMES = ("wna16", "w4a4_nvfp4", "w4a4_mxfp4", "w8a8_fp8", "w8a8_int8")
METHODS = ("fp8", "online.fp8", "mxfp4", "modelopt", "auto_gptq", "auto_awq")
METHODS += tuple(f"compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_{name}" for name in SCHEMES)


def top_k_softmax(weights, ids, _, logits, renormalize):
    best = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(best.values / best.values.sum(-1, keepdim=True) if renormalize else best.values)
    ids.copy_(best.indices)
    if (is_padding := get_forward_context().is_padding) is not None:
        ids[is_padding] = -1
    return weights, ids


def as_on_hopper(patch):
    """Make vLLM build on a CPU what it would on Hopper, with torch in place of its compiled GEMM and top-k."""
    for name in METHODS:
        import_module(f"vllm.model_executor.layers.quantization.{name}")
    for module in [module for name, module in sys.modules.items() if name.startswith("vllm.model_executor.layers.")]:
        for name in list(vars(module)):
            if (match := re.fullmatch("select_(.+)_moe_backend", name)) and match[1] in CHOICES:
                patch.setattr(module, name, lambda *_, format=match[1], **__: CHOICES[format])
    patch.setattr(router_factory, "current_platform", SimpleNamespace(is_cpu=lambda: False))
    patch.setattr(fused_topk_router, "vllm_topk_softmax", top_k_softmax)
    patch.setattr(linear.UnquantizedLinearMethod, "process_weights_after_loading", lambda *_: None)
    patch.setattr(linear.UnquantizedLinearMethod, "apply", lambda _, own, x, bias=None: F.linear(x, own.weight, bias))
    patch.setattr(policy, "why_not_hopper", lambda device: None)


@contextlib.contextmanager
def worker(folder):
    """Turn the plug-in on, and make vLLM's process groups: of one rank, unless the process has joined others."""
    if not dist.is_initialized():
        dist.init_process_group("gloo", f"file://{folder}/store", rank=0, world_size=1)
    with pytest.MonkeyPatch.context() as patch, set_current_vllm_config(VllmConfig()):
        patch.setenv("VLLM_PLUGINS", "moefuse")
        patch.setenv("VLLM_CACHE_ROOT", str(folder))
        patch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())  # It would lack the empty modules.
        register()
        if DEVICE == "cpu":
            as_on_hopper(patch)
        init_distributed_environment(dist.get_world_size(), dist.get_rank(), local_rank=0, backend="gloo")
        if dist.get_world_size() == 1:
            initialize_model_parallel()
        init_workspace_manager(torch.device(DEVICE))
        yield patch
