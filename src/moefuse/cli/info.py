"""`moefuse info` lists devices and backends."""

import platform
from importlib import metadata

import torch
from rich.console import Console
from rich.table import Table

from .. import backends
from ..backends.cpu import extension
from ..settings import BACKENDS
from .common import device_name, devices, memory_bytes


def info() -> None:
    """Show devices and backends, and why any backend is unavailable."""
    console = Console(highlight=False, markup=False)
    console.print(versions(), soft_wrap=True)
    for device in devices():
        console.print(f"\n{device}: {details(device)}", style="bold", soft_wrap=True)
        table = Table("", "", box=None, show_header=False)
        reasons = {name: backends.load(name).unavailable(device) for name in BACKENDS}
        first = next(name for name, reason in reasons.items() if reason is None)
        for name, reason in reasons.items():
            state = f"unavailable: {reason}" if reason else "available, asked first" if name == first else "available"
            if name == "cpu" and not reason:
                state += f"; {_cpu_kernels()}"
            table.add_row(name, state, style="dim" if reason else None)
        console.print(table)
    if not torch.cuda.is_available():
        why = "torch finds none" if torch.version.cuda or torch.version.hip else "this build of torch is for CPUs only"
        console.print(f"\nNo GPU: {why}.")


def versions() -> str:
    packages = (f"{name} {_version(name)}" for name in ("moefuse", "torch", "triton", "transformers"))
    return ", ".join([*packages, f"Python {platform.python_version()}"])


def _cpu_kernels() -> str:
    reason = extension.missing()
    return f"in plain torch, since {reason}" if reason else f"C++ kernels for {extension.instruction_set()}"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def details(device: torch.device) -> str:
    facts = [device_name(device)]
    if device.type == "cuda":
        facts.append("compute capability {}.{}".format(*torch.cuda.get_device_capability(device)))
        facts.append(f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}")
    else:
        facts.append(torch.backends.cpu.get_cpu_capability())
    if memory := memory_bytes(device):
        facts.append(f"{memory / 2**30:.0f} GiB{' free' if device.type == 'cpu' else ''}")
    return ", ".join(facts)
