"""Load the C++ extension, if it was built, and choose its instruction set."""

import os
from functools import cache
from importlib import import_module
from typing import Any

import torch  # noqa: F401 (loaded first, its OpenMP runtime and threads are the extension's too)

INSTRUCTION_SETS = ("vnni", "avx512", "avx2", "dotprod", "baseline")  # The best comes first.
VARIABLE = "MOEFUSE_CPU_KERNELS"


@cache
def module() -> Any:
    """Return the extension, or a string that says why there is none."""
    try:
        return import_module("._kernels", __package__)
    except ModuleNotFoundError:
        return "the C++ extension is not built"
    except ImportError as error:
        return f"the C++ extension does not load: {error}"


def missing() -> str | None:
    """Say why the kernels cannot run, or return None."""
    if os.environ.get(VARIABLE) == "torch":
        return f"{VARIABLE} is 'torch'"
    return module() if isinstance(module(), str) else None


def instruction_sets() -> list[str]:
    """List the instruction sets that are built and that this CPU runs, best first."""
    present = () if isinstance(module(), str) else _tables()
    return [name for name in INSTRUCTION_SETS if name in present]


def instruction_set() -> str:
    present = instruction_sets()
    name = os.environ.get(VARIABLE) or present[0]
    if name not in present:
        raise ValueError(f"{VARIABLE} is {name!r}; expected torch or one of this CPU's: {', '.join(present)}")
    return name


def kernels() -> Any:
    """Return the chosen instruction set's kernels, which every call of the extension takes."""
    return _tables()[instruction_set()]


@cache
def _tables() -> dict[str, Any]:
    return module().instruction_sets()
