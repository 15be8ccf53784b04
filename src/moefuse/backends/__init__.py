"""The backends, and the choice among them. Each is imported when it is first asked."""

from functools import cache
from importlib import import_module
from typing import NamedTuple

import torch

from ..problem import Problem
from ..settings import BACKENDS
from .base import Backend


class Dispatch(NamedTuple):
    """The backend that takes a call, and why each one before it declined."""

    backend: str
    declined: dict[str, str]

    def __str__(self) -> str:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in self.declined.items())
        return f"{self.backend} ({reasons})" if reasons else self.backend


@cache
def load(name: str) -> Backend:
    return import_module(f".{name}", __name__).backend


def _declines(backend: Backend, problem: Problem) -> str | None:
    return (
        "it does not run adapters" if problem.adapted and backend.for_adapters() is None else backend.declines(problem)
    )


def dispatch(forced: str, device: torch.device, problem: Problem | None = None) -> Dispatch:
    """The first backend that can run `problem`, or without one the first that is available on `device`."""
    declined: dict[str, str] = {}
    for name in BACKENDS if forced == "auto" else (forced,):
        backend = load(name)
        reason = backend.unavailable(device) or (None if problem is None else _declines(backend, problem))
        if reason is None:
            return Dispatch(name, declined)
        declined[name] = reason
    reasons = "; ".join(f"{name}: {reason}" for name, reason in declined.items())
    raise ValueError(f"backend={forced!r} cannot run this call. {reasons}")
