"""Find a checkpoint's files in a folder or on the Hugging Face Hub, and download only those that are needed."""

import json
import os
import re
from pathlib import Path
from typing import Any

Location = str | os.PathLike[str]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Files:
    """This finds the files of one checkpoint by name."""

    def __init__(self, location: Location) -> None:
        if not isinstance(location, str | os.PathLike):
            raise TypeError(f"the checkpoint is a {type(location).__name__}; expected a folder or a Hub id")
        self.name, path = os.fspath(location) or ".", Path(location).expanduser()
        self.folder = path if path.is_dir() else None
        if path.is_file():
            raise ValueError(f"{self.name} is a file; expected the folder that holds config.json and the weights")
        if self.folder is None and not (isinstance(location, str) and _HUB_ID.fullmatch(location)):
            raise FileNotFoundError(f"{self.name} is neither a folder nor a Hub id such as owner/model")

    @property
    def source(self) -> str:
        """Return the checkpoint's name for other libraries, which do not expand a `~`."""
        return os.path.expanduser(self.name)

    def find(self, file: str) -> Path | None:
        """Return the file's path, downloading it if need be, or None if the checkpoint lacks it."""
        if self.folder is not None:
            return self.folder / file if (self.folder / file).is_file() else None
        from huggingface_hub import constants, errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, file))
        except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            # Offline, a file that was never cached looks absent. Only the config must exist in every checkpoint.
            if isinstance(error, errors.EntryNotFoundError) and file != "config.json":
                return None
            # In offline mode the Hub's own message blames the connection.
            reason = "it is not cached, and HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else error
            raise FileNotFoundError(f"{self.name} is no folder, and the Hub gave no {file}: {reason}") from error

    def matching(self, patterns: list[str]) -> list[Path]:
        """Return the top-level files that match any of the patterns, downloading them if need be."""
        folder = self.folder
        if folder is None:
            from huggingface_hub import snapshot_download

            folder = Path(snapshot_download(self.name, allow_patterns=patterns, ignore_patterns="*/*"))
        return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def read_config(location: Location) -> dict[str, Any]:
    """Read the config in a JSON file, a folder or a Hub repository."""
    if isinstance(location, str | os.PathLike) and (path := Path(location).expanduser()).suffix.lower() == ".json":
        if not path.exists():
            raise FileNotFoundError(f"there is no file {path}")
        if not path.is_dir():
            return read_json(path)
    files = Files(location)
    if (found := files.find("config.json")) is None:
        raise FileNotFoundError(f"{files.name} has no config.json")
    return read_json(found)


def read_json(path: Path) -> dict[str, Any]:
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
