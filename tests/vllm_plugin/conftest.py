import logging
from importlib import import_module

import pytest


@pytest.fixture(scope="session")
def in_a_worker(tmp_path_factory):
    with import_module("vllm_worker").worker(tmp_path_factory.mktemp("vllm")):
        yield


@pytest.fixture
def log(caplog, monkeypatch):
    """Give a function that returns the plug-in's lines so far."""
    import_module("moefuse.integrations.vllm.settings").log_once.cache_clear()
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    with caplog.at_level(logging.INFO, "vllm.moefuse"):
        yield lambda: [record.getMessage() for record in caplog.records if record.name == "vllm.moefuse"]
