"""Time calls with cold caches, and measure what the device can do."""

import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...autotuning.clocks import Call, GraphClock, L2Flush

Forward = Callable[[Tensor], Tensor]

_ROUNDS, _LEAST_ROUNDS = 9, 3
_HOST_ROUNDS = 31  # a host's times vary more
_HOST_FLUSH_BYTES = 2**28
_BUDGET_SECONDS = 0.7  # for one timing's rounds, once the least number are done


class Rates(NamedTuple):
    bytes_per_second: float
    flops_per_second: float


class Timing(NamedTuple):
    seconds: float
    from_graph: bool


class Contender(NamedTuple):
    """This is a function to time. `predecessor` is the same function on other weights.

    Like the layer before it in a model, that one leaves the interpreter's own code and data in the caches.
    """

    forward: Forward
    predecessor: Forward | None = None


class Timer:
    """This times calls after a long read that flushes the caches, as the rest of a model would."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.on_gpu = device, device.type == "cuda"
        self._flush = L2Flush(device, 0 if self.on_gpu else _HOST_FLUSH_BYTES)

    def measure(self, forward: Forward, batches: Sequence[Tensor]) -> Timing:
        """Return the median time of one call. A GPU replays it from a CUDA graph, unless it waits for the host."""
        forward(batches[0])
        if self.on_gpu and not _waits_for_host(lambda: forward(batches[0])):
            replay = GraphClock(self.device).stopwatch([partial(forward, x) for x in batches])
            return Timing(statistics.median(_rounds(lambda _: replay())), True)
        return self._in_turns([Contender(forward)], batches)[0]

    def compare(self, contenders: Sequence[Contender], batches: Sequence[Tensor]) -> list[Timing]:
        """Measure several functions. On a CPU they take turns, so that a change in its speed affects them all."""
        if self.on_gpu:
            return [self.measure(contender.forward, batches) for contender in contenders]
        for contender in contenders:
            contender.forward(batches[0])
        return self._in_turns(contenders, batches)

    def _in_turns(self, contenders: Sequence[Contender], batches: Sequence[Tensor]) -> list[Timing]:
        times: list[list[float]] = [[] for _ in contenders]

        def one_round(number: int) -> float:
            x = batches[number % len(batches)]
            for own, (forward, predecessor) in zip(times, contenders, strict=True):
                self._flush.read()
                if predecessor is not None:
                    predecessor(x[:1])
                own.append(self._elapsed(partial(forward, x)))
            return statistics.mean(own[-1] for own in times)

        _rounds(one_round, _ROUNDS if self.on_gpu else _HOST_ROUNDS)
        return [Timing(statistics.median(own), False) for own in times]

    def rates(self, dtype: torch.dtype) -> Rates:
        """Measure the best rates of a long read and of a large dense GEMM."""
        data = torch.ones(2**16 if self.on_gpu else 2**15, 4096, device=self.device)
        read = min(self._best(data.sum), self._best(lambda: data @ data[0]))
        # A CPU without 16-bit arithmetic is fastest on operands that are upcast to float32.
        size, dtypes = (8192, {dtype}) if self.on_gpu else (1024, {dtype, torch.float32})
        gemm = min(self._gemm_seconds(size, operand) for operand in dtypes)
        return Rates(data.nbytes / read, 2 * size**3 / gemm)

    def _gemm_seconds(self, size: int, dtype: torch.dtype) -> float:
        left, right = torch.randn(2, size, size, device=self.device, dtype=dtype)
        return self._best(lambda: left @ right.T)

    def _best(self, call: Call) -> float:
        call()
        return min(_rounds(lambda _: self._elapsed(call)))

    def _elapsed(self, call: Call) -> float:
        if not self.on_gpu:
            began = time.perf_counter()
            call()
            return time.perf_counter() - began
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._flush.read()  # keeps the GPU busy while the host launches the call
        start.record()
        call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000


def _rounds(one_round: Callable[[int], float], most: int = _ROUNDS) -> list[float]:
    times: list[float] = []
    while len(times) < _LEAST_ROUNDS or (len(times) < most and sum(times) < _BUDGET_SECONDS):
        times.append(one_round(len(times)))
    return times


def _waits_for_host(call: Call) -> bool:
    """Tell by a trial whether the call synchronizes, since a capture that fails can leave the stream unusable."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return any("called a synchronizing" in str(warning.message) for warning in caught)
