"""Print the tables of the README and of docs/performance.md from result files."""

import argparse
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from . import results
from .cases import LABELS, error_limit
from .engine.report import engine_tables
from .markdown import bullets, last_line, section, table
from .results import Case, Run
from .summary import FAMILIES, Comparison, compare, counts, group, mean_ratio, regime


def report(runs: Sequence[Run]) -> str:
    """Return every table that the runs have figures for."""
    cases = results.cases_of(runs)
    compared = [comparison for case in cases if (comparison := compare(case))]
    by_mode = group(compared, lambda case: case.mode if case.mode in ("bf16", "train") else "quantized")
    dense, quantized, training = (by_mode.get(kind, []) for kind in ("bf16", "quantized", "train"))
    inference = dense + quantized
    sections = [
        section("Runs", bullets(map(_describe_run, runs))),
        section("Against the best peer", _means(inference), bullets(_tally(inference))),
        section("bfloat16", _means_by_tokens(dense), _each_case(dense)),
        section("Quantized weights, in µs", _grid(quantized)),
        section("Training", _training_steps(training), bullets(_tally(training))),
        section("Error and spread", _errors_and_spreads(compared)),
        section("Cases with no ratio", _bare_times([case for case in cases if not compare(case)])),
        section("Left out", bullets(dict.fromkeys(line for case in cases for line in _left_out(case)))),
        *(section("Whole engines", *engine_tables(run["engines"])) for run in runs if "engines" in run),
    ]
    return "\n\n".join(filter(None, sections))


def _us(microseconds: float) -> str:
    return f"{microseconds:,.{int(microseconds < 100)}f}"


def _describe_run(run: Run) -> str:
    origin = run["provenance"]
    commit = f"commit {origin['commit'][:12]}" if origin.get("commit") else "no recorded commit"
    parts = [origin["gpu"], origin.get("date", "")[:10], commit + (" with changes" if origin.get("dirty") else "")]
    parts += [f"{name} {version}" for name, version in origin.get("versions", {}).items()]
    parts += [f"{name}={value}" for name, value in run.get("settings", {}).items()]
    if rates := run.get("peak_rates_per_us"):
        parts += [f"reads {rates['bytes'] / 1e6:.2f} TB/s"]
        parts += [f"{name} {rates[name] / 1e6:,.0f} TFLOP/s" for name in ("bf16", "fp8")]
    return f"{', '.join(filter(None, parts))}. {origin.get('note', '')}".strip()


def _token_counts(comparisons: Sequence[Comparison]) -> list[int]:
    return sorted({comparison.case.tokens for comparison in comparisons})


def _means(comparisons: Sequence[Comparison]) -> str:
    columns: dict[str, list[str]] = {}
    for tokens in _token_counts(comparisons):
        columns.setdefault(regime(tokens), []).append(f"{tokens:,}")
    titles = [" and ".join(tokens) + (" tokens" if n == 0 else "") for n, tokens in enumerate(columns.values())]
    rows = []
    for family, members in group(comparisons, lambda case: FAMILIES[case.mode]).items():
        cells = group(members, lambda case: regime(case.tokens))
        rows.append([family, *(f"{mean_ratio(cells[name]):.2f}x" if name in cells else "" for name in columns)])
    return table(["Weights", *titles], rows)


def _tally(comparisons: Sequence[Comparison]) -> Iterator[str]:
    if not comparisons:
        return
    wins = sum(comparison.ratio > 1 for comparison in comparisons)
    yield f"moefuse wins {wins} of {len(comparisons)} cases. The geometric mean is {mean_ratio(comparisons):.2f}x."
    for c in comparisons:
        if c.ratio <= 1:
            yield f"{c.case.name}: moefuse takes {1 / c.ratio - 1:.1%} longer than {LABELS[c.peer]}."
        if c.within_spread:
            yield f"{c.case.name}: {c.ratio:.3f}x is within the spread, as the rounds overlap with {LABELS[c.peer]}'s."
        if c.over_memory_allowance:
            peaks = f"{c.ours.mib:,.0f} MiB against {c.theirs.mib:,.0f} for {LABELS[c.peer]}"
            yield f"{c.case.name}: moefuse is over the memory allowance, with {peaks}."


def _means_by_tokens(comparisons: Sequence[Comparison]) -> str:
    rows = [
        [f"{tokens:,}", f"{mean_ratio(members):.2f}x", f"{min(c.ratio for c in members):.2f}x"]
        for tokens, members in sorted(group(comparisons, lambda case: case.tokens).items())
    ]
    return table(["Tokens", "Against the best peer of each case", "Worst case"], rows)


def _each_case(comparisons: Sequence[Comparison]) -> str:
    rows = []
    for c in comparisons:
        times = map(_us, (c.case.roofline_us, c.ours.us, c.theirs.us))
        rows.append([c.case.layer, f"{c.case.tokens:,}", *times, LABELS[c.peer], f"{c.ratio:.2f}"])
    return table(["Layer", "Tokens", "Roofline, µs", "moefuse, µs", "Best peer, µs", "Which", "Ratio"], rows)


def _grid(comparisons: Sequence[Comparison]) -> str:
    columns, rows = _token_counts(comparisons), []
    for title, members in group(comparisons, lambda case: f"{case.layer} {case.mode}").items():
        cells = {c.case.tokens: f"{_us(c.ours.us)} ({c.ratio:.2f}x)" for c in members}
        rows.append([title, *(cells.get(tokens, "") for tokens in columns)])
    return table(["Tokens", *(f"{tokens:,}" for tokens in columns)], rows)


def _training_steps(comparisons: Sequence[Comparison]) -> str:
    rows = []
    for c in comparisons:
        times = (f"{figures.us / 1e3:,.2f} ms" for figures in (c.ours, c.theirs))
        peaks = (f"{figures.mib:,.0f} MiB" for figures in (c.ours, c.theirs))
        rows.append([c.case.layer, f"{c.case.tokens:,}", *times, LABELS[c.peer], f"{c.ratio:.2f}x", *peaks])
    return table(["Layer", "Tokens", "moefuse", "Best peer", "Which", "Ratio", "Peak memory", "The peer's"], rows)


def _errors_and_spreads(comparisons: Sequence[Comparison]) -> str:
    rows = []
    for family, members in group(comparisons, lambda case: FAMILIES[case.mode]).items():
        errors = [c.ours.error for c in members if c.ours.error is not None]
        spreads = [figures.spread for c in members for figures in (c.ours, c.theirs) if figures.spread is not None]
        if errors and spreads:
            rows.append([family, f"{max(errors):.2%}", f"{statistics.median(spreads):.1%}", f"{max(spreads):.1%}"])
    return table(["Cases", "moefuse's largest error", "Median spread of the compared times", "Largest spread"], rows)


def _bare_times(cases: Sequence[Case]) -> str:
    rows = []
    for case in cases:
        times = ", ".join(f"{LABELS[name]} {_us(figures.us)}" for name, figures in case.measured.items())
        rows.append([case.name, _us(case.roofline_us), times])
    return table(["Case", "Roofline, µs", "Times, µs"], rows)


def _left_out(case: Case) -> Iterator[str]:
    for name, reason in case.declined.items():
        yield f"{LABELS[name]} declines {case.layer}/{case.mode}: {reason}."
    for name, error in case.failed.items():
        yield f"{LABELS[name]} failed on {case.name}: {last_line(error)}"
    for name, figures in case.measured.items():
        if not counts(case, name):
            limit = error_limit(case.mode)
            yield f"{LABELS[name]} is wrong on {case.name}: its error is {figures.error:.1%}, over {limit:.1%}."


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m peers.tables", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="their cases are summarized together")
    files = parser.parse_args(arguments).files
    try:
        print(report([results.read(path) for path in files]))
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
