"""Models in bfloat16, measured against their float32 selves. The GPU's cases also run on the CPU."""

import copy

import pytest
import torch
import transformers
from tiny_models import HIDDEN, NO_SHARED, assert_match, blocks_of, fused_calls, tiny_model, tokens

import moefuse

EPS = torch.finfo(torch.bfloat16).eps
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PASSAGE = """\
A lighthouse keeper had three duties: to keep the lamp burning from dusk to dawn, to wind the clockwork that
turned the lens, and to write down the weather every four hours. When electricity reached the coast, the first two
went to machines. The third survived for decades, since nobody trusted a machine to say whether it was foggy.

def mean(values):
    if not values:
        raise ValueError("there are no values")
    return sum(values) / len(values)

Question: a train leaves at 9:40 and arrives at 11:15. How long is the journey? Answer: one hour and 35 minutes."""

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def exact_and_enabled(model_type, device):
    """An eager float32 model on the CPU, and an enabled bfloat16 one with the very same weights."""
    exact = tiny_model(model_type).bfloat16().float()
    model = copy.deepcopy(exact).to(device, torch.bfloat16)
    backends = {layer.backend for layer in moefuse.enable(model).layers}
    assert backends <= ({"cpu"} if device == "cpu" else {"hopper", "triton"})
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
    """Each sampled MoE block must be closer. The logits' error is mostly attention's, and tokens that rounding
    sends to other experts make it noisy: on one passage, two stock implementations differ by up to 23%."""
    try:
        ids = transformers.AutoTokenizer.from_pretrained(GRANITE)(PASSAGE, return_tensors="pt").input_ids
        model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot download {GRANITE}: {error}")
    inputs = []
    hooks = [b.register_forward_pre_hook(lambda _, args: inputs.append(args[0].bfloat16())) for b in blocks_of(model)]
    exact_logits = model(ids).logits
    for hook in hooks:
        hook.remove()

    def block_outputs(model):
        return [block(x.to(model.dtype)) for block, x in list(zip(blocks_of(model), inputs, strict=True))[::4]]

    exact_blocks = block_outputs(model)
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16)

    def errors(name):
        pairs = zip([model(ids).logits, *block_outputs(model)], [exact_logits, *exact_blocks], strict=True)
        found = torch.stack([(actual.float() - exact).norm() / exact.norm() for actual, exact in pairs])
        print(f"{name}: relative error of the logits {found[0]:.4f}, of the blocks {found[1:].numpy().round(4)}")
        return found

    stock = errors("stock")
    moefuse.enable(model)
    with fused_calls() as calls:
        fused = errors("moefuse")
    assert calls == [NO_SHARED] * (len(inputs) + len(exact_blocks))
    assert (fused[1:] <= stock[1:]).all()
    assert fused[0] <= 1.1 * stock[0]
