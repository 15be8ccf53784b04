"""The user's cache of tuned choices."""

import json
import subprocess
import sys

import pytest
from support import CPU, layer_case, run
from toy_schedules import forget, toy  # noqa: F401

from moefuse import autotune
from moefuse.autotuning import tables

# ruff: noqa: F811 (a fixture's name is imported, then taken as an argument)

CASE = layer_case(CPU, hidden=32, width=32)


def tuned():
    with autotune() as tuner:
        run(CASE)
    return tuner.tuned, tuner.hits


def taken_by_a_new_process(toy):
    forget()
    return toy.taken(lambda: run(CASE))


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: "\udcff",
        lambda text: "[" * 100_000,
        lambda text: "[]",
        lambda text: '{"version": 2, "entries": []}',
        lambda text: text.replace('"version": 2', '"version": 3'),
        lambda text: text.replace('"seconds": 1.0', '"seconds": NaN'),
        lambda text: text.replace("\"'quick'\"", "[1]"),
        lambda text: text.replace("quick", "retired"),
        lambda text: text.replace("thread", "other device"),
    ],
)
def test_what_is_damaged_foreign_or_outdated_is_a_miss(toy, damage):
    tuned()
    assert taken_by_a_new_process(toy) == "quick"
    toy.file.write_text(damage(toy.file.read_text()), errors="surrogateescape")
    assert taken_by_a_new_process(toy) == "plain"
    assert [tuned(), tuned()] == [(1, 0), (0, 1)]
    assert taken_by_a_new_process(toy) == "quick"


def test_a_damaged_entry_spares_its_neighbours(toy):
    tuned()
    content = json.loads(toy.file.read_text())
    content["entries"]["other"] = 7
    toy.file.write_text(json.dumps(content))
    assert taken_by_a_new_process(toy) == "quick"


def test_a_cache_that_cannot_be_written_still_serves_the_process(toy):
    toy.file.parent.write_text("a file, where a folder should be")
    with pytest.warns(RuntimeWarning, match="this process alone"):
        assert tuned() == (1, 0)
    assert tuned() == (0, 1) and toy.taken(lambda: run(CASE)) == "quick"


SAVERS = """
import os, sys
from moefuse.autotuning.tables import Entry, user_cache
child = os.fork()
for number in range(40):
    user_cache().add({f"{child == 0} {number}": Entry(None, 1.0, 1.0)})
sys.exit(os.wait()[1] if child else 0)
"""


def test_two_processes_that_save_at_once_lose_nothing(toy, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    subprocess.run([sys.executable, "-c", SAVERS], check=True)
    assert len(tables.read(toy.file)) == 80
