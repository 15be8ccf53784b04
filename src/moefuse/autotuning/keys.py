"""What a choice of schedule holds for."""

import hashlib
import platform
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from ..formats.weight import QuantizedWeight, Weight, rows_per_scale
from ..settings import Options
from .operation import Operation

_KERNELS = "; kernels "  # starts a key's last field
_CODE = (".py", ".cu", ".cuh", ".so", ".pyd")


def buckets(device: torch.device) -> list[int]:
    """Each bucket's upper edge, in tokens. The last also takes all longer batches."""
    return [2**power for power in range(12 if device.type == "cpu" else 14)]


def bucket_of(operation: Operation) -> int:
    return min(1 << (operation.tokens - 1).bit_length(), buckets(operation.device)[-1])


def key_of(operation: Operation) -> str:
    """For storing and for look-up. It sees no output, and of T only the bucket."""
    options = zip(Options._fields, operation.options, Options(), strict=True)
    fields = [
        device_name(operation.device),
        operation.backend,
        *operation.key_fields(),
        _name(operation.dtype),
        *(f"{name} {_matrix(matrix)}" for name, matrix in operation.matrices.items()),
        *(f"{name} {value}" for name, value, default in options if value != default and name != "backend"),
        f"tokens {bucket_of(operation)}",
    ]
    return "; ".join(fields) + _KERNELS + kernel_version(operation.backend)


def without_version(key: str) -> str:
    return key.partition(_KERNELS)[0]


@cache
def kernel_version(backend: str) -> str:
    """Changes with torch's version, and with the code of the backend or of its schedules."""
    package, digest = Path(__file__).parents[1], hashlib.sha256(torch.__version__.encode())
    for path in sorted([*package.glob(f"*/{backend}.py"), *package.glob(f"backends/{backend}/**/*")]):
        if path.suffix in _CODE:
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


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


def _matrix(weight: Weight) -> str:
    if isinstance(weight, QuantizedWeight):
        zeros = "" if weight.zero is None else " with zeros"
        stored, kind = weight.data, f"{weight.format} by {rows_per_scale(weight)}x{weight.group_size}{zeros}"
    else:
        stored, kind = weight, _name(weight.dtype)
    return f"{'x'.join(map(str, weight.shape))} {kind}{'' if stored.stride(-1) == 1 else ' transposed'}"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
