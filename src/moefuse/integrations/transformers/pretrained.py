"""Call Transformers' own loading, with errors that name the file or the tensor at fault."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from ...checkpoints import Checkpoint
from ...checkpoints.config import text_config
from ...checkpoints.files import Files, read_config
from ...checkpoints.shards import StoredTensors


@contextmanager
def failing_to(action: str) -> Iterator[None]:
    """Name the action in a ValueError. On a damaged file, Transformers raises whatever its code happens to meet."""
    try:
        yield
    except (OSError, ImportError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
        reason = str(error).strip().partition("\n\n")[0]
        raise ValueError(f"cannot {action}: {kind}{' '.join(reason.split())}") from error


def model_config(files: Files) -> Any:
    """Read the config without its quantization, so that Transformers builds the ordinary modules."""
    text_config(read_config(files.name))  # names a missing or broken file more clearly
    with failing_to(f"read the config.json of {files.name}"):
        config = transformers.AutoConfig.from_pretrained(files.source, trust_remote_code=False)
    for part in (config, config.get_text_config()):
        for key in ("quantization_config", "compression_config"):
            vars(part).pop(key, None)
    return config


def meta_model(files: Files, config: Any, dtype: torch.dtype = torch.float32) -> Any:
    """Build the model on the meta device."""
    with failing_to(f"build the model in the config.json of {files.name}"), torch.device("meta"):
        return _auto_class(config).from_config(config, dtype=dtype, trust_remote_code=False)


def load_unquantized(files: Files, device: torch.device, dtype: torch.dtype | None) -> Any:
    """Load the model of an unquantized checkpoint."""
    config = model_config(files)
    try:
        return load_strictly(_auto_class(config), files.source, files.name, dtype=dtype or "auto", device_map=device)
    except FileNotFoundError:
        with suppress(ValueError):
            StoredTensors(files).check_shards()  # the file may be there, and unreadable
        raise
    except ValueError as error:
        if isinstance(error.__cause__, SafetensorError | LookupError | ArithmeticError):  # these name no file
            meta_model(files, config)
            StoredTensors(files).check_shards()
        raise


def load_strictly(cls: Any, source: str | None, name: str, **options: Any) -> Any:
    """Call `from_pretrained`, and raise for a missing or misshapen tensor, where it would draw a random one."""
    options |= {"trust_remote_code": False, "output_loading_info": True, "ignore_mismatched_sizes": True}
    with failing_to(f"load the weights of {name}"), _deferred_load_report() as reports:
        try:
            model, found = cls.from_pretrained(source, **options)
        except RuntimeError:
            if reports:  # Transformers could not convert some tensors, and its error only points at the report.
                _check_experts(name)
            raise
        if missing := sorted(found["missing_keys"]):
            raise ValueError(f"it lacks {len(missing)} of its model's tensors, such as {missing[0]}")
        if found["mismatched_keys"]:
            key, stored, expected = min(found["mismatched_keys"])
            raise ValueError(f"{key} has shape {list(stored)}; expected {list(expected)}, by its config.json")
    return model


def _check_experts(location: str) -> None:
    """Raise for an expert's tensor that is missing or misshapen, if moefuse reads this family."""
    try:
        checkpoint = Checkpoint(location)
    except ValueError:
        return
    for layer in checkpoint.blocks:
        checkpoint.experts(layer, "meta", torch.float32)


@contextmanager
def _deferred_load_report() -> Iterator[list[logging.LogRecord]]:
    """Hold back Transformers' report on this thread's loading, and drop it if a ValueError says it better."""
    logger, thread = logging.getLogger("transformers.modeling_utils"), threading.get_ident()
    held: list[logging.LogRecord] = []

    def passes(record: logging.LogRecord) -> bool:
        if ours := record.thread == thread and "LOAD REPORT" in record.getMessage():
            held.append(record)
        return not ours

    logger.addFilter(passes)
    try:
        yield held
    except ValueError:
        held.clear()
        raise
    finally:
        logger.removeFilter(passes)
        for record in held:
            logger.handle(record)


def _auto_class(config: Any) -> Any:
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        whole: Any = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        named = whole.__name__ in (config.architectures or ())
        if named or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM
