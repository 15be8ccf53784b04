"""Read a file's metadata and its table of tensors with the `gguf` package, which this module imports."""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFEndian, GGUFReader, GGUFValueType

_LENGTH, _ARRAY = struct.Struct("<Q"), struct.Struct("<IQ")


class Entry(NamedTuple):
    """Locates one tensor in its file."""

    shape: tuple[int, ...]  # The last dimension is contiguous, as in torch.
    type: GGMLQuantizationType
    offset: int
    nbytes: int


class _Reader(GGUFReader):
    """Takes an array as one part. `GGUFReader` makes two NumPy arrays of each string, too slow for a vocabulary."""

    def _build_fields(self, offs: int, count: int) -> int:
        if self.endianess != GGUFEndian.LITTLE:
            raise ValueError("it is big-endian")
        return super()._build_fields(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if int(raw_type) != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = _ARRAY.unpack_from(raw := self.data.data, orig_offs)
        start = end = orig_offs + _ARRAY.size
        if kind == GGUFValueType.STRING:
            for _ in range(count):
                end += _LENGTH.size + _LENGTH.unpack_from(raw, end)[0]
            part = self._get(start, np.uint8, end - start)
        else:
            part = self._get(start, self.gguf_scalar_to_np[GGUFValueType(kind)], count)
        return _ARRAY.size + part.nbytes, [part], [0], [GGUFValueType.ARRAY, GGUFValueType(kind)]

    def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
        """Keep the table as it is, since the errors of `GGUFReader` name no tensor."""
        self.table = fields


class Strings:
    """Holds an array of strings, which is decoded only if it is read."""

    def __init__(self, raw: bytes) -> None:
        self.raw = raw

    def tolist(self) -> list[str]:
        strings, end = [], 0
        while end < len(self.raw):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(self.raw, end)[0]
            strings.append(self.raw[start:end].decode(errors="replace"))
        return strings


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, Entry]]:
    """Return the metadata and the tensors. An array stays compact until its `tolist` is called."""
    try:
        reader = _Reader(path)
        metadata = {key: _value(field) for key, field in reader.fields.items()}
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        reason = error if type(error) in (ValueError, KeyError) else "its header is truncated or damaged"
        raise ValueError(f"cannot read {path} as a GGUF file: {reason}") from error
    entries: dict[str, Entry] = {}
    for field in reader.table:
        if field.name in entries:
            raise ValueError(f"{path} holds {field.name} twice")
        entries[field.name] = _entry(f"{field.name} in {path}", field, int(reader.data_offset), int(reader.alignment))
    end, last = 0, ""
    for name, entry in sorted(entries.items(), key=lambda item: item[1].offset):
        if entry.offset < end:
            raise ValueError(f"{name} overlaps {last} in {path}; expected each tensor to have its own bytes")
        end, last = entry.offset + entry.nbytes, name
        if end > len(reader.data):
            raise ValueError(f"{path} is truncated: it has {len(reader.data):,} bytes, and {name} ends at {end:,}")
    return metadata, entries


def _value(field: Any) -> Any:
    part = field.parts[-1]
    if field.types[0] == GGUFValueType.ARRAY:
        return Strings(part.tobytes()) if field.types[1] == GGUFValueType.STRING else np.array(part)
    if field.types[0] == GGUFValueType.STRING:
        return part.tobytes().decode(errors="replace")
    return float(str(part[0])) if part.dtype == np.float32 else part[0].item()  # 1e-05 comes back as it was written.


def _entry(what: str, field: Any, start: int, alignment: int) -> Entry:
    shape, kind, offset = (part.tolist() for part in field.parts[3:])
    if len(offset) != 1:
        raise ValueError(f"the header ends inside the entry of {what}")
    if kind[0] not in GGML_QUANT_SIZES:
        raise ValueError(f"{what} has type {kind[0]}, which the installed gguf package does not know")
    type = GGMLQuantizationType(kind[0])
    columns, size = GGML_QUANT_SIZES[type]
    if not shape or 0 in shape or shape[0] % columns:
        raise ValueError(f"{what} has shape {shape[::-1]}; expected rows of whole {type.name} blocks of {columns}")
    if offset[0] % alignment:
        raise ValueError(f"{what} starts at byte {offset[0]}; expected a multiple of {alignment}")
    return Entry(tuple(shape[::-1]), type, start + offset[0], math.prod(shape) // columns * size)
