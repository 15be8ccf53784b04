"""Call Transformers' own loading, with errors that name the file or the tensor at fault."""

import copy
import logging
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from ...checkpoints import Checkpoint
from ...checkpoints.config import text_config
from ...checkpoints.families import ALIASES
from ...checkpoints.files import Files, read_config
from ...checkpoints.limits import check_limits
from ...checkpoints.shards import StoredTensors, read_index, weights_names
from ...text import printable

Keywords = dict[str, Any]  # of `from_pretrained`

_SMALL_MODEL = 2**26  # Up to this many weights, a model is built to find out which of them its files lack.
_STYLES = re.compile(r"\x1b\[[\d;]*m")


@contextmanager
def failing_to(action: str) -> Iterator[None]:
    """Name the action in a ValueError. On a damaged file, Transformers raises whatever its code happens to meet."""
    try:
        yield
    except (OSError, ImportError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if isinstance(error, TypeError) and "unexpected keyword argument" in str(error):
            raise
        kind = "" if isinstance(error, ValueError) else f"{type(error).__name__}: "
        reason = str(error).strip().partition("\n\n")[0]
        raise ValueError(f"cannot {action}: {kind}{' '.join(reason.split())}") from error


@contextmanager
def printable_logs() -> Iterator[None]:
    """Escape the control characters in Transformers' log, which quotes a checkpoint's names. Its colours go too."""

    def escaped(record: logging.LogRecord) -> bool:
        record.msg, record.args = printable(_STYLES.sub("", record.getMessage())), None
        return True

    handlers = list(logging.getLogger("transformers").handlers)
    for handler in handlers:
        handler.addFilter(escaped)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(escaped)


def model_config(files: Files, keywords: Keywords | None = None) -> Any:
    """Read the config without its quantization, so that Transformers builds the ordinary modules.

    Those of `from_pretrained`'s keywords that concern the config are applied, and taken out of `keywords`.
    """
    keywords = {} if keywords is None else keywords
    stored, given = read_config(files), keywords.pop("config", None)
    text_config(stored)  # names a broken file more clearly
    if keywords.pop("trust_remote_code", None) and "auto_map" in stored:
        warnings.warn(f"trust_remote_code is ignored: {files.name} runs on Transformers' own classes", stacklevel=2)
    kept = {
        key: keywords.pop(key)
        for key in list(keywords)
        if key.endswith("_implementation") or key == "quantization_config"
    }
    check_limits({key: value for key, value in keywords.items() if isinstance(value, int | float)})
    model_type = str(stored.get("model_type"))
    with failing_to(f"read the config.json of {files.name}"):
        if isinstance(given, transformers.PreTrainedConfig):
            config, unused = copy.deepcopy(given), dict(keywords)
        elif given is None and (known := _known_alias(stored)):
            config, unused = known.from_dict(
                stored | {"model_type": known.model_type}, return_unused_kwargs=True, **keywords
            )
            config.name_or_path = files.source
        elif given is None and "auto_map" in stored and model_type not in transformers.CONFIG_MAPPING:
            raise ValueError(  # Transformers' own error asks for trust_remote_code.
                f"its model_type is {model_type!r}; expected one that Transformers "
                f"{transformers.__version__} has, since code that comes with a checkpoint never runs"
            )
        else:
            config, unused = transformers.AutoConfig.from_pretrained(
                files.source if given is None else given,
                **(files.hub if given is None else {}),
                **keywords,
                trust_remote_code=False,
                return_unused_kwargs=True,
            )
    for key in [key for key in keywords if key not in unused]:
        del keywords[key]
    keywords |= kept
    for part in (config, config.get_text_config()):
        for key in ("quantization_config", "compression_config"):
            vars(part).pop(key, None)
    return config


def _known_alias(stored: dict[str, Any]) -> Any:
    """Return the config class of a model type that Transformers knows only under its family's name."""
    name, mapping = str(stored.get("model_type")), transformers.CONFIG_MAPPING
    if name in mapping or ALIASES.get(name) not in mapping or mapping[ALIASES[name]].sub_configs:
        return None
    return mapping[ALIASES[name]]


def meta_model(files: Files, config: Any, dtype: torch.dtype = torch.float32) -> Any:
    """Build the model on the meta device."""
    with failing_to(f"build the model in the config.json of {files.name}"), torch.device("meta"):
        return _auto_class(config).from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=False)


def load_unquantized(files: Files, config: Any, keywords: Keywords) -> tuple[Any, Any]:
    """Return the model of an unquantized checkpoint, and Transformers' loading info."""
    _check_files(files, config)
    try:
        return load_strictly(
            _auto_class(config), files.source, files, config=config, variant=files.variant, **files.hub, **keywords
        )
    except FileNotFoundError:
        with suppress(ValueError):
            StoredTensors(files).check_shards()  # the file may be there, and unreadable
        raise
    except ValueError as error:
        if isinstance(error.__cause__, SafetensorError | LookupError | ArithmeticError):  # these name no file
            meta_model(files, config)
            StoredTensors(files).check_shards()
        raise


def _check_files(files: Files, config: Any) -> None:
    """Refuse an index that leads out of the folder, and a config that describes far more than the files hold."""
    names = [weights_names(files, *kind) for kind in (("model", "safetensors"), ("pytorch_model", "bin"))]
    if isinstance(own := getattr(config, "transformers_weights", None), str):
        names = [("", own) if own.endswith(".index.json") else (own, "")]
    sizes: list[int] = []
    for whole, index in names:
        if sizes and files.folder is None:  # The Hub is not asked for a second copy of the weights.
            break
        found = None if not index or (files.folder and whole and files.find(whole)) else files.find(index)
        shards = [whole] if found is None else set(read_index(found).values())
        paths = [files.find(shard) for shard in shards if shard]
        if paths and None not in paths:
            sizes.append(sum(path.stat().st_size for path in paths if path))
    if sizes:
        check_size(files, dict(meta_model(files, config).named_parameters()), max(sizes))


def check_size(files: Files, parameters: dict[str, torch.Tensor], stored_bytes: int) -> None:
    """Refuse more weights than the files have bytes. Transformers would allocate them all before it said so."""
    if (count := sum(tensor.numel() for tensor in parameters.values())) > stored_bytes + _SMALL_MODEL:
        name = max(parameters, key=lambda name: parameters[name].numel())
        raise ValueError(
            f"the config.json of {files.name} describes {count:,} weights, with {name} as "
            f"{list(parameters[name].shape)}; expected no more than its files can hold in {stored_bytes:,} bytes"
        )


def load_strictly(cls: Any, source: str | None, files: Files, **options: Any) -> tuple[Any, Any]:
    """Call `from_pretrained`, and raise for a missing or misshapen tensor, where it would draw a random one."""
    resized = options.get("ignore_mismatched_sizes")
    options |= {"trust_remote_code": False, "output_loading_info": True, "ignore_mismatched_sizes": True}
    with failing_to(f"load the weights of {files.name}"), _deferred_load_report() as reports:
        try:
            model, found = cls.from_pretrained(source, **options)
        except RuntimeError:
            if reports:  # Transformers could not convert some tensors, and its error only points at the report.
                _check_experts(files)
            raise
        if missing := sorted(found["missing_keys"]):
            raise ValueError(f"it lacks {len(missing)} of its model's tensors, such as {missing[0]}")
        if found["mismatched_keys"] and not resized:
            key, stored, expected = min(found["mismatched_keys"])
            raise ValueError(f"{key} has shape {list(stored)}; expected {list(expected)}, by its config.json")
    return model, found


def _check_experts(files: Files) -> None:
    """Raise for an expert's tensor that is missing or misshapen, if moefuse reads this family."""
    try:
        checkpoint = Checkpoint(files)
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
