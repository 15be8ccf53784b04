"""Tokens per second of `generate` on a seeded Qwen3-30B-A3B: eagerly, from a CUDA graph, and with experts offloaded.

python benchmarks/decoding.py [--int4] [--offload 0.25 [--trace FILE] [--accelerate]] [--profile]

Tokens are sampled, since a random model's greedy text repeats itself, and would find all its experts cached.
With a file from routing_trace.py, the offloaded model follows a trained model's routing instead of its own.
"""

import argparse
import gc
import time
from typing import Any

import torch
from routing_trace import Player
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import moefuse
from moefuse.integrations.transformers.packing import stack_refs
from moefuse.integrations.transformers.patching import moe_layers

SHAPE = {"head_dim": 128, "norm_topk_prob": True}  # Qwen3MoeConfig's defaults are the rest of Qwen3-30B-A3B.
SETTLED = 3  # After this many new tokens, the prefill, the warm-up and the capture are over.


def skeleton(layers: int) -> Any:
    with torch.device("meta"):
        config = Qwen3MoeConfig(num_hidden_layers=layers, **SHAPE)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def fill(model: Any, device: torch.device, on_host: tuple[str, ...] = ()) -> Any:
    """Draw the parameters on the device, and move those whose names start with one of `on_host`."""
    torch.manual_seed(0)
    for path, held in list(model.named_parameters()):
        weight = torch.empty_like(held, device=device)
        weight = weight.normal_(std=0.02) if weight.dim() > 1 else weight.fill_(1)
        if path.startswith(on_host):
            weight = torch.zeros_like(weight, device="cpu").copy_(weight)  # All threads fault the pages in.
        owner, _, name = path.rpartition(".")
        model.get_submodule(owner).register_parameter(name, torch.nn.Parameter(weight, requires_grad=False))
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
    return model


def pack(model: Any, device: torch.device) -> None:
    torch.manual_seed(1)
    for ref in (ref for layer in moe_layers(model) for ref in stack_refs(*layer)):
        *rows, columns = ref.stack.shape
        data = torch.randint(256, (*rows, columns // 2), dtype=torch.uint8, device=device)
        scale = torch.full((*rows, columns // 32), 0.004, dtype=torch.bfloat16, device=device)
        ref.fill(moefuse.QuantizedWeight("int4", data, scale))


def bytes_of(module: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


class Clock(list[float]):
    """As a streamer, this notes when the prompt and each new token reach the host."""

    def put(self, tokens: torch.Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def generate(model: Any, prompt: torch.Tensor, tokens: int, **options: Any) -> Clock:
    torch.manual_seed(tokens)
    options |= {"attention_mask": torch.ones_like(prompt), "max_new_tokens": tokens, "do_sample": True, "top_k": 0}
    model.generate(prompt, streamer=(clock := Clock()), **options)
    return clock


def measure(label: str, model: Any, prompt: torch.Tensor, tokens: int, **options: Any) -> None:
    generate(model, prompt, SETTLED + 1, **options)
    clock = generate(model, prompt, tokens, **options)
    step = (clock[-1] - clock[SETTLED]) / (tokens - SETTLED)
    first = f"the first {SETTLED} tokens took {clock[SETTLED] - clock[0]:.2f} s"
    print(f"{label}: {1 / step:.1f} tokens/s, {1e3 * step:.2f} ms a step; {first}", flush=True)


def profile(model: Any, prompt: torch.Tensor) -> None:
    """Print the device's time by kernel, for each step of 32. That includes a short prefill."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        generate(model, prompt[:, :2], 32, cache_implementation="static")
    kernels = sorted(trace.key_averages(), key=lambda kernel: -kernel.self_device_time_total)
    print(f"the device is busy for {sum(kernel.self_device_time_total for kernel in kernels) / 32:.0f} µs a step")
    for kernel in kernels[:20]:
        print(f"{kernel.self_device_time_total / 32:7.0f} µs {kernel.count / 32:6.1f} x {kernel.key[:120]}", flush=True)


def with_accelerate(layers: int, prompt: torch.Tensor, memory: int) -> None:
    """Time stock Transformers in bfloat16, whose layers beyond `memory` bytes are copied in for each token."""
    from accelerate import dispatch_model, infer_auto_device_map

    model, limits = skeleton(layers), {prompt.device.index: memory, "cpu": 1 << 50}
    places = infer_auto_device_map(model, limits, no_split_module_classes=list(model._no_split_modules))
    on_host = tuple(f"{name}." for name, place in places.items() if place == "cpu")
    model = dispatch_model(fill(model, prompt.device, on_host), places, main_device=prompt.device)
    clock = generate(model, prompt, 4)
    print(f"Accelerate, bfloat16, in {memory / 2**30:.1f} GiB: {2 / (clock[4] - clock[2]):.2f} tokens/s", flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--prompt", type=int, default=128, help="the prompt's tokens")
    parser.add_argument("--tokens", type=int, default=256, help="the new tokens of a run from a graph")
    parser.add_argument("--int4", action="store_true", help="use random INT4 experts instead of bfloat16")
    parser.add_argument(
        "--offload", type=float, metavar="FRACTION", help="also run with this much of the experts cached"
    )
    parser.add_argument("--trace", metavar="FILE", help="the routing that the offloaded model replays")
    parser.add_argument("--misses", default="auto", help="as for moefuse.offload")
    parser.add_argument("--accelerate", action="store_true", help="also run Accelerate in the same memory as --offload")
    parser.add_argument("--profile", action="store_true", help="list the kernels of each run from a graph")
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    args = parser.parse_args(arguments)
    if args.accelerate and args.offload is None:
        parser.error("--accelerate needs --offload")

    began, model = time.perf_counter(), skeleton(args.layers)
    if args.int4:
        pack(model, args.device)
    moefuse.enable(fill(model, args.device))
    prompt = torch.randint(model.config.vocab_size, (1, args.prompt), device=args.device)
    experts = sum(bytes_of(module) for _, _, module in moe_layers(model))
    others = bytes_of(model) - experts
    print(f"built {experts / 2**30:.1f} GiB of experts in {time.perf_counter() - began:.1f} s", flush=True)

    def from_a_graph(label: str, model: Any) -> None:
        measure(label, model, prompt, args.tokens, cache_implementation="static")
        if args.profile:
            profile(model, prompt)

    measure("eager", model, prompt, 16)
    from_a_graph("graph", model)
    if args.offload is None:
        return
    began, budget = time.perf_counter(), int(args.offload * experts)
    cache = moefuse.offload(model, args.device, budget=budget, misses=args.misses)
    print(f"offloaded to {budget / 2**30:.1f} GiB in {time.perf_counter() - began:.1f} s", flush=True)
    torch.cuda.reset_peak_memory_stats(args.device)
    if args.trace:
        Player(model, torch.load(args.trace), args.device)
    measure("offloaded, eager", model, prompt, 16)
    from_a_graph("offloaded, graph", model)
    counts = []
    for tokens in (1, 64):  # The difference leaves the prefill out.
        before = torch.tensor([cache.hits, cache.misses])
        generate(model, prompt, tokens, cache_implementation="static")
        counts.append(torch.tensor([cache.hits, cache.misses]) - before)
    hits, misses = (counts[1] - counts[0]).tolist()
    print(f"decoding finds {hits / (hits + misses):.0%} of its experts cached", flush=True)
    beside = torch.cuda.max_memory_allocated(args.device) - others - cache.nbytes
    print(f"the cache has {cache.nbytes:,} bytes of {budget:,}; activations and K and V peak at {beside:,}", flush=True)
    if args.accelerate:
        del model, cache
        gc.collect()
        with_accelerate(args.layers, prompt, others + budget)


if __name__ == "__main__":
    main()
