"""The Mixture-of-Experts layer of language models, fused."""

from .activations import Activation
from .functional import fused_experts, fused_moe, route
from .layer import MoE
from .routing import Routing
from .settings import options, set_options

__all__ = ["Activation", "MoE", "Routing", "fused_experts", "fused_moe", "options", "route", "set_options"]
