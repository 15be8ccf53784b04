"""One layer of Qwen3-30B-A3B with a quarter of its experts cached, against the whole layer and a pinned copy.

python benchmarks/offloaded_layer.py [bf16] [int4]
"""

import copy
import statistics
import sys
import time

import torch
from gpu_layers import batches, compare, layer, report
from peers.timing import elapsed_us

import moefuse


@torch.no_grad()
def main(format: str) -> None:
    whole = layer("qwen3-30b", format)
    (experts, hidden, _), top_k = whole.down.shape, whole.routing.top_k
    each = (whole.gate_up.nbytes + whole.down.nbytes) // experts
    moe, budget = copy.deepcopy(whole).cpu(), each * experts // 4
    with_cpu, before = copy.deepcopy(moe), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    cache = moefuse.offload(moe, "cuda", budget=budget, misses="copy")
    peak = torch.cuda.max_memory_allocated() - before - moe.router.nbytes
    source, target = torch.empty(2**28, dtype=torch.uint8).pin_memory(), torch.empty(2**28, dtype=torch.uint8).cuda()
    rate = max(source.nbytes / elapsed_us(lambda: target.copy_(source, non_blocking=True)) for _ in range(3))
    print(f"{format}: {cache.nbytes:,} bytes of experts and {peak - cache.nbytes:,} more for a budget of {budget:,}")
    print(f"a pinned copy has {rate / 1e3:.1f} GB/s")

    few = batches(1, hidden)[:4]  # Their experts all fit.
    report(f"{format}, one token, all hits", compare({"whole": whole, "offloaded": moe}, few))

    # Each of these tokens asks for the experts that were used longest ago.
    tokens, turns = batches(1, hidden)[:1] * (experts // top_k), torch.arange(experts, device="cuda").view(-1, 1, top_k)
    ids = iter(turns.repeat(1000, 1, 1))
    spent = compare({"offloaded": lambda x: moe(x, ids=next(ids))}, tokens)["offloaded"]
    print(f"{format}, one token, all misses: {spent:.0f} µs, {top_k * each / spent / rate:.0%} of the copy's rate")
    for misses in ("cpu", "auto"):
        moefuse.offload(with_cpu, "cuda", budget=budget, misses=misses)
        times = []
        for own in turns.repeat(3, 1, 1):
            start = time.perf_counter()
            with_cpu(tokens[0], ids=own), torch.cuda.synchronize()
            times.append(1e6 * (time.perf_counter() - start))
        spent = statistics.median(times)
        print(f"... eagerly with misses={misses!r}: {spent:.0f} µs, {top_k * each / spent / rate:.0%}")

    (x,), counted = batches(8192, hidden), cache.misses
    moe(x)
    copied = (cache.misses - counted) * each / rate
    compute = compare({"whole": whole}, [x])["whole"]
    print(f"{format}, 8,192 tokens: the copies take {copied:.0f} µs and the compute {compute:.0f}")
    for label, calls in (("alone", 1), ("one after another, as in a model", 12)):
        spent = statistics.median(elapsed_us(lambda: moe(x), calls) for _ in range(5))
        print(f"... {label}: {spent:.0f} µs, {spent / max(copied, compute):.2f}x the larger", flush=True)


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    for format in sys.argv[1:] or ("bf16", "int4"):
        main(format)
