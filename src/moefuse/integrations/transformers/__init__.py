"""Run Transformers models through moefuse. Importing this registers `experts_implementation="moefuse"`."""

from contextlib import suppress

from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .experts import NAME, experts_forward
from .loading import load, load_tokenizer
from .patching import disable, enable
from .replay import record_routing, replay_routing
from .saving import extend_save_pretrained

ALL_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, experts_forward)
extend_save_pretrained()

with suppress(ImportError):  # PEFT is optional.
    from .injection import extend_peft

    extend_peft()

__all__ = ["disable", "enable", "load", "load_tokenizer", "record_routing", "replay_routing"]
