"""Schedules for the reference backend, whose times are told to a clock of their own."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest

import moefuse
from moefuse import backends
from moefuse.autotuning import clocks, tables
from moefuse.ops import prepared


class Toy:
    """`seconds` names the candidates. `faults` has a function of the output for any that should go wrong."""

    def __init__(self, folder):
        self.seconds, self.faults, self.ran, self.now = {"plain": 2.0, "quick": 1.0, "slow": 3.0}, {}, [], 0.0
        self.file = folder / "cache" / "tuning-v2.json"

    def schedules(self, problem):
        return list(self.seconds)

    def prepare(self, problem, schedule=None):
        name = schedule or next(iter(self.seconds))

        def forward(problem, out, routed):
            self.ran.append((name, problem))
            self.now += self.seconds[name]
            backends.load("reference").forward(problem, out, routed)
            self.faults.get(name, lambda out: None)(out)

        return forward

    def taken(self, call):
        """The one schedule that a call runs. So it times nothing."""
        self.ran.clear()
        call()
        ((name, _),) = self.ran
        return name


def forget():
    """As a new process would."""
    tables._cache_at.cache_clear()
    prepared._prepared.clear()


@contextmanager
def toy_in(folder):
    toy = Toy(folder)
    with pytest.MonkeyPatch.context() as patch, moefuse.options(backend="reference"):
        patch.setenv("MOEFUSE_CACHE_DIR", str(toy.file.parent))
        patch.setattr(clocks, "time", SimpleNamespace(perf_counter=lambda: toy.now))
        patch.setattr(clocks, "_LEAST_FLUSH_BYTES", 64)
        for method in ("schedules", "prepare"):
            patch.setitem(vars(backends.load("reference")), method, getattr(toy, method))
        forget()
        try:
            yield toy
        finally:
            forget()


@pytest.fixture
def toy(tmp_path):
    with toy_in(tmp_path) as toy:
        yield toy
