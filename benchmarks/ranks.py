"""The ranks of an expert-parallel DeepSeek-V3 layer in FP8, one after another on one GPU: their times and their sum.

python benchmarks/ranks.py
"""

from functools import partial

import torch
from torch import Tensor

import moefuse
from moefuse import QuantizedWeight, Routing
from moefuse.cli.bench.timing import Timer
from moefuse.parallel import Placement

HIDDEN, WIDTH, EXPERTS, RANKS = 7168, 2048, 256, 8
ROUTING = Routing(8, scoring="sigmoid", groups=8, top_groups=4, renormalize=True, scale=2.5)
TOKENS = (16, 1024, 8192)


def random_fp8(rows: int, columns: int) -> QuantizedWeight:
    data = torch.empty(EXPERTS, rows, columns, dtype=torch.float8_e4m3fn, device="cuda")
    for matrix in data:
        matrix.copy_(64 * torch.randn(rows, columns, device="cuda"))
    scale = (0.5 + torch.rand(EXPERTS, rows // 128, columns // 128, device="cuda")) / 64 / columns**0.5
    return QuantizedWeight("fp8", data, scale)


def compare(gate_up: QuantizedWeight, down: QuantizedWeight, tokens: int, timer: Timer) -> None:
    x = torch.randn(tokens, HIDDEN, device="cuda", dtype=torch.bfloat16)
    logits = torch.randn(tokens, EXPERTS, device="cuda") + 0.3 * torch.randn(EXPERTS, device="cuda")
    weights, ids = moefuse.route(logits, ROUTING)

    def run(experts: slice, ids: Tensor, expert_map: Tensor | None) -> tuple[Tensor, float]:
        held = {"gate_up": gate_up[experts], "down": down[experts], "expert_map": expert_map}
        call = partial(moefuse.fused_experts, **held, weights=weights, ids=ids)
        return call(x).float(), 1e6 * timer.measure(call, [x, x]).seconds

    whole, microseconds = run(slice(None), ids, None)
    print(f"\n{tokens} tokens: the whole layer takes {microseconds:.0f} µs\nrank   slots  experts      µs")
    total = torch.zeros_like(whole)
    for rank in range(RANKS):
        placement = Placement(experts=EXPERTS, ranks=RANKS, rank=rank)
        own = slice(placement.local_experts[0], placement.local_experts[-1] + 1)
        part, microseconds = run(own, ids, placement.expert_map.cuda())
        total += part
        chosen = ids[(ids >= own.start) & (ids < own.stop)]
        print(f"{rank:4}{len(chosen):8}{len(chosen.unique()):9}{microseconds:8.0f}")
    print(f"idle{0:8}{0:9}{run(own, torch.zeros_like(ids), placement.expert_map.cuda())[1]:8.0f}")
    print(f"the parts' sum differs from the whole by {(total - whole).norm() / whole.norm():.1e}")


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    gate_up, down, timer = random_fp8(2 * WIDTH, HIDDEN), random_fp8(HIDDEN, WIDTH), Timer(torch.device("cuda"))
    for tokens in TOKENS:
        compare(gate_up, down, tokens, timer)


if __name__ == "__main__":
    main()
