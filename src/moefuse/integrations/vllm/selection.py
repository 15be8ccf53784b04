"""Put moefuse ahead of vLLM's own choice of an experts kernel. vLLM has no registry for those."""

import logging
import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.oracle import fp8, unquantized
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey

from .experts import MoefuseExperts

logger = logging.getLogger("vllm.moefuse")


@cache
def wrap_selectors() -> None:
    """Wrap vLLM's selectors, once. Under the name `TRITON`, vLLM leaves weights in the checkpoint's layout."""
    select_unquantized, select_fp8 = unquantized.select_unquantized_moe_backend, fp8.select_fp8_moe_backend

    @wraps(select_unquantized)
    def for_unquantized(moe_config: FusedMoEConfig) -> Any:
        if _takes("unquantized", moe_config, None, None):
            return unquantized.UnquantizedMoeBackend.TRITON, MoefuseExperts
        return select_unquantized(moe_config)

    @wraps(select_fp8)
    def for_fp8(
        config: FusedMoEConfig, weight_key: QuantKey | None, activation_key: QuantKey | None, *rest: Any, **named: Any
    ) -> Any:
        if _takes("FP8", config, weight_key, activation_key):
            return fp8.Fp8MoeBackend.TRITON, MoefuseExperts
        return select_fp8(config, weight_key, activation_key, *rest, **named)

    _rebind(for_unquantized, select_unquantized)
    _rebind(for_fp8, select_fp8)
    logger.info("moefuse is asked first for unquantized and FP8 experts, and leaves those of other formats to vLLM")


def _takes(kind: str, config: FusedMoEConfig, weight_key: QuantKey | None, activation_key: QuantKey | None) -> bool:
    supported, reason = MoefuseExperts.is_supported_config(
        MoefuseExperts, config, weight_key, activation_key, MoefuseExperts.activation_format()
    )
    experts = f"{kind} experts of {config.hidden_dim} x {config.intermediate_size_per_partition}"
    if supported:
        _log_once(logging.INFO, f"moefuse runs the {experts}")
    else:
        _log_once(logging.WARNING, f"moefuse leaves the {experts} to vLLM: {reason}")
    return supported


@cache
def _log_once(level: int, message: str) -> None:
    """Log a message once, since every layer of a model asks the same question."""
    logger.log(level, message)


def _rebind(wrapper: Callable[..., Any], original: Callable[..., Any]) -> None:
    """Replace a selector everywhere. vLLM's loaders import it by name, so they hold references of their own."""
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and getattr(module, "__dict__", {}).get(original.__name__) is original:
            setattr(module, original.__name__, wrapper)
