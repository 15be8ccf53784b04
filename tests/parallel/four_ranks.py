"""Meshes of two dimensions."""

import pytest
import torch
import torch.distributed as dist
from comparison import MODES, STACKS, WIDTH, assert_like_one_process, backward_through, small_case, whole_results
from layer_checks import *  # noqa: F403
from layer_checks import VARIANTS, placed
from support import allowance, assert_close, module_of, quantized
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from moefuse.parallel import ExpertParallel


def check_experts_and_width_together(_):
    for names in (("ep", "tp"), ("tp", "ep")):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
        for mode in MODES:
            for variant in VARIANTS[1:3]:
                layer = assert_like_one_process(small_case(**variant), mode, mesh)
                assert layer.down.shape == (4 - mesh.get_local_rank("ep"), 16, WIDTH // 2)
        fused = placed(ranks=2, rank=mesh.get_local_rank("ep"), shared=2)
        case = small_case(shared_width=2 * WIDTH, shared_gate=True)
        assert_like_one_process(case, "replicated", mesh, placement=fused)
        assert_like_one_process(quantized(case, "fp8"), "replicated", mesh, placement=fused)
        packed = quantized(small_case(hidden=32, width=96, shared_width=32), "mxfp4", shared_down="int4")
        assert_like_one_process(packed, "sharded", mesh)


def check_fsdp2_across_expert_parallel_groups(_):
    case, mesh = small_case(shared_width=8), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))
    with pytest.raises(ValueError, match=r"the mesh has the dimensions \('dp', 'ep'\)"):
        ExpertParallel(module_of(case), mesh)
    layer = fully_shard(ExpertParallel(module_of(case), mesh["ep"]), mesh=mesh["dp"])
    backward_through(layer, case, torch.arange(23)[mesh.get_local_rank("dp") :: 2])
    grads = whole_results(case)[2]
    for name, parameter in layer.named_parameters():
        own = layer.placement.local_experts if name in STACKS else slice(None)
        assert_close(parameter.grad.full_tensor(), grads[name][own] / 2, 2 * allowance(torch.float32), name)
    dist.barrier()
