"""Lays stacks out one expert after another, and pins them."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor


class _Pages(mmap.mmap):
    """Owns pinned memory of an exact size. Torch's own allocator would round it up to a power of two."""

    address = 0

    def __del__(self) -> None:
        if self.address:
            torch.cuda.cudart().cudaHostUnregister(self.address)


def _is_transposed(stack: Tensor) -> bool:
    return stack.dim() == 3 and not stack.is_contiguous() and stack.mT.is_contiguous()


def laid_out_like(stack: Tensor, memory: Tensor) -> Tensor:
    """View bytes as a stack of as many experts as fit. Matrices that are stored `[in, out]` stay so."""
    if _is_transposed(stack):
        return laid_out_like(stack.mT, memory).mT
    return memory.view(stack.dtype).view(-1, *stack.shape[1:])


def bytes_of(stack: Tensor) -> Tensor:
    """View a stack that `laid_out_like` made as `[experts, bytes]`."""
    return (stack.mT if _is_transposed(stack) else stack).detach().view(len(stack), -1).view(torch.uint8)


def pinned(stack: Tensor) -> Tensor:
    """Return the stack where a GPU can read it, which is itself if it is there already."""
    if stack.is_pinned() and (stack.is_contiguous() or _is_transposed(stack)):
        return stack
    pages = _Pages(-1, stack.nbytes, access=mmap.ACCESS_COPY)
    memory = torch.frombuffer(pages, dtype=torch.uint8).zero_()  # All threads fault the pages in. The driver uses one.
    if int(status := torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), stack.nbytes, 0)):
        with suppress(RuntimeError):  # The next launch would report this error again.
            torch.zeros(1, device="cuda")
        raise MemoryError(torch.cuda.cudart().cudaGetErrorString(status))
    pages.address = memory.data_ptr()
    return laid_out_like(stack, memory).copy_(stack.detach())
