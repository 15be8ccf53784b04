"""Map a checkpoint's tensors and find its MoE blocks by name. Only the shards that are needed are opened."""

import glob
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from .files import Files, Location, read_json
from .limits import MAX_INDEX_BYTES

_NUMBERED = re.compile(r".*-\d+-of-(\d+)\.safetensors")
_EXPERT_TENSOR = re.compile(
    r"((?:.*\.)?layers\.(\d{1,9})\.(?:(?!shared_mlp)\w+\.)??)(?:experts|input_linear|output_linear|(?<=\.moe\.)\w+_proj)\."
)
DRAFT_HEAD = re.compile(r"(^|\.)mtp")  # multi-token prediction heads number their own layers from 0


class StoredTensors(Mapping[str, Tensor]):
    """This maps a checkpoint's tensors from their shards when they are asked for. Copy one before keeping it."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._open: dict[str, Any] = {}
        self._whole, self._index = weights_names(files, "model", "safetensors")
        # A folder saved again in one piece may keep a stale index, and Transformers then reads the one piece.
        unsharded = files.folder is not None and files.find(self._whole) is not None
        index = None if unsharded else files.find(self._index)
        self._indexed = index is not None
        self._shard_of = self._read_headers() if index is None else read_index(index)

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

    def check_shards(self) -> None:
        """Raise for a missing or truncated shard. Without an index, only their names say how many there are."""
        shards = self.shards
        for shard in shards:
            self._shard(shard)
            if not self._indexed and (match := _NUMBERED.fullmatch(shard)) and len(shards) < int(match[1]):
                raise ValueError(
                    f"{self._files.name} has {len(shards)} shards; expected the {int(match[1])} that they name"
                )

    def check_index(self) -> None:
        """Raise for a tensor that the index leaves out, in a shard that it names or in another of the same series."""
        shards = set(self.shards)
        series = {(match[0].rsplit("-", 3)[0], match[1]) for match in map(_NUMBERED.fullmatch, shards) if match}
        if self._files.folder is not None:
            patterns = (f"{glob.escape(stem)}-*-of-{count}.safetensors" for stem, count in series)
            shards.update(name for pattern in patterns for name in glob.glob(pattern, root_dir=self._files.folder))
        for shard in sorted(shards):
            if lost := [name for name in self._shard(shard).keys() if name not in self]:  # noqa: SIM118
                raise ValueError(
                    f"{self._index} lacks {lost[0]}, which {shard} holds; expected it to list every tensor"
                )

    @property
    def shards(self) -> list[str]:
        return sorted(set(self._shard_of.values()))

    def _shard(self, shard: str) -> Any:
        if shard not in self._open:
            if (path := self._files.find(shard)) is None:
                raise ValueError(f"the shard {shard} is missing from {self._files.name}, or could not be downloaded")
            path.open("rb").close()  # safetensors calls a file that it may not read missing
            try:
                self._open[shard] = safe_open(path, framework="pt")
            except SafetensorError as error:
                raise ValueError(f"{path} is truncated, or is not a safetensors file: {error}") from error
        return self._open[shard]

    def _read_headers(self) -> dict[str, str]:
        folder = self._files.folder
        shards = [self._whole] if self._files.find(self._whole) else []
        if not shards and folder is not None:
            shards = sorted(path.name for path in folder.glob("[!.]*.safetensors"))
        if not shards:
            raise ValueError(f"found no weights in {self._files.name}; expected {self._whole} or {self._index}")
        shard_of: dict[str, str] = {}
        for shard in shards:
            for name in self._shard(shard).keys():  # noqa: SIM118 (not a dict)
                if shard_of.setdefault(name, shard) != shard:
                    raise ValueError(f"both {shard_of[name]} and {shard} hold {name}; expected {self._index} to choose")
        return shard_of


def block_prefix(tensors: Mapping[str, Tensor], layer: int, location: Location) -> str:
    """Return the prefix of that decoder layer's MoE block. `location` names the checkpoint in errors."""
    blocks = moe_blocks(tensors)
    if layer not in blocks:
        state = "is dense: it has no experts" if any(f"layers.{layer}." in name for name in tensors) else "is missing"
        sparse = f"those with experts are {', '.join(map(str, sorted(blocks)))}" if blocks else "no layer has experts"
        raise ValueError(f"layer {layer} of {location} {state}; {sparse}")
    if len(blocks[layer]) > 1:
        both = " and ".join(sorted(blocks[layer]))
        raise ValueError(f"layer {layer} of {location} could be {both}; use from_state_dict with one as the prefix")
    return blocks[layer].pop()


def moe_blocks(names: Iterable[str]) -> dict[int, set[str]]:
    """Return the prefixes under which each decoder layer has experts."""
    blocks: dict[int, set[str]] = {}
    for name in names:
        if (match := _EXPERT_TENSOR.match(name)) and not DRAFT_HEAD.search(match[1]):
            blocks.setdefault(int(match[2]), set()).add(match[1])
    return blocks


def weights_names(files: Files, stem: str, extension: str) -> tuple[str, str]:
    """Return the names of the unsharded weights and of the index, where Transformers puts a variant in them."""
    variant = f".{files.variant}" if files.variant else ""
    return f"{stem}{variant}.{extension}", f"{stem}.{extension}.index{variant}.json"


def read_index(path: Path) -> dict[str, str]:
    """Return each tensor's shard, whose name may not lead out of the folder. It may be a link, as the Hub's are."""
    shard_of = read_json(path, MAX_INDEX_BYTES).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(shard, str) for shard in shard_of.values()):
        raise ValueError(f"{path} has no usable weight_map; expected each tensor's name with its shard's")
    for shard in set(shard_of.values()):
        steps = PureWindowsPath(shard)  # It knows both kinds of slash, and drives.
        if steps.anchor or ".." in steps.parts or "\0" in shard:
            raise ValueError(f"{path} names the shard {shard!r}; expected a file inside the checkpoint's folder")
    return shard_of
