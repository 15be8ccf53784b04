"""Turns a record into an operator's arguments, and back.

An operator takes at most 64 arguments, all tensors and scalars. So a record crosses it as three lists and a layout:
JSON in which a record is an object of its fields, and each number stands for the next entry of one of the lists.
Exported programs store layouts, so their names must stay.
"""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..activations import Activation
from ..backends.stages import Down, Plan, Up
from ..formats.activation import Rows
from ..formats.base import parts_of
from ..formats.weight import QuantizedWeight
from ..problem import GroupedLinear, LoRA, Problem, Routed, RouterProblem, Saved
from ..routing import Routing
from ..settings import Options

SCHEMA = "Tensor[] tensors, int[] ints, float[] floats, str layout"
Encoded = tuple[list[Tensor], list[int], list[float], str]

_TYPES = (
    Problem,
    RouterProblem,
    GroupedLinear,
    Routed,
    Saved,
    Up,
    Down,
    Plan,
    Rows,
    QuantizedWeight,
    LoRA,
    Activation,
    Routing,
    Options,
)
_BY_NAME = {record.__name__: record for record in _TYPES}
_TENSOR, _INT, _FLOAT = range(3)
_parsed = lru_cache(maxsize=1024)(json.loads)


def encode(record: Any) -> Encoded:
    lists: tuple[list[Any], ...] = ([], [], [])
    layout = _encode(record, lists)
    return lists[_TENSOR], lists[_INT], lists[_FLOAT], layout


def decode(tensors: Sequence[Tensor | None], ints: Sequence[int], floats: Sequence[float], layout: str) -> Any:
    return _decode(_parsed(layout), (iter(tensors), iter(ints), iter(floats)))


@lru_cache(maxsize=1024)
def tensor_paths(layout: str) -> tuple[str, ...]:
    """Return each tensor's path within its record, such as `down.scale`."""

    def paths(node: Any, path: str) -> Iterator[str]:
        if isinstance(node, dict | list):
            for name, child in node.items() if isinstance(node, dict) else enumerate(node):
                yield from paths(child, f"{path}.{name}")
        elif node is not False and node == _TENSOR:
            yield path[1:]

    return tuple(paths(_parsed(layout), ""))


def _encode(value: Any, lists: tuple[list[Any], ...]) -> str:
    """Write the JSON by hand, since `torch.compile` must trace this. Every string is a checked name."""
    if value is None or isinstance(value, bool):
        return "null" if value is None else "true" if value else "false"
    if isinstance(value, str):
        return f'"{value}"'
    if isinstance(value, (Tensor, int, torch.SymInt, float)):
        kind = _TENSOR if isinstance(value, Tensor) else _FLOAT if isinstance(value, float) else _INT
        lists[kind].append(value)
        return str(kind)
    for record in _TYPES:
        if isinstance(value, record):
            members = [f'"{name}":{_encode(field, lists)}' for name, field in _fields(value).items()]
            return f'{{"type":"{record.__name__}",{",".join(members)}}}'
    return f"[{','.join([_encode(item, lists) for item in value])}]"


def _fields(record: Any) -> dict[str, Any]:
    if isinstance(record, QuantizedWeight):
        return {"format": record.format, "group_size": record.group_size, **parts_of(record)}
    kind: Any = type(record)
    names = kind._fields if isinstance(record, tuple) else kind.__dataclass_fields__
    return {name: getattr(record, name) for name in names}


def _decode(node: Any, lists: tuple[Iterator[Any], ...]) -> Any:
    if isinstance(node, dict):
        return _BY_NAME[node["type"]](**{name: _decode(field, lists) for name, field in node.items() if name != "type"})
    if isinstance(node, list):
        return tuple(_decode(item, lists) for item in node)
    return next(lists[node]) if type(node) is int else node
