"""Chooses among the backends. Each is imported when it is first asked."""

import logging
from functools import cache
from importlib import import_module
from typing import NamedTuple

from torch import device as Device  # The name `torch` here is the subpackage's.

from ..problem import Problem
from ..settings import BACKENDS
from .backward import Backward
from .base import Backend, Needs

_MODULES = {"reference": "torch", "hopper": "cuda.sm90", "mma": "cuda.sm80"}  # Any other backend's module has its name.
_withdrawn: dict[tuple[str, Device], str] = {}
_log = logging.getLogger(__name__)


class _Choice(NamedTuple):
    backend: str
    declined: dict[str, str]


class Dispatch(_Choice):
    """Names the backend that takes a call, and why each one before it declined.

    `slow_path` says why that backend's fastest kernels do not run, or is None. `backward` names the backward's kernels.
    """

    slow_path: str | None = None
    backward: str | None = None

    def __str__(self) -> str:
        notes = [f"{name}: {reason}" for name, reason in self.declined.items()]
        notes += [f"{self.backend} runs it {self.slow_path}"] * bool(self.slow_path)
        notes += [f"backward: {self.backward}"] * (self.backward not in (None, self.backend))
        return f"{self.backend} ({'; '.join(notes)})" if notes else self.backend


@cache
def load(name: str) -> Backend:
    return import_module(f".{_MODULES.get(name, name)}", __name__).backend


def dispatch(forced: str, device: Device, problem: Problem | None = None, needs: Needs | None = None) -> Dispatch:
    """Find the first backend that is available on `device` and can run `problem`, or that implements `needs`."""
    needs = needs or (Needs() if problem is None else Needs.of(problem))
    declined: dict[str, str] = {}
    for name in BACKENDS if forced == "auto" else (forced,):
        backend = load(name)
        reason = _absence(name, device) or backend.lacks(needs) or (problem and backend.declines(problem))
        if not reason and forced == "auto" and problem is not None:
            slower = backend.slower_than_triton(problem)
            reason = slower if slower and not _absence("triton", device) else None
        if not reason:
            choice = Dispatch(name, declined)
            choice.slow_path = None if problem is None else backend.slow_path(problem)
            return choice
        declined[name] = reason
    reasons = "; ".join(f"{name}: {reason}" for name, reason in declined.items())
    raise ValueError(f"backend={forced!r} cannot run this call. {reasons}")


def _absence(name: str, device: Device) -> str | None:
    return load(name).unavailable(device) or _withdrawn.get((name, device))


def withdraw(name: str, device: Device, reason: str) -> None:
    """Make a backend decline every call on this device, for the rest of the process."""
    _withdrawn[name, device] = reason


def backward_for(p: Problem) -> Backward:
    """Return the first steps that implement the problem. They see no lower precision and no pair of halves."""
    needs = Needs.of(p)._replace(precision="auto", features=())
    return load(dispatch(p.options.backend, p.x.device, needs=needs).backend).backward(p.x.device)


def explain(p: Problem) -> Dispatch:
    choice = dispatch(p.options.backend, p.x.device, p)
    choice.backward = backward_for(p).describe(p)
    return choice


def log_fallback(choice: Dispatch, problem: Problem) -> None:
    """Log, once for each reason, that a faster backend which this device has does not take a call."""
    first_with: dict[str, str] = {}
    for name, reason in choice.declined.items():
        if not load(name).unavailable(problem.x.device) and reason != load(name).slower_than_triton(problem):
            first_with.setdefault(reason, name)
    for reason, name in first_with.items():
        _warn_once(f"moefuse runs a call on {choice.backend!r}, since {name!r} declines it: {reason}")


_warn_once = cache(_log.warning)
