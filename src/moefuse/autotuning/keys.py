"""Builds the key under which a choice of schedule is cached."""

import platform
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from ..formats import QuantizedWeight, Weight
from ..formats.base import FORMATS
from ..settings import Options
from .operations import Operation


def buckets(device: torch.device) -> list[int]:
    """Return each bucket's upper edge, in tokens. The last also takes all longer batches."""
    return [2**power for power in range(12 if device.type == "cpu" else 14)]


def bucket_of(operation: Operation) -> int:
    return min(1 << (operation.tokens - 1).bit_length(), buckets(operation.device)[-1])


def key_of(operation: Operation) -> str:
    """Return the key for storing and for look-up. It sees no output, and of T only the bucket."""
    options = zip(Options._fields, operation.options, Options(), strict=True)
    fields = [
        device_name(operation.device),
        operation.backend,
        *operation.key_fields(),
        _name(operation.dtype),
        *(_matrix(name, matrix) for name, matrix in operation.matrices.items()),
        *(f"{name} {value}" for name, value, default in options if value != default and name != "backend"),
        f"tokens {bucket_of(operation)}",
    ]
    return "; ".join(fields)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"{_cpu_model()}, {threads} thread{'s' * (threads > 1)}" if device.type == "cpu" else device.type


@cache
def _cpu_model() -> str:
    with suppress(OSError):
        if model := re.search(r"model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text()):
            return model[1].strip()
    return platform.processor() or platform.machine()


def _matrix(name: str, weight: Weight) -> str:
    """Describe a matrix. The shared expert's first has no shape: it follows from its second, and may be in halves."""
    if isinstance(weight, QuantizedWeight):
        stored, kind = weight.data, f"{weight.format} by {FORMATS[weight.format].grouping(weight)}"
    else:
        stored, kind = weight, _name(weight.dtype)
    shape = "" if name == "shared_gate_up" else f" {'x'.join(map(str, weight.shape))}"
    return f"{name}{shape} {kind}{'' if stored.stride(-1) == 1 else ' transposed'}"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
