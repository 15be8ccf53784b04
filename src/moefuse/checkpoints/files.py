"""Find a checkpoint's files in a folder or on the Hugging Face Hub, and download only those that are needed."""

import json
import os
import re
from pathlib import Path
from typing import Any

from .limits import MAX_CONFIG_BYTES, MAX_DEPTH, check_limits

Location = str | os.PathLike[str]

HUB_KEYWORDS = ("revision", "subfolder", "cache_dir", "token", "force_download", "local_files_only")

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Files:
    """This finds the files of one checkpoint by name. `hub` takes the `HUB_KEYWORDS` of `hf_hub_download`.

    A `variant` such as "fp16" chooses the weights' files, as in Transformers.
    """

    def __init__(self, location: Location, variant: str | None = None, **hub: Any) -> None:
        if not isinstance(location, str | os.PathLike):
            raise TypeError(f"the checkpoint is a {type(location).__name__}; expected a folder or a Hub id")
        self.name, path = os.fspath(location) or ".", Path(location).expanduser()
        self.folder = path if path.is_dir() else None
        if path.is_file():
            raise ValueError(f"{self.name} is a file; expected the folder that holds config.json and the weights")
        if self.folder is None and not (isinstance(location, str) and _HUB_ID.fullmatch(location)):
            raise FileNotFoundError(f"{self.name} is neither a folder nor a Hub id such as owner/model")
        self.variant, self.hub = variant, hub
        if self.folder is not None:
            self.folder /= hub.get("subfolder") or ""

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
            return Path(hf_hub_download(self.name, file, **self.hub))
        except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
            # Offline, a file that was never cached looks absent. Only the config must exist in every checkpoint.
            if isinstance(error, errors.EntryNotFoundError) and file != "config.json":
                return None
            # In offline mode the Hub's own message blames the connection.
            reason = "it is not cached, and HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else error
            raise FileNotFoundError(f"{self.name} is no folder, and the Hub gave no {file}: {reason}") from error

    def download_all(self, ignored: list[str]) -> Path:
        """Return the checkpoint's folder, after downloading every file that matches none of the patterns."""
        if self.folder is not None:
            return self.folder
        from huggingface_hub import snapshot_download

        hub = {key: value for key, value in self.hub.items() if key != "subfolder"}
        return Path(snapshot_download(self.name, ignore_patterns=ignored, **hub), self.hub.get("subfolder") or "")


def files_of(location: Location | Files) -> Files:
    return location if isinstance(location, Files) else Files(location)


def read_config(location: Location | Files) -> dict[str, Any]:
    """Read the config in a JSON file, a folder or a Hub repository."""
    if isinstance(location, str | os.PathLike) and (path := Path(location).expanduser()).suffix.lower() == ".json":
        if not path.exists():
            raise FileNotFoundError(f"there is no file {path}")
        if not path.is_dir():
            return _within_limits(path)
    files = files_of(location)
    if (found := files.find("config.json")) is None:
        raise FileNotFoundError(f"{files.name} has no config.json")
    return _within_limits(found)


def _within_limits(path: Path) -> dict[str, Any]:
    config = read_json(path)
    try:
        check_limits(config)
    except ValueError as error:
        raise ValueError(f"in {path}, {error}") from None
    return config


def read_json(path: Path, max_bytes: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    if (size := path.stat().st_size) > max_bytes:
        raise ValueError(f"{path} has {size} bytes; expected at most {max_bytes}, which is moefuse's limit")
    raw = path.read_bytes()
    try:
        # JSON's own rules tell UTF-8 from UTF-16. A stray byte of another encoding can only be in free text.
        parsed = json.loads(raw.decode(json.detect_encoding(raw), "replace"), object_pairs_hook=_without_conflicts)
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    except RecursionError:
        raise ValueError(f"{path} is nested too deeply; expected at most {MAX_DEPTH} levels") from None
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
