"""A group of one rank sends to itself, which runs every step on each backend, and on NCCL where there is a GPU."""

import pytest
import torch
import torch.distributed as dist
from processes import LOOPBACK
from support import (
    CPU,
    allowance,
    assert_close,
    assert_right,
    assert_right_gradients,
    layer_case,
    module_of,
    normal,
    quantized,
)

import moefuse
from moefuse.parallel import ExpertParallel


@pytest.fixture
def case(target, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", LOOPBACK)
    backend = "nccl" if target.device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    yield layer_case(target, shared_width=128)
    dist.destroy_process_group()


@pytest.mark.parametrize("tokens", ["replicated", "sharded"])
def test_like_the_plain_layer(target, case, tokens):
    layer, x = ExpertParallel(module_of(case), tokens=tokens), case["x"].clone().requires_grad_()
    y = layer(x)
    assert_right(target, case, y)
    y.backward(normal(*y.shape, seed=99).bfloat16().to(y))
    assert_right_gradients(target, case, {"x": x.grad, **{name: p.grad for name, p in layer.named_parameters()}})


@torch.no_grad()
def test_batch_invariant(target, case):
    layer = ExpertParallel(module_of(case))
    with moefuse.options(batch_invariant=True):
        y = layer(case["x"])
        assert torch.equal(layer(case["x"][2]), y[2])
    assert_right(target, case, y)


@torch.no_grad()
def test_quantized_weights(target, case):
    case = quantized(case, "fp8")
    assert_right(target, case, ExpertParallel(module_of(case), tokens="sharded")(case["x"]))


@torch.no_grad()
@pytest.mark.parametrize("target", [CPU], ids=["cpu"])
@pytest.mark.parametrize(("precision", "format"), [("a8", "fp8"), ("a4", "nvfp4")])
@pytest.mark.parametrize("dense", [(), ("shared_down",), ("shared_gate_up", "shared_down")], ids=len)
@pytest.mark.parametrize(("tokens", "invariant"), [("replicated", True), ("sharded", False)])
def test_narrow_activations_as_in_the_plain_layer(target, case, precision, format, dense, tokens, invariant):
    moe, x = module_of(quantized(case, format, **dict.fromkeys(dense))), case["x"]
    with moefuse.options(precision=precision, batch_invariant=invariant):
        assert_close(ExpertParallel(moe, tokens=tokens)(x), moe(x), allowance(x.dtype))
