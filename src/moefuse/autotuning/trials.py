"""Build, check and time one key's candidates."""

import os
import statistics
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..problem import Problem
from .clocks import GraphClock, HostClock, Stopwatch
from .inputs import own_inputs
from .judging import Judge
from .tables import Entry

Progress = Callable[[str, int, int], None]  # takes a phase's name, its steps done, and its steps in all

_ROUNDS, _LEAST_ROUNDS = 9, 3
_BUDGET_SECONDS = 0.3  # for each candidate's rounds, once the least number are done
_MOST_THREADS = 16


class Job(NamedTuple):
    backend: str
    problem: Problem  # with the tuner's own inputs
    schedules: dict[str, Any]  # by repr, the cost model's first
    untuned: str  # the one to beat


class Trial(NamedTuple):
    """By repr: the median time of each candidate that is right, and why each other one was skipped."""

    entry: Entry | None  # None if all were skipped
    seconds: dict[str, float]
    skipped: dict[str, str]


def compile_all(jobs: Iterable[Job], progress: Progress) -> None:
    """Each distinct schedule, side by side, on the first job that offers it. `run_trial` will meet any error again."""
    firsts: dict[tuple[str, str], Job] = {}
    for job in jobs:
        for name in job.schedules:
            firsts.setdefault((job.backend, name), job)
    for device in {job.problem.x.device for job in firsts.values() if job.problem.x.is_cuda}:
        torch.cuda.synchronize(device)  # each thread has a stream of its own
    pool = ThreadPoolExecutor(min(_MOST_THREADS, os.cpu_count() or 1))
    try:
        futures = [pool.submit(_compile, job, name) for (_, name), job in firsts.items()]
        for done, _ in enumerate(as_completed(futures), 1):
            progress("Compiling", done, len(futures))
    finally:
        pool.shutdown(cancel_futures=True)


def _compile(job: Job, name: str) -> None:
    p = job.problem
    with suppress(Exception), _plainly(p.x.device):
        forward = backends.load(job.backend).prepare(p, job.schedules[name])
        if p.x.is_cuda:  # Triton compiles at the first call; its interpreter must not run in two threads
            with torch.cuda.stream(stream := torch.cuda.Stream()):
                try:
                    forward(p, _output(p), None)
                finally:
                    stream.synchronize()


def run_trial(job: Job) -> Trial:
    p, backend, tokens = job.problem, backends.load(job.backend), job.problem.x.shape[0]
    stopwatches, skipped = dict[str, Stopwatch](), dict[str, str]()
    with _plainly(p.x.device):
        judge, out = Judge(p), _output(p)
        clock = (GraphClock if p.x.is_cuda and job.backend != "reference" else HostClock)(p.x.device)
        batches = [p, *(own_inputs(p, tokens, seed) for seed in range(1, clock.batches(tokens)))]
        for name, schedule in job.schedules.items():
            try:
                forward, checked = backend.prepare(p, schedule), _output(p)
                forward(p, checked, None)
                judge.check(checked)
                stopwatches[name] = clock.stopwatch([partial(forward, batch, out, None) for batch in batches])
            except Exception as error:
                skipped[name] = described(error)
        times = _in_turns(stopwatches, skipped)
    if not times:
        return Trial(None, {}, skipped)
    seconds, best = (
        {name: statistics.median(own) for name, own in times.items()},
        winner(times, job.untuned, clock.noise),
    )
    stored = None if best == next(iter(job.schedules)) else best
    return Trial(Entry(stored, seconds.get(job.untuned), seconds[best]), seconds, skipped)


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


def _output(problem: Problem) -> Tensor:
    return torch.full_like(problem.x, torch.nan)  # a row that is not written fails the check


@contextmanager
def _plainly(device: torch.device) -> Iterator[None]:
    with torch.no_grad(), torch._C._DisableAutocast(), ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        yield
