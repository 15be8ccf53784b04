"""Two processes on gloo."""

from pathlib import Path

import tuning_ranks


def test_ranks_share_the_work_and_agree(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "parallel")
    from processes import Launch, checks_of

    launch = Launch(tuning_ranks, 2, tmp_path)
    for check in checks_of(tuning_ranks):
        launch.assert_passed(check)
