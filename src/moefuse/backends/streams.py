"""Run a GPU's work side by side, in a way that a CUDA graph can capture."""

from collections.abc import Callable

import torch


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
