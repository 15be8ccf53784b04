"""Define the `moefuse` command."""

import sys
from collections.abc import Sequence

import typer

from .bench.command import bench
from .check import check
from .errors import exit_code_of
from .generate import generate
from .info import info
from .quantize import quantize
from .serve import chat, serve
from .tune import tune

app = typer.Typer(help="The Mixture-of-Experts layer, fused.", add_completion=False, pretty_exceptions_enable=False)
for command in (bench, chat, check, generate, info, quantize, serve, tune):
    app.command()(command)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit code."""
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    return exit_code_of(lambda: app(words, "moefuse", standalone_mode=False))
