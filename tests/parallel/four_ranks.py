"""Meshes of two dimensions."""

import pytest
import torch
import torch.distributed as dist
from comparison import MODES, WIDTH, assert_like_one_process, backward_through, local, small_case, whole_results
from layer_checks import *  # noqa: F403
from layer_checks import VARIANTS, placed
from state_checks import assert_restores, assert_trains_like_one_process, blank, loaded
from support import allowance, assert_close, module_of, quantized
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from moefuse.parallel import ExpertParallel


def check_experts_and_width_together(_):
    for names in (("ep", "tp"), ("tp", "ep")):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
        for mode in MODES:
            for variant in VARIANTS[1:3]:
                layer = assert_like_one_process(small_case(**variant), mode, mesh)
                assert local(layer.down).shape == (4 - mesh.get_local_rank("ep"), 16, WIDTH // 2)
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
        assert_close(parameter.grad.full_tensor(), grads[name] / 2, 2 * allowance(torch.float32), name)


def check_data_parallelism_over_copies_of_the_layer(folder):
    mesh, world = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep")), init_device_mesh("cpu", (4,))
    for wrap in (DistributedDataParallel, lambda model: fully_shard(model, mesh=world)):
        assert_trains_like_one_process(wrap, "sharded", mesh["ep"])
    across = (
        (lambda model: DistributedDataParallel(model, process_group=mesh.get_group("dp")), mesh["ep"]),
        (lambda model: fully_shard(model[1], mesh=mesh["dp"]) and fully_shard(model, mesh=mesh["dp"]), mesh["ep"]),
        (lambda model: fully_shard(model, mesh=mesh["dp"]), mesh.get_group("ep")),
        (lambda model: DistributedDataParallel(model, device_mesh=mesh["dp"]), mesh["ep"]),
    )
    for index, (wrap, group) in enumerate(across):
        model = assert_trains_like_one_process(wrap, "replicated", group, batch=(mesh.get_local_rank("dp"), 2))
        if index == 1:
            assert len(local(model[1].down)) <= 2
            assert_restores(model[1], folder / "across", small_case(shared_width=WIDTH, bias=True))
    dist.barrier()


def check_fsdp2_across_copies_whose_width_is_cut(_):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    batch = mesh.get_local_rank("dp"), 2
    assert_trains_like_one_process(lambda model: fully_shard(model, mesh=mesh["dp"]), "replicated", mesh["tp"], batch)


def check_a_checkpoint_of_four_ranks_loads_into_two(folder):
    case, mesh = small_case(bias=True), init_device_mesh("cpu", (2, 2), mesh_dim_names=("ep", "tp"))
    assert_restores(ExpertParallel(module_of(case), mesh), folder / "four", case)
    two = loaded(ExpertParallel(blank(case), mesh["ep"]), folder / "four")
    assert_close(two(case["x"]), module_of(case)(case["x"]), allowance(torch.float32))
