"""Checks that two gloo ranks run, with vLLM's own process groups, loaders, dispatch and combine."""

from contextlib import contextmanager

import torch
import torch.distributed as dist
from support import allowance, assert_close, exact
from vllm_models import EXPERTS, Served, deepseek, gpt_oss, qwen3, qwen3_shared
from vllm_worker import worker

# isort: split
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.fused_moe import utils
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize

from moefuse.integrations.vllm import experts, method

ROUNDING = 2 * allowance(torch.bfloat16)  # Each rank rounds its part, and the sum is rounded again.
TENSOR = {"tensor_parallel_size": 2}
EXPERT = {"enable_expert_parallel": True, "all2all_backend": "allgather_reducescatter"}


def all_gatherv(group, tensors, dim, sizes):
    gathered = [None] * group.world_size
    dist.all_gather_object(gathered, [tensor.view(torch.uint8) for tensor in tensors], group.cpu_group)
    return [torch.cat(parts).view(like.dtype) for like, *parts in zip(tensors, *gathered, strict=True)]


def reduce_scatterv(group, tensor, dim, sizes):
    dist.all_reduce(tensor := tensor.clone(), group=group.cpu_group)
    return tensor.split(sizes)[group.rank_in_group]


def in_fp8(x, group_size, **_):
    groups = x.float().unflatten(-1, (-1, group_size))
    scale = groups.abs().amax(-1).clamp(min=1e-6) / 448
    return (groups / scale[..., None]).flatten(-2).to(torch.float8_e4m3fn), scale


@contextmanager
def rank(folder):
    """vLLM has these collectives and this quantization only for GPUs."""
    with worker(folder) as patch:
        patch.setattr(CpuCommunicator, "all_gatherv", all_gatherv)
        patch.setattr(CpuCommunicator, "reduce_scatterv", reduce_scatterv)
        patch.setattr(utils, "per_token_group_quant_fp8", in_fp8)
        patch.setattr(activation.SiluAndMul, "forward", lambda _, x: activation.SiluAndMul.forward_native(x))
        patch.setenv("VLLM_USE_DEEP_GEMM", "0")
        yield patch


def dispatched_dtypes(patch):
    seen, dequantized = [], experts._dequantized
    patch.setattr(experts, "_dequantized", lambda x, *rest: seen.append(x.dtype) or dequantized(x, *rest))
    return seen


def after_fp8_dispatch(served, x):
    """Return the exact result of tokens that are routed as they are, and multiplied as FP8 holds them."""
    routed, (data, scale) = exact(served.case, x=x, return_routing=True)[1], in_fp8(x, 128)
    rounded = data.double() * scale.repeat_interleave(128, 1)
    stacks = {name: served.case[name] for name in ("gate_up", "down")}
    return exact(stacks, x=rounded, weights=routed.weights, ids=routed.ids)


def check_tensor_parallelism(folder):
    models = [
        (qwen3_shared, "bf16", 256),
        (deepseek, "ct-int4-zeros", 256),
        (qwen3, "gptq-4", 256),
        (qwen3, "awq", 256),
    ]
    models += [(qwen3, "modelopt-nvfp4", 192), (gpt_oss, "mxfp4", 160)]  # gpt-oss has shards of 96 and 64.
    with rank(folder):
        for model in models:
            served = Served(*model, parallel=TENSOR)
            x, expected = served.tokens(8)
            assert_close(served(x), expected, ROUNDING, model[1])
            assert served.runner.fuses_router


def check_fp8_shards_that_cut_through_blocks(folder):
    with rank(folder) as patch:
        assert not Served(qwen3, "fp8-block", 384, parallel=TENSOR, loaded=False).runner.taken
        patch.setenv("MOEFUSE_VLLM", "always")
        served = Served(qwen3, "fp8-block", 384, parallel=TENSOR)
        for count in (8, 513):
            x, expected = served.tokens(count)
            assert_close(served(x), expected, ROUNDING)
        stored = served.experts.quant_method.moe_kernel.fused_experts.stored()
        assert (stored["down"].shape[2], stored["gate_up"].group_size, stored["down"].group_size) == (192, 128, 64)


def check_expert_parallelism(folder):
    with rank(folder):
        for model in ((qwen3_shared, "ct-nvfp4"), (gpt_oss, "mxfp4")):
            served = Served(*model, parallel=TENSOR | EXPERT)
            x, expected = served.tokens(8)
            assert_close(served(x), expected, ROUNDING, model[1])
            assert served.experts.local_num_experts == EXPERTS // 2 and served.runner.taken


def data_parallel(*model, **parallel):
    """Return the model, this rank's tokens with their exact result, and its output. The ranks' batches differ."""
    own, counts = dist.get_rank(), torch.tensor([5, 9], dtype=torch.int32)
    served = Served(*model, parallel={"data_parallel_size": 2, "data_parallel_rank": own, **parallel})
    x, expected = served.tokens(int(counts[own]), seed=own)
    assert served.runner.taken
    return served, x, expected, served(x, num_tokens=len(x), num_tokens_across_dp=counts)


def check_data_parallelism(folder):
    with rank(folder):
        for model, parallel in (
            ((qwen3, "bf16"), {}),
            ((qwen3_shared, "ct-int4"), EXPERT),
            ((gpt_oss, "mxfp4"), EXPERT),
        ):
            *_, expected, y = data_parallel(*model, **parallel)
            assert_close(y, expected, ROUNDING, model[1])


def check_tokens_that_are_dispatched_in_fp8(folder):
    with rank(folder) as patch:
        patch.setenv("MOEFUSE_VLLM", "always")
        dtypes = dispatched_dtypes(patch)
        served, x, _, y = data_parallel(qwen3, "fp8-block", **EXPERT)
        assert_close(y, after_fp8_dispatch(served, x), ROUNDING)
        assert dtypes == [torch.float8_e4m3fn]


def check_the_batched_layout(folder):
    """DeepEP needs GPUs, so this is vLLM's reference for its layout: each rank gathers its own experts' tokens."""
    with rank(folder) as patch:
        dispatch = BatchedPrepareAndFinalize(16, EXPERTS // 2, 1, dist.get_rank())
        patch.setattr(method, "dispatches", lambda config: True)
        patch.setattr(method, "maybe_make_prepare_finalize", lambda **_: dispatch)
        dtypes = dispatched_dtypes(patch)
        for scheme in ("ct-int4", "fp8-block"):
            served = Served(qwen3, scheme, parallel=TENSOR | EXPERT)
            x, expected = served.tokens(12)
            assert_close(served(x), after_fp8_dispatch(served, x) if "fp8" in scheme else expected, ROUNDING, scheme)
        assert dtypes == [torch.bfloat16, torch.float8_e4m3fn]
