"""Each file here reads one kind of quantized checkpoint, turning its tensors into a `QuantizedWeight`."""

from collections.abc import Callable
from typing import Any

from .auto_round import AutoRound
from .awq import Awq
from .base import Scheme
from .compressed_tensors import CompressedTensors
from .fp8 import Fp8
from .gptq import Gptq
from .modelopt import ModelOpt
from .mxfp4 import Mxfp4
from .section import Section

__all__ = ["Scheme", "scheme_of"]

_SCHEMES: dict[str, Callable[[Section], Scheme]] = {
    "auto-round": AutoRound,
    "auto_round": AutoRound,
    "intel/auto-round": AutoRound,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}


def scheme_of(quantization: Any) -> Scheme | None:
    """Return the scheme of a config's `quantization_config`, or of the whole of `hf_quant_config.json`."""
    if not quantization:
        return None
    section = Section("quantization_config", quantization)
    by_modelopt = "quant_algo" in section or "quantization" in section
    return _SCHEMES[section.choice("quant_method", _SCHEMES, "modelopt" if by_modelopt else None)](section)
