"""vLLM imports this plug-in wherever moefuse is installed, so nothing of vLLM is imported until it is asked for."""

import logging
import os
import re

__all__ = ["register"]

logger = logging.getLogger("vllm.moefuse")  # under vLLM's, whose handler and level then apply


def register() -> None:
    """Register the plug-in if `VLLM_PLUGINS` names moefuse. This is the `vllm.general_plugins` entry point."""
    if "moefuse" not in os.environ.get("VLLM_PLUGINS", "").split(","):
        return
    from vllm import __version__ as version

    # The selectors that are wrapped are no public interface, and a development build may have other ones.
    if not re.fullmatch(r"0\.33\.\d+(\.post\d+)?(\+.+)?", version):
        logger.warning("moefuse leaves all experts to vLLM: its version is %s; expected a release of 0.33", version)
        return
    from .selection import wrap_selectors

    wrap_selectors()
