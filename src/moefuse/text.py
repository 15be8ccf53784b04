"""Keeps text from a checkpoint or a model from acting on a terminal."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

# These are the C0 and C1 controls, less tabs and line ends, and the surrogates that no stream can encode.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]|\r(?!\n)")


def printable(text: str) -> str:
    """Return the text with its control characters written as Python's escapes."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


@contextmanager
def printable_errors() -> Iterator[None]:
    """Escape the control characters in an error's message, and in those of the errors that caused it."""
    try:
        yield
    except Exception as error:
        link: BaseException | None = error
        while link is not None:
            link.args = tuple(printable(part) if isinstance(part, str) else part for part in link.args)
            link = link.__cause__ or link.__context__
        raise
