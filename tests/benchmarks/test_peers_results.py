"""These tests cover result files, and the ratios, tables and plot that are made from them."""

import subprocess
from dataclasses import asdict
from pathlib import Path

import pytest
from peers import plot, provenance, results, tables
from peers.results import Case, Measurement
from peers.summary import compare

ROOT = Path(__file__).parents[2]
RECORDED = ROOT / "benchmarks/h200.json"


def case(tokens=1, mode="bf16", **measured):
    return Case("mixtral", mode, tokens, 5.0, measured)


def run_of(*cases):
    return {"provenance": {"gpu": "A card", "commit": "abc123", "dirty": True}, "cases": list(map(asdict, cases))}


def test_the_readme_states_the_recorded_ratios():
    section = tables.report([results.read(RECORDED)]).split("## ")[2]
    rows = [line for line in section.splitlines() if line.endswith("x |")]
    assert rows and set(rows) <= set((ROOT / "README.md").read_text().splitlines())


def test_a_group_is_the_geometric_mean_against_each_cases_fastest_peer():
    first = case(1, moefuse=Measurement(10), vllm_triton=Measurement(80), transformers=Measurement(90))
    second = case(16, moefuse=Measurement(10), vllm_triton=Measurement(70), transformers=Measurement(5))
    report = tables.report([run_of(first, second)])
    assert "| bfloat16 | 2.00x |" in report and "wins 1 of 2" in report
    assert "mixtral/bf16/16: moefuse takes 100.0% longer than Transformers" in report
    assert "A card, commit abc123 with changes" in report


@pytest.mark.parametrize("error", [0.013, float("nan")])
def test_a_wrong_result_does_not_count(error):
    wrong, right = Measurement(1, error=error), Measurement(10, error=0.011)
    assert compare(case(moefuse=right, vllm_triton=wrong, transformers=right)).peer == "transformers"
    ours_is_wrong = case(moefuse=wrong, vllm_triton=right)
    assert compare(ours_is_wrong) is None
    assert "moefuse is wrong on mixtral/bf16/1" in tables.report([run_of(ours_is_wrong)])


def test_a_win_within_the_spread_or_over_the_memory_allowance_is_named():
    def report(slowest_round, mib):
        ours = Measurement(10, mib=mib, rounds=[9, 10, slowest_round])
        return tables.report([run_of(case(moefuse=ours, marlin=Measurement(12, mib=100, rounds=[11, 12, 13])))])

    for remark in ("within the spread", "over the memory allowance"):
        assert remark in report(11.5, 127) and remark not in report(10.5, 125)


def test_a_file_keeps_every_figure(tmp_path):
    run = run_of(case(moefuse=Measurement(10.5, results.spread([10, 10.5, 12.625]), 0.003, 2.0, [10, 10.5, 12.625])))
    results.write(tmp_path / "new/run.json", {"provenance": run["provenance"]}, "cases", run["cases"])
    assert results.read(tmp_path / "new/run.json") == run
    assert run["cases"][0]["measured"]["moefuse"]["spread"] == 0.25


@pytest.mark.parametrize(("text", "message"), [("{", "is not JSON"), ("[]", "is not a result file")])
def test_another_file_is_refused(tmp_path, text, message):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(SystemExit, match=f"run.json {message}"):
        tables.main([str(tmp_path / "run.json")])


def test_a_case_is_not_counted_twice():
    with pytest.raises(SystemExit, match="more than one of the files"):
        tables.main([str(RECORDED), str(RECORDED)])


def test_the_plot_shows_the_share_of_the_roofline_of_right_results():
    cases = case(1, moefuse=Measurement(10)), case(16, moefuse=Measurement(20), marlin=Measurement(1, error=1))
    (panel,) = plot.draw(run_of(*cases)).axes
    assert [line.get_xydata().tolist() for line in panel.lines] == [[[1, 50], [16, 25]]]


def test_the_commit_comes_from_git_or_is_stated(tmp_path, monkeypatch):
    monkeypatch.setattr(provenance, "source_root", lambda: tmp_path)
    with pytest.raises(SystemExit, match="--commit"):
        provenance.provenance("A card", [], None, required=True)
    assert provenance.revision(tmp_path, "abc123-dirty") == {"commit": "abc123", "dirty": True}

    git = ["git", "-C", str(tmp_path), "-c", "user.name=a", "-c", "user.email=a@example.org"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "--no-gpg-sign", "-m", "Start"], check=True)
    head = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert provenance.revision(tmp_path, None) == {"commit": head, "dirty": False}
    (tmp_path / "new.py").touch()
    assert provenance.revision(tmp_path, None) == {"commit": head, "dirty": True}
