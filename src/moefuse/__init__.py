"""Computes the Mixture-of-Experts layer of language models, fused and deterministic."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import parallel, stages
from .activations import Activation
from .autotuning import autotune
from .formats import QuantizedWeight, quantize
from .functional import fused_experts, fused_moe, load_balancing_loss, route, update_selection_bias
from .integrations.offload import offload
from .layer import MoE
from .problem import LoRA
from .routing import Routing
from .settings import options, set_options

if TYPE_CHECKING:
    from .integrations.transformers import disable as disable
    from .integrations.transformers import enable as enable
    from .integrations.transformers import load as load
    from .integrations.transformers import load_tokenizer as load_tokenizer
    from .integrations.transformers import record_routing as record_routing
    from .integrations.transformers import replay_routing as replay_routing

# Without the names above: `import *` must work where Transformers is not installed.
__all__ = [
    "Activation",
    "LoRA",
    "MoE",
    "QuantizedWeight",
    "Routing",
    "autotune",
    "fused_experts",
    "fused_moe",
    "load_balancing_loss",
    "offload",
    "options",
    "parallel",
    "quantize",
    "route",
    "set_options",
    "stages",
    "update_selection_bias",
]


def __getattr__(name: str) -> Any:
    """Import Transformers at its first use, since it is optional and takes seconds."""
    if name not in ("enable", "disable", "load", "load_tokenizer", "record_routing", "replay_routing"):
        raise AttributeError(f"module 'moefuse' has no attribute {name!r}")
    try:
        return getattr(import_module(".integrations.transformers", __name__), name)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "transformers":
            raise
        raise ImportError(f"moefuse.{name} needs Transformers 5.17 or later: install moefuse[transformers]") from error
