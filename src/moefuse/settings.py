"""Options: the process's defaults, overridden for a thread or task."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch._C._dynamo import eval_frame

from .recomputation import checkpoints_in_progress

BACKENDS = ("hopper", "cpu", "triton", "reference")  # in the order that "auto" asks them
PRECISIONS = ("auto", "a16", "a8", "a4")


class Options(NamedTuple):
    backend: str = "auto"
    precision: str = "auto"
    batch_invariant: bool = False
    partitions: int = 1
    max_sms: int | None = None


class _Block(NamedTuple):
    """An open `options` block."""

    overrides: dict[str, Any]  # those of the blocks around it too
    recomputing: Any  # the checkpoint in whose recomputation it was opened, if any


_defaults = Options()
_block: ContextVar[_Block] = ContextVar("moefuse_options", default=_Block({}, None))  # noqa: B039 (never mutated)
_traced_blocks: list[dict[str, Any]] = []  # opened inside the function that `torch.compile` is tracing


def set_options(**changes: Any) -> None:
    """Set the process's defaults. Takes what `options` takes."""
    global _defaults
    _defaults = _defaults._replace(**_checked(changes))


@contextmanager
def options(**changes: Any) -> Iterator[None]:
    """Change the named options for this thread or task.

    backend: "auto", or the name of the backend that must run.
    precision: what the GEMMs' activations are held in: "auto", "a16", "a8" or "a4".
    batch_invariant: a token's bits do not depend on the rest of its batch.
    partitions: how many column shares a layer runs as.
    max_sms: the most SMs that a GPU's expert GEMMs occupy, or None for all.
    """
    if torch.compiler.is_dynamo_compiling():
        _traced_blocks.append(_checked(changes))
        try:
            yield
        finally:
            _traced_blocks.pop()
        return
    overrides, recomputing = _live.block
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


def _uncompiled_property(getter: Callable[[Any], Any]) -> Any:
    """Plain Python even after a graph break. `torch.compiler.disable` would take seconds to import the compiler."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(getter.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return property(getter)


class _Live(ModuleType):
    """`torch.compile` cannot trace a ContextVar. But it reads a module's attribute without tracing it, and reads it
    again before every call, to check that the compiled code still applies."""

    @_uncompiled_property
    def block(self) -> _Block:
        block, (running, recomputing) = _block.get(), checkpoints_in_progress()
        if block.recomputing is not recomputing and hasattr(recomputing, "moefuse_options"):
            block = _Block(recomputing.moefuse_options._asdict(), recomputing)
        for checkpoint in running:  # this first look comes before any block that the checkpoint itself opens
            vars(checkpoint).setdefault("moefuse_options", _defaults._replace(**block.overrides))
        return block

    @_uncompiled_property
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
