"""Keeps the path under which pickles of release 0.1 name `Placement`."""

from ..placement import Placement as Placement
from ..placement import fuse_shared_experts as fuse_shared_experts
