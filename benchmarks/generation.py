"""Four layers of Qwen3-30B-A3B with random weights, generating with a static cache under CUDA graphs.

python benchmarks/generation.py [stock|moefuse]
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, CompileConfig, Qwen3MoeConfig

import moefuse

PROMPT, NEW = 2048, 65
COMPILED = {"cache_implementation": "static", "compile_config": CompileConfig()}


def measure(fused: bool) -> None:
    torch.manual_seed(0)
    config = Qwen3MoeConfig(num_hidden_layers=4, head_dim=128, norm_topk_prob=True)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(config.vocab_size, (1, PROMPT))
    if fused:
        moefuse.enable(model)

    def seconds(new: int) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        model.generate(prompt, min_new_tokens=new, max_new_tokens=new, do_sample=False, **COMPILED)
        torch.cuda.synchronize()
        return time.perf_counter() - began

    for _ in range(2):  # Transformers compiles the decode step, then captures it
        seconds(NEW)
    prefill, whole = (statistics.median(seconds(new) for _ in range(5)) for new in (1, NEW))
    (before, _), (busy, graphs) = (on_device(lambda new=new: seconds(new)) for new in (1, NEW))
    print(
        f"{'moefuse' if fused else 'stock':8} prefill: {1e3 * prefill:.1f} ms, GPU busy {before / 1e3:.1f}; "
        f"decode: {1e6 * (whole - prefill) / (NEW - 1):.0f} µs a token, GPU busy {(busy - before) / (NEW - 1):.0f}; "
        f"{graphs} graph launches"
    )


def on_device(run: Callable[[], object]) -> tuple[float, int]:
    """The microseconds in which some kernel ran, and the number of CUDA graphs launched."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
    events, busy, reached = profile.events(), 0.0, 0.0
    for start, end in sorted((e.time_range.start, e.time_range.end) for e in events if e.device_type.name == "CUDA"):
        busy, reached = busy + max(0.0, end - max(start, reached)), max(reached, end)
    return busy, sum("cudaGraphLaunch" in event.name for event in events)


if __name__ == "__main__":
    for name in sys.argv[1:] or ("stock", "moefuse"):
        measure(name == "moefuse")
