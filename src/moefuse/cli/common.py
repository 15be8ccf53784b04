"""What the commands share: devices, dtypes and output files."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import torch
import typer

from ..autotuning.keys import device_name as device_name
from ..cache import replace_file
from ..formats.weight import FORMATS
from ..settings import BACKENDS


class Dtype(StrEnum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"

    @property
    def in_torch(self) -> torch.dtype:
        return getattr(torch, self.value)


Format = StrEnum("Format", list(FORMATS))  # type: ignore[misc]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
BackendOption = Annotated[str, typer.Option(help=f"auto, or the one that must run: {', '.join(BACKENDS)}.")]


def devices() -> list[torch.device]:
    """Best first."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [*(torch.device("cuda", index) for index in range(gpus)), torch.device("cpu")]


def use_device(name: str) -> torch.device:
    """The device of that name, made current."""
    present = {str(device): device for device in devices()}
    device = devices()[0] if name == "auto" else present.get("cuda:0" if name == "cuda" else name)
    if device is None:
        raise ValueError(f"--device is {name!r}; expected auto or one of this machine's: {', '.join(present)}")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def memory_bytes(device: torch.device) -> int | None:
    """A GPU's memory, or what is left of the host's, where the system says. Running out of that kills processes."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = []
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):
        limits.append(1024 * _number_after("MemAvailable:", "/proc/meminfo"))
    with suppress(OSError, ValueError):  # a container's limit
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        limits.append(limit - _number_after("anon", "/sys/fs/cgroup/memory.stat"))
    return min(limits, default=None)


def _number_after(word: str, file: str) -> int:
    words = Path(file).read_text().split()
    return int(words[words.index(word) + 1])


def require(package: str, extra: str) -> None:
    if find_spec(package) is None:
        raise ImportError(f"this needs {package}: in moefuse's folder, run pip install '.[{extra}]'")


def check_writable(path: Path) -> None:
    """Refuse a bad output path before the work, not after it."""
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")
    if _is_stream(path):
        return
    if not (folder := path.resolve().parent).is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(f"cannot write {path}: its folder is missing or read-only")


def write_atomically(path: Path, content: bytes) -> None:
    """A reader finds the old file or the whole new one."""
    if _is_stream(path):
        path.write_bytes(content)
    else:
        replace_file(path.resolve(), content)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill with files, which appears at `path` whole or not at all. It replaces only an empty one."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ValueError(f"cannot write {path}: it exists; expected a new or empty folder")
    target = path.resolve()
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: its parent folder is missing or read-only")
    partial = target.with_name(f".moefuse-{uuid.uuid4().hex}")
    partial.mkdir()
    try:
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
