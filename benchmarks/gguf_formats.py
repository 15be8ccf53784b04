"""GGUF's formats on a GPU, against INT4 in groups of 32 with zero points, on Qwen3-30B-A3B's layer.

python benchmarks/gguf_formats.py [FORMAT ...] [--backend NAME]
"""

import argparse

import torch
from gpu_layers import batches, compare, report, weights
from peers.cases import SHAPES
from torch import Tensor

import moefuse
from moefuse import QuantizedWeight
from moefuse.backends.base import GGUF_FORMATS


def packed(dense: Tensor, format: str) -> QuantizedWeight:
    if format != "int4":
        return moefuse.quantize(dense, format)
    w = moefuse.quantize(dense, format, group_size=32)
    return QuantizedWeight(format, w.data, w.scale, zero=torch.full_like(w.scale, 8, dtype=torch.uint8))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("formats", nargs="*", default=GGUF_FORMATS)
    parser.add_argument("--backend", default="auto")
    args = parser.parse_args()
    moefuse.set_options(backend=args.backend)
    torch.manual_seed(0)
    hidden, width, experts, top_k, *_ = SHAPES["qwen3-30b"]
    dense, routing = weights("bf16", hidden, width, experts), moefuse.Routing(top_k, renormalize=True)
    layers = {
        format: moefuse.MoE.from_weights(
            dense["router"], packed(dense["gate_up"], format), packed(dense["down"], format), routing=routing
        )
        for format in ("int4", *args.formats)
    }
    print(torch.cuda.get_device_name())
    for tokens in (1, 128, 8192):
        used = {layer.explain(tokens).backend for layer in layers.values()}
        report(f"{tokens} tokens, on {' and '.join(used)}", compare(layers, batches(tokens, hidden)))


if __name__ == "__main__":
    main()
