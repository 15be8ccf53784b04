"""What each weight format costs Granite 3.1 1B in accuracy, and saves it in memory. Prints docs/accuracy.md's table.

python benchmarks/perplexity.py [FORMAT[:PRECISION] ...]

opticks.txt is the start of Book I of Isaac Newton's Opticks (fourth edition, 1730), which is in the public domain.
Suzanne Lybarger, Steve Harris, Josephine Paolucci and the Online Distributed Proofreading Team transcribed it.
"""

import sys
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoTokenizer

import moefuse

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = Path(__file__).with_name("opticks.txt")
WINDOWS, WINDOW_TOKENS = 2, 1024
ROWS = ("fp8", "fp8:a8", "int8", "nvfp4", "nvfp4:a8", "nvfp4:a4", "mxfp4", "mxfp4:a8", "mxfp4:a4", "int4", "int4:a8")


@torch.no_grad()
def measure(format: str | None, precision: str, windows: Tensor) -> tuple[Tensor, int, int]:
    """The log-probabilities of each next token, and the bytes of the routed experts and of the whole model."""
    model = moefuse.load(MODEL, quantize=format, dtype=torch.bfloat16, device=windows.device)
    with moefuse.options(precision=precision):
        logits = torch.cat([model(window[None, :-1], use_cache=False).logits[0] for window in windows])
    sizes = {name: tensor.nbytes for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    return logits.float().log_softmax(-1), experts, sum(sizes.values())


def main() -> None:
    ids = AutoTokenizer.from_pretrained(MODEL)(TEXT.read_text(encoding="utf-8"), return_tensors="pt").input_ids[0]
    windows = ids[: WINDOWS * WINDOW_TOKENS + 1].unfold(0, WINDOW_TOKENS + 1, WINDOW_TOKENS)
    windows = windows.to("cuda" if torch.cuda.is_available() else "cpu")
    following = windows[:, 1:].reshape(-1, 1)
    print(f"{len(following)} tokens on {windows.device}\n")
    print("| Weights | Activations | Perplexity | KL from bf16 | Same best token | Experts, MB | Model, MB |")
    print("|---|---|--:|--:|--:|--:|--:|")
    baseline = None
    for row in ("bf16", *(sys.argv[1:] or ROWS)):
        format, precision = row.split(":") if ":" in row else (row, "a16")
        predicted, experts, whole = measure(None if format == "bf16" else format, precision, windows)
        baseline = predicted if baseline is None else baseline
        perplexity = (-predicted.gather(1, following).mean()).exp()
        divergence = (baseline.exp() * (baseline - predicted)).sum(1).mean()
        same = (baseline.argmax(1) == predicted.argmax(1)).float().mean()
        figures = f"{perplexity:.2f} | {divergence:.4f} | {same:.1%} | {experts / 1e6:,.0f} | {whole / 1e6:,.0f}"
        print(f"| {format} | {precision} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
