"""Turn errors and signals into one line and an exit code, after the command has cleaned up."""

import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from ..text import printable, printable_errors

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_CLEANUP_SECONDS = 2  # in which a repeated signal does not cut the cleaning up short
_USER_ERRORS = (ValueError, OSError, ImportError, torch.OutOfMemoryError)


def exit_code_of(command: Callable[[], int | None]) -> int:
    """Run a command, and return its exit code. `MOEFUSE_TRACEBACK=1` lets its errors through."""
    received: list[int] = []
    try:
        with printable_errors(), _raising_on_signals(received), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print_error(f"warning: {message}")
            code = command() or 0
            print(end="", flush=True)  # or a failure to write would come at exit, with a traceback
        if code != 128 + signal.SIGINT:  # as Typer reports a KeyboardInterrupt
            return code
    except BaseException as error:
        # A library may turn an interruption into an error of its own.
        if not received and not isinstance(error, KeyboardInterrupt):
            return _failed(error)
    print_error("interrupted")
    return 128 + (received[0] if received else signal.SIGINT)


def print_error(text: str) -> None:
    """Print one line on standard error, after whatever standard output still holds."""
    for stream, line in ((sys.stdout, ""), (sys.stderr, f"moefuse: {printable(' '.join(text.split()))}\n")):
        try:
            print(line, end="", file=stream, flush=True)
        except OSError:  # Python would try again at exit
            with suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())


def _failed(error: BaseException) -> int:
    if os.environ.get("MOEFUSE_TRACEBACK") == "1":
        raise error
    # Typer and Rich answer a broken pipe with SystemExit.
    if isinstance(error.__context__ if isinstance(error, SystemExit) else error, BrokenPipeError):
        print_error("the output's pipe was closed")
    elif isinstance(error, SystemExit):
        raise error
    # Typer has moved its usage errors between packages, so they are known by what they offer.
    elif usage := getattr(error, "format_message", None):
        print_error(usage())
        return 2
    elif isinstance(error, _USER_ERRORS):
        print_error(str(error))
    else:
        print_error(f"{type(error).__name__}: {error} (MOEFUSE_TRACEBACK=1 shows where)")
    return 1


@contextmanager
def _raising_on_signals(received: list[int]) -> Iterator[None]:
    """Make each stop signal raise KeyboardInterrupt, unless it is ignored, as under nohup."""
    first = 0.0

    def stop(number: int, frame: Any) -> None:
        nonlocal first
        if not received:
            first = time.monotonic()
        elif time.monotonic() - first < _CLEANUP_SECONDS:
            return
        received.append(number)
        raise KeyboardInterrupt

    numbers = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    heeded = [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    before = {number: signal.signal(number, stop) for number in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
