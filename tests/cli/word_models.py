"""Tiny models with a tokenizer of 32 words."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

WORDS = [f"w{number}" for number in range(32)]
SMALL = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": len(WORDS)}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3, "eos_token_id": None}


def save_model(folder, model_type, shard_size="1GB", **changes):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "w7 {{ messages[0].content }} w8"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **SMALL | changes)
    )
    model.save_pretrained(folder, max_shard_size=shard_size)
    return model.eval()
