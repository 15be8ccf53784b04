"""Granite 3.1 1B in bfloat16 on the CPU, through stock Transformers and through moefuse.

python benchmarks/granite_cpu.py
"""

import time
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moefuse

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PREFILL, DECODE = 256, 16
TEXT = Path(__file__).parents[1] / "docs" / "architecture.md"
WAYS = {"stock": moefuse.disable, "moefuse": moefuse.enable, "int4": partial(moefuse.enable, quantize="int4")}


@torch.no_grad()
def rates(model: torch.nn.Module, prompt: torch.Tensor) -> tuple[float, float]:
    """Tokens per second."""
    began = time.perf_counter()
    step = model(prompt, logits_to_keep=1)
    prefilled = time.perf_counter()
    for _ in range(DECODE):
        step = model(step.logits.argmax(-1), past_key_values=step.past_key_values)
    return PREFILL / (prefilled - began), DECODE / (time.perf_counter() - prefilled)


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    prompt = AutoTokenizer.from_pretrained(MODEL)(TEXT.read_text(), return_tensors="pt").input_ids
    for name, switch in WAYS.items():
        switch(model)
        prefill, decode = map(max, zip(*(rates(model, prompt[:, :PREFILL]) for _ in range(3)), strict=True))
        print(f"{name:8} prefill {prefill:.1f}, decode {decode:.1f} tokens/s on {torch.get_num_threads()} threads")


if __name__ == "__main__":
    main()
