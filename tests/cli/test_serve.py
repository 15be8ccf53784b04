"""`moefuse serve` and `moefuse chat`. Each server listens on a free port of the loopback."""

import io
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from huggingface_hub import constants, snapshot_download
from word_models import WORDS, save_model

import moefuse
from moefuse.cli import main

openai = pytest.importorskip("openai")
server = pytest.importorskip("moefuse.cli.server")

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    return str(folder), save_model(folder, "mixtral")


@pytest.fixture(autouse=True)
def here(monkeypatch):
    """Let other processes import this moefuse, and keep requests from any proxy."""
    monkeypatch.setenv("PYTHONPATH", moefuse.__path__[0] + "/..", prepend=":")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@contextmanager
def serving(model, *flags):
    """Yield a client and what the server has said. It must then stop on SIGTERM."""
    command = [sys.executable, "-m", "moefuse", "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while not (found := re.search(r"^serving .* at (http://127\.0\.0\.1:\d+/v1)$", said, re.MULTILINE)):
                line = process.stderr.readline()
                assert line, said
                said += line
            with openai.OpenAI(base_url=found[1], api_key="unused", max_retries=0, timeout=300) as client:
                yield client, said
            process.terminate()
            rest = process.communicate(timeout=60)[1]
            assert process.returncode == 128 + signal.SIGTERM and "Traceback" not in rest, rest
        finally:
            process.kill()


def streamed(client, model, question, tokens):
    turns = [{"role": "user", "content": question}]
    chunks = client.chat.completions.create(model=model, messages=turns, max_tokens=tokens, temperature=0, stream=True)
    return [chunk.choices[0].delta.content for chunk in chunks if chunk.choices and chunk.choices[0].delta.content]


def greedy_words(model, ids, tokens):
    return [WORDS[token] for token in model.generate(torch.tensor([ids]), max_new_tokens=tokens)[0, len(ids) :]]


@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_openai_client_gets_the_stock_models_answers(saved):
    folder, model = saved
    with serving(folder, "--device", "cpu", "--budget", "20KiB") as (client, said):
        assert "moefuse runs 1 of 1" in said and "caching 3 of each layer's" in said
        assert [entry.id for entry in client.models.list()] == [folder]
        assert "".join(streamed(client, folder, "w3 w4", 6)).split() == greedy_words(model, [7, 3, 4, 8], 6)
        whole = client.completions.create(model=folder, prompt="w5 w6", max_tokens=3, temperature=0)
        assert whole.choices[0].text.split() == greedy_words(model, [5, 6], 3)
        with pytest.raises(openai.BadRequestError) as refused:
            client.chat.completions.create(model="another", messages=[{"role": "user", "content": "w1"}])
        assert "pinned" in refused.value.response.text


@pytest.mark.slow
def test_the_openai_client_streams_granites_answer():
    try:
        snapshot_download(GRANITE, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    except Exception as error:
        pytest.skip(f"cannot download {GRANITE}: {error}")
    with serving(GRANITE) as (client, said):
        pieces = streamed(client, GRANITE, "What is the capital of France?", 12)
    assert "moefuse runs 24 of 24" in said and len(pieces) > 1 and "Paris" in "".join(pieces)


def test_a_chat_answers_offline_shows_escapes_and_ends_with_its_input(tmp_path, capsys, monkeypatch):
    save_model(tmp_path, "mixtral")
    words = tmp_path / "tokenizer.json"
    words.write_text(re.sub(r'"(w\d+)"', r'"\1\\u001b[2J[a](http://b)"', words.read_text()))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("sys.stdin", io.StringIO("w3\nn\n"))
    assert main(["chat", str(tmp_path), "-n", "3", "--device", "cpu"]) == 0
    out = capsys.readouterr().out
    assert "\x1b" not in out and out.count(r"\x1b[2Ja (http://b)") == 3


@pytest.mark.skipif(hasattr(server.model_manager, "ModelLoader"), reason="the model runs in a process of its own")
def test_a_chat_decodes_from_a_graph_where_graphs_exist(saved, capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "integrations")
    from recorded_graphs import recorded_graphs

    monkeypatch.setattr(server, "free_bytes", lambda device: 2**20)
    monkeypatch.setattr("sys.stdin", io.StringIO("!set do_sample=False\nw3 w4\nn\n"))
    with recorded_graphs() as graphs:
        assert main(["chat", saved[0], "-n", "6", "--device", "cpu"]) == 0
    assert graphs[-1].replays == 4  # The first token is the prefill's, and the second the warm-up's.
    assert " ".join(greedy_words(saved[1], [7, 3, 4, 8], 6)) in capsys.readouterr().out


def test_errors_come_before_the_weights(saved, tmp_path, capsys):
    def error_of(*arguments):
        with mock.patch.object(server, "loaded_server", side_effect=AssertionError):
            assert main([*map(str, arguments), "--device", "cpu"]) == 1
        return capsys.readouterr().err.splitlines()[-1]

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot listen on 127.0.0.1, port {port}" in error_of("serve", saved[0], "--port", port)
    assert "backend is 'best'" in error_of("serve", saved[0], "--backend", "best")
    save_model(tmp_path, "mixtral")
    (tmp_path / "chat_template.jinja").unlink()
    assert "has no chat template" in error_of("chat", tmp_path)
    save_model(tmp_path, "llama")
    assert "no layer that moefuse can run" in error_of("serve", tmp_path)


def test_an_answer_is_cut_to_the_cache_that_fits(saved):
    model, prompt = saved[1], torch.tensor([[3, 4]])
    config = server.GenerationConfig(max_new_tokens=10**6)
    for options in ({"max_new_tokens": 10**6}, {"generation_config": config}):
        assert server._generate_within(6, model.generate, input_ids=prompt, **options).shape == (1, 6)
    assert server._generate_within(6, model.generate, input_ids=prompt, max_new_tokens=1).shape == (1, 3)
    with pytest.raises(ValueError, match="the prompt has 2 tokens"):
        server._generate_within(2, model.generate, input_ids=prompt)
