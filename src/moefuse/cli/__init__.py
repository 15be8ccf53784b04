"""The `moefuse` command."""

import os
import sys
from collections.abc import Sequence

import torch
import typer

from .bench.command import bench
from .generate import generate
from .info import info
from .quantize import quantize
from .tune import tune

_INTERRUPTED = 130  # Typer's exit code for Ctrl-C

app = typer.Typer(help="The Mixture-of-Experts layer, fused.", add_completion=False, pretty_exceptions_enable=False)
for command in (bench, generate, info, quantize, tune):
    app.command()(command)


def main(arguments: Sequence[str] | None = None) -> int:
    """Gives the exit code. What the user can put right takes one line; `MOEFUSE_TRACEBACK=1` shows where it arose."""
    try:
        words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
        code = app(words, "moefuse", standalone_mode=False) or 0
    except Exception as error:
        # Typer has moved its usage errors between packages, so they are known by what they offer.
        usage = getattr(error, "format_message", None)
        expected = usage or isinstance(error, ValueError | OSError | ImportError | torch.OutOfMemoryError)
        if not expected or os.environ.get("MOEFUSE_TRACEBACK") == "1":
            raise
        print("moefuse:", *(usage() if usage else str(error)).split(), file=sys.stderr)
        return 2 if usage else 1
    if code == _INTERRUPTED:
        print("moefuse: interrupted", file=sys.stderr)
    return code
