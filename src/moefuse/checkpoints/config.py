"""Read typed values from a config, under whichever name and in whichever spelling it gives them."""

import json
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from .limits import check_limits

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_MEANING_OF_NULL = {"n_shared_experts": 0, "n_group": 1, "topk_group": 1, "norm_topk_prob": False}


def text_config(config: Any) -> dict[str, Any]:
    """Return the language model's keys from a dict or a Transformers config, multimodal or not."""
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise TypeError(f"config is a {type(config).__name__}; expected a dict, as in config.json")
    check_limits(config)
    if config.get("text_config") is None:
        return dict(config)
    if not isinstance(config["text_config"], Mapping) and not hasattr(config["text_config"], "to_dict"):
        raise ValueError(f"the config's text_config is {config['text_config']!r}; expected a JSON object")
    inherited = {
        key: config[key] for key in ("model_type", "quantization_config", "compression_config") if config.get(key)
    }
    inner = text_config(config["text_config"])
    return inner | {key: value for key, value in inherited.items() if not inner.get(key)}


class Config:
    """Each getter takes the usual name of a key, and gives None or its default where the config leaves it out."""

    def __init__(self, values: Mapping[str, Any], own_names: Mapping[str, str]) -> None:
        self._values, self._own_names = values, own_names

    def name(self, key: str) -> str:
        return self._own_names.get(key, key)

    def is_set(self, key: str) -> bool:
        """Tell whether the key, or any entry of its list, holds something other than null, false or zero."""
        value = self._values.get(self.name(key))
        return any(map(_plain, value if isinstance(value, list) else [value]))

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> Any:
        def fits(value: Any) -> bool:
            return _is_number(value) and value == int(value) and value >= least

        value = self._get(key, default, fits, f"a whole number of at least {least}")
        return None if value is None else int(value)

    def number(self, key: str, default: float) -> float:
        return float(self._get(key, default, _is_number, "a finite number"))

    def by_layer(self, key: str) -> tuple[float, ...]:
        """Return a list that has a number for each layer, where null is 0."""
        values = self._values.get(self.name(key)) or []
        numbers: list[Any] = [_plain(value) or 0 for value in values] if isinstance(values, list) else [None]
        if not all(_is_number(number) and number >= 0 for number in numbers):
            raise ValueError(f"the config's {self.name(key)} is {values!r}; expected a number from 0 up for each layer")
        return tuple(map(float, numbers))

    def flag(self, key: str, default: bool | None) -> Any:
        value = self._get(key, default, lambda value: value in (False, True), "true or false")
        return None if value is None else bool(value)

    def choice(self, key: str, default: str, allowed: Collection[str]) -> str:
        """Return the allowed name, ignoring case and underscores: `sqrtsoftplus` is `sqrt_softplus`."""
        known = {_folded(name): name for name in allowed}
        return known[_folded(self._get(key, default, lambda value: _folded(value) in known, " or ".join(allowed)))]

    def _get(self, key: str, default: Any, fits: Callable[[Any], bool], expected: str) -> Any:
        stated = {}
        for name in self._names(key):
            if name in self._values:
                value = _plain(self._values[name])
                value = _MEANING_OF_NULL.get(key) if value is None else value
                if value is None:
                    continue
                if not fits(value):
                    raise ValueError(f"the config's {name} is {self._values[name]!r}; expected {expected}")
                stated[name] = value
        if len(set(stated.values())) > 1:
            both = " and ".join(f"{name} is {value!r}" for name, value in stated.items())
            raise ValueError(f"the config's {both}; expected them to agree")
        return next(iter(stated.values()), default)

    def _names(self, key: str) -> tuple[str, ...]:
        if key == "num_experts":
            return _EXPERT_COUNTS
        # Transformers takes either name for the top-k. Elsewhere the usual name may mean something else.
        return (self.name(key), key) if key == "num_experts_per_tok" else (self.name(key),)


def _plain(value: Any) -> Any:
    """Parse a quoted number or flag, and collapse a per-layer list whose entries all agree."""
    if isinstance(value, list) and value and all(item == value[0] for item in value):
        return _plain(value[0])
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value.lower())
    return value


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max


def _folded(name: Any) -> str:
    return str(name).strip().lower().replace("_", "")
