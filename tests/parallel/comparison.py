"""A rank's results beside those of the whole layer in one process, in float64."""

import torch
import torch.distributed as dist
from support import CPU, allowance, assert_close, exact, is_float, layer_case, module_of, normal, trainable, widened
from torch.distributed.tensor import DTensor

from moefuse import Routing
from moefuse.parallel import ExpertParallel

EXPERTS, HIDDEN, WIDTH = 7, 16, 12  # 7 divides by no number of ranks
STACKS = ("gate_up", "down", "gate_up_bias", "down_bias")
MODES = ("replicated", "sharded")


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def small_case(tokens=23, **changes):
    sizes = {"experts": EXPERTS, "hidden": HIDDEN, "width": WIDTH, "dtype": torch.float32}
    return layer_case(CPU, tokens, **{**sizes, "routing": Routing(3, renormalize=True, scale=2.5), **changes})


def own_rows(tokens, mode, group=None):
    """Sharded, the counts differ and rank 1 has no token."""
    if mode == "replicated":
        return torch.arange(tokens)
    ranks = torch.tensor([0, *(rank for rank in range(dist.get_world_size(group)) if rank != 1)])
    return (ranks[torch.arange(tokens) % len(ranks)] == dist.get_rank(group)).nonzero()[:, 0]


def loss_of(y, logits, weights, rows, tokens):
    """A sum over tokens, with auxiliary terms."""
    parts = enumerate((y, logits, weights))
    return sum((part * normal(tokens, part.shape[1], seed=90 + n).bfloat16()[rows]).sum() for n, part in parts)


def whole_results(case):
    wide, leaves = trainable(widened(case))
    y, routed = exact(wide, return_routing=True)
    loss = loss_of(y, routed.logits, routed.weights, slice(None), len(y))
    grads = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return y, routed.ids, dict(zip(leaves, grads, strict=True))


def backward_through(layer, case, rows):
    x = case["x"][rows].requires_grad_()
    y, routing = layer(x, return_routing=True)
    loss_of(y, *routing[:2], rows, len(case["x"])).backward()
    return x, y, routing


def assert_like_one_process(case, mode, group=None, **keywords):
    """Outputs, routing and every gradient."""
    layer = ExpertParallel(module_of(case), group, tokens=mode, **keywords)
    everyone = group if isinstance(group, dist.ProcessGroup) else None
    rows, allowed = own_rows(len(case["x"]), mode, everyone), allowance(case["x"].dtype)
    x, y, (_, _, ids, counts) = backward_through(layer, case, rows)
    whole_y, whole_ids, grads = whole_results(case)
    assert y.dtype == x.dtype
    assert_close(y, whole_y[rows], allowed)
    assert torch.equal(ids, whole_ids[rows])
    assert counts.tolist() == ids.flatten().bincount(minlength=len(case["router"])).tolist()
    assert_close(x.grad, grads.pop("x")[rows], 2 * allowed, "the gradient of x")

    # The output above shows that weights are cut rightly. Gradients must be cut in the same way.
    as_layer = module_of({**case, **{name: grad.float() for name, grad in grads.items() if is_float(case[name])}})
    expected = ExpertParallel(as_layer, group, tokens=mode, **keywords).state_dict()
    for name, parameter in layer.named_parameters():
        grad = local(parameter.grad).float()
        if mode == "sharded" and name not in STACKS:
            dist.all_reduce(grad, group=everyone)
        assert_close(grad, local(expected[name]), 2 * allowed, f"the gradient of {name}")
    return layer
