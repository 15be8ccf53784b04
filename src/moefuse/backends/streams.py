"""Sets up the device and the CUDA streams that a backend runs on."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from ..tensors import made_current
from ..torch_compat import disable_autocast

_Result = TypeVar("_Result")


@contextmanager
def backend_context(device: torch.device) -> Iterator[None]:
    """Enter the state that a backend expects: its device is current, and autograd and autocast are off."""
    with made_current(device), torch.no_grad(), disable_autocast():
        yield


@contextmanager
def capturing(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream | None = None, pool: Any = None) -> Iterator[None]:
    """Capture this thread's work. Python collects no garbage meanwhile: freeing any other graph would break it."""
    collects = gc.isenabled()
    gc.disable()
    try:
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            yield
    finally:
        if collects:
            gc.enable()


def on_forked_streams(launch: Callable[[int], None], count: int, most_streams: int) -> None:
    """Call `launch(0)` to `launch(count - 1)`, each on a stream that forks from the current one and joins it again.

    `launch` must not allocate: torch ties memory to the stream that asked for it.
    """
    current = torch.cuda.current_stream()
    # Torch deals streams out from pools. Those of default priority are likely to be in another thread's hands.
    streams = [torch.cuda.Stream(priority=-1) for _ in range(min(count, most_streams))]
    for stream in streams:
        stream.wait_stream(current)
    for index in range(count):
        with torch.cuda.stream(streams[index % len(streams)]):
            launch(index)
    for stream in streams:
        current.wait_stream(stream)


def begin_branch(call: Callable[[], _Result], forks: bool) -> Callable[[], _Result]:
    """Run `call`, on a stream of its own if `forks`. Return a function that joins that stream, and gives the result."""
    if not forks:
        result = call()
        return lambda: result
    current, stream = torch.cuda.current_stream(), torch.cuda.Stream(priority=-1)
    stream.wait_stream(current)
    with torch.cuda.stream(stream):
        result = call()

    def join() -> _Result:
        current.wait_stream(stream)
        return result

    return join
