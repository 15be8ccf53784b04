"""Two, three and four processes on gloo."""

from functools import cache
from pathlib import Path

import four_ranks
import pytest
import three_ranks
import transformers_ranks
import two_ranks
from processes import Launch, checks_of

MODULES = {2: two_ranks, 3: three_ranks, 4: four_ranks}


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return cache(lambda ranks: Launch(MODULES[ranks], ranks, tmp_path_factory.mktemp("ranks")))


@pytest.mark.xdist_group("processes")
@pytest.mark.parametrize(("ranks", "check"), [(n, check) for n in MODULES for check in checks_of(MODULES[n])])
def test_on_every_rank(ranks, check, launch):
    launch(ranks).assert_passed(check)


def test_transformers_own_expert_parallelism(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "integrations")
    Launch(transformers_ranks, 2, tmp_path).assert_passed("check_like_one_process")
