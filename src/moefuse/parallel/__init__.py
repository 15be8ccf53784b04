"""One layer over several processes, on `torch.distributed`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .placement import Placement, fuse_shared_experts

if TYPE_CHECKING:
    from .expert_parallel import ExpertParallel

__all__ = ["ExpertParallel", "Placement", "fuse_shared_experts"]


def __getattr__(name: str) -> Any:
    """`ExpertParallel` waits for its first use: it imports `MoE`, which imports this package."""
    if name != "ExpertParallel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(".expert_parallel", __name__).ExpertParallel
