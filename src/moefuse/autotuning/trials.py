"""Build, check and time one key's candidates."""

import os
import statistics
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from ..torch_compat import disable_autocast
from .clocks import GraphClock, HostClock, Stopwatch
from .judging import Judge
from .operation import Operation
from .tables import Entry

Progress = Callable[[str, int, int], None]  # takes a phase's name, its steps done, and its steps in all

_ROUNDS, _LEAST_ROUNDS = 9, 3
_BUDGET_SECONDS = 0.3  # for each candidate's rounds, once the least number are done
_MOST_THREADS = 16


class Job(NamedTuple):
    operation: Operation  # with its own inputs
    schedules: dict[str, Any]  # by repr, the cost model's first


class Trial(NamedTuple):
    """By repr: the median time of each candidate that is right, and why each other one was skipped."""

    entry: Entry | None  # None if all were skipped
    seconds: dict[str, float]
    skipped: dict[str, str]


def compile_all(jobs: Iterable[Job], progress: Progress) -> None:
    """Each distinct schedule, side by side, on the first job that offers it. `run_trial` will meet any error again."""
    firsts: dict[tuple[str, ...], Job] = {}
    for job in jobs:
        for name in job.schedules:
            firsts.setdefault((job.operation.key_fields()[0], job.operation.backend, name), job)
    for device in {job.operation.device for job in firsts.values() if job.operation.device.type == "cuda"}:
        torch.cuda.synchronize(device)  # each thread has a stream of its own
    pool = ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1))
    try:
        futures = [pool.submit(_compile, job, name) for (*_, name), job in firsts.items()]
        progress("Compiling", 0, len(futures))
        for done, _ in enumerate(as_completed(futures), 1):
            progress("Compiling", done, len(futures))
    finally:
        pool.shutdown(cancel_futures=True)


def _compile(job: Job, name: str) -> None:
    operation = job.operation
    with suppress(Exception), _plainly(operation.device):
        run = operation.prepare(job.schedules[name])
        if operation.is_capturable():  # Triton compiles at the first call; its interpreter must not run in two threads
            with torch.cuda.stream(stream := torch.cuda.Stream()):
                try:
                    run(operation.with_new_outputs())
                finally:
                    stream.synchronize()


def run_trial(job: Job) -> Trial:
    operation, stopwatches, skipped = job.operation, dict[str, Stopwatch](), dict[str, str]()
    with _plainly(operation.device):
        judge, clock = Judge(operation), (GraphClock if operation.is_capturable() else HostClock)(operation.device)
        seeds = range(clock.batches(operation.tokens))
        batches = [operation.with_own_inputs(operation.tokens, seed).with_new_outputs() for seed in seeds]
        for name, schedule in job.schedules.items():
            try:
                run = operation.prepare(schedule)
                run(checked := operation.with_new_outputs())
                judge.check(checked.result())
                stopwatches[name] = clock.stopwatch([partial(run, batch) for batch in batches])
            except Exception as error:
                skipped[name] = described(error)
        times = _in_turns(stopwatches, skipped)
    if not times:
        return Trial(None, {}, skipped)
    seconds = {name: statistics.median(own) for name, own in times.items()}
    untuned = next(iter(job.schedules))
    best = winner(times, untuned, clock.noise)
    return Trial(Entry(None if best == untuned else best, seconds.get(untuned), seconds[best]), seconds, skipped)


def winner(times: dict[str, list[float]], untuned: str, noise: float) -> str:
    """The untuned one stays unless another's median is lower by over `noise`, and their middle halves are apart."""
    quartiles = {name: statistics.quantiles(own) for name, own in times.items()}
    if untuned in quartiles:
        low, middle, _ = quartiles[untuned]
        quartiles = {name: own for name, own in quartiles.items() if own[1] < (1 - noise) * middle and own[2] < low}
    return min(quartiles, key=lambda name: quartiles[name][1], default=untuned)


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _in_turns(stopwatches: dict[str, Stopwatch], skipped: dict[str, str]) -> dict[str, list[float]]:
    """Back and forth, so that a drifting clock favours none. One that raises moves to `skipped`."""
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


@contextmanager
def _plainly(device: torch.device) -> Iterator[None]:
    with torch.no_grad(), disable_autocast(), ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        yield
