"""Spreads one layer over several processes, on `torch.distributed`."""

from ..placement import Placement, fuse_shared_experts
from .expert_parallel import ExpertParallel

__all__ = ["ExpertParallel", "Placement", "fuse_shared_experts"]
