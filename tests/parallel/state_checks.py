"""What every rank checks of sharded experts as state: checkpoints, clipping, optimizers, DDP and FSDP2."""

import copy
import io
import itertools
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from comparison import HIDDEN, MODES, WIDTH, local, small_case, whole
from layer_checks import placed
from support import allowance, assert_close, assert_same_bits, module_of, quantized
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

from moefuse.parallel import ExpertParallel

ALLOWED = 4 * allowance(torch.float32)


def mesh_of(name):
    return init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=(name,))


def blank(case):
    moe = copy.deepcopy(module_of(case))
    for tensor in (*moe.parameters(), *moe.buffers()):
        tensor.detach().zero_()
    return moe


def loaded(module, folder, **keywords):
    dcp.load(state := module.state_dict(), checkpoint_id=folder, **keywords)
    module.load_state_dict(state)
    return module


def assert_restores(layer, folder, case):
    """Into one process, and into another placement."""
    dcp.save(layer.state_dict(), checkpoint_id=folder)
    alone = loaded(blank(case), folder, no_dist=True)
    assert_close(alone(case["x"]), layer(case["x"]), ALLOWED)
    other = loaded(ExpertParallel(blank(case), placement=placed(owners="round_robin")), folder)
    assert_close(other(case["x"]), alone(case["x"]), ALLOWED)


def check_checkpoints_hold_the_whole_layer(folder):
    dense = small_case(hidden=32, width=96, shared_width=96, bias=True)
    layouts = (
        (dense, None),
        (dense, mesh_of("tp")),
        (quantized(dense, "nvfp4"), None),
        (quantized(dense, "fp8"), None),
    )
    for index, (case, group) in enumerate(layouts):
        assert_restores(layer := ExpertParallel(module_of(case), group), folder / f"whole{index}", case)
        full = get_model_state_dict(layer, options=StateDictOptions(full_state_dict=True))
        for name, expected in module_of(case).state_dict().items():
            assert torch.equal(full[name].float(), expected.float()), name
        (fresh := ExpertParallel(blank(case), group)).load_state_dict(full)
        assert_same_bits(fresh(case["x"]), layer(case["x"]))
    set_model_state_dict(
        fresh := ExpertParallel(blank(dense)),
        module_of(dense).state_dict(),
        options=StateDictOptions(full_state_dict=True),
    )
    assert isinstance(fresh.down, DTensor) and torch.equal(fresh.down.full_tensor(), dense["down"])
    with pytest.raises(RuntimeError, match="gate_up is sharded in another way"):
        fresh.load_state_dict(ExpertParallel(blank(dense), mesh_of("tp")).state_dict())


def check_checkpoints_of_layouts_that_one_process_lacks(folder):
    dense = small_case(hidden=32, width=96, shared_width=96)
    layouts = ((dense, {"placement": placed(shared=1)}), (quantized(dense, "fp8"), {"group": mesh_of("tp")}))
    for index, (case, keywords) in enumerate(layouts):
        layer = ExpertParallel(module_of(case), **keywords)
        dcp.async_save(layer.state_dict(), checkpoint_id=(path := folder / f"own{index}")).result()
        dist.barrier()
        assert_same_bits(loaded(ExpertParallel(blank(case), **keywords), path)(case["x"]), layer(case["x"]))
        with pytest.raises(dcp.CheckpointException, match=r"Size mismatch|Missing key"):
            loaded(ExpertParallel(blank(case)), path)


def check_an_optimizer_resumes_in_another_placement(folder):
    def step(layer, optimizer):
        layer(case["x"]).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    case = small_case()
    layers = (
        ExpertParallel(module_of(copy.deepcopy(case))),
        ExpertParallel(blank(case), placement=placed(owners="round_robin")),
    )
    first, second = ((layer, torch.optim.AdamW(layer.parameters(), 0.01)) for layer in layers)
    step(*first)
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=folder / "optimizer")
    dcp.load(state := dict(zip("mo", get_state_dict(*second), strict=True)), checkpoint_id=folder / "optimizer")
    set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"])
    step(*first)
    step(*second)
    assert_close(whole(layers[1].down), whole(layers[0].down), ALLOWED)


def check_a_ranks_own_file_holds_plain_tensors(_):
    for case in (small_case(), quantized(small_case(hidden=32, width=32), "nvfp4")):
        layer, fresh = ExpertParallel(module_of(case)), ExpertParallel(blank(case))
        torch.save(copy.deepcopy(layer.state_dict()), file := io.BytesIO())
        state = torch.load(io.BytesIO(file.getvalue()))
        assert {type(tensor) for tensor in state.values()} == {torch.Tensor}
        fresh.load_state_dict(state)
        sent = pickle.loads(ForkingPickler.dumps(ExpertParallel(module_of(case).to("meta")).state_dict()))
        assert any(isinstance(tensor, DTensor) for tensor in sent.values())  # as a checkpoint's own process gets them
        assert_same_bits(fresh(case["x"]), layer(case["x"]))
        assert_close(fresh.bfloat16()(case["x"].bfloat16()), layer.bfloat16()(case["x"].bfloat16()), 0)


def check_a_ranks_own_safetensors_file(folder):
    path, dense = folder / f"rank{dist.get_rank()}.safetensors", small_case(hidden=32, width=64, bias=True)
    for case, group in itertools.product((dense, quantized(dense, "nvfp4")), (None, mesh_of("tp"))):
        layer = ExpertParallel(module_of(case), group)
        safetensors.torch.save_file(layer.state_dict(), path)
        (fresh := ExpertParallel(blank(case), group)).load_state_dict(state := safetensors.torch.load_file(path))
        assert_same_bits(fresh(case["x"]), layer(case["x"]))
        assert torch.equal(state["gate_up_bias"], local(layer.gate_up_bias))
        safetensors.torch.save_model(layer, path := path.with_suffix(".model"))
        safetensors.torch.load_model(fresh := ExpertParallel(blank(case), group), path)
        assert_same_bits(fresh(case["x"]), layer(case["x"]))


def assert_trains_like_one_process(wrap, mode, group=None, batch=None, optimizer=None, scaled=False, **keywords):
    """Two clipped steps on the mean loss. `batch` is the index of this rank's tokens, and the number of such parts."""
    case = small_case(shared_width=WIDTH, bias="placement" not in keywords)
    index, count = batch or ((dist.get_rank(), dist.get_world_size()) if mode == "sharded" else (0, 1))
    torch.manual_seed(0)
    alone = torch.nn.Sequential(torch.nn.Linear(HIDDEN, HIDDEN), module_of(case))
    model = copy.deepcopy(alone)
    model[1] = ExpertParallel(model[1], group, tokens=mode, **keywords)
    wrapped = wrap(model)
    optimizers = [(optimizer or torch.optim.SGD)(each.parameters(), lr=0.1) for each in (alone, model)]
    for order in (2.0, torch.inf):
        (alone(case["x"]).square().sum() / count).backward()
        for rows in case["x"][index::count].chunk(2):
            wrapped(rows).square().sum().backward()
        for parameter in model[1].expert_parameters() if scaled else ():
            parameter.grad /= count
        expected, norm = (clip_grad_norm_(each.parameters(), 0.5, order) for each in (alone, model))
        assert expected > 0.5
        assert_close(whole(norm), expected, ALLOWED)
        for each in optimizers:
            each.step()
            each.zero_grad()
    with torch.no_grad():
        assert_close(wrapped(case["x"]), alone(case["x"]), 10 * ALLOWED)
    return model


def check_clipping_and_optimizers_beside_plain_parameters(_):
    assert_trains_like_one_process(lambda model: model, "replicated", mesh_of("tp"))
    assert_trains_like_one_process(lambda model: model, "replicated", placement=placed(shared=1))
    for flag in ("foreach", "fused"):
        adam = lambda parameters, lr: torch.optim.AdamW(parameters, lr, eps=0.1, **{flag: True})  # noqa: B023, E731
        assert_trains_like_one_process(lambda model: model, "replicated", optimizer=adam)
        assert_trains_like_one_process(lambda model: fully_shard(model, mesh=mesh_of("dp")), "sharded", optimizer=adam)


def check_ddp_and_fsdp2_need_no_recipe(_):
    def layer_then_model(model):
        fully_shard(model[1], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    mesh = mesh_of("dp")
    for mode in MODES:
        for wrap in (DistributedDataParallel, layer_then_model):
            assert_trains_like_one_process(wrap, mode)
    case = small_case(hidden=64, width=40)
    layer = fully_shard(ExpertParallel(module_of(case)), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    (y := layer(case["x"])).sum().backward()
    assert_same_bits(y, ExpertParallel(module_of(case)).bfloat16()(case["x"].bfloat16()))
    assert layer.down.grad.dtype == torch.float32


def check_ddp_leaves_packed_experts_alone(_):
    case = quantized(small_case(experts=6, hidden=32, width=32), "nvfp4")
    model = DistributedDataParallel(torch.nn.Sequential(ExpertParallel(module_of(case), tokens="sharded")))
    assert_close(model(case["x"]), module_of(case)(case["x"]), ALLOWED)


def check_clipping_under_the_fsdp2_recipe(_):
    def recipe(model):
        fully_shard(model[1], mesh=mesh, ignored_params=set(model[1].expert_parameters()))
        return fully_shard(model, mesh=mesh, ignored_params=set(model[1].expert_parameters()))

    mesh = mesh_of("dp")
    for group in (None, mesh):
        assert_trains_like_one_process(recipe, "sharded", group, scaled=True)


def check_all_ranks_skip_a_step_that_overflows_on_one(_):
    layer, scaler = ExpertParallel(module_of(case := small_case())), torch.amp.GradScaler("cpu")
    scaler.scale(layer(case["x"]).sum()).backward()
    if dist.get_rank() == 0:
        local(layer.down.grad)[0, 0, 0] = torch.inf
    scaler.step(torch.optim.SGD(layer.parameters(), 0.1))
    assert torch.equal(layer.down.full_tensor(), case["down"])
