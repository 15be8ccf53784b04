"""Checks for two ranks, each with a cache of its own. They disagree on which schedule is the fastest."""

import pytest
import torch
import torch.distributed as dist
from support import CPU, layer_case, run
from toy_schedules import forget, toy_in

from moefuse import autotune


def case(tokens):
    return layer_case(CPU, tokens, hidden=32, width=32)


def tune_together(folder, counts, cached=((), ())):
    """Gives (tuned, hits), and the schedule that a new process takes at 1, 2, 4 and 8 tokens."""
    rank = dist.get_rank()
    with toy_in(folder / str(rank)) as toy:
        toy.seconds = {"plain": 3.0, "first": 1.0 + rank, "second": 2.0 - rank}
        with autotune():
            for tokens in cached[rank]:
                run(case(tokens))
        with autotune(group=dist.group.WORLD) as tuner:
            for tokens in counts[rank]:
                run(case(tokens))
            dist.all_reduce(torch.ones(1))  # a model's own collective meets none of the tuner's
        now = [toy.taken(lambda tokens=tokens: run(case(tokens))) for tokens in (1, 2, 4, 8)]
        forget()
        assert now == [toy.taken(lambda tokens=tokens: run(case(tokens))) for tokens in (1, 2, 4, 8)]
        return (tuner.tuned, tuner.hits), now


def check_each_times_half(folder):
    assert tune_together(folder / "half", [(1, 2, 4, 8)] * 2) == ((2, 2), ["first", "second"] * 2)


def check_only_one_has_a_cache(folder):
    counts = (1, 2, 4, 8)
    assert tune_together(folder / "one", [counts] * 2, [(), counts]) == ((0, 4), ["second"] * 4)


def check_caches_that_disagree(folder):
    assert tune_together(folder / "both", [(1,)] * 2, [(1,)] * 2) == ((0, 1), ["first", *["plain"] * 3])


def check_one_meets_nothing(folder):
    counts, taken = tune_together(folder / "idle", [(), (2, 8)])
    assert (counts, taken) == ((2 * dist.get_rank(), 0), ["plain", "second"] * 2)


def check_weights_freed_before_the_end(folder):
    with toy_in(folder / f"freed{dist.get_rank()}"), pytest.warns(RuntimeWarning, match="were freed"):
        with autotune(group=dist.group.WORLD) as tuner:
            run(layer := case(1 + dist.get_rank()))
            layer["down"].untyped_storage().resize_(0)
        assert (tuner.tuned, tuner.hits) == (0, 0)
