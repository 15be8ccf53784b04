"""Compiles, checks and times one key's candidates."""

import os
import statistics
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from ..backends.streams import backend_context
from .accuracy import checker
from .clocks import GraphClock, HostClock, Stopwatch
from .operations import Operation
from .tables import Entry

Progress = Callable[[str, int, int], None]  # takes a phase's name, its steps done, and its steps in all

_ROUNDS, _LEAST_ROUNDS = 9, 3
_BUDGET_SECONDS = 0.3  # for each candidate's rounds, once the least number are done
_MOST_THREADS = 16


class Trial(NamedTuple):
    """Holds, by repr, the median time of each candidate that is right, and why each other one was skipped."""

    entry: Entry | None  # None if all were skipped
    seconds: dict[str, float]
    skipped: dict[str, str]


def compile_all(operations: Collection[Operation], progress: Progress) -> None:
    """Compile each distinct schedule once, in threads. `run_trial` will meet any error again."""
    firsts: dict[tuple[str, ...], tuple[Operation, Any]] = {}
    for operation in operations:
        for schedule in operation.schedules():
            firsts.setdefault((operation.key_fields()[0], operation.backend, repr(schedule)), (operation, schedule))
    for device in {operation.device for operation in operations if operation.device.type == "cuda"}:
        torch.cuda.synchronize(device)  # Each thread has a stream of its own.
    pool = ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1))
    try:
        futures = [pool.submit(compile_one, *first) for first in firsts.values()]
        progress("Compiling", 0, len(futures))
        for done, _ in enumerate(as_completed(futures), 1):
            progress("Compiling", done, len(futures))
    finally:
        pool.shutdown(cancel_futures=True)


def compile_one(operation: Operation, schedule: Any) -> None:
    """Compile a schedule in any thread, and drop any error."""
    with suppress(Exception), backend_context(operation.device):
        run = operation.prepare(schedule)
        if _is_capturable(operation):  # Triton compiles at the first call. Its interpreter is not thread-safe.
            with torch.cuda.stream(stream := torch.cuda.Stream()):
                try:
                    run(operation.with_new_outputs())
                finally:
                    stream.synchronize()


def run_trial(operation: Operation) -> Trial:
    """Check and time the schedules of an operation that has its own inputs."""
    schedules = {repr(schedule): schedule for schedule in operation.schedules()}
    stopwatches, skipped = dict[str, Stopwatch](), dict[str, str]()
    with backend_context(operation.device):
        check, graphed, tokens = checker(operation), _is_capturable(operation), operation.tokens
        clock = (GraphClock if graphed else HostClock)(operation.device)
        seeds = range(1 if not graphed else 8 if tokens <= 32 else 4 if tokens <= 1024 else 2)  # Each routes anew.
        batches = [operation.with_own_inputs(tokens, seed).with_new_outputs() for seed in seeds]
        for name, schedule in schedules.items():
            try:
                run = operation.prepare(schedule)
                run(checked := operation.with_new_outputs())
                check(checked.result())
                stopwatches[name] = clock.stopwatch([partial(run, batch) for batch in batches])
            except Exception as error:
                skipped[name] = described(error)
        times = _in_turns(stopwatches, skipped)
    if not times:
        return Trial(None, {}, skipped)
    seconds = {name: statistics.median(own) for name, own in times.items()}
    untuned = next(iter(schedules))
    best = winner(times, untuned, clock.noise)
    return Trial(Entry(None if best == untuned else best, seconds.get(untuned), seconds[best]), seconds, skipped)


def winner(times: dict[str, list[float]], untuned: str, noise: float) -> str:
    """Keep the untuned one unless another's median is lower by over `noise`, and their middle halves are apart."""
    quartiles = {name: statistics.quantiles(own) for name, own in times.items()}
    if untuned in quartiles:
        low, middle, _ = quartiles[untuned]
        quartiles = {name: own for name, own in quartiles.items() if own[1] < (1 - noise) * middle and own[2] < low}
    return min(quartiles, key=lambda name: quartiles[name][1], default=untuned)


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _in_turns(stopwatches: dict[str, Stopwatch], skipped: dict[str, str]) -> dict[str, list[float]]:
    """Time back and forth, so that a drifting clock favors none. A candidate that raises moves to `skipped`."""
    times: dict[str, list[float]] = {name: [] for name in stopwatches}
    for number in range(_ROUNDS):
        if number >= _LEAST_ROUNDS and sum(map(sum, times.values())) > _BUDGET_SECONDS * len(times):
            break
        for name in list(times)[:: -1 if number % 2 else 1]:
            try:
                times[name].append(stopwatches[name]())
            except Exception as error:
                skipped[name] = described(error)
                del times[name]
    return times


def _is_capturable(operation: Operation) -> bool:
    return operation.device.type == "cuda" and operation.backend != "reference"
