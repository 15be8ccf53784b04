"""Groups within the world, and ranks that fail."""

import sys
from datetime import timedelta

import pytest
import torch.distributed as dist
from call_checks import check_a_capacity_that_suffices, check_adapters  # noqa: F401
from comparison import MODES, assert_like_one_process, small_case
from layer_checks import *  # noqa: F403
from packed_checks import *  # noqa: F403
from state_checks import check_checkpoints_hold_the_whole_layer, check_ddp_and_fsdp2_need_no_recipe  # noqa: F401
from support import module_of

from moefuse.parallel import ExpertParallel


def check_groups_of_two_ranks_and_of_one(_):
    groups = dist.new_group([0]), dist.new_group([1, 2])
    own, other = groups if dist.get_rank() == 0 else reversed(groups)
    for mode in MODES:
        assert_like_one_process(small_case(shared_width=8), mode, own)
    with pytest.raises(TypeError, match="a process group that this process is in"):
        ExpertParallel(module_of(small_case()), other)


def check_a_rank_that_stalls(_):
    case = small_case()
    for mode in MODES:
        group = dist.new_group()
        layer = ExpertParallel(module_of(case), group, tokens=mode)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1), group)  # not before: a busy machine builds slowly
        if dist.get_rank() != 2:
            with pytest.raises(RuntimeError, match=r"(?i)timed out|timeout|closed"):
                layer(case["x"])
        dist.barrier()


def check_a_rank_that_dies(_):
    case = small_case()
    layers = [ExpertParallel(module_of(case), dist.new_group(timeout=timedelta(seconds=60)), tokens=m) for m in MODES]
    dist.barrier()
    if dist.get_rank() == 2:
        sys.exit()
    for layer in layers:
        with pytest.raises(RuntimeError, match="gloo"):
            layer(case["x"])
