"""Sets up the device and the CUDA streams that a backend runs on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from ..tensors import made_current
from ..torch_compat import disable_autocast


@contextmanager
def backend_context(device: torch.device) -> Iterator[None]:
    """Enter the state that a backend expects: its device is current, and autograd and autocast are off."""
    with made_current(device), torch.no_grad(), disable_autocast():
        yield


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
