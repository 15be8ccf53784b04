"""The user's cache of choices, and the table that ships with the package. Both are JSON files of one form."""

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ..cache import cache_folder, replace_file
from .keys import without_version

VERSION = 1  # also in the file's name, so that releases do not overwrite each other's
SHIPPED = Path(__file__).with_name("shipped.json")
_LOCK_SECONDS = 30


class Entry(NamedTuple):
    schedule: str | None  # its repr, or None to leave the choice to the cost model
    untuned_seconds: float | None  # None if the untuned schedule failed
    seconds: float


class Cache:
    """One file, read once, and what this process has added to it."""

    def __init__(self, path: Path) -> None:
        self.path, self.entries, self.unsaved = path, read(path), dict[str, Entry]()

    def refresh(self) -> None:
        self.entries = read(self.path) | self.unsaved

    def add(self, entries: dict[str, Entry]) -> None:
        """They hold for this process even if saving raises `OSError`."""
        from filelock import FileLock

        self.entries |= entries
        self.unsaved |= entries
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_suffix(".lock"), timeout=_LOCK_SECONDS):
            write(self.path, read(self.path) | self.unsaved)
        self.unsaved = {}


_cache_at = cache(Cache)


def user_cache() -> Cache:
    return _cache_at(cache_folder() / f"tuning-v{VERSION}.json")


@cache
def shipped() -> dict[str, Entry]:
    """By `without_version(key)`: it comes with the kernels that it is for."""
    return {without_version(key): entry for key, entry in read(SHIPPED).items()}


def read(path: Path) -> dict[str, Entry]:
    """Leaves out whatever is damaged or of another version."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    match content:
        case {"version": version, "entries": dict(entries)} if version == VERSION:
            return {key: entry for key, fields in entries.items() if (entry := _entry(fields))}
    return {}


def write(path: Path, entries: dict[str, Entry]) -> None:
    content = {"version": VERSION, "entries": {key: entry._asdict() for key, entry in entries.items()}}
    replace_file(path, f"{json.dumps(content, indent=1)}\n".encode())


def _entry(fields: Any) -> Entry | None:
    match fields:
        case {"schedule": str() | None as name, "untuned_seconds": float() | None as before, "seconds": float(after)}:
            return Entry(name, before, after) if after > 0 else None
    return None
