"""What every rank checks of adapters and of a fixed capacity."""

import pytest
import torch
import torch.distributed as dist
from comparison import EXPERTS, HIDDEN, MODES, WIDTH, assert_like_one_process, own_rows, small_case
from layer_checks import GATED_SHARED, VARIANTS, placed
from support import allowance, assert_close, assert_same_bits, exact, module_of, normal, quantized
from torch.distributed.device_mesh import init_device_mesh

import moefuse
from moefuse import LoRA
from moefuse.parallel import ExpertParallel

ALLOWED = 2 * allowance(torch.float32)


class Adapted(torch.nn.Module):
    def __init__(self, layer, case, experts=slice(None)):
        super().__init__()
        shapes = [
            shape for n, k in (case[name].shape[1:] for name in ("gate_up", "down")) for shape in ((3, k), (n, 3))
        ]
        factors = (normal(EXPERTS, *shape, seed=seed).float()[experts] / 4 for seed, shape in enumerate(shapes))
        self.layer, self.factors = layer, torch.nn.ParameterList(factors)

    def forward(self, x):
        a, b, c, d = self.factors
        return self.layer(x, gate_up_lora=LoRA(a, b, 0.5), down_lora=LoRA(c, d, 2.0))


def check_adapters(_):
    width = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("tp",))
    dense, dealt = small_case(shared_width=WIDTH), {"placement": placed(owners="round_robin")}
    for case, mode, keywords in (
        *((dense, mode, keywords) for mode in MODES for keywords in (dealt, {"group": width})),
        (small_case(interleaved=True), "replicated", {"group": width}),
        (dense, "replicated", {"placement": placed(shared=1)}),
        (quantized(small_case(hidden=32, width=32), "nvfp4"), "sharded", {"capacity": 23}),
    ):
        alone, rows = Adapted(module_of(case), case), own_rows(23, mode)
        (expected := alone(case["x"])).square().sum().backward()
        layer = ExpertParallel(module_of(case), tokens=mode, **keywords)
        for experts in (list(range(EXPERTS)), layer.placement.local_experts):
            (y := (model := Adapted(layer, case, experts))(case["x"][rows])).square().sum().backward()
            assert_close(y, expected[rows], ALLOWED)
            for factor, whole in zip(model.factors, alone.factors, strict=True):
                if mode == "sharded" and len(experts) == EXPERTS:
                    dist.all_reduce(factor.grad)
                assert_close(factor.grad, whole.grad[experts], ALLOWED)


def check_bad_adapters(_):
    layer, x = ExpertParallel(module_of(small_case()), tokens="sharded"), torch.zeros(2, HIDDEN)
    with pytest.raises(TypeError, match="down_lora is a int; expected a LoRA"):
        layer(x, down_lora=16)
    with pytest.raises(ValueError, match=r"down_lora\.a has 6 experts; expected all 7, or this rank's"):
        layer(x, down_lora=LoRA(torch.zeros(6, 2, WIDTH), torch.zeros(6, HIDDEN, 2)))
    with pytest.raises(ValueError, match=r"down_lora\.b has shape \[7, 5, 2\]"):
        layer(x, down_lora=LoRA(torch.zeros(7, 2, WIDTH), torch.zeros(7, 5, 2)))


def check_a_capacity_that_suffices(_):
    for variant in VARIANTS:
        assert assert_like_one_process(small_case(**variant), "sharded", capacity=23).overflowed == 0
    assert_like_one_process(small_case(0, **GATED_SHARED), "sharded", capacity=1)
    case = small_case(**GATED_SHARED)
    with moefuse.options(batch_invariant=True), torch.no_grad():
        fixed, sized = (ExpertParallel(module_of(case), tokens="sharded", capacity=n) for n in (30, None))
        assert_same_bits(fixed(case["x"]), sized(case["x"]))


def check_tokens_beyond_the_capacity_are_nan_and_counted(_):
    case = small_case(**GATED_SHARED)
    layer = ExpertParallel(module_of(case), tokens="sharded", capacity=10)
    y, (_, _, ids, _) = layer(case["x"], return_routing=True)
    sent, lost = [0] * dist.get_world_size(), []
    for chosen in ids.tolist():
        for rank in (ranks := {layer.placement.owners[expert] for expert in chosen}):
            sent[rank] += 1
        lost.append(any(sent[rank] > 10 for rank in ranks))
    lost = torch.tensor(lost)
    assert 0 < lost.sum() == layer.overflowed < len(lost) and y[lost].isnan().all()
    assert_close(y[~lost], exact(case)[~lost], ALLOWED)


def check_a_capacity_compiles_into_one_graph(_):
    """So no value is read on the host, forward or backward."""
    case = small_case(**GATED_SHARED)
    layers = [ExpertParallel(module_of(case), tokens="sharded", capacity=23) for _ in range(2)]
    found = []
    for run, layer in zip(
        (layers[0], torch.compile(layers[1], fullgraph=True, backend="aot_eager")), layers, strict=True
    ):
        (y := run(x := case["x"].clone().requires_grad_())).square().sum().backward()
        found.append((y, x.grad, layer.router.grad, layer.down.grad.full_tensor()))
    for eager, compiled in zip(*found, strict=True):
        assert_close(compiled, eager, ALLOWED)


def check_bad_capacities_and_dtypes(_):
    moe, last = module_of(case := small_case(hidden=32, width=32)), dist.get_world_size() - 1
    for message, keywords in (
        ("capacity is 0; expected a positive int", {"tokens": "sharded", "capacity": 0}),
        ("replicated tokens need no buffer", {"capacity": 4}),
        ("capacity is 4 on rank 0 and 5 on rank 1", {"tokens": "sharded", "capacity": 4 + dist.get_rank()}),
    ):
        with pytest.raises(ValueError, match=message):
            ExpertParallel(moe, **keywords)
    layer = ExpertParallel(module_of(quantized(case, "int8")), tokens="sharded", capacity=23)
    assert layer(case["x"].to(torch.float16 if dist.get_rank() == last else torch.bfloat16)).isnan().all()
