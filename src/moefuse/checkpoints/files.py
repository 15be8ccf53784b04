"""A checkpoint's files, in a folder or on the Hugging Face Hub. Only those that are needed are fetched or opened."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

Location = str | os.PathLike[str]

_INDEX, _WHOLE = "model.safetensors.index.json", "model.safetensors"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_EXPERT_TENSOR = re.compile(r"((?:.*\.)?layers\.(\d+)\.(?!shared_mlp)\w+\.)(?:experts|input_linear|output_linear)\.")
_DRAFT_HEAD = re.compile(r"(^|\.)mtp")  # multi-token prediction heads number their own layers from 0


class Files:
    """The files of one checkpoint, by name."""

    def __init__(self, location: Location) -> None:
        if not isinstance(location, str | os.PathLike):
            raise TypeError(f"the checkpoint is a {type(location).__name__}; expected a folder or a Hub id")
        self.name, path = os.fspath(location), Path(location).expanduser()
        self.folder = path if path.is_dir() else None
        if path.is_file():
            raise ValueError(f"{self.name} is a file; expected the folder that holds config.json and the weights")
        if self.folder is None and not (isinstance(location, str) and _HUB_ID.fullmatch(location)):
            raise FileNotFoundError(f"{self.name} is neither a folder nor a Hub id such as owner/model")

    def find(self, file: str) -> Path | None:
        """The file's path, after downloading it if need be; None if the checkpoint lacks it."""
        if self.folder is not None:
            return self.folder / file if (self.folder / file).is_file() else None
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, file))
        except (errors.LocalEntryNotFoundError, errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            # Offline, a file that was never cached looks absent. Only the config must exist in every checkpoint.
            if isinstance(error, errors.EntryNotFoundError) and file != "config.json":
                return None
            reason = str(error).strip().splitlines()[0]
            raise FileNotFoundError(
                f"{self.name} is no folder, and the Hub did not give its {file}: {reason}"
            ) from error

    def matching(self, patterns: list[str]) -> list[Path]:
        """The files at its top level that fit any of the patterns, after downloading them if need be."""
        folder = self.folder
        if folder is None:
            from huggingface_hub import snapshot_download

            folder = Path(snapshot_download(self.name, allow_patterns=patterns, ignore_patterns="*/*"))
        return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


class StoredTensors(Mapping[str, Tensor]):
    """A checkpoint's tensors, mapped from their shards when they are asked for. Copy one before keeping it."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._open: dict[str, Any] = {}
        # A folder saved again in one piece may keep a stale index, and Transformers then reads the one piece.
        whole = files.folder is not None and files.find(_WHOLE) is not None
        index = None if whole else files.find(_INDEX)
        self._shard_of = self._read_headers() if index is None else _read_index(index)

    def __getitem__(self, name: str) -> Tensor:
        shard = self._shard_of[name]
        try:
            return self._shard(shard).get_tensor(name)
        except SafetensorError as error:
            raise ValueError(f"{shard} does not give the tensor {name}: {error}") from error

    def __contains__(self, name: object) -> bool:
        return name in self._shard_of

    def __iter__(self) -> Iterator[str]:
        return iter(self._shard_of)

    def __len__(self) -> int:
        return len(self._shard_of)

    def _shard(self, shard: str) -> Any:
        if shard not in self._open:
            if (path := self._files.find(shard)) is None:
                raise ValueError(f"the shard {shard} is missing from {self._files.name}, or could not be downloaded")
            try:
                self._open[shard] = safe_open(path, framework="pt")
            except SafetensorError as error:
                raise ValueError(f"{path} is truncated, or is not a safetensors file: {error}") from error
        return self._open[shard]

    def _read_headers(self) -> dict[str, str]:
        folder = self._files.folder
        shards = [_WHOLE] if self._files.find(_WHOLE) else []
        if not shards and folder is not None:
            shards = sorted(path.name for path in folder.glob("[!.]*.safetensors"))
        if not shards:
            raise ValueError(f"found no weights in {self._files.name}; expected {_WHOLE} or {_INDEX}")
        shard_of: dict[str, str] = {}
        for shard in shards:
            for name in self._shard(shard).keys():  # noqa: SIM118 (not a dict)
                if shard_of.setdefault(name, shard) != shard:
                    raise ValueError(f"both {shard_of[name]} and {shard} hold {name}; expected {_INDEX} to choose")
        return shard_of


def read_config(location: Location) -> dict[str, Any]:
    """The config in a JSON file, a folder or a Hub repository."""
    if isinstance(location, str | os.PathLike) and (path := Path(location).expanduser()).suffix.lower() == ".json":
        if not path.exists():
            raise FileNotFoundError(f"there is no file {path}")
        if not path.is_dir():
            return _read_json(path)
    files = Files(location)
    if (found := files.find("config.json")) is None:
        raise FileNotFoundError(f"{files.name} has no config.json")
    return _read_json(found)


def read_modelopt_config(location: Location) -> dict[str, Any] | None:
    """ModelOpt may describe its quantisation in a file of its own."""
    found = Files(location).find("hf_quant_config.json")
    return None if found is None else _read_json(found)


def open_layer(location: Location, layer: int) -> tuple[Mapping[str, Tensor], str]:
    """The checkpoint's tensors, and the prefix of that decoder layer's MoE block."""
    if not isinstance(layer, int) or isinstance(layer, bool):
        raise TypeError(f"layer is {layer!r}; expected an int")
    tensors = StoredTensors(Files(location))
    blocks = moe_blocks(tensors)
    if layer not in blocks:
        state = "is dense: it has no experts" if any(f"layers.{layer}." in name for name in tensors) else "is missing"
        sparse = f"those with experts are {', '.join(map(str, sorted(blocks)))}" if blocks else "no layer has experts"
        raise ValueError(f"layer {layer} of {location} {state}; {sparse}")
    if len(blocks[layer]) > 1:
        both = " and ".join(sorted(blocks[layer]))
        raise ValueError(f"layer {layer} of {location} could be {both}; use from_state_dict with one as the prefix")
    return tensors, blocks[layer].pop()


def moe_blocks(names: Iterable[str]) -> dict[int, set[str]]:
    """The prefixes under which each decoder layer has experts."""
    blocks: dict[int, set[str]] = {}
    for name in names:
        if (match := _EXPERT_TENSOR.match(name)) and not _DRAFT_HEAD.search(match[1]):
            blocks.setdefault(int(match[2]), set()).add(match[1])
    return blocks


def _read_index(path: Path) -> dict[str, str]:
    shard_of = _read_json(path).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(shard, str) for shard in shard_of.values()):
        raise ValueError(f"{path} has no usable weight_map; expected each tensor's name with its shard's")
    return shard_of


def _read_json(path: Path) -> dict[str, Any]:
    raw = path.read_bytes()
    try:
        # JSON's own rules tell UTF-8 from UTF-16. A stray byte of another encoding can only be in free text.
        parsed = json.loads(raw.decode(json.detect_encoding(raw), "replace"), object_pairs_hook=_without_conflicts)
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(parsed, dict):
        raise ValueError(f"{path} holds a {type(parsed).__name__}; expected a JSON object")
    return parsed


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for key, value in pairs:
        if key in merged and merged[key] != value:
            raise ValueError(f"{key} is given twice, as {merged[key]!r} and {value!r}")
        merged[key] = value
    return merged
