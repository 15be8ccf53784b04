"""Holds the plug-in's settings, and its log."""

import logging
import os
from functools import cache

MODES = ("auto", "experts", "always")
PRECISIONS = ("auto", "a8")
_logger = logging.getLogger("vllm.moefuse")  # It is under vLLM's, whose handler and level then apply.


def mode() -> str:
    """Return `MOEFUSE_VLLM`: "auto" takes what is known to be faster, "experts" no router, "always" all that runs."""
    return _setting("MOEFUSE_VLLM", MODES)


def precision() -> str:
    """Return `MOEFUSE_VLLM_PRECISION`: with "a8", 4-bit experts take FP8 activations where that is faster."""
    return _setting("MOEFUSE_VLLM_PRECISION", PRECISIONS)


def _setting(variable: str, choices: tuple[str, ...]) -> str:
    if (value := os.environ.get(variable) or "auto") not in choices:
        raise ValueError(f"{variable} is {value!r}; expected one of {', '.join(choices)}")
    return value


@cache
def log_once(level: int, message: str) -> None:
    """Log a message once, since every layer of a model gives the same."""
    _logger.log(level, message)
