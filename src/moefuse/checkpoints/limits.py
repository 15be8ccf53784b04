"""State the limits on a checkpoint, and check them before anything is built from it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..checks import MAX_WIDTH
from ..routing import MAX_EXPERTS

MAX_DEPTH = 32
MAX_CONFIG_BYTES = 2**26
MAX_INDEX_BYTES = 2**29

# Transformers builds lists and modules by these keys before it reads a weight. The first pattern that matches counts.
_SIZES = {
    re.compile(r"^(moe_)?(n|num)_(\w+_)?experts?(_group)?$|^(n|topk)_group$"): MAX_EXPERTS,
    re.compile(r"^(n|num)_(\w+_)?(layers?|blocks|modules)$|^depth$|^first_k_dense_replace$"): 2**12,
    re.compile(r"^(n|num)_(\w+_)?heads$"): 2**16,
    re.compile(r"^vocab_size$"): 2**24,
    re.compile(r"(hidden|intermediate|latent)_size|_(dim|rank)$|^d_(hidden|expert|model)$"): MAX_WIDTH,
}


def check_limits(value: Any, path: str = "", depth: int = 0) -> None:
    """Raise for a config that is nested too deeply, or has a size that no model has."""
    if isinstance(value, Mapping | list | tuple):
        if depth >= MAX_DEPTH:
            raise ValueError(f"the config's {path} is nested too deeply; expected at most {MAX_DEPTH} levels")
        if isinstance(value, Mapping):
            for key, item in value.items():
                check_limits(item, f"{path}.{key}" if path else str(key), depth + 1)
        else:
            for item in value:
                check_limits(item, path, depth + 1)
        return
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    if isinstance(value, int | float):
        key = path.rpartition(".")[2]
        limit = next((limit for pattern, limit in _SIZES.items() if pattern.search(key)), None)
        if limit is not None and value > limit:
            raise ValueError(f"the config's {path} is {value}; expected at most {limit}, which is moefuse's limit")
