"""Records Granite's routing on real text, in the shape of Qwen3-30B-A3B, for `decoding.py --trace`.

python benchmarks/routing_trace.py FILE

Granite has 24 layers of 32 experts. Each of the 48 layers here is four of those side by side, and takes the two best
experts of each. That makes 8 of 128, with the popularity and the runs that a trained router gives consecutive tokens.
"""

import sys
from collections.abc import Callable

import torch
from perplexity import MODEL, TEXT
from torch import Tensor, nn
from transformers import AutoTokenizer

import moefuse
from moefuse.integrations.transformers.patching import moe_layers

TOKENS, LAYERS, GROUPS, PER_GROUP = 1024, 48, 4, 2


@torch.no_grad()
def record() -> Tensor:
    """Return ids `[layers, tokens, 8]`."""
    model = moefuse.load(MODEL, dtype=torch.float32, device="cpu")
    text = AutoTokenizer.from_pretrained(MODEL)(TEXT.read_text(encoding="utf-8"), return_tensors="pt").input_ids
    with moefuse.record_routing(model) as routing:
        model.model(text[:, :TOKENS], use_cache=False)
    best, experts = routing.ids[0, ..., :PER_GROUP].transpose(0, 1), model.config.num_local_experts
    sources = (torch.arange(LAYERS)[:, None] + torch.arange(GROUPS) * (len(best) // GROUPS)) % len(best)
    ids = best[sources] + experts * torch.arange(GROUPS)[:, None, None]
    return ids.transpose(1, 2).flatten(2).to(torch.uint8)


class Player:
    """Makes a model's blocks follow a trace. Its position is on the device, so that a graph's replays advance it."""

    records = False

    def __init__(self, model: nn.Module, trace: Tensor, device: torch.device) -> None:
        blocks = [block for _, block, _ in moe_layers(model)]
        self.trace, self.position = trace[: len(blocks)].to(device, torch.int32), torch.tensor(0, device=device)
        self.layer = 0
        for block in blocks:
            vars(block)["moefuse_tape"] = self

    def ids(self, x: Tensor, top_k: int, live: Callable[[], Tensor]) -> Tensor:
        if self.layer == 0:
            tokens = self.position + torch.arange(x.shape[1], device=x.device)
            self.step = self.trace[:, tokens % self.trace.shape[1]].contiguous()
            self.position += x.shape[1]
        ids, self.layer = self.step[self.layer], (self.layer + 1) % len(self.trace)
        return ids


if __name__ == "__main__":
    torch.save(record(), sys.argv[1])
