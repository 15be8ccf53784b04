"""Open a GGUF file with the other parts of its split, and map its tensors."""

import mmap
import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from ...formats import QuantizedWeight, Weight
from ...formats.base import FORMATS
from ..files import Files, Location

REQUIRED: Any = object()

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_MAP_NORESERVE = 0x4000  # Without it, Linux refuses a private mapping that is larger than memory.


def is_gguf(location: Any) -> bool:
    """Tell whether a path names a GGUF file, by its suffix or else by its first bytes."""
    if not isinstance(location, str | os.PathLike):
        return False
    path = Path(location).expanduser()
    if not path.is_file():
        return path.suffix.lower() == ".gguf" and not path.is_dir() and not _may_be_hub_id(location)
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"


def _may_be_hub_id(location: Location) -> bool:
    """Tell `owner/model.gguf`, which some repositories are called, from a file that is missing."""
    return isinstance(location, str) and location.count("/") == 1 and not Path(location).expanduser().parent.is_dir()


class GgufFile:
    """Holds a file's metadata and tensors. `location` is the file, or with `gguf_file` a folder or a Hub id.

    Any part of a split file opens all of it. `hub` takes the keywords of `Files`.
    """

    def __init__(self, location: Location, gguf_file: str | None = None, **hub: Any) -> None:
        if find_spec("gguf") is None:
            raise ImportError("GGUF files need the gguf package: in moefuse's folder, run pip install '.[gguf]'")
        from .header import Entry, read_header

        self.name = os.fspath(location) if gguf_file is None else os.path.join(location, gguf_file)
        self.files = Files(Path(location).parent) if gguf_file is None else Files(location, **hub)
        self.metadata: dict[str, Any] = {}
        self.entries: dict[str, Entry] = {}
        self.dequantized: dict[str, str] = {}  # These tensors were read, and have types that moefuse lacks.
        self._maps: dict[str, mmap.mmap] = {}
        names = _parts(Path(location).name if gguf_file is None else os.fspath(gguf_file))
        for number, name in enumerate(names):
            if (path := self.files.find(name)) is None:
                raise FileNotFoundError(f"{self.files.name} has no file {name}")
            metadata, entries = read_header(path)
            said = metadata.get("split.no", 0) + 1, metadata.get("split.count") or 1
            if said != (number + 1, len(names)):
                raise ValueError(f"{path} is part {said[0]} of {said[1]}; expected its name to end as llama.cpp's do")
            if twice := entries.keys() & self.entries.keys():
                raise ValueError(f"{min(twice)} is in {name} and in an earlier part; expected it once")
            self.metadata = metadata | self.metadata
            self.entries |= entries
            self._maps |= dict.fromkeys(entries, _mapped(path))
        self.architecture: str = self.get("general.architecture", str)

    def get(self, key: str, kind: Any, default: Any = REQUIRED) -> Any:
        """Return a value of that Python type. A key that starts with a dot is the architecture's own."""
        key = self.architecture + key if key.startswith(".") else key
        if key not in self.metadata:
            if default is REQUIRED:
                raise ValueError(f"{self.name} lacks {key}")
            return default
        value = self.metadata[key]
        value = value.tolist() if hasattr(value, "tolist") else value
        value = float(value) if kind is float and isinstance(value, int) else value
        if not isinstance(value, kind):
            raise ValueError(f"{key} in {self.name} is {value!r:.40}; expected {getattr(kind, '__name__', kind)}")
        return value

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.entries:
            raise ValueError(f"{self.name} lacks the tensor {name}")
        return self.entries[name].shape

    def tensor(self, name: str) -> Weight:
        """Return a tensor that is mapped from the file, or a float32 copy if moefuse lacks its type."""
        shape, entry = self.shape(name), self.entries[name]
        data = torch.frombuffer(self._maps[name], dtype=torch.uint8, count=entry.nbytes, offset=entry.offset)
        data, type = data.view(*shape[:-1], -1), entry.type.name
        if type in _FLOATS:
            return data.view(_FLOATS[type])
        format = "gguf_mxfp4" if type == "MXFP4" else type.lower()
        if format in FORMATS and FORMATS[format].parts == ("data",) and len(shape) in (2, 3):
            return QuantizedWeight(format, data)
        import gguf

        try:
            values = gguf.dequantize(data.numpy(), entry.type)
        except NotImplementedError:
            raise ValueError(f"{name} in {self.name} has type {type}, which moefuse cannot read") from None
        self.dequantized[name] = type
        return torch.from_numpy(values)


def _parts(name: str) -> list[str]:
    match = _PART.fullmatch(name)
    count = int(match[3]) if match else 0
    return [f"{match[1]}-{part:05}-of-{count:05}.gguf" for part in range(1, count + 1)] if match and count else [name]


def _mapped(path: Path) -> mmap.mmap:
    """Map a file copy-on-write, so that training never changes it."""
    with path.open("rb") as file:
        if sys.platform == "linux":
            return mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
