"""Holds the plug-in's one setting, and its log."""

import logging
import os
from functools import cache

MODES = ("auto", "experts", "always")
_logger = logging.getLogger("vllm.moefuse")  # It is under vLLM's, whose handler and level then apply.


def mode() -> str:
    """Return `MOEFUSE_VLLM`: "auto" takes what is known to be faster, "experts" no router, "always" all that runs."""
    if (value := os.environ.get("MOEFUSE_VLLM") or "auto") not in MODES:
        raise ValueError(f"MOEFUSE_VLLM is {value!r}; expected one of {', '.join(MODES)}")
    return value


@cache
def log_once(level: int, message: str) -> None:
    """Log a message once, since every layer of a model gives the same."""
    _logger.log(level, message)
