"""Checks each kernel variant against the reference at its first use, on a kind of GPU that moefuse has not run on."""

import hashlib
import logging
import os
from collections.abc import Hashable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from .. import backends
from ..autotuning import Layer
from ..autotuning.accuracy import checker
from ..autotuning.keys import device_name
from ..autotuning.trials import described
from ..backends.streams import backend_context
from ..cache import cache_folder, read_cached, write_cached
from ..problem import Problem, Routed, Saved
from .signature import signature_of

VARIABLE = "MOEFUSE_FIRST_USE_CHECK"
TRIED_CAPABILITIES = ((9, 0),)  # The whole test suite has run on these NVIDIA GPUs.
_MOST_TOKENS = 512  # So many fill a layer's wide tiles.

_verdicts: dict[Hashable, str] = {}
_log = logging.getLogger(__name__)


def applies(backend: str, device: torch.device) -> bool:
    """Return whether the backend's kernels are checked at their first use on this device."""
    if (setting := os.environ.get(VARIABLE) or "auto") not in ("auto", "0", "1"):
        raise ValueError(f"{VARIABLE} is {setting!r}; expected auto, 0 or 1")
    return backend != "reference" and (is_untried(device) if setting == "auto" else setting == "1")


@cache
def is_untried(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    return torch.version.hip is not None or torch.cuda.get_device_capability(device) not in TRIED_CAPABILITIES


def fault_of(name: str, problem: Problem, schedule: Any, saving: bool) -> str | None:
    """Return what is wrong with the kernels for this call, "" if nothing is, or None if a capture puts the check off.

    The problem's device must be current.
    """
    backend = backends.load(name)
    schedule, saving = schedule or backend.schedules(problem)[0], saving and backend.saves(problem)
    variant = name, schedule, saving, signature_of(problem.for_tokens(slice(1)))
    if variant not in _verdicts:
        if _is_capturing(problem.x.device):
            return None
        with backend_context(problem.x.device):
            _verdicts[variant] = _verdict(Layer(name, problem), schedule, saving, _file_for(variant, name, problem))
    return _verdicts[variant]


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _verdict(call: Layer, schedule: Any, saving: bool, file: str) -> str:
    """Only a comparison's outcome is kept on disk, since an error may be the machine's and pass."""
    if (stored := read_cached(file)) is not None:
        return stored.decode()
    try:
        small = _small_call(call)
        check = checker(small)
    except (ValueError, torch.OutOfMemoryError) as error:
        _log.warning("moefuse could not check %r on this device. %s", call.backend, described(error))
        return ""
    p, fault = small.problem, ""
    try:
        kept = [Routed.empty(p) if p.routing else None, *([Saved.empty(p, len(p.x))] if saving else [])]
        backends.load(call.backend).prepare(p, schedule)(p, small.result(), *kept)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"its kernels failed at their first use. {described(error)}"
    try:
        check(small.result())
    except ValueError as error:
        fault = (
            f"its kernels gave wrong results at their first use: {error}. "
            f"Please report what `moefuse check` prints. Deleting {cache_folder() / file} has them checked again"
        )
    write_cached(file, fault.encode())
    return fault


def _small_call(call: Layer) -> Layer:
    """Keep ids that are given, since an offloaded layer's other slots may hold anything."""
    own = call.with_own_inputs(min(call.tokens, _MOST_TOKENS)).problem
    given = call.problem.for_tokens(slice(len(own.x)))
    return Layer(call.backend, own.replace(ids=given.ids, expert_map=given.expert_map)).with_new_outputs()


def _file_for(variant: Hashable, name: str, problem: Problem) -> str:
    device = problem.x.device
    identity = variant, device_name(device), backends.load(name).compiler(device), torch.__version__, _source_digest()
    return f"checked/{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}"


@cache
def _source_digest() -> str:
    paths = sorted(path for path in Path(backends.__file__).parent.rglob("*") if path.suffix in (".py", ".cu", ".cuh"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
