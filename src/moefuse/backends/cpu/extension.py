"""The C++ extension, if it was built, and the instruction set that it runs in."""

import os
from functools import cache
from importlib import import_module
from typing import Any

import torch  # noqa: F401 (loaded first, its OpenMP runtime and threads are the extension's too)

INSTRUCTION_SETS = ("avx512", "avx2", "baseline")  # best first
VARIABLE = "MOEFUSE_CPU_KERNELS"


@cache
def _imported() -> Any:
    """The module, or why there is none."""
    try:
        return import_module("._kernels", __package__)
    except ModuleNotFoundError:
        return "the C++ extension is not built"
    except ImportError as error:
        return f"the C++ extension does not load: {error}"


def module() -> Any:
    """Only for when `missing()` is None."""
    return _imported()


def missing() -> str | None:
    """Why the kernels cannot run, or None."""
    if os.environ.get(VARIABLE) == "torch":
        return f"{VARIABLE} is 'torch'"
    return _imported() if isinstance(_imported(), str) else None


def instruction_sets() -> list[str]:
    """Those that are built and that this CPU runs, best first."""
    present = () if isinstance(_imported(), str) else module().instruction_sets()
    return [name for name in INSTRUCTION_SETS if name in present]


def instruction_set() -> str:
    present = instruction_sets()
    name = os.environ.get(VARIABLE) or present[0]
    if name not in present:
        raise ValueError(f"{VARIABLE} is {name!r}; expected torch or one of this CPU's: {', '.join(present)}")
    return name
