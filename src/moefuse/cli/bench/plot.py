"""Plot a benchmark's results."""

import io
from collections.abc import Sequence

from .cases import Case, QuantizedCase

FORMATS = ("png", "svg", "pdf")


def draw(cases: Sequence[Case], quantized: Sequence[QuantizedCase], title: str, format: str) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes, tokens = figure.subplots(), [case.tokens for case in cases]
    axes.loglog(tokens, [case.stock_seconds * 1e3 for case in cases], "s-", color="tab:orange", label="stock PyTorch")
    axes.loglog(tokens, [case.seconds * 1e3 for case in cases], "o-", color="tab:blue", label="moefuse")
    axes.loglog(tokens, [case.floor_seconds * 1e3 for case in cases], ".--", color="gray", label="roofline")
    for number, name in enumerate(dict.fromkeys(case.format for case in quantized)):
        times = [case.seconds * 1e3 for case in quantized if case.format == name]
        axes.loglog(tokens, times, "^-", color=f"C{2 + number}", label=f"moefuse, {name}")
    axes.set_xticks(tokens, [str(count) for count in tokens])
    axes.set_xticks([], minor=True)
    axes.set(xlabel="tokens", ylabel="milliseconds per call")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    picture = io.BytesIO()
    figure.savefig(picture, format=format, dpi=150)
    return picture.getvalue()
