"""A result file is JSON that holds a run's provenance, its settings, and one record for each case or engine."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Run = dict[str, Any]


@dataclass
class Measurement:
    """A measurement is one contender's figures in one case. None marks a figure that a file does not record."""

    us: float  # This is the median of the rounds.
    spread: float | None = None
    error: float | None = None
    mib: float | None = None
    rounds: list[float] = field(default_factory=list)


@dataclass
class Case:
    """A case holds the measurements of the contenders that ran, and the reasons why the others did not."""

    layer: str
    mode: str
    tokens: int
    roofline_us: float
    measured: dict[str, Measurement]
    declined: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.layer}/{self.mode}/{self.tokens}"


def spread(rounds: Sequence[float]) -> float:
    """Return the range of the rounds as a share of their median."""
    return (max(rounds) - min(rounds)) / statistics.median(rounds)


def write(path: Path, header: Run, key: str, records: Sequence[Run]) -> None:
    """Write the records under `key`, one on each line, with every float rounded to six significant digits."""

    def encode(value: object) -> str:
        return json.dumps(json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.6g}")))

    fields = "".join(f' "{name}": {encode(value)},\n' for name, value in header.items())
    lines = ",\n".join(f"  {encode(record)}" for record in records)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{{\n{fields} "{key}": [\n{lines}\n ]\n}}\n')


def read(path: Path) -> Run:
    """Read a result file, or raise ValueError if it is not one."""
    try:
        run = json.loads(path.read_text())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not (isinstance(run, dict) and "provenance" in run and ("cases" in run or "engines" in run)):
        raise ValueError(f"{path} is not a result file")
    return run


def cases_of(runs: Sequence[Run]) -> list[Case]:
    """Return the cases of all runs. A case may occur only once, since its contenders must share a card."""
    cases: dict[str, Case] = {}
    for record in (record for run in runs for record in run.get("cases", [])):
        measured = {name: Measurement(**figures) for name, figures in record["measured"].items()}
        case = Case(**{**record, "measured": measured})
        if cases.setdefault(case.name, case) is not case:
            raise ValueError(f"{case.name} is in more than one of the files")
    return list(cases.values())
