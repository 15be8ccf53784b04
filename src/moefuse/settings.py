"""Keeps the options: the process's defaults, overridden for a thread or task."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple

import torch

from .torch_compat import checkpoints_in_progress, uncompiled

BACKENDS = ("hopper", "mma", "cpu", "triton", "reference")  # in the order that "auto" asks them
PRECISIONS = ("auto", "a16", "a8", "a4")


class Options(NamedTuple):
    backend: str = "auto"
    precision: str = "auto"
    batch_invariant: bool = False
    partitions: int = 1
    max_sms: int | None = None


class _Block(NamedTuple):
    """Describes an open `options` block."""

    overrides: dict[str, Any]  # those of the blocks around it too
    recomputing: Any  # the checkpoint in whose recomputation it was opened, if any


_defaults = Options()
_ever_changed = False
_block: ContextVar[_Block] = ContextVar("moefuse_options", default=_Block({}, None))  # noqa: B039 (never mutated)
_traced_blocks: list[dict[str, Any]] = []  # opened inside the function that `torch.compile` is tracing


def set_options(**changes: Any) -> None:
    """Set the process's defaults. Takes what `options` takes."""
    global _defaults, _ever_changed
    _defaults, _ever_changed = _defaults._replace(**_checked(changes)), True


@contextmanager
def options(**changes: Any) -> Iterator[None]:
    """Change the named options for this thread or task.

    backend: "auto", or the name of the backend that must run.
    precision: what the GEMMs' activations are held in: "auto", "a16", "a8" or "a4".
    batch_invariant: whether a token's result is bitwise independent of the rest of its batch.
    partitions: how many column slices a layer runs as, each on its own stream.
    max_sms: the most SMs that a GPU's expert GEMMs occupy, or None for all.
    """
    if torch.compiler.is_dynamo_compiling():
        _traced_blocks.append(_checked(changes))
        try:
            yield
        finally:
            _traced_blocks.pop()
        return
    global _ever_changed
    (overrides, recomputing), _ever_changed = _live.block, True
    token = _block.set(_Block({**overrides, **_checked(changes)}, recomputing))
    try:
        yield
    finally:
        _block.reset(token)


def current_options() -> Options:
    current = _live.options
    if torch.compiler.is_dynamo_compiling():
        for changes in _traced_blocks:
            current = Options(**{**current._asdict(), **changes})
    return current


class _Live(ModuleType):
    """Shows the current options to `torch.compile`, which cannot trace a ContextVar.

    It reads a module's attribute without tracing it, and reads it again before every call as a guard.
    """

    @property
    @uncompiled
    def block(self) -> _Block:
        block, (running, recomputing, in_torch) = _block.get(), checkpoints_in_progress()
        if hasattr(recomputing, "moefuse_options"):
            if block.recomputing is not recomputing:
                block = _Block(recomputing.moefuse_options._asdict(), recomputing)
        elif in_torch and _ever_changed:
            raise RuntimeError(
                f"moefuse cannot find the options of the forward pass that torch {torch.__version__} is recomputing; "
                "update moefuse, or pass use_reentrant=True to torch.utils.checkpoint"
            )
        for checkpoint in running:  # This first look comes before any block that the checkpoint itself opens.
            vars(checkpoint).setdefault("moefuse_options", _defaults._replace(**block.overrides))
        return block

    @property
    @uncompiled
    def options(self) -> Options:
        overrides = self.block.overrides
        return _defaults._replace(**overrides) if overrides else _defaults


_live = _Live(f"{__name__}.live")


def _checked(changes: dict[str, Any]) -> dict[str, Any]:
    choices = {"backend": ("auto", *BACKENDS), "precision": PRECISIONS, "batch_invariant": (False, True)}
    for name, value in changes.items():
        if name not in Options._fields:
            raise TypeError(f"there is no option {name!r}; expected one of {', '.join(Options._fields)}")
        if name in choices and value not in choices[name]:
            raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(str, choices[name]))}")
        if name == "partitions" and (type(value) is not int or value < 1):
            raise ValueError(f"partitions is {value!r}; expected a positive int")
        if name == "max_sms" and value is not None and (type(value) is not int or value < 1):
            raise ValueError(f"max_sms is {value!r}; expected a positive int or None")
    return changes
