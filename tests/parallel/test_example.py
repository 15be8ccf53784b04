"""The example, under torchrun."""

import subprocess
import sys
from pathlib import Path

import pytest
from processes import environment

EXAMPLE = Path(__file__).parents[2] / "examples" / "expert_parallel.py"
GRANITE, QUESTION = "ibm-granite/granite-3.1-1b-a400m-instruct", "What is the capital of France?"


def stock_answer():
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
        model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE)
    except OSError as error:
        pytest.skip(f"cannot download {GRANITE}: {error}")
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=32, do_sample=False)
    return tokenizer.decode(ids[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)


@pytest.mark.slow
def test_granite_over_two_processes_gives_the_answer_of_one(tmp_path):
    expected = stock_answer()
    assert "Paris" in expected
    # Both torchrun and the ranks meet through files: a TCP store would listen on every interface.
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path / 'agent'}"]
    command = [*torchrun, EXAMPLE, QUESTION, f"--init-method={(tmp_path / 'ranks').as_uri()}"]
    variables = environment() | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert all(f"rank {rank} holds 16 of each layer's 32 experts" in done.stdout for rank in (0, 1))
    assert done.stdout.partition("answer: ")[2] == f"{expected}\n"
    print(done.stdout)
