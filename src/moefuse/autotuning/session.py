"""Decides which schedule a call takes, and offers the block in which that is found by timing."""

import re
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ..formats.weight import tensors_in
from .keys import bucket_of, key_of
from .operations import Operation
from .sharing import tune_together
from .tables import Entry, user_cache
from .trials import Progress, Trial, compile_all, described, run_trial


@dataclass
class Tuner:
    """Counts distinct keys: those that this process timed, and those that it found in a cache or was sent."""

    tuned: int = 0
    hits: int = 0


_current: ContextVar["Session | None"] = ContextVar("moefuse_tuning", default=None)
_open: list["Session"] = []  # in any thread
_listeners: list[Callable[[], None]] = []
_timing = threading.Lock()
_FIELD_NAMES = re.compile(r"\w+=|\w+(?=\()")


@contextmanager
def autotune(*, group: Any = None) -> Iterator[Tuner]:
    """Time the schedules for each layer and bucket of tokens that this thread or task meets, unless they are cached.

    With a `torch.distributed` group, whose ranks must all enter and leave the block, they share the timing at its end.
    """
    if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(f"group is a {type(group).__name__}; expected None or a process group that this rank is in")
    with Session(group) as session:
        yield session.counts
    for note in session.notes:
        warnings.warn(f"moefuse.autotune: {note}", RuntimeWarning, stacklevel=3)


def on_change(forget: Callable[[], None]) -> None:
    """Register a function that is called when what `schedule_for` gave must be forgotten."""
    _listeners.append(forget)


def schedule_for(operation: Operation) -> tuple[Any, bool]:
    """Return the schedule, or None for the heuristics', and whether it may be kept. Its device must be current."""
    session = _current.get()
    capturing = operation.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    meets = session in _open and not capturing
    if session is not None and meets:
        session.meet([operation])
    # A call that no block has met is not kept while one is open, or that block would never see its like.
    keep = meets or not _open
    entry = user_cache().entries.get(key_of(operation))
    return _named(operation, entry.schedule) if entry and entry.schedule else None, keep


class Session:
    """Holds the state of one `autotune` block. With `again` it times even what is cached."""

    def __init__(self, group: Any = None, again: bool = False, progress: Progress = lambda *_: None) -> None:
        self.counts, self.trials, self.notes = Tuner(), dict[str, Trial](), list[str]()
        self._group, self._again, self._progress = group, again, progress
        self._met, self._known, self._waiting = set[str](), dict[str, Entry](), dict[str, Operation]()

    def __enter__(self) -> "Session":
        user_cache().refresh()
        self._token = _current.set(self)
        _open.append(self)
        _announce_change()
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        try:
            if self._group is not None and error is None:
                agreed = tune_together(self._group, self._known, list(self._waiting), self._tune)
                self.counts.hits += len(agreed.keys() & self._waiting.keys())
                self._save(agreed)
        finally:
            self._waiting.clear()
            _announce_change()
            _open.remove(self)
            _current.reset(self._token)

    def meet(self, operations: Iterable[Operation]) -> None:
        """Tune the keys that are new, each at its bucket's upper edge. In a group they wait for the block's end."""
        for operation in operations:
            if (key := key_of(operation)) in self._met:
                continue
            own, entry = operation.with_own_inputs(bucket_of(operation)), user_cache().entries.get(key)
            self._met.add(key)
            if entry and (entry.schedule is None or _named(own, entry.schedule)) and not self._again:
                self._known[key] = entry
                self.counts.hits += 1
            else:
                self._waiting[key] = own
        if self._group is None and self._waiting:
            self._tune(list(self._waiting))

    def _tune(self, keys: list[str]) -> dict[str, Entry]:
        """Time those keys. Failures become notes, since they must neither stop the caller nor leave ranks waiting."""
        operations, found = {key: self._waiting.pop(key) for key in keys}, dict[str, Entry]()
        for key, operation in list(operations.items()):  # FSDP empties a weight's storage between calls.
            if any(part.untyped_storage().nbytes() == 0 for part in tensors_in(*operation.matrices.values())):
                self.notes.append(f"not tuned, since its weights were freed before the block's end: {key}")
                del operations[key]
        with _timing:
            compile_all(operations.values(), self._progress)
            for done, (key, operation) in enumerate(operations.items(), 1):
                if entry := self._try(key, operation):
                    found[key] = entry
                    self.counts.tuned += 1
                    self._save({key: entry})
                self._progress("Timing", done, len(operations))
        return found

    def _try(self, key: str, operation: Operation) -> Entry | None:
        where = f"{operation.backend} at {operation.tokens} tokens"
        try:
            trial = self.trials[key] = run_trial(operation)
        except Exception as error:
            self.notes.append(f"could not tune {where}. {described(error)}")
            return None
        self.notes += [f"skipped {name} for {where}. {why}" for name, why in trial.skipped.items()]
        return trial.entry

    def _save(self, entries: dict[str, Entry]) -> None:
        try:
            user_cache().add(entries)
        except OSError as error:
            note = f"choices hold for this process alone, since {user_cache().path} cannot be written"
            if not any(earlier.startswith(note) for earlier in self.notes):
                self.notes.append(f"{note}. {described(error)}")


def _named(operation: Operation, name: str) -> Any:
    """Find a schedule by its repr, or return None. Only values count, so a release may rename fields or append some."""
    values = re.escape(_FIELD_NAMES.sub("", name)).replace(r"\)", r"(, [^()]*)?\)")
    return next((own for own in operation.schedules() if re.fullmatch(values, _FIELD_NAMES.sub("", repr(own)))), None)


def _announce_change() -> None:
    for forget in _listeners:
        forget()
