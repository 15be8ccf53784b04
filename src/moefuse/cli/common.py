"""The commands share these options, and these queries of the machine's devices and packages."""

import os
from contextlib import suppress
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import torch
import typer

from ..autotuning.keys import device_name as device_name
from ..formats.base import FORMATS
from ..settings import BACKENDS, PRECISIONS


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
PrecisionOption = Annotated[
    str, typer.Option(help=f"What the experts' activations are held in: {', '.join(PRECISIONS)}.")
]


def devices() -> list[torch.device]:
    """List this machine's devices, GPUs first."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [*(torch.device("cuda", index) for index in range(gpus)), torch.device("cpu")]


def use_device(name: str) -> torch.device:
    """Make the named device current, and return it."""
    present = {str(device): device for device in devices()}
    device = devices()[0] if name == "auto" else present.get("cuda:0" if name == "cuda" else name)
    if device is None:
        raise ValueError(f"--device is {name!r}; expected auto or one of this machine's: {', '.join(present)}")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def memory_bytes(device: torch.device) -> int | None:
    """Return a GPU's memory, or what is left of the host's if known. Running out of the latter kills processes."""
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


def free_bytes(device: torch.device) -> int | None:
    """Return what torch can still allocate on a GPU, or None for the CPU."""
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def _number_after(word: str, file: str) -> int:
    words = Path(file).read_text().split()
    return int(words[words.index(word) + 1])


def require(package: str, extra: str) -> None:
    if find_spec(package) is None:
        raise ImportError(f"this needs {package}: in moefuse's folder, run pip install '.[{extra}]'")


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    return f"{seconds * 1e3:.2f} ms" if seconds < 1 else f"{seconds:.2f} s"
