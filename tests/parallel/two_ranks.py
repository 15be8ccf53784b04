"""Partial layers, DDP, FSDP2 and the compiler."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from call_checks import *  # noqa: F403
from call_checks import Adapted
from comparison import (
    EXPERTS,
    STACKS,
    assert_like_one_process,
    backward_through,
    local,
    own_rows,
    small_case,
    whole_results,
)
from layer_checks import *  # noqa: F403
from layer_checks import placed
from packed_checks import *  # noqa: F403
from state_checks import *  # noqa: F403
from support import allowance, assert_close, exact, gradients, module_of, quantized, widened
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from write_rank_files import layers_of_released_files, step

from moefuse.parallel import ExpertParallel

ALLOWED = 2 * allowance(torch.float32)


def assert_averaged(layer, case, whole):
    """Data parallelism averages the ranks' gradients. An expert's is their sum, on its owner."""
    grads, own = whole_results(case)[2], layer.placement.local_experts
    for name, parameter in layer.named_parameters():
        if name in STACKS:
            assert_close(local(parameter.grad), grads[name][own], ALLOWED, name)
        else:
            assert_close(whole(parameter.grad), grads[name] / 2, ALLOWED, name)


def check_a_layer_that_holds_only_its_experts(_):
    case, placement = small_case(shared_width=12), placed(owners="round_robin", shared=1)
    own = {name: case[name][placement.local_experts] for name in ("gate_up", "down")}
    moe = module_of({**case, **own, "placement": placement})
    assert_close(ExpertParallel(moe)(case["x"]), exact(case), allowance(torch.float32))
    assert local(ExpertParallel(moe, placement=placed(owners="round_robin")).down).data_ptr() == own["down"].data_ptr()
    with pytest.raises(ValueError, match="moe holds the experts"):
        ExpertParallel(moe, placement=placed())


def check_distributed_data_parallel(_):
    case = small_case(shared_width=8, selection_bias=True)
    layer = ExpertParallel(module_of(case), tokens="sharded")
    backward_through(wrapped := DistributedDataParallel(layer), case, own_rows(23, "sharded"))
    assert_averaged(wrapped.module, case, lambda grad: grad)

    model = torch.nn.Sequential(layer := ExpertParallel(module_of(case), tokens="sharded"))
    experts = set(layer.expert_parameters())
    names = [name for name, parameter in model.named_parameters() if parameter in experts]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    wrapped, rows = DistributedDataParallel(model), own_rows(23, "sharded")
    wrapped(case["x"][rows]).sum().backward()
    expected = gradients(exact, widened(case), torch.ones_like(case["x"]))
    assert_close(layer.router.grad, expected["router"] / 2, ALLOWED)
    assert_close(local(layer.down.grad), expected["down"][layer.placement.local_experts], ALLOWED)


def check_fsdp2_beside_expert_parallelism(_):
    case, mesh = small_case(shared_width=8, shared_gate=True), init_device_mesh("cpu", (2,))
    layer = ExpertParallel(module_of(case), mesh, tokens="sharded")
    fully_shard(layer, mesh=mesh, ignored_params=set(layer.expert_parameters()))
    backward_through(layer, case, own_rows(23, "sharded"))
    assert_averaged(layer, case, lambda grad: grad.full_tensor())


def check_data_parallelism_leaves_quantized_experts_alone(_):
    case = quantized(small_case(experts=4, shared_width=8), "fp8")  # equal shares, which a broadcast would overwrite
    rows, mesh = own_rows(23, "sharded"), init_device_mesh("cpu", (2,))

    def inside_a_model(layer):
        model = torch.nn.Sequential(layer)
        own = {*layer.expert_parameters(), *(part for weight in layer.children() for part in weight.buffers())}
        names = [name for name, tensor in model.state_dict(keep_vars=True).items() if tensor in own]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
        return DistributedDataParallel(model)

    expected = gradients(exact, widened(case), torch.ones_like(case["x"]))["router"] / 2
    for wrap in (DistributedDataParallel, inside_a_model, lambda layer: fully_shard(layer, mesh=mesh)):
        wrapped = wrap(layer := ExpertParallel(module_of(case), tokens="sharded"))
        (y := wrapped(case["x"][rows])).sum().backward()
        assert_close(y, exact(case)[rows], allowance(y.dtype))
        grad = layer.router.grad
        assert_close(grad.full_tensor() if hasattr(grad, "full_tensor") else grad, expected, ALLOWED)


def check_fp8_blocks_cut_in_two(_):
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    for width, gate_up_scales, down_group in ((256, (2, 2), 128), (384, (384, 2), (128, 64)[dist.get_rank()])):
        case = quantized(small_case(experts=3, hidden=160, width=width), "fp8")
        layer = assert_like_one_process(case, "replicated", mesh)
        assert (layer.down.shape[2], layer.down.group_size) == (width // 2, down_group)
        assert layer.gate_up.scale.shape[1:] == gate_up_scales


def check_fsdp2_on_a_whole_layer(_):
    case = small_case(shared_width=8, bias=True, selection_bias=True)
    moe, rows = fully_shard(module_of(case), mesh=init_device_mesh("cpu", (2,))), own_rows(23, "sharded")
    _, y, _ = backward_through(moe, case, rows)
    whole_y, _, grads = whole_results(case)
    assert_close(y, whole_y[rows], allowance(y.dtype))
    assert len(moe.down.to_local()) == (EXPERTS + 1) // 2 - dist.get_rank()
    for name, parameter in moe.named_parameters():
        assert_close(parameter.grad.full_tensor(), grads[name] / 2, ALLOWED, name)


def check_each_ranks_released_files_load(_):
    """Each has a layer, its optimizer and what the layer gave after one more step."""
    for name, layer in layers_of_released_files():
        stored = torch.load(Path(__file__).parents[1] / f"released/v1/ranks/{name}-{dist.get_rank()}.pt")
        optimizer = torch.optim.Adam(layer.parameters())
        layer.load_state_dict(stored["layer"])
        optimizer.load_state_dict(stored["optimizer"])
        assert_close(step(layer, optimizer, stored["x"]), stored["y"], ALLOWED, name)
        assert all(type(optimizer.state[p]["exp_avg"]) is type(p) for p in layer.expert_parameters())


def check_ddp_around_adapters_on_packed_experts(_):
    """Gloo cannot send float8."""
    for format in ("fp8", "nvfp4"):
        case = quantized(small_case(hidden=32, width=32), format)
        alone, model = Adapted(module_of(case), case), Adapted(module_of(case), case)
        alone(case["x"]).square().sum().backward()
        wrapped = DistributedDataParallel(model)
        wrapped(case["x"][dist.get_rank() :: 2]).square().sum().backward()
        for mine, expected in zip(model.parameters(), alone.parameters(), strict=True):
            assert_close(mine.grad, expected.grad / 2, ALLOWED)


def check_replicated_tokens_compile_into_one_graph(_):
    """So no value is read on the host, forward or backward."""
    for shared, format in ((0, None), (1, None), (0, "int4")):
        case = quantized(small_case(shared_width=12, shared_gate=True), format)
        layer = ExpertParallel(module_of(case), placement=placed(shared=shared))
        compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
        x, y, _ = backward_through(compiled, case, own_rows(23, "replicated"))
        whole_y, _, grads = whole_results(case)
        assert_close(y, whole_y, allowance(y.dtype))
        assert_close(x.grad, grads["x"], ALLOWED)
        assert_close(layer.router.grad, grads["router"], ALLOWED)
    dist.barrier()
