"""`vllm serve` with the plug-in, over HTTP on loopback. It needs a whole vLLM, with its server's dependencies."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from importlib.util import find_spec

import pytest
import torch
from safetensors.torch import save_file
from support import normal

whole_vllm = pytest.mark.skipif(not all(map(find_spec, ("vllm", "uvicorn"))), reason="needs vLLM and its server")
pytestmark = [pytest.mark.gpu, pytest.mark.slow, whole_vllm]

LAYERS, HIDDEN, WIDTH, EXPERTS, WORDS = 2, 512, 256, 16, 512
CONFIG = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "dtype": "bfloat16"}
CONFIG |= {"num_hidden_layers": LAYERS, "hidden_size": HIDDEN, "vocab_size": WORDS, "max_position_embeddings": 1024}
CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 128, "tie_word_embeddings": False}
CONFIG |= {"num_experts": EXPERTS, "num_experts_per_tok": 4, "moe_intermediate_size": WIDTH, "norm_topk_prob": True}
# The lengths reach each of the kernels' schedules, and both sides of the 512 tokens up to which the router is fused.
PROMPTS = [
    torch.randint(WORDS, (length,), generator=torch.Generator().manual_seed(length)).tolist()
    for length in (1, 3, 9, 17, 40, 100, 300, 700)
]
NEW_TOKENS = 16


def write_checkpoint(folder):
    layer = {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"} | {"mlp.gate": (EXPERTS, HIDDEN)}
    layer |= {f"self_attn.{name}_norm": (128,) for name in "qk"}
    layer |= {f"{name}_layernorm": (HIDDEN,) for name in ("input", "post_attention")}
    for name, shape in {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}.items():
        layer |= {f"mlp.experts.{expert}.{name}_proj": shape for expert in range(EXPERTS)}
    shapes = {f"model.layers.{index}.{name}": shape for index in range(LAYERS) for name, shape in layer.items()}
    shapes |= {"model.norm": (HIDDEN,), "lm_head": (WORDS, HIDDEN)}
    tensors = {"model.embed_tokens": normal(WORDS, HIDDEN)}
    for seed, (name, shape) in enumerate(shapes.items(), 1):
        tensors[name] = torch.ones(shape) if len(shape) == 1 else normal(*shape, seed=seed) * shape[1] ** -0.5
    folder.mkdir()
    save_file({f"{name}.weight": tensor.bfloat16() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))


@contextlib.contextmanager
def serving(folder, **variables):
    """Start a server on a new checkpoint in `folder / "model"`, and give a function that completes a prompt."""
    write_checkpoint(folder / "model")
    (installed := folder / "moefuse_plugin-0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: moefuse-plugin\nVersion: 0\n")
    (installed / "entry_points.txt").write_text("[vllm.general_plugins]\nmoefuse = moefuse.integrations.vllm:register")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = f"--host 127.0.0.1 --port {port} --skip-tokenizer-init --max-num-seqs 8 --max-num-batched-tokens 2048 "
    arguments += f"--kv-cache-memory-bytes {2**27} --gpu-memory-utilization 0.02 --no-enable-prefix-caching"
    variables |= {"VLLM_PLUGINS": "moefuse", "MOEFUSE_VLLM": "always", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
    variables |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    variables |= {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    variables["PYTHONPATH"] = os.pathsep.join([str(folder), *sys.path])

    def complete(prompt):
        request = {"prompt": prompt, "max_tokens": NEW_TOKENS, "ignore_eos": True, "seed": len(prompt), "logprobs": 0}
        request |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(request), {"Content-Type": "application/json"})
            answer = json.load(connection.getresponse())
        assert "choices" in answer, answer
        return answer["choices"][0]["token_ids"], answer["choices"][0]["logprobs"]["token_logprobs"]

    def is_healthy():
        with contextlib.suppress(OSError), contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=5)) as probe:
            probe.request("GET", "/health")
            return probe.getresponse().status == 200

    with (log := folder / "server.log").open("w") as output:
        server = subprocess.Popen(
            [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder / "model", *arguments.split()],
            env={"VLLM_CACHE_ROOT": str(folder / "cache"), **os.environ, **variables},
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 600
        while not is_healthy():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield complete
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def all_at_once(complete):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        return list(pool.map(complete, PROMPTS))


@torch.inference_mode()
def mean_gap(folder, answers):
    """Return how far the answers' logprobs are from those of Transformers in float32."""
    from transformers import Qwen3MoeForCausalLM

    model = Qwen3MoeForCausalLM.from_pretrained(folder / "model", dtype=torch.float32, experts_implementation="eager")
    gaps = []
    for prompt, (tokens, logprobs) in zip(PROMPTS, answers, strict=True):
        logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, -NEW_TOKENS:]
        gaps.append(logits.log_softmax(1)[range(NEW_TOKENS), tokens] - torch.tensor(logprobs))
    return torch.cat(gaps).abs().mean()


def test_concurrent_requests_get_the_models_logprobs(tmp_path):
    with serving(tmp_path) as complete:
        answers = all_at_once(complete)
    assert "moefuse runs the router and the experts as one call" in (tmp_path / "server.log").read_text()
    assert mean_gap(tmp_path, answers) < 0.02


def test_a_request_has_the_same_bits_alone_and_in_a_batch(tmp_path):
    with serving(tmp_path, VLLM_BATCH_INVARIANT="1") as complete:
        together, alone = all_at_once(complete), [complete(prompt) for prompt in PROMPTS]
    assert "moefuse runs the experts on" in (tmp_path / "server.log").read_text()
    assert together == alone
    assert mean_gap(tmp_path, alone) < 0.02
