"""Calls are captured in CUDA graphs, and timed in turns with CUDA events."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

ROUNDS = 7
ROUND_US = 15e3  # A contender repeats for about this long in each round.

T = TypeVar("T")


def elapsed_us(action: Callable[[], object], repeats: int = 1) -> float:
    """Return the mean time of one call in microseconds, by the GPU's clock."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(repeats):
        action()
    end.record()
    end.synchronize()
    return 1e3 * start.elapsed_time(end) / repeats


def capture(action: Callable[[], T]) -> Callable[[], T]:
    """Return a function that replays `action` from a CUDA graph, and returns the tensors that the graph writes."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = action()

    def replay() -> T:
        graph.replay()
        return results

    return replay


def time_in_turns(
    actions: Mapping[str, Callable[[], object]], overhead: Callable[[], object] | None = None
) -> dict[str, list[float]]:
    """Return each action's microseconds in each round, less those of `overhead` in the same round.

    Taking turns spreads the drift of the card's clock over all of them.
    """
    timed = [*actions.values(), *([overhead] if overhead else [])]
    repeats = [max(2, int(ROUND_US / elapsed_us(action))) for action in timed]
    rounds = [list(map(elapsed_us, timed, repeats)) for _ in range(ROUNDS)]
    return {name: [times[n] - (times[-1] if overhead else 0) for times in rounds] for n, name in enumerate(actions)}
