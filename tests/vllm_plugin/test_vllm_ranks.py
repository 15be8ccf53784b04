"""Tensor, expert and data parallelism, in two processes."""

import pytest
import vllm_ranks
from parallel.processes import Launch, checks_of
from vllm_worker import on_cpu

pytestmark = [pytest.mark.slow, on_cpu]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return Launch(vllm_ranks, 2, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("check", checks_of(vllm_ranks))
def test_two_ranks(launch, check):
    launch.assert_passed(check)
