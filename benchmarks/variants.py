"""What real models' features cost on a GPU, against a plain layer of the same shape, and what batch invariance costs.

python benchmarks/variants.py [part of a row's name]
"""

import sys
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import moefuse
from moefuse import Activation, MoE, Routing
from moefuse.cli.bench.timing import Timer

Forward = Callable[[Tensor], Tensor]
TOKENS = (1, 16, 128, 1024, 8192)
ON_GPU = {"device": "cuda", "dtype": torch.bfloat16}


def plain(hidden: int, width: int, experts: int, top_k: int, shared_width: int = 0) -> MoE:
    return MoE(hidden, width, experts, routing=Routing(top_k, renormalize=True), shared_width=shared_width, **ON_GPU)


def changed(layer: MoE, **changes: object) -> MoE:
    return MoE.from_weights(**{**dict(layer.named_parameters()), "routing": layer.routing, **changes})


def gpt_oss(layer: MoE) -> Forward:
    return changed(
        layer,
        gate_up=layer.gate_up.mT.contiguous().mT,
        down=layer.down.mT.contiguous().mT,
        gate_up_bias=torch.randn(layer.gate_up.shape[:2], **ON_GPU) / 10,
        down_bias=torch.randn(layer.down.shape[:2], **ON_GPU) / 10,
        router_bias=torch.zeros(len(layer.router), **ON_GPU),
        activation=Activation("swiglu", limit=7.0, alpha=1.702, up_offset=1.0),
        interleaved=True,
    )


def deepseek(layer: MoE) -> Forward:
    routing = Routing(8, scoring="sigmoid", renormalize=True, groups=8, top_groups=4, scale=2.5)
    return changed(layer, routing=routing, selection_bias=torch.zeros(len(layer.router), device="cuda"))


def shared_gate(layer: MoE) -> Forward:
    return changed(layer, shared_gate=layer.router[0].clone())


def given_ids(layer: MoE) -> Forward:
    choices = {}

    def forward(x: Tensor) -> Tensor:
        return moefuse.fused_experts(x, layer.gate_up, layer.down, *choices[x])

    for x in (x for tokens in TOKENS for x in batches(layer, tokens)):
        choices[x] = layer(x, return_routing=True)[1][1:3]
    return forward


def invariant(layer: MoE) -> Forward:
    return moefuse.options(batch_invariant=True)(layer)


_batches: dict[tuple[int, int], list[Tensor]] = {}


def batches(layer: MoE, tokens: int) -> list[Tensor]:
    shape = (tokens, layer.router.shape[1])
    if shape not in _batches:
        _batches[shape] = [torch.randn(shape, **ON_GPU) for _ in range(8 if tokens <= 128 else 2)]
    return _batches[shape]


def cases() -> Iterator[tuple[str, MoE, Callable[[MoE], Forward]]]:
    layer = plain(2880, 2880, 32, 4)
    yield "gpt-oss-20b: biases, clamp, interleaved [in, out]", layer, gpt_oss
    layer = plain(7168, 256, 256, 8, 256)
    yield "deepseek-v3-tp8: grouped sigmoid routing", layer, deepseek
    layer = plain(2048, 512, 512, 10, 512)
    yield "qwen3-next: shared gate", layer, shared_gate
    layer = plain(2048, 768, 128, 8)
    yield "qwen3-30b: given ids", layer, given_ids
    yield "qwen3-30b: batch_invariant", layer, invariant


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    timer = Timer(torch.device("cuda"))
    print(f"{torch.cuda.get_device_name()}: time over the plain layer's, at {TOKENS} tokens")
    for name, layer, vary in cases():
        if not all(word in name for word in sys.argv[1:]):
            continue
        variant, ratios = vary(layer), []
        for tokens in TOKENS:  # in turns, since a GPU slows as it warms
            times = [timer.measure(way, batches(layer, tokens)).seconds for way in (layer, variant, variant, layer)]
            ratios.append((times[1] + times[2]) / (times[0] + times[3]))
        print(f"{name:52}", *(f"{ratio:6.2f}" for ratio in ratios), flush=True)


if __name__ == "__main__":
    main()
