"""What an eager trainer meets on a GPU: host time, a float32 router, LoRA on 4-bit experts, and batch invariance.

python benchmarks/eager_training.py [--layers qwen3-30b] [--rows host router lora invariant model]
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from gpu_layers import batches, compare, layer, report
from torch import Tensor
from training import adapter_for, step

import moefuse

TOKENS = 8192


def host_us(action: Callable[[], object], repeats: int) -> float:
    """Return the median time until a call returns, with an idle GPU before it."""
    times = []
    for _ in range(15):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            action()
        times.append(1e6 * (time.perf_counter() - start) / repeats)
    return statistics.median(times)


def host(name: str) -> None:
    moe = layer(name)
    train, (x,) = partial(step, moe, list(moe.parameters())), batches(TOKENS, moe.router.shape[1])
    report(f"{name}, step", compare({"graph": train, "eager": train}, [x], ["eager"]))
    small = torch.zeros(8, device="cuda")
    spent, trivial = host_us(partial(train, x), 8), host_us(lambda: small + small, 100)
    print(f"{name}, host: {spent:.0f} µs, or {spent / trivial:.0f} trivial operations of {trivial:.1f} µs", flush=True)


@torch.no_grad()
def router(name: str) -> None:
    wide = copy.copy(moe := layer(name))
    wide._parameters = {**moe._parameters, "router": torch.nn.Parameter(moe.router.float())}
    for tokens in (1, 128, TOKENS):
        report(
            f"{name}, router, {tokens}", compare({"bf16": moe, "float32": wide}, batches(tokens, moe.router.shape[1]))
        )


def lora(name: str) -> None:
    layers = {format: layer(name, format).requires_grad_(False) for format in ("bf16", "nvfp4", "int4")}
    first, second = adapter_for(layers["bf16"].gate_up, 16), adapter_for(layers["bf16"].down, 16)
    factors, adapters = [*first[:2], *second[:2]], {"gate_up_lora": first, "down_lora": second}
    calls = {format: partial(step, partial(moe, **adapters), factors) for format, moe in layers.items()}
    times = compare({**calls, "bf16, eager": calls["bf16"]}, batches(TOKENS, first.a.shape[2]), ["bf16, eager"])
    report(f"{name}, LoRA step", times)


@torch.no_grad()
def invariant(name: str) -> None:
    moe = layer(name)

    def invariantly(x: Tensor) -> Tensor:
        with moefuse.options(batch_invariant=True):
            return moe(x)

    report(f"{name}, one token", compare({"default": moe, "invariant": invariantly}, batches(1, moe.router.shape[1])))


def model() -> None:
    """Time a whole step of eight layers of Qwen3-30B-A3B, with its own vocabulary and loss, but no optimizer."""
    from decoding import fill, skeleton

    whole = fill(skeleton(8), torch.device("cuda")).requires_grad_().train()
    ids = torch.randint(whole.config.vocab_size, (4, TOKENS // 4), device="cuda")

    def train() -> None:
        whole(ids, labels=ids, use_cache=False).loss.backward()
        whole.zero_grad()
        torch.cuda.synchronize()

    whole.set_experts_implementation("grouped_mm")
    for label in ("grouped_mm", "moefuse"):
        train()
        torch.cuda.reset_peak_memory_stats()
        print(
            f"8 layers, {label}: {host_us(train, 1) / 1e3:.1f} ms, {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB",
            flush=True,
        )
        moefuse.enable(whole)


ROWS = {row.__name__: row for row in (host, router, lora, invariant)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", nargs="+", default=["mixtral", "qwen3-30b", "qwen3-next"])
    parser.add_argument("--rows", nargs="+", default=[*ROWS, "model"], choices=[*ROWS, "model"])
    given = parser.parse_args()
    print(torch.cuda.get_device_name())
    for row in given.rows:
        for job in [model] if row == "model" else [partial(ROWS[row], name) for name in given.layers]:
            job()
            torch.cuda.empty_cache()
