"""An offloaded layer gives the whole layer's results and gradients, whatever its cache holds."""

import copy
import random

import pytest
import torch
from support import (
    CPU,
    FORMATS,
    Target,
    allowance,
    assert_close,
    assert_same_bits,
    layer_case,
    module_of,
    normal,
    quantized,
)

import moefuse
from moefuse import LoRA, Routing, offload
from moefuse.offloading.store import expert_bytes, stacks_in

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
EXPERTS, TOP_K = 12, 2
LAYERS = {
    "dense": lambda **sizes: layer_case(CPU, **sizes, shared_width=128),
    "gpt-oss": lambda **sizes: layer_case(
        CPU,
        **sizes,
        activation=moefuse.Activation("swiglu", up_offset=1.0),
        bias=True,
        interleaved=True,
        transposed=True,
    ),
    "nvfp4": lambda **sizes: quantized(layer_case(CPU, **sizes), "nvfp4"),
}


def layers(case, device, slots, misses="copy"):
    """The whole layer on the device, an offloaded copy, and its cache."""
    moe = module_of(case)
    whole, budget = copy.deepcopy(moe).to(device), slots * sum(expert_bytes(stacks_in(case)))
    moe = copy.deepcopy(moe)
    return whole, moe, offload(moe, device, budget=budget, misses=misses)


def plain(name="dense"):
    """The weights are not renormalized, which would make one token's router gradient a difference that cancels."""
    return LAYERS[name](experts=EXPERTS, routing=Routing(TOP_K, scoring="sigmoid"))


def tokens(count, device, seed=0):
    return normal(count, 128, seed=seed).to(device, torch.bfloat16)


def adapters(moe, device):
    def lora(stack, seed):
        experts, rows, columns = stack.shape
        a, b = normal(experts, 4, columns, seed=seed) / 11, normal(experts, rows, 4, seed=seed + 1) / 4
        # A GPU rounds the factors for some batches and not for others, so these are already rounded.
        return LoRA(*(factor.bfloat16().to(device, torch.float32).requires_grad_() for factor in (a, b)), 1.5)

    return {"gate_up_lora": lora(moe.gate_up, 40), "down_lora": lora(moe.down, 50)}


@devices
@pytest.mark.parametrize(
    ("name", "slots", "misses"),
    [("dense", 2, "copy"), ("gpt-oss", 5, "auto"), ("nvfp4", 4, "cpu"), ("nvfp4", 12, "copy")],
)
def test_any_sequence_of_calls(device, name, slots, misses):
    whole, moe, cache = layers(plain(name), device, slots, misses)
    draw, pairs, loras, allowed = random.Random(slots), 0, adapters(moe, device), 2 * allowance(torch.bfloat16)
    for call in range(24):
        x, kind = (
            tokens(draw.choice([0, 1, 1, 2, 5, 17, 27, 40]), device, call),
            draw.choice(["plain"] * 3 + ["train", "lora"]),
        )
        keywords = loras if kind == "lora" else {}
        with torch.set_grad_enabled(kind != "plain"):
            y, (expected, routed) = moe(x.requires_grad_(), **keywords), whole(x, return_routing=True, **keywords)
        assert_close(y, expected, allowed)
        pairs += int(routed.counts.count_nonzero())
        if kind != "plain":
            with torch.no_grad():
                moe(tokens(3, device, 99))  # The cache moves on before the backward pass.
            factors = [factor for lora in keywords.values() for factor in lora[:2]]
            grads = [
                torch.autograd.grad(out, [x, *factors, *own.parameters()], x)
                for out, own in ((y, moe), (expected, whole))
            ]
            for actual, wanted in zip(*grads, strict=True):
                assert_close(actual, wanted, allowed)
    assert cache.hits + cache.misses >= pairs and cache.hits > 0 and cache.slots == [slots]


@devices
@pytest.mark.parametrize("format", FORMATS)
def test_every_format(device, format):
    case = quantized(layer_case(CPU, experts=4, hidden=256, width=256), format)
    whole, moe, _ = layers(case, device, 2)
    with torch.no_grad():
        for count in (1, 20):
            x = normal(count, 256).to(device, torch.bfloat16)
            assert_close(moe(x), whole(x), 0.06 if format == "fp8" else 2 * allowance(torch.bfloat16))


@devices
@torch.no_grad()
def test_the_least_recently_used_expert_leaves(device):
    _, moe, cache = layers(plain(), device, 4)
    calls = [
        ([0, 1], 0, 2),
        ([2, 3], 0, 4),
        ([0, 0], 1, 4),
        ([2, 4], 2, 5),
        ([0, 3], 4, 5),
        ([1, -1], 4, 6),
        ([4, 2], 5, 7),
    ]
    for ids, hits, misses in calls:
        moe(tokens(1, device), ids=torch.tensor([ids], device=device))
        assert (cache.hits, cache.misses) == (hits, misses)


@devices
@pytest.mark.parametrize("used", [4, EXPERTS])
@torch.no_grad()
def test_a_long_batch_copies_only_what_it_lacks(device, used):
    whole, moe, cache = layers(plain(), device, 5)
    x, ids = tokens(40, device), (torch.arange(80, device=device) % used * (EXPERTS // used)).view(40, 2)
    ids[3, 0], ids[7] = -1, 99
    for misses in (used, used + max(used - 5, 0)):
        assert_close(moe(x, ids=ids), whole(x, ids=ids), 2 * allowance(torch.bfloat16))
        assert cache.misses == misses


@devices
@torch.no_grad()
def test_a_long_batch_that_favours_one_cached_expert(device):
    whole, moe, _ = layers(plain(), device, 4)
    x, ids = tokens(40, device), torch.arange(80, device=device).view(40, 2) % EXPERTS
    moe(x[:1], ids=ids[:1])
    ids[6:] = 0
    assert_close(moe(x, ids=ids), whole(x, ids=ids), 2 * allowance(torch.bfloat16))


@devices
@torch.no_grad()
def test_no_bit_depends_on_what_is_cached(device):
    _, moe, _ = layers(plain("nvfp4"), device, 5)
    for count in (1, 7, 40):
        first = moe(x := tokens(count, device))
        for other in (1, 2, 30):
            moe(tokens(other, device, other))
            assert_same_bits(moe(x), first)
    with moefuse.options(batch_invariant=True):
        assert_same_bits(moe(x[3:4]), moe(x)[3:4])


@devices
def test_the_cache_follows_the_weights(device):
    whole, moe, _ = layers(plain(), device, 4)
    x, other = tokens(1, device), module_of(layer_case(CPU, experts=EXPERTS, shared_width=128, seed=5))
    for change in (lambda own: own.load_state_dict(other.state_dict()), lambda own: own.down.mul_(2)):
        with torch.no_grad():
            moe(x), change(moe), change(whole)
            assert_close(moe(x), whole(x), 2 * allowance(torch.bfloat16))
    with pytest.raises(RuntimeError, match="moved, cast or reshaped"):
        moe.half()(x.half())


@devices
def test_autocast(device):
    case = layer_case(CPU, experts=EXPERTS, dtype=torch.float32)
    whole, moe, _ = layers(case, device, 4)
    x = normal(20, 128).to(device)
    with torch.autocast(device, torch.bfloat16):
        outputs = moe(x), whole(x)
    assert_close(*outputs, 2 * allowance(torch.bfloat16))
    grads = [torch.autograd.grad(y.sum(), own.down)[0] for y, own in zip(outputs, (moe, whole), strict=True)]
    assert_close(*grads, 2 * allowance(torch.bfloat16))


def test_layers_share_the_budget_by_their_number_of_experts():
    model = torch.nn.Sequential(*(moefuse.MoE(32, 32, experts, routing=Routing(2)) for experts in (8, 32, 4)))
    size = 3 * 32 * 32 * 4
    cache = offload(model, "cpu", budget=f"{12.5 * size / 1024}KiB")
    assert cache.slots == [2, 8, 2] and cache.nbytes == 12 * size
    assert offload(model, "cpu", budget="1GB").slots == [8, 32, 4]
    assert model[0].explain().backend == "cpu"


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"budget": 1000}, r"budget is 1,000 bytes; expected at least 196,608 \(1MiB\)"),
        ({"budget": "6 gigs"}, "budget is '6 gigs'; expected a number of bytes"),
        ({"budget": -1}, "budget is -1"),
        ({"budget": None}, "budget is None"),
        ({"budget": "1GiB", "misses": "disk"}, "misses is 'disk'"),
    ],
)
def test_a_refusal_changes_nothing(keywords, message):
    moe = module_of(plain())
    with pytest.raises((TypeError, ValueError), match=message):
        offload(moe, "cpu", **keywords)
    assert moe.offloaded is None


@pytest.mark.gpu
def test_memory_that_cannot_be_pinned_leaves_the_layer_where_it_was(monkeypatch):
    moe, runtime, register = module_of(layer_case(Target("auto", "cuda"))), torch.cuda.cudart(), []
    expected, real = moe(x := tokens(3, "cuda")), runtime.cudaHostRegister
    monkeypatch.setattr(
        runtime,
        "cudaHostRegister",
        lambda *given: register.append(1) or real(*given[:2], 0 if len(register) < 2 else 999),
    )
    with pytest.raises(MemoryError, match="cannot pin 393,216 bytes"):
        offload(moe, "cuda", budget="1GiB")
    assert moe.offloaded is None and all(tensor.is_cuda for tensor in moe.parameters())
    assert_same_bits(moe(x), expected)


@pytest.mark.gpu
@torch.no_grad()
def test_decoding_never_waits_and_replays_from_a_graph():
    whole, moe, cache = layers(plain("nvfp4"), "cuda", 4, "auto")
    assert moe.down.data.is_pinned() and moe.router.is_cuda
    moe(x := tokens(3, "cuda"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        moe(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = moe(x)
    for seed in range(1, 9):
        x.copy_(tokens(3, "cuda", seed))
        before = cache.misses
        graph.replay()
        assert_close(y, whole(x), 2 * allowance(torch.bfloat16))
        assert cache.misses > before


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests run the kernel itself")
def test_the_kernel_decides_as_the_host_does(monkeypatch):
    kernel = pytest.importorskip("moefuse.offloading.kernel")
    from moefuse.offloading.pinning import bytes_of

    monkeypatch.setattr(kernel, "PROGRAMS", 2)
    ours, theirs = (layers(plain("nvfp4"), "cpu", 3)[1].offloaded.store for _ in range(2))
    admit = kernel.Admit(ours.state, *([bytes_of(t) for t in own] for own in (ours._sources, ours.parts)))
    for ids in ([[7, 1]], [[1, 99]], [[4, 5]], [[5, 4]], [[0, 7], [5, 0]]):
        admit(torch.tensor(ids)), theirs.admit(torch.tensor(ids))
        assert ours.counts() == theirs.counts() and torch.equal(ours.expert_map >= 0, theirs.expert_map >= 0)
        for source, part in zip(ours._sources, ours.parts, strict=True):
            held = ours.expert_map >= 0
            assert torch.equal(bytes_of(part)[ours.expert_map[held]], bytes_of(source)[held])
