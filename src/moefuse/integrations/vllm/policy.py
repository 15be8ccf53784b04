"""Decides whether the plug-in takes a layer's experts. It must, before their parameters exist."""

import os
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.model_loader.utils import get_model_cls
from vllm.platforms import current_platform

from ... import backends
from ...backends.base import Needs
from ...backends.cuda.formats import has_fp8_mma
from ...checks import check_problem
from ...formats import QuantizedWeight
from ...formats.weight import map_parts
from ...problem import Problem
from .experts import ACTIVATIONS, activation_of, stored_experts, takes_w4a8
from .method import dispatches, padded_sizes
from .settings import mode
from .weights import STACKS, Fp8, Int8, Layout, Mxfp4, OnlineFp8, Stack

# The kernels in these modules of vLLM are those that docs/performance.md compares with.
MEASURED = (
    "triton_moe",
    "triton_deep_gemm_moe",
    "deep_gemm_moe",
    "marlin_moe",
    "fused_humming_moe",
    "gpt_oss_triton_kernels_moe",
    "flashinfer_cutedsl_sm90_moe",  # vLLM 0.36 has it.
)
ACTIVATION_VARIABLES = ("VLLM_MARLIN_INPUT_DTYPE", "VLLM_HUMMING_INPUT_QUANT_CONFIG")
# Most models under `vllm.models` reach into the experts, and expect the layout of vLLM's kernel there. These do not.
PLAIN_PACKAGES = ("vllm.models.deepseek_v32.", "vllm.models.qwen3_5.")
STANDARD_DISPATCHES = ("allgather_reducescatter", "deepep_high_throughput")
BATCHED_DISPATCHES = ("deepep_low_latency", "nixl_ep", "alltoall_batched")


def why_left(layer: Any, method: Any, layout: Layout) -> str | None:
    """Return why vLLM's own method should keep the layer, or None."""
    try:
        if reason := _unsupported(method.moe):
            return reason
        problem = _rehearsal(layer, method, layout)
        if mode() != "always" and (reason := _not_known_faster(method, layout, problem)):
            return f"{reason} (MOEFUSE_VLLM=always takes them anyway)"
    except (ValueError, TypeError, AttributeError) as error:  # An unknown release may store something else.
        return f"it cannot read them: {error}"
    return None


def _unsupported(config: Any) -> str | None:
    engine, parallel = get_current_vllm_config(), config.moe_parallel_config
    if not (current_platform.is_cpu() or (current_platform.is_cuda() and current_platform.has_device_capability(80))):
        return "the device is neither a CPU nor an NVIDIA GPU of compute capability 8.0 or later"
    if config.moe_backend != "auto":
        return f"--moe-backend asks for {config.moe_backend}"
    if config.activation not in ACTIVATIONS:
        return f"it does not implement the activation {config.activation.value}"
    if config.is_lora_enabled:
        return "LoRA is enabled"
    if engine.parallel_config.enable_elastic_ep:
        return "elastic expert parallelism rebuilds their kernel"
    if engine.load_config.load_format == "ipc_cache":
        return "the weight cache holds them in the layout of vLLM's kernel"
    unknown = parallel.all2all_backend not in STANDARD_DISPATCHES + BATCHED_DISPATCHES
    if parallel.use_passthrough_all2all or (parallel.use_all2all_kernels and unknown):
        return f"it does not take the dispatch of {parallel.all2all_backend}"
    return None


def _not_known_faster(method: Any, layout: Layout, problem: Problem) -> str | None:
    config, offload, hopper = method.moe, get_current_vllm_config().offload_config, backends.load("hopper")
    if reason := why_not_hopper(torch.device(config.device)):
        return f"it is only known to be faster on Hopper, and {reason}"
    if reason := hopper.lacks(Needs.of(problem)) or hopper.declines(problem):
        return f"its Hopper kernels decline them: {reason}"
    parallel = config.moe_parallel_config
    if parallel.use_all2all_kernels and parallel.all2all_backend in BATCHED_DISPATCHES:
        return "in the batched layout it also writes the unused rows"
    if parallel.use_all2all_kernels and parallel.all2all_backend == "deepep_high_throughput":
        return "it has not been run behind DeepEP"
    if dispatches(config) and isinstance(layout, Fp8):
        return "tokens that are dispatched in FP8 cost it a pass to dequantize"
    if _gets_8_bit_activations(method, layout) and not takes_w4a8(problem.gate_up, problem.down):
        return "vLLM multiplies them with 8-bit activations"
    if isinstance(layout, Fp8) and not has_fp8_mma(problem.gate_up, problem.down):
        return "with these blocks it keeps 16-bit activations, which has not been timed against vLLM's FP8"
    if isinstance(layout, OnlineFp8):
        return "it has not been run on a GPU with weights that vLLM quantizes as it loads them"
    if layout.format == Int8.format:
        return "its INT8 kernels have not been timed against vLLM's"
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        return "it has not been timed on offloaded weights"
    if model := _model_with_own_kernels():
        return f"{model} may run kernels of its own on them"
    if method.experts_cls.__module__.rpartition(".")[2] not in MEASURED:
        return f"it has not been timed against {method.experts_cls.__name__}"
    return None


def _model_with_own_kernels() -> str | None:
    for base in get_model_cls(get_current_vllm_config().model_config).__mro__:
        if base.__module__.startswith("vllm.models.") and not base.__module__.startswith(PLAIN_PACKAGES):
            return base.__name__
    return None


def _gets_8_bit_activations(method: Any, layout: Layout) -> bool:
    """Return whether vLLM runs integer or 4-bit weights at twice the rate of the 16-bit MMA that moefuse would use."""
    declared = isinstance(layout, Int8) or (isinstance(layout, Mxfp4) and getattr(method, "activation_key", None))
    override = getattr(get_current_vllm_config().model_config.quantization_config, "moe", None)
    asked = getattr(override, "activation", None) or any(map(os.environ.get, ACTIVATION_VARIABLES))
    return bool(declared or (asked and layout.format not in (Layout.format, Fp8.format)))


def why_not_hopper(device: torch.device) -> str | None:
    return backends.load("hopper").unavailable(device)


def _rehearsal(layer: Any, method: Any, layout: Layout) -> Problem:
    """Create and convert one expert on the meta device, and return a checked call of as many as the rank holds."""
    config, (hidden, width) = method.moe, padded_sizes(method, layout)
    stand_in: Any = torch.nn.Module()
    stand_in.moe_config, stand_in._loaded_expert_biases = config, set()

    def repeated(part: Tensor) -> Tensor:
        return part.new_empty(config.num_local_experts, *part.shape[1:])

    with torch.device("meta"):
        layout.create(
            method, stand_in, hidden, width, params_dtype=layer.params_dtype, weight_loader=layer.weight_loader
        )
        x = torch.empty(1, hidden, dtype=config.in_dtype)
        weights, ids = (torch.empty(1, config.experts_per_token, dtype=dtype) for dtype in (torch.float32, torch.int32))
    for name in STACKS:
        layout.convert(Stack(stand_in, name))
    stored = stored_experts(stand_in, layout, activation_of(layer))
    stored |= {name: repeated(value) for name, value in stored.items() if isinstance(value, Tensor)}
    stored |= {name: map_parts(value, repeated) for name, value in stored.items() if isinstance(value, QuantizedWeight)}
    check_problem(problem := Problem(x=x, weights=weights, ids=ids, **stored))
    return problem
