"""Keeps the user's tuned choices in a JSON file."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ..cache import cache_folder, replace_file

VERSION = 2  # It is also in the file's name, so that releases do not overwrite each other's.
_LOCK_SECONDS = 30


class Entry(NamedTuple):
    schedule: str | None  # its repr, or None to leave the choice to the heuristics
    untuned_seconds: float | None  # None if the untuned schedule failed
    seconds: float


class Cache:
    """Holds one file's entries, read once, and what this process has added to them."""

    def __init__(self, path: Path) -> None:
        self.path, self.unsaved = path, dict[str, Entry]()
        self.refresh()

    def refresh(self) -> None:
        earlier = read(self.path.with_name("tuning-v1.json"), 1)
        self.entries = {_migrated(key): entry for key, entry in earlier.items()} | read(self.path) | self.unsaved

    def add(self, entries: dict[str, Entry]) -> None:
        """Add entries and save them. They hold for this process even if saving raises `OSError`."""
        from filelock import FileLock

        self.entries |= entries
        self.unsaved |= entries
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_suffix(".lock"), timeout=_LOCK_SECONDS):
            merged = {key: entry._asdict() for key, entry in (read(self.path) | self.unsaved).items()}
            replace_file(self.path, f"{json.dumps({'version': VERSION, 'entries': merged}, indent=1)}\n".encode())
        self.unsaved = {}


_cache_at = cache(Cache)


def user_cache() -> Cache:
    return _cache_at(cache_folder() / f"tuning-v{VERSION}.json")


def read(path: Path, expected: int = VERSION) -> dict[str, Entry]:
    """Return a file's entries, without whatever is damaged or of another version."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    match content:
        case {"version": version, "entries": dict(entries)} if version == expected:
            return {key: entry for key, fields in entries.items() if (entry := _entry(fields))}
    return {}


def _migrated(key: str) -> str:
    """Return today's key for one of version 1, which ended in a hash of the kernels' code."""
    return re.sub(r"shared_activated \S+", "shared_gate_up", key.partition("; kernels ")[0])


def _entry(fields: Any) -> Entry | None:
    match fields:
        case {"schedule": str() | None as name, "untuned_seconds": float() | None as before, "seconds": float(after)}:
            return Entry(name, before, after) if after > 0 else None
    return None
