"""Many processes fill the contenders' on-disk kernel caches at once, before anything is timed."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import moefuse

from .cases import token_counts
from .contenders import CONTENDERS
from .environment import prepare_for_kernels
from .measure import Contest, step_of

Job = tuple[str, str, str]  # A job is a layer, a mode and a contender.
ONE_BUILD_PER_MODE = ("marlin", "sonicmoe", "flashinfer")  # What they keep on disk serves every shape.
SLOW_TO_BUILD = ("flashinfer", "sonicmoe", "marlin", "liger")
MOST_PROCESSES, TIMEOUT_SECONDS, REPORTED_SECONDS = 12, 200, 90


def jobs_of(contests: Mapping[tuple[str, str], Sequence[str]]) -> list[Job]:
    """Return the jobs that build every kernel of the contests, slowest first. Transformers builds none."""
    jobs = {
        (name, mode, None if name in ONE_BUILD_PER_MODE else layer): (layer, mode, name)
        for (layer, mode), names in contests.items()
        for name in names
        if name != "transformers"
    }
    return sorted(jobs.values(), key=lambda job: job[2] not in SLOW_TO_BUILD)


def precompile(contests: Mapping[tuple[str, str], Sequence[str]], tokens: Sequence[int], backend: str) -> None:
    """Run each job in a process of its own. A failure is only reported, since the timed run will meet it again."""

    def run(job: Job) -> None:
        started = time.monotonic()
        # Unlike `subprocess.run`, `timeout` also ends the compilers that the job has started.
        command = ["timeout", str(TIMEOUT_SECONDS), sys.executable, "-m", __name__, json.dumps([*job, tokens, backend])]
        status = subprocess.run(command, capture_output=True).returncode
        seconds = time.monotonic() - started
        if status or seconds > REPORTED_SECONDS:
            print(f"precompiling {' '.join(job)}: exit status {status} after {seconds:.0f} s", file=sys.stderr)

    with ThreadPoolExecutor(min(MOST_PROCESSES, os.cpu_count() or 1)) as pool:
        list(pool.map(run, jobs_of(contests)))


def _compile(layer: str, mode: str, name: str, tokens: Sequence[int], backend: str) -> None:
    prepare_for_kernels()
    moefuse.set_options(backend=backend)
    contest = Contest(layer, mode, {name: CONTENDERS[name].make})
    if name not in contest.forwards:
        raise SystemExit(contest.failed.get(name))  # One that declines exits with success.
    for x in map(contest.layer.tokens, token_counts(mode, tokens)):
        step_of(contest.layer, contest.forwards[name], x)(x)


if __name__ == "__main__":
    _compile(*json.loads(sys.argv[1]))
