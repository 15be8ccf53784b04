"""These rules turn measurements into ratios against the best peer."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from .cases import BATCH_TOKENS, DECODE_TOKENS, W4A8_MODES, W4A16_MODES, error_limit
from .results import Case, Measurement

FAMILIES = {
    "bf16": "bfloat16",
    "fp8": "FP8",
    **dict.fromkeys(W4A16_MODES, "4-bit"),
    **dict.fromkeys(W4A8_MODES, "W4A8"),
    "train": "Training",
}

Key = TypeVar("Key")


@dataclass(frozen=True)
class Comparison:
    """A comparison sets moefuse against the fastest peer whose result counts, in one case."""

    case: Case
    peer: str

    @property
    def ours(self) -> Measurement:
        return self.case.measured["moefuse"]

    @property
    def theirs(self) -> Measurement:
        return self.case.measured[self.peer]

    @property
    def ratio(self) -> float:
        """The ratio is the peer's time over moefuse's, so it is above 1 where moefuse wins."""
        return self.theirs.us / self.ours.us

    @property
    def within_spread(self) -> bool:
        """A comparison is within the spread if the ranges of the two contenders' rounds overlap."""
        ours, theirs = self.ours.rounds, self.theirs.rounds
        return bool(ours and theirs) and min(ours) <= max(theirs) and min(theirs) <= max(ours)

    @property
    def over_memory_allowance(self) -> bool:
        """The memory allowance is the best peer's peak, plus 10% and 16 MiB."""
        ours, theirs = self.ours.mib, self.theirs.mib
        return ours is not None and theirs is not None and ours > 1.1 * theirs + 16


def counts(case: Case, name: str) -> bool:
    """Tell whether a contender ran, with no recorded error above the mode's limit. An error of NaN is above it."""
    figures = case.measured.get(name)
    return figures is not None and (figures.error is None or figures.error <= error_limit(case.mode))


def compare(case: Case) -> Comparison | None:
    """Return the case's comparison, or None unless the results of both moefuse and a peer count."""
    peers = {name: figures.us for name, figures in case.measured.items() if name != "moefuse" and counts(case, name)}
    return Comparison(case, min(peers, key=peers.__getitem__)) if peers and counts(case, "moefuse") else None


def regime(tokens: int) -> str:
    return "decode" if tokens <= DECODE_TOKENS else "batch" if tokens <= BATCH_TOKENS else "prefill"


def group(comparisons: Iterable[Comparison], key: Callable[[Case], Key]) -> dict[Key, list[Comparison]]:
    """Group comparisons by a key of their cases, in order of first appearance."""
    groups = defaultdict(list)
    for comparison in comparisons:
        groups[key(comparison.case)].append(comparison)
    return dict(groups)


def mean_ratio(comparisons: Sequence[Comparison]) -> float:
    """Return the geometric mean of the ratios."""
    return statistics.geometric_mean(comparison.ratio for comparison in comparisons)
