"""Write files and folders atomically, so that they appear whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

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
    """Write a file so that a reader finds the old one or the whole new one."""
    try:
        if _is_stream(path):
            path.write_bytes(content)
        else:
            replace_file(path.resolve(), content)
    except OSError as error:  # it names the draft, or no file at all
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill, which appears at `path` whole or not at all. It replaces only an empty one."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ValueError(f"cannot write {path}: it exists; expected a new or empty folder")
    target = path.resolve()
    if os.path.ismount(target):
        raise ValueError(f"cannot write {path}: a mount point cannot be replaced; expected a new folder inside it")
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: its parent folder is missing or read-only")
    with TemporaryDirectory(prefix=".moefuse-", dir=target.parent, ignore_cleanup_errors=True) as scratch:
        (draft := Path(scratch, target.name)).mkdir()  # Unlike a temporary folder, it takes the usual permissions.
        yield draft
        for written in filter(Path.is_file, draft.rglob("*")):
            with written.open("rb+") as file:
                os.fsync(file.fileno())
        draft.replace(target)


def _is_stream(path: Path) -> bool:
    """Tell whether the path is a pipe or a device, which must be written to and never replaced."""
    return path.exists() and not path.is_file()
