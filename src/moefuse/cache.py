"""Keeps files that can be made again in `$MOEFUSE_CACHE_DIR`. A damaged or read-only cache only costs time."""

import hashlib
import os
import uuid
from contextlib import suppress
from pathlib import Path

_DIGEST_BYTES = 32  # each file starts with the SHA-256 of the rest


def cache_folder() -> Path:
    if chosen := os.environ.get("MOEFUSE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "moefuse")


def read_cached(name: str) -> bytes | None:
    try:
        stored = (cache_folder() / name).read_bytes()
    except OSError:
        return None
    digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def write_cached(name: str, content: bytes) -> None:
    path = cache_folder() / name
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, hashlib.sha256(content).digest() + content)


def replace_file(path: Path, content: bytes) -> None:
    """Write a file atomically: a reader finds the old one or the whole new one."""
    draft = path.with_name(f".moefuse-{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
