"""Times one token through a packed layer, with and without adapters, and a LoRA step against PEFT's, on the CPU.

python benchmarks/cpu_layer.py
"""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import moefuse
from moefuse import LoRA, MoE, Routing, quantize
from moefuse.backends.cpu import extension

CYCLED_BYTES = 2**28  # Copies of a layer take turns, so that its weights come from memory, as a model's do.


def in_turns(jobs: dict[str, Callable[[], object]], rounds: int) -> dict[str, tuple[float, float]]:
    """Return the best decile and median of each job's seconds. They take turns, so a busy machine slows all alike.

    The clock is the calling thread's, which works or spins throughout, and stops while another process has its core.
    """
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            began = time.thread_time()
            job()
            times[name].append(time.thread_time() - began)
    return {name: (sorted(own[1:])[rounds // 10], statistics.median(own[1:])) for name, own in times.items()}


def cycling(calls: list[Callable[[Tensor], object]], batches: Tensor) -> Callable[[], object]:
    turns = iter(range(2**62))
    return lambda: calls[(turn := next(turns)) % len(calls)](batches[turn % len(batches)])


def adapter_for(stack: Tensor, rank: int, like_peft: bool) -> LoRA:
    """PEFT keeps the experts along the last axis of b."""
    experts, rows, columns = stack.shape
    b = torch.randn(rows, rank, experts).permute(2, 0, 1) / rank
    return LoRA(torch.randn(experts, rank, columns) * columns**-0.5, b if like_peft else b.contiguous(), 2.0)


@torch.no_grad()
def one_token(title: str, hidden: int, width: int) -> None:
    dense = MoE(hidden, width, 32, routing=Routing(8, renormalize=True), dtype=torch.bfloat16)

    plain = [dense.gate_up, dense.down]
    packed = [quantize(weight, "int4") for weight in plain]

    def copies(weights: list) -> list[MoE]:
        layer = MoE.from_weights(dense.router, *weights, routing=dense.routing)
        return [copy.deepcopy(layer) for _ in range(1 + CYCLED_BYTES // sum(weight.nbytes for weight in weights))]

    def adapted(like_peft: bool) -> list[Callable[[Tensor], object]]:
        stacks = {"gate_up_lora": dense.gate_up, "down_lora": dense.down}
        return [partial(own, **{n: adapter_for(w, 8, like_peft) for n, w in stacks.items()}) for own in copies(packed)]

    calls = {"bfloat16": copies(plain), "int4": copies(packed)}
    calls |= {"int4 with adapters": adapted(False), "int4 with PEFT's adapters": adapted(True)}
    tokens = torch.randn(61, 1, hidden, dtype=torch.bfloat16)
    times = in_turns({name: cycling(own, tokens) for name, own in calls.items()}, 300)
    print(f"One token through 8 of 32 experts of {title}; adapters are float32, of rank 8")
    for name, (best, median) in times.items():
        ratios = f"{best / times['int4'][0]:.2f}x ({median / times['int4'][1]:.2f}x)"
        print(f"  {name:26} {1e3 * best:.3f} ({1e3 * median:.3f}) ms, {ratios} int4's time")


def lora_step() -> None:
    import peft
    import transformers

    sizes = {"hidden_size": 512, "intermediate_size": 256, "num_local_experts": 32, "num_experts_per_tok": 4}
    config = transformers.GraniteMoeConfig(**sizes, num_hidden_layers=1, vocab_size=64)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    stock = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_config(config),
        peft.LoraConfig(r=8, target_modules=[], target_parameters=targets, init_lora_weights=False),
    )
    moefuse.enable(fused := copy.deepcopy(stock))
    x = torch.randn(1, 64, 512, requires_grad=True)

    def step(model: torch.nn.Module) -> None:
        block = model.get_base_model().model.layers[0].block_sparse_moe
        torch.autograd.grad(block(x), [x, *(p for p in block.parameters() if p.requires_grad)], x)

    times = in_turns({"PEFT": partial(step, stock), "moefuse": partial(step, fused)}, 30)
    print("A rank-8 LoRA step of 64 tokens on 32 float32 experts of 512 × 256, top-4")
    for name, (best, median) in times.items():
        print(f"  {name:26} {1e3 * best:.1f} ({1e3 * median:.1f}) ms, {times['PEFT'][0] / best:.1f}x PEFT's speed")


if __name__ == "__main__":
    torch.manual_seed(0)
    print(f"{extension.instruction_set()} kernels, {torch.get_num_threads()} threads: the best decile (and the median)")
    one_token("Granite 3.1 1B", 1024, 512)
    one_token("Qwen3-30B-A3B", 2048, 768)
    lora_step()
