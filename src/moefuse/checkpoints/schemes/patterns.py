"""Match modules' names against a config's lists, in a time that does not grow with a list of names."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase


class Wildcards:
    """An entry is a run of whole parts of a name, with wildcards: `gate` does not cover `gate_proj`."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._by_start: dict[str, list[str]] = {}  # The key is all that precedes an entry's first wildcard.
        for entry in entries:
            self._by_start.setdefault(re.split(r"[*?\[]", f"{entry.strip('.')}.")[0], []).append(entry)
        self._lengths = sorted({len(start) for start in self._by_start})

    def find(self, module: str) -> str | None:
        """Return an entry that covers the module."""
        rest = f"{module}."
        while rest:
            for length in self._lengths:
                for entry in self._by_start.get(rest[:length], ()):
                    if fnmatchcase(rest, f"{entry.strip('.')}.*"):
                        return entry
            rest = rest.partition(".")[2]
        return None


class Expressions:
    """An entry is a module's whole name, or a regular expression for its start. Names win, and then the first."""

    def __init__(self, path: str, names: Iterable[str], patterns: dict[str, str]) -> None:
        """`patterns` gives each entry's expression, and `path` names the list in errors."""
        self._names, self._compiled = set(names), {}
        for entry, pattern in patterns.items():
            try:
                self._compiled[entry] = re.compile(pattern)
            except (re.error, RecursionError, OverflowError) as error:
                raise ValueError(f"{path} holds {pattern!r}; expected a regular expression ({error})") from error

    def find(self, module: str) -> str | None:
        """Return the entry that covers the module."""
        if module in self._names:
            return module
        return next((entry for entry, pattern in self._compiled.items() if pattern.match(module)), None)
