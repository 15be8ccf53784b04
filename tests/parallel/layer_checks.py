"""What every rank checks, for any number of ranks."""

import re

import pytest
import torch
import torch.distributed as dist
from comparison import (
    EXPERTS,
    HIDDEN,
    MODES,
    STACKS,
    WIDTH,
    assert_like_one_process,
    backward_through,
    local,
    own_rows,
    small_case,
    whole_results,
)
from support import GPT_OSS, allowance, assert_close, assert_same_bits, exact, module_of, run
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import moefuse
from moefuse import MoE, Routing
from moefuse.parallel import ExpertParallel, Placement

GATED_SHARED = {"shared_width": 10, "shared_gate": True}
VARIANTS = (
    {},
    {**GATED_SHARED, "selection_bias": True, "routing": Routing(2, scoring="sigmoid"), "transposed": True},
    {"activation": GPT_OSS, "interleaved": True, "bias": True, "router_bias": True},
    {"weight_on_input": True, "shared_width": WIDTH, "routing": Routing(1, scoring="sigmoid")},
    {"activation": "relu2", "shared_width": 5, "bias": True},
    {**GATED_SHARED, "dtype": torch.bfloat16, "hidden": 64, "width": 40},
)


def placed(**keywords):
    return Placement(**{"experts": EXPERTS, "ranks": dist.get_world_size(), "rank": dist.get_rank(), **keywords})


def check_replicated_tokens(_):
    for variant in VARIANTS:
        assert_like_one_process(small_case(**variant), "replicated")


def check_sharded_tokens(_):
    for variant in VARIANTS:
        assert_like_one_process(small_case(**variant), "sharded")


def check_no_token_or_one(_):
    for mode in MODES:
        for tokens in (0, 1):
            assert_like_one_process(small_case(tokens, **GATED_SHARED), mode)


def check_a_rank_whose_experts_get_no_token(_):
    case, idle = small_case(selection_bias=True), placed(rank=0).local_experts
    case["selection_bias"][idle] = -10
    for mode in MODES:
        layer = assert_like_one_process(case, mode)
        assert local(layer.down.grad).any() == local(layer.gate_up.grad).any() == (dist.get_rank() != 0)


def check_other_placements(_):
    case = small_case()
    uneven = Placement.balanced([9, 1, 1, 7, 0, 3, 3], ranks=dist.get_world_size(), rank=dist.get_rank())
    for placement in (placed(owners="round_robin"), uneven):
        for mode in MODES:
            layer = assert_like_one_process(case, mode, placement=placement)
            assert torch.equal(layer.down, case["down"][placement.local_experts])
            assert local(layer.down).untyped_storage().nbytes() == local(layer.down).nbytes


def check_fused_shared_experts(_):
    variants = ({}, {"shared_gate": True, "interleaved": True}, {"activation": "relu2", "weight_on_input": True})
    for count, variant in zip((1, 2, 3), variants, strict=True):
        case = small_case(shared_width=count * WIDTH, **variant)
        layer = assert_like_one_process(case, "replicated", placement=placed(shared=count))
        assert layer.shared_down is None and len(local(layer.down)) == len(placed().local_experts) + count


def check_tensor_parallelism(_):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("tp",))
    for mode in MODES:
        for variant in (*VARIANTS, {"width": 47}):
            case = small_case(**variant)
            width = torch.tensor(local(assert_like_one_process(case, mode, mesh).down).shape[2])
            dist.all_reduce(width)
            assert width == case["down"].shape[2]
    alone = placed(ranks=1, rank=0, shared=2)
    assert_like_one_process(small_case(shared_width=2 * WIDTH), "replicated", mesh, placement=alone)


def check_the_shared_expert_counts_once(_):
    case = small_case(shared_width=WIDTH)
    case["down"].zero_()
    gate, up = (case["x"].double() @ case["shared_gate_up"].double().T).chunk(2, 1)
    expected = (gate * gate.sigmoid() * up) @ case["shared_down"].double().T
    for mode, shared in (("replicated", 0), ("replicated", 1), ("sharded", 0)):
        layer, rows = ExpertParallel(module_of(case), tokens=mode, placement=placed(shared=shared)), own_rows(23, mode)
        assert_close(layer(case["x"][rows]), expected[rows], allowance(torch.float32))


def check_a_step_keeps_replicas_the_same(_):
    case = small_case(**GATED_SHARED)
    layer, grads = ExpertParallel(module_of(case)), whole_results(case)[2]
    backward_through(layer, case, own_rows(23, "replicated"))
    for name, parameter in layer.named_parameters():
        stepped = local(parameter - parameter.grad / 8).detach()
        own = layer.placement.local_experts if name in STACKS else slice(None)
        assert_close(stepped, (case[name] - grads[name] / 8)[own], 2 * allowance(torch.float32), name)
        if name not in STACKS:
            first = stepped.clone()
            dist.broadcast(first, 0)
            assert_same_bits(stepped, first)


def check_a_token_travels_once_to_a_rank(_):
    case, send, sent = small_case(routing=Routing(EXPERTS)), dist.all_to_all_single, []
    layer, x = ExpertParallel(module_of(case), tokens="sharded"), case["x"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "all_to_all_single", lambda *a, **k: (sent.append(a[1].shape), send(*a, **k))[1])
        layer(x)
    assert [rows for rows, columns in sent if columns == HIDDEN] == [len(x) * dist.get_world_size()] * 2


def check_the_same_bits_whatever_the_batch(_):
    case = small_case(**GATED_SHARED, router_bias=True)
    x, spoilt = case["x"], case["x"].index_fill(0, torch.tensor(3), torch.nan)
    for mode in MODES:
        layer = ExpertParallel(module_of(case), tokens=mode)
        assert_same_bits(layer(x), layer(x))
        assert_close(layer(spoilt)[4:], exact(case)[4:], allowance(x.dtype))
        with moefuse.options(batch_invariant=True):
            assert_like_one_process(case, mode)
            y = layer(x)
            with torch.no_grad():
                assert_same_bits(layer(x[5]), y[5])
                assert_same_bits(layer(x[7:]), y[7:])


def check_autocast_checkpointing_and_leading_dimensions(_):
    case = small_case(24, shared_width=8, hidden=64, width=40)
    for mode in MODES:
        layer, x = ExpertParallel(module_of(case), tokens=mode), case["x"].view(2, 12, -1)
        with torch.autocast("cpu", torch.bfloat16):
            y, expected = layer(x), run(case, x=x)
        assert y.dtype == torch.bfloat16
        assert_close(y, expected, allowance(y.dtype))
        outputs = layer(x), checkpoint(layer, x, use_reentrant=False)
        grads = [torch.autograd.grad(y.square().sum(), list(layer.parameters())) for y in outputs]
        for plain, recomputed in zip(*grads, strict=True):
            assert_same_bits(local(recomputed), local(plain))


def check_only_one_rank_wants_the_gradient_of_x(_):
    case = small_case()
    moe = module_of(case)
    moe.router.requires_grad_(False)
    layer, x = ExpertParallel(moe, tokens="sharded"), case["x"].clone().requires_grad_(dist.get_rank() == 0)
    layer(x).sum().backward()
    assert layer.router.grad is None
    if dist.get_rank() == 0:
        assert_close(x.grad, torch.autograd.grad(exact(case, x=x).sum(), x)[0], 2 * allowance(x.dtype))


def check_building_on_the_meta_device(_):
    case = small_case()
    built = ExpertParallel(module_of(case))
    with torch.device("meta"):
        layer = ExpertParallel(MoE(HIDDEN, WIDTH, EXPERTS, routing=case["routing"]))
    layer.to_empty(device="cpu").load_state_dict(built.state_dict())
    with torch.inference_mode():
        assert_same_bits(layer(case["x"]), built(case["x"]))
    assert_same_bits(layer(case["x"]), built(case["x"]))


def check_ranks_that_disagree(_):
    last = dist.get_world_size() - 1
    for message, variant, keywords in (
        ("routing is Routing(top_k=3", {"routing": Routing(2)}, {}),
        ("activation is Activation(name='swiglu'", {"activation": "geglu"}, {}),
        (
            f"gate_up is torch.float32 [7, 24, 16] on rank 0 and torch.float32 [7, 8, 16] on rank {last}",
            {"width": 4},
            {},
        ),
        (f"torch.bfloat16 [7, 16] on rank {last}", {"dtype": torch.bfloat16}, {}),
        ("shared_gate_up is absent on rank 0", {"shared_width": 4}, {}),
        ("tokens is replicated on rank 0 and sharded", {}, {"tokens": "sharded"}),
        ("placement.owners is (0, 0,", {}, {"placement": placed(owners="round_robin")}),
        ("tokens is 'split'", {}, {"tokens": "split"}),
        (f"the placement has rank=0; expected {last}", {}, {"placement": placed(rank=0)}),
    ):
        variant, keywords = (variant, keywords) if dist.get_rank() == last else ({}, {})
        with pytest.raises(ValueError, match=re.escape(message)):
            ExpertParallel(module_of(small_case(**variant)), **keywords)


def check_bad_arguments(_):
    fused = {"placement": placed(shared=1)}
    for message, variant, keywords in (
        ("gets none of the 1 experts", {"experts": 1, "routing": Routing(1)}, {}),
        ("the placement has experts=9; expected 7", {}, {"placement": placed(experts=9)}),
        ("the shared expert's width is 5", {"shared_width": 5}, fused),
        ("expert biases", {"shared_width": WIDTH, "bias": True}, fused),
        ("expected 0 with sharded tokens", {"shared_width": WIDTH}, {**fused, "tokens": "sharded"}),
    ):
        with pytest.raises(ValueError, match=message):
            ExpertParallel(module_of(small_case(**variant)), **keywords)
    with pytest.raises(TypeError, match="moe is a Linear"):
        ExpertParallel(torch.nn.Linear(1, 1))
    moe = module_of(small_case(shared_width=WIDTH))
    with pytest.raises(TypeError, match="group is 'ep'"):
        ExpertParallel(moe, "ep")
    with pytest.raises(ValueError, match="batch_invariant is True"), moefuse.options(batch_invariant=True):
        ExpertParallel(moe, **fused)(torch.zeros(2, HIDDEN))
    layer = ExpertParallel(moe, tokens="sharded")
    with pytest.raises(ValueError, match=r"x has shape \[2, 8\]; expected \[..., 16\]"):
        layer(torch.zeros(2, 8))
    with pytest.raises(TypeError, match=r"x has dtype torch\.bfloat16"):
        layer(torch.zeros(2, HIDDEN).bfloat16())
