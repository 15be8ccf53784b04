"""These tables set each engine against stock vLLM in the same case."""

import statistics
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from ..markdown import bullets, last_line, table
from .workload import BATCHES, Logprobs

WORKLOADS = [*(f"decode {batch}" for batch in BATCHES), "prefill"]


def logprob_gaps(ours: Sequence[Logprobs], theirs: Sequence[Logprobs]) -> list[float]:
    """Return the differences between two engines' logprobs, for as long as each sequence's tokens are the same."""
    gaps = []
    for sequences in zip(ours, theirs, strict=True):
        same = takewhile(lambda step: step[0][0] == step[1][0], zip(*sequences, strict=True))
        gaps += [abs(a - b) for (_, a), (_, b) in same]
    return gaps


def _agreement(ours: Sequence[Logprobs], theirs: Sequence[Logprobs]) -> list[str]:
    gaps = logprob_gaps(ours, theirs)
    if not gaps:
        return ["0", "", "", ""]
    # A standard deviation shows what size of gap would matter. `statistics.pstdev` would raise on NaN.
    values = [logprob for sequence in ours for _, logprob in sequence]
    mean = statistics.fmean(values)
    deviation = statistics.fmean((value - mean) ** 2 for value in values) ** 0.5
    return [str(len(gaps)), f"{statistics.fmean(gaps):.3f}", f"{max(gaps):.3f}", f"{deviation:.2f}"]


def engine_tables(records: Sequence[dict[str, Any]]) -> list[str]:
    """Return the tables of speeds, of start-up and routing, and of logprobs, and the list of failures."""
    stock = {record["case"]: record for record in records if record["contender"] == "vllm" and "rates" in record}
    speeds, details, agreement, failures = [], [], [], []
    for record in records:
        names = [record["case"], record["contender"]]
        if "rates" not in record:
            failures.append(f"{'/'.join(names)} failed: {last_line(record.get('error', 'it was stopped'))}")
            continue
        cells = {name: f"{record['rates'][name]:,.1f}" for name in WORKLOADS}
        base = stock.get(record["case"], record)
        if base is not record:
            cells = {name: f"{cells[name]} ({record['rates'][name] / base['rates'][name]:.3f}x)" for name in cells}
            for kind, sequences in record["logprobs"].items():
                agreement.append([*names, kind, *_agreement(sequences, base["logprobs"][kind])])
        speeds.append([*names, *cells.values(), f"{max(record['spread'].values()):.1%}"])
        touched = [f"{statistics.mean(n):.0f} (least {min(n)})" for n in record["touched"].values()]
        details.append([*names, record["kernels"], f"{record['start_up']:.0f} s", *touched])
    touched_titles = [f"Experts touched by {batch}" for batch in BATCHES[1:]]
    return [
        table(["Tokens per second", "Contender", *WORKLOADS, "Largest spread"], speeds),
        table(["Case", "Contender", "Kernels", "Start-up", *touched_titles], details),
        table(["Logprobs", "Contender", "Phase", "Tokens", "Mean gap", "Largest gap", "Standard deviation"], agreement),
        bullets(failures),
    ]
