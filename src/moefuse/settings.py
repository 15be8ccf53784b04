"""Options: the process's defaults, overridden for a thread or task."""

import math
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

BACKENDS = ("hopper", "cpu", "triton", "reference")  # in the order that "auto" asks them
PRECISIONS = ("auto", "a16", "a8", "a4")


class Options(NamedTuple):
    backend: str = "auto"
    precision: str = "auto"
    batch_invariant: bool = False
    partitions: int = 1


@dataclass
class _Span:
    """The autograd nodes made inside one `options` block, by sequence number."""

    overrides: dict[str, Any]
    first: int
    end: float = math.inf


class _Thread(threading.local):
    """The open blocks' overrides again, where `torch.compile` can guard on them: it cannot read a ContextVar."""

    def __init__(self) -> None:
        self.blocks: list[dict[str, Any]] = []


_defaults = Options()
_overrides: ContextVar[dict[str, Any] | None] = ContextVar("moefuse_options", default=None)
_thread = _Thread()
_spans: deque[_Span] = deque(maxlen=1024)


def set_options(**changes: Any) -> None:
    """Set the process's defaults. Takes what `options` takes."""
    global _defaults
    _defaults = _defaults._replace(**_checked(changes))


@contextmanager
def options(**changes: Any) -> Iterator[None]:
    """Change the named options for this thread or task.

    backend: "auto", or the name of the backend that must run.
    precision: what the GEMMs' activations are held in: "auto", "a16", "a8" or "a4".
    batch_invariant: a token's bits do not depend on the rest of its batch.
    partitions: how many column shares a layer runs as.
    """
    if torch.compiler.is_compiling():
        _thread.blocks.append({**(_open_overrides() or {}), **_checked(changes)})
        try:
            yield
        finally:
            _thread.blocks.pop()
        return
    overrides = {**(_open_overrides() or {}), **_checked(changes)}
    span, token, blocks = _Span(overrides, torch.autograd._get_sequence_nr()), _overrides.set(overrides), _thread.blocks
    blocks.append(overrides)
    _spans.append(span)
    try:
        yield
    finally:
        _overrides.reset(token)
        blocks[:] = [block for block in blocks if block is not overrides]
        span.end = torch.autograd._get_sequence_nr()
        if span.end == span.first and span in _spans:
            _spans.remove(span)


def current_options() -> Options:
    overrides = _open_overrides()
    return Options(**{**_defaults._asdict(), **overrides}) if overrides else _defaults


def _open_overrides() -> dict[str, Any] | None:
    if torch.compiler.is_compiling():
        return _thread.blocks[-1] if _thread.blocks else None
    overrides = _overrides.get()
    if overrides is None and _spans and (node := torch._C._current_autograd_node()) is not None:
        # A checkpoint's recomputation: take the options under which the node that asks for it was made.
        made = node._sequence_nr()
        return next((span.overrides for span in reversed(list(_spans)) if span.first <= made < span.end), None)
    return overrides


def _checked(changes: dict[str, Any]) -> dict[str, Any]:
    choices = {"backend": ("auto", *BACKENDS), "precision": PRECISIONS, "batch_invariant": (False, True)}
    for name, value in changes.items():
        if name not in Options._fields:
            raise TypeError(f"there is no option {name!r}; expected one of {', '.join(Options._fields)}")
        if name in choices and value not in choices[name]:
            raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(str, choices[name]))}")
        if name == "partitions" and (not isinstance(value, int) or value < 1):
            raise ValueError(f"partitions is {value!r}; expected a positive int")
    return changes
