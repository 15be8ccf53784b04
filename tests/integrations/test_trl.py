"""TRL's trainers do on packed experts what they do on the dequantized model."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from test_peft_packed import config, packed_stacks, pair, peft
from tiny_models import VOCABULARY, assert_match, transformers
from tokenizers import Tokenizer, models, pre_tokenizers

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

TEXTS = [" ".join(f"w{(7 * row + 3 * word) % 90 + 2}" for word in range(6)) for row in range(4)]


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{id}": id for id in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")


def settings(folder):
    """SGD keeps an error in a gradient in proportion, which Adam would not."""
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "bf16": False}
    steps = {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 2, "optim": "sgd", "learning_rate": 0.5}
    return {"output_dir": folder, **quiet, **steps}


def learned(trainer, **keywords):
    """Return what training added to each trainable parameter."""
    trained = {name: parameter for name, parameter in trainer.model.named_parameters() if parameter.requires_grad}
    before = {name: parameter.detach().clone() for name, parameter in trained.items()}
    trainer.train(**keywords)
    changes = {name: trainer.model.get_parameter(name).detach() - before[name] for name in trained}
    assert sum("experts" in name and bool(change.any()) for name, change in changes.items()) == 8
    return changes


def test_supervised_training_and_resuming(tmp_path):
    def trainer(model, name):
        torch.manual_seed(2)
        data, arguments = datasets.Dataset.from_dict({"text": TEXTS}), trl.SFTConfig(**settings(tmp_path / name))
        return trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer(), peft_config=config())

    model, stock = pair()
    whole = learned(trainer(model, "packed"))
    assert_match(whole, learned(trainer(stock, "stock")), 1e-3)
    assert len(packed_stacks(model)) == 4
    resumed = learned(trainer(pair()[0], "resumed"), resume_from_checkpoint=str(tmp_path / "packed/checkpoint-1"))
    assert_match(resumed, whole, 0)


@pytest.mark.parametrize("reference", ["the base model", "a second adapter"])
def test_grpo(reference, tmp_path):
    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    def trainer(model):
        torch.manual_seed(2)
        arguments = trl.GRPOConfig(**settings(tmp_path), num_generations=2, max_completion_length=3, beta=0.1)
        adapter = config()
        if reference == "a second adapter":
            model, adapter = peft.get_peft_model(model, adapter), None
        data = datasets.Dataset.from_dict({"prompt": TEXTS})
        return trl.GRPOTrainer(model, reward, arguments, data, processing_class=tokenizer(), peft_config=adapter)

    assert_match(*(learned(trainer(model)) for model in pair()), 1e-3)


@pytest.mark.slow
def test_the_example_learns_on_four_bit_granite(tmp_path):
    try:
        snapshot_download("ibm-granite/granite-3.1-1b-a400m-instruct")
    except OSError as error:
        pytest.skip(f"cannot download Granite: {error}")
    command = [sys.executable, Path(__file__).parents[2] / "examples/trl_finetune.py", f"--output={tmp_path}"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    print(done.stdout)
    steps, losses = zip(*re.findall(r"step (\d+): loss (\S+)", done.stdout), strict=True)
    assert steps == tuple("123456") and "resuming from step 3" in done.stdout
    assert float(losses[-1]) < 0.5 * float(losses[0])
    assert "Ottoline Quill" in done.stdout.partition("merged model:")[2]
