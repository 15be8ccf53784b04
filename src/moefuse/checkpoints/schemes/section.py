"""Read and validate the keys of a quantization config."""

from collections.abc import Collection, Iterator, Mapping
from enum import Enum
from typing import Any


class Section:
    """This is one JSON object of a quantization config. Its errors give a key's whole path.

    A null counts as left out, and a key without a default is required.
    """

    def __init__(self, path: str, values: Any) -> None:
        values = values.to_dict() if hasattr(values, "to_dict") else values
        if not isinstance(values, Mapping):
            raise ValueError(f"{path} is {values!r}; expected a JSON object")
        self.path, self.values = path, values

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self.values)

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values[key] if key in self else default
        return value.value if isinstance(value, Enum) else value

    def wrong(self, key: str, expected: str) -> ValueError:
        return ValueError(
            f"{self.path}.{key} is {repr(self.get(key)) if key in self else 'missing'}; expected {expected}"
        )

    def section(self, key: str, *, required: bool = False) -> "Section":
        if required and key not in self:
            raise self.wrong(key, "a JSON object")
        return Section(f"{self.path}.{key}", self.get(key, {}))

    def choice(self, key: str, allowed: Collection[Any], default: Any = None) -> Any:
        """Return the allowed value that the key holds, ignoring case and quotation marks."""
        known, given = {str(value).lower(): value for value in allowed}, str(self.get(key, default)).lower()
        if given not in known:
            raise self.wrong(key, " or ".join(map(str, allowed)))
        return known[given]

    def flag(self, key: str, default: bool) -> bool:
        return self.choice(key, (False, True), default)

    def group_size(self, columns: int) -> int:
        size = self.get("group_size")
        if type(size) is not int or (size < 1 and size != -1):
            raise self.wrong("group_size", "a positive whole number, or -1 for whole rows")
        return columns if size == -1 else min(size, columns)

    def block(self, key: str, default: tuple[int, int] | None = None) -> tuple[int, int]:
        sizes = self.get(key, default)
        if not isinstance(sizes, list | tuple) or len(sizes) != 2 or any(type(n) is not int or n < 1 for n in sizes):
            raise self.wrong(key, "a block's rows and columns, such as [128, 128]")
        return sizes[0], sizes[1]

    def names(self, key: str) -> list[str]:
        names = self.get(key, [])
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise self.wrong(key, "a list of names")
        return list(names)

    def overridden(self, own: "Section") -> "Section":
        """Return this section with another's keys in the place of its own."""
        return Section(own.path, {**self.values, **own.values})
