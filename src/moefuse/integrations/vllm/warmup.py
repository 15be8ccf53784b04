"""Compiles the kernel variants of all batch sizes side by side, so that no capture or request waits for one."""

import logging
import os
import time
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from ...backends.cuda import sm90
from ...backends.cuda.launcher import sm_count
from ...backends.cuda.matrices import Gemms
from ...backends.cuda.nvrtc import cached_binary
from ...backends.cuda.variant import variant_of
from ...ops.signature import signature_of
from ...problem import Problem
from .settings import log_once

Calls = Sequence[tuple[Problem, range]]  # Each is a problem of one token, and the token counts that it will have.
_compiled: set[Hashable] = set()


def compile_kernels(calls: Calls) -> None:
    """Fill the cache on disk. NVRTC releases the GIL, so threads suffice."""
    key = tuple((signature_of(problem), sizes) for problem, sizes in calls)
    if key in _compiled:
        return
    started, headers = time.perf_counter(), headers_of(calls, sm_count(calls[0][0].x.device))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(partial(cached_binary, sm90.backend), headers))
    _compiled.add(key)
    log_once(
        logging.INFO, f"moefuse has {len(headers)} kernel variants ready after {time.perf_counter() - started:.1f} s"
    )


def headers_of(calls: Calls, sms: int) -> set[str]:
    """Return the default schedules' variants. A schedule holds from some T up, so a few counts in each octave do."""
    variants = set()
    for problem, sizes in calls:
        samples = {*sizes[:1], *sizes[-1:], *(int(2 ** (eighth / 8)) for eighth in range(8 * sizes.stop.bit_length()))}
        for tokens in filter(sizes.__contains__, samples):
            p = problem.replace(x=problem.x.expand(tokens, -1))
            schedule = sm90.backend.schedules(p)[0]
            variants.add(variant_of(sm90.backend, p, Gemms.forward(p), schedule, min(sms, p.options.max_sms or sms)))
    return {variant.header() for variant in variants}
