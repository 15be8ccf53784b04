"""vLLM imports this plug-in wherever moefuse is installed, so nothing of vLLM is imported until it is asked for."""

import logging
import os
import re

from .settings import log_once, mode, precision

__all__ = ["register"]

OLDEST, NEWEST = (0, 33), (0, 36)  # The tests run against these releases and those between them.


def register() -> None:
    """Register the plug-in if `VLLM_PLUGINS` names moefuse. This is the `vllm.general_plugins` entry point."""
    if "moefuse" not in os.environ.get("VLLM_PLUGINS", "").split(","):
        return
    from vllm import __version__ as version
    from vllm import envs

    from .interfaces import first_difference

    mode()
    precision()
    release = re.fullmatch(r"(\d+)\.(\d+)\.\d+(?:\.post\d+)?(?:\+.+)?", version)
    series = release and (int(release[1]), int(release[2]))
    if reason := "it is older than {}.{}".format(*OLDEST) if series and series < OLDEST else first_difference():
        log_once(logging.WARNING, f"moefuse leaves all layers to vLLM {version}: {reason}")
        return
    if not series or series > NEWEST:
        log_once(logging.WARNING, f"moefuse is not tested with vLLM {version}, but finds the interfaces that it uses")
    from .layers import register_layers

    envs.environment_variables["MOEFUSE_VLLM"] = mode  # vLLM keys its compiled graphs by these, and they depend on it.
    envs.environment_variables["MOEFUSE_VLLM_PRECISION"] = precision
    register_layers()
