import torch

from ..reference import ReferenceBackend


class _Absent(ReferenceBackend):
    def unavailable(self, device: torch.device) -> str | None:
        return "it is not part of this build"


backend = _Absent()
