"""Models in bfloat16, measured against their float32 selves. The GPU's cases also run on the CPU."""

import copy
from pathlib import Path

import pytest
import torch
from tiny_models import HIDDEN, NO_SHARED, assert_match, blocks_of, fused_calls, tiny_model, tokens

import moefuse

transformers = pytest.importorskip("transformers")

EPS = torch.finfo(torch.bfloat16).eps
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PASSAGES = Path(__file__).with_name("passages.txt").read_text(encoding="utf-8").split("\n---\n")
PASSAGE_TOKENS = 88  # of each, to stay under five minutes on one core

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def exact_and_enabled(model_type, device):
    """An eager float32 model on the CPU, and an enabled bfloat16 one with the very same weights."""
    exact = tiny_model(model_type).bfloat16().float()
    model = copy.deepcopy(exact).to(device, torch.bfloat16)
    backends = {layer.backend for layer in moefuse.enable(model).layers}
    assert backends <= ({"cpu"} if device == "cpu" else {"hopper", "mma", "triton"})
    return exact, model


def typical_error(logits, exact):
    """The median token's relative error: rounding sends a few tokens to other experts, in any implementation."""
    return ((logits.float().cpu() - exact).norm(dim=-1) / exact.norm(dim=-1)).median()


@on_each_device
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
@torch.no_grad()
def test_against_eager(model_type, device):
    exact, model = exact_and_enabled(model_type, device)
    x = torch.randn(2, 7, HIDDEN).bfloat16()
    with fused_calls() as calls:
        actual, logits = blocks_of(model)[0](x.to(device)), model(tokens().to(device)).logits
    assert calls == [NO_SHARED] * 3
    expected = blocks_of(exact)[0](x.float())
    actual, expected = (y[0] if isinstance(y, tuple) else y for y in (actual, expected))
    assert_match({"block": actual.float().cpu()}, {"block": expected}, allowed=EPS)
    assert typical_error(logits, exact(tokens()).logits) < 3 * EPS


@on_each_device
@torch.no_grad()
def test_generate_with_a_static_cache(device):
    """On a GPU, Transformers compiles the decoding step and replays it as a CUDA graph."""
    torch.compiler.reset()
    exact, model = exact_and_enabled("qwen3_moe", device)
    how = {"backend": "eager", "mode": None} if device == "cpu" else {}
    compile_config = transformers.CompileConfig(fullgraph=True, **how)
    compile_config._compile_all_devices = True
    prompt = tokens().to(device)
    with fused_calls() as calls:
        generated = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=8,
            do_sample=False,
            cache_implementation="static",
            compile_config=compile_config,
            output_logits=True,
            return_dict_in_generate=True,
        )
    assert hasattr(model, "_compiled_call")
    assert set(calls) == {NO_SHARED} and len(calls) >= 4
    expected = exact(generated.sequences[:, :-1].cpu()).logits[:, -8:]
    assert typical_error(torch.stack(generated.logits, 1), expected) < 3 * EPS


@pytest.mark.slow
@torch.no_grad()
def test_granite_is_as_close_to_float32_as_stock_bfloat16():
    """The logits' error is mostly attention's, and tokens that rounding sends to other experts make it noisy.
    So it is taken over many kinds of text at once: on a single passage either model may come out ahead."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
        model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot download {GRANITE}: {error}")
    passages = [tokenizer(passage, return_tensors="pt").input_ids[:, :PASSAGE_TOKENS] for passage in PASSAGES]
    inputs = {block: [] for block in blocks_of(model)[::4]}
    hooks = [b.register_forward_pre_hook(lambda b, args: inputs[b].append(args[0].bfloat16())) for b in inputs]
    exact_logits = [model(ids).logits for ids in passages]
    for hook in hooks:
        hook.remove()
    inputs = [torch.cat(seen, 1)[:, ::4] for seen in inputs.values()]

    def block_outputs(model):
        return [block(x.to(model.dtype)) for block, x in zip(blocks_of(model)[::4], inputs, strict=True)]

    def norms(tensors):
        return torch.stack([tensor.double().norm() for tensor in tensors])

    exact_blocks = block_outputs(model)
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16)

    def errors(name):
        misses = norms(model(ids).logits - exact for ids, exact in zip(passages, exact_logits, strict=True))
        overall, each = misses.norm() / norms(exact_logits).norm(), misses / norms(exact_logits)
        blocks = norms(map(torch.sub, block_outputs(model), exact_blocks)) / norms(exact_blocks)
        print(f"{name}: relative error over {torch.cat(passages, 1).shape[1]} tokens of the logits {overall:.4f}")
        print(f"  by passage {each.numpy().round(4)}\n  of the blocks {blocks.numpy().round(4)}")
        return overall, blocks

    stock_logits, stock_blocks = errors("stock")
    moefuse.enable(model)
    with fused_calls() as calls:
        fused_logits, fused_blocks = errors("moefuse")
    assert calls == [NO_SHARED] * (len(passages) * len(blocks_of(model)) + len(inputs))
    assert (fused_blocks <= stock_blocks).all()
    assert fused_logits <= stock_logits
