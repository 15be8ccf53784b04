"""Files and folders that appear whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..cache import replace_file


def check_writable(path: Path) -> None:
    """Refuse a bad output path before the work, not after it."""
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")
    if path.exists() and not os.access(path, os.W_OK):
        raise ValueError(f"cannot write {path}: it is read-only")
    if _is_stream(path):
        return
    if not (folder := path.resolve().parent).is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(f"cannot write {path}: its folder is missing or read-only")


def write_atomically(path: Path, content: bytes) -> None:
    """A reader finds the old file or the whole new one."""
    try:
        if _is_stream(path):
            path.write_bytes(content)
        else:
            replace_file(path.resolve(), content)
    except OSError as error:  # it names the draft, or no file at all
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill with files, which appears at `path` whole or not at all. It replaces only an empty one."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ValueError(f"cannot write {path}: it exists; expected a new or empty folder")
    target = path.resolve()
    if os.path.ismount(target):
        raise ValueError(f"cannot write {path}: a mount point cannot be replaced; expected a new folder inside it")
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: its parent folder is missing or read-only")
    partial = target.with_name(f".moefuse-{uuid.uuid4().hex}")
    try:
        partial.mkdir()
        yield partial
        for written in partial.iterdir():
            with written.open("rb+") as file:
                os.fsync(file.fileno())
        partial.replace(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _is_stream(path: Path) -> bool:
    """A pipe or a device must be written to, never replaced."""
    return path.exists() and not path.is_file()
