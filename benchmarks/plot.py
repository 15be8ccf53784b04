"""Draw docs/h100.png, and print the tables of docs/performance.md, from the times in h100.json.

python benchmarks/plot.py
"""

import json
from pathlib import Path

import matplotlib.pyplot as plt

HERE = Path(__file__).parent
NAMES = {
    "moefuse": "moefuse",
    "vllm_triton": "vLLM",
    "triton_kernels": "triton_kernels",
    "transformers": "Transformers",
}


def best_peer(case: dict[str, float]) -> str:
    return min((name for name in case if name not in ("floor", "moefuse")), key=case.__getitem__)


def printed(microseconds: float) -> str:
    return f"{microseconds:,.{int(microseconds < 100)}f}"


def against_the_best_peer(case: dict[str, float]) -> str:
    return f"{printed(case['moefuse'])} ({case[best_peer(case)] / case['moefuse']:.2f}x)"


def main() -> None:
    recorded = json.loads((HERE / "h100.json").read_text())
    layers = recorded["microseconds"]
    figure, panels = plt.subplots(2, 3, figsize=(11, 6), sharex=True, sharey=True, layout="constrained")
    for panel, (layer, cases) in zip(panels.flat, layers.items(), strict=True):
        for color, (name, label) in enumerate(NAMES.items()):
            shares = {int(tokens): 100 * case["floor"] / case[name] for tokens, case in cases.items() if name in case}
            width = 2.5 if name == "moefuse" else 1.2
            panel.plot(shares.keys(), shares.values(), "o-", color=f"C{color}", label=label, lw=width, markersize=4)
        panel.set(title=layer, xscale="log", ylim=(0, 110))
        panel.set_xticks([int(tokens) for tokens in cases], list(cases), minor=False)
        panel.minorticks_off()
        panel.grid(alpha=0.3)
        for tokens, case in cases.items():
            peer = best_peer(case)
            times = " | ".join(printed(case[name]) for name in ("floor", "moefuse", peer))
            print(f"| {layer} | {int(tokens):,} | {times} | {NAMES[peer]} | {case[peer] / case['moefuse']:.2f} |")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=len(NAMES))
    figure.supxlabel("tokens")
    figure.supylabel("share of the H100's floor, %")
    figure.savefig(HERE.parent / "docs" / "h100.png", dpi=90)
    for layer, cases in recorded["quantised"].items():
        print(f"| {layer} | {' | '.join(map(against_the_best_peer, cases.values()))} |")


if __name__ == "__main__":
    main()
