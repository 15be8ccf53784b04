"""What partitions and a cap on SMs cost on a GPU, on a Qwen3-30B layer in bfloat16.

python benchmarks/partitions.py
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

import moefuse
from moefuse import MoE, Routing
from moefuse.cli.bench.timing import Timer

TOKENS = (128, 8192)
TOLERANCE = 1e-2  # of any token's output against the same backend's without the options, relative to its length


def variants(sms: int) -> Iterator[dict[str, Any]]:
    yield {}
    yield from ({"partitions": shares} for shares in (2, 4))
    yield from ({"max_sms": cap} for cap in (sms - sms // 8, sms // 2))


def table(layer: MoE, backends: list[str], sms: int, timer: Timer, tokens: tuple[int, ...] = TOKENS) -> Iterator[str]:
    like, rows = layer.down, [(name, changes) for name in backends for changes in variants(sms)]
    batches = [[like.new_empty(count, like.shape[1]).normal_() for _ in range(2)] for count in tokens]

    def call(backend: str, changes: dict[str, Any], x: Tensor) -> Tensor:
        with moefuse.options(backend=backend, **changes), torch.no_grad():
            return layer(x).float()

    with ThreadPoolExecutor(8 if like.is_cuda else 1) as pool:  # so that the kernels compile side by side
        outputs = [[pool.submit(call, *row, own[0]) for own in batches] for row in rows]
    yield f"| Backend | Options | {' | '.join(f'{count:,} tokens' for count in tokens)} |"
    yield "|---" * (2 + len(tokens)) + "|"
    plain: dict[tuple[str, int], tuple[float, Tensor]] = {}
    for (backend, changes), futures in zip(rows, outputs, strict=True):
        cells = []
        for own, future in zip(batches, futures, strict=True):
            y = future.result()
            with moefuse.options(backend=backend, **changes), torch.no_grad():
                seconds = timer.measure(layer, own).seconds
            plain_seconds, expected = plain.setdefault((backend, len(y)), (seconds, y))
            if not (error := float(((y - expected).norm(dim=1) / expected.norm(dim=1)).max())) <= TOLERANCE:
                raise ValueError(f"{backend} with {changes} is {error:.1e} off at {len(y)} tokens")
            cells.append(f"{seconds * 1e6:,.0f} µs ({seconds / plain_seconds:.2f}x)")
        named = ", ".join(f"`{name}={value}`" for name, value in changes.items())
        yield f"| `{backend}` | {named or 'none'} | {' | '.join(cells)} |"


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    layer = MoE(2048, 768, 128, routing=Routing(8, renormalize=True), device="cuda", dtype=torch.bfloat16)
    sms = torch.cuda.get_device_properties(layer.down.device).multi_processor_count
    with moefuse.options(max_sms=sms // 2):
        backends = list(dict.fromkeys(["triton", layer.explain().backend]))
    print(f"{torch.cuda.get_device_name()}, {sms} SMs. Times from a CUDA graph, with a cold L2.\n")
    for line in table(layer, backends, sms, Timer(layer.down.device)):
        print(line, flush=True)


if __name__ == "__main__":
    main()
