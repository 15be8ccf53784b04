"""What LoRA costs: on a GPU against a full step and plain decoding, and on a CPU against PEFT's own step.

python benchmarks/training.py
"""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import moefuse
from moefuse import LoRA, MoE, Routing
from moefuse.cli.bench.timing import Timer

ON_GPU = {"device": "cuda", "dtype": torch.bfloat16}


def step(forward: Callable[[Tensor], Tensor], leaves: list[Tensor], x: Tensor) -> Tensor:
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(forward(x), [x, *leaves], x)[0]


def adapter_for(stack: Tensor, rank: int) -> LoRA:
    """Laid out as PEFT's, with the experts along the last axis of b."""
    experts, rows, columns = stack.shape
    a = torch.randn(experts, rank, columns, **ON_GPU) * columns**-0.5
    b = (torch.randn(rows, rank, experts, **ON_GPU) / rank).permute(2, 0, 1)
    return LoRA(a.requires_grad_(), b.requires_grad_(), 2.0)


@torch.no_grad()
def on_gpu() -> None:
    layer, timer = MoE(2048, 768, 128, routing=Routing(8, renormalize=True), **ON_GPU), Timer(torch.device("cuda"))
    batch, tokens = [torch.randn(8192, 2048, **ON_GPU)], list(torch.randn(8, 1, 2048, **ON_GPU))
    full = timer.measure(partial(step, layer, list(layer.parameters())), batch).seconds
    first, second = adapter_for(layer.gate_up, 16), adapter_for(layer.down, 16)
    adapted = partial(layer.requires_grad_(False), gate_up_lora=first, down_lora=second)
    low_rank = timer.measure(partial(step, adapted, [first.a, first.b, second.a, second.b]), batch).seconds
    plain, unmerged = (timer.measure(forward, tokens).seconds for forward in (layer, adapted))
    first, second = (LoRA(a.float(), b.float(), scale) for a, b, scale in (first, second))  # as PEFT keeps them
    wide = timer.measure(partial(layer, gate_up_lora=first, down_lora=second), tokens).seconds
    print(f"{torch.cuda.get_device_name()}: a Qwen3-30B layer, rank 16")
    print(f"step of 8,192 tokens: full {1e6 * full:.0f} µs, LoRA {1e6 * low_rank:.0f} µs, {low_rank / full:.2f}x")
    print(f"one token: plain {1e6 * plain:.1f} µs, LoRA {1e6 * unmerged:.1f} µs, {unmerged / plain:.2f}x")
    print(f"... with float32 factors: {1e6 * wide:.1f} µs, {wide / plain:.2f}x")


def on_cpu(dtype: torch.dtype) -> None:
    import peft
    import transformers

    sizes = {"hidden_size": 1024, "intermediate_size": 512, "num_local_experts": 32, "num_experts_per_tok": 8}
    config = transformers.GraniteMoeConfig(**sizes, num_hidden_layers=1, vocab_size=64)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    stock = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_config(config, dtype=dtype),
        peft.LoraConfig(r=16, target_modules=[], target_parameters=targets, init_lora_weights=False),
    )
    moefuse.enable(fused := copy.deepcopy(stock))
    blocks = [model.get_base_model().model.layers[0].block_sparse_moe for model in (stock, fused)]
    x = torch.randn(1, 256, 1024, dtype=dtype)
    jobs = {
        "step of 256 tokens": lambda block: step(block, [p for p in block.parameters() if p.requires_grad], x),
        "one token": torch.no_grad()(lambda block: block(x[:, :1])),
    }
    for name, job in jobs.items():
        rounds = [[seconds(partial(job, block)) for block in blocks] for _ in range(6)]
        theirs, ours = map(statistics.median, zip(*rounds[1:], strict=True))
        print(f"{dtype}, {name}: PEFT {1e3 * theirs:.0f} ms, moefuse {1e3 * ours:.1f} ms, {theirs / ours:.1f}x")


def seconds(job: Callable[[], object]) -> float:
    """The process's own time, over its threads, since a shared machine's wall clock says little."""
    start = time.process_time()
    job()
    return (time.process_time() - start) / torch.get_num_threads()


if __name__ == "__main__":
    torch.manual_seed(0)
    if torch.cuda.is_available():
        on_gpu()
    else:
        print(f"CPU, {torch.get_num_threads()} threads: a Granite 3.1 1B layer, rank 16")
        on_cpu(torch.float32)
        on_cpu(torch.bfloat16)
