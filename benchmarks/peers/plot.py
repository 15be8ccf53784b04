"""Draw each contender's share of the roofline on the bfloat16 layers of a result file."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from . import results
from .cases import LABELS
from .summary import counts

COLUMNS = 3


def draw(run: results.Run) -> Figure:
    """Return a figure with a panel for each layer. A wrong result has no point in it."""
    cases = sorted((case for case in results.cases_of([run]) if case.mode == "bf16"), key=lambda case: case.tokens)
    if not cases:
        raise ValueError("there is no bf16 case to draw")
    layers = list(dict.fromkeys(case.layer for case in cases))
    names = [name for name in LABELS if any(counts(case, name) for case in cases)]
    ticks = sorted({case.tokens for case in cases})
    rows, columns = -(-len(layers) // COLUMNS), min(len(layers), COLUMNS)
    figure = Figure(figsize=(11, 3 * rows), layout="constrained")
    panels = list(figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).flat)
    for panel, layer in zip(panels, layers, strict=False):
        for color, name in enumerate(names):
            own = [case for case in cases if case.layer == layer and counts(case, name)]
            shares = [100 * case.roofline_us / case.measured[name].us for case in own]
            style = {"color": f"C{color}", "lw": 2.5 if name == "moefuse" else 1.2, "markersize": 4}
            panel.plot([case.tokens for case in own], shares, "o-", label=LABELS[name], **style)
        panel.set(title=layer, xscale="log", ylim=(0, 110))
        panel.set_xticks(ticks, [str(tokens) for tokens in ticks])
        panel.minorticks_off()
        panel.grid(alpha=0.3)
    for panel in panels[len(layers) :]:
        panel.remove()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=max(1, len(names)))
    figure.supxlabel(f"tokens, on an {run['provenance']['gpu']}")
    figure.supylabel("share of the roofline, %")
    return figure


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m peers.plot", description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args(arguments)
    try:
        draw(results.read(args.file)).savefig(args.image, dpi=90)
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
