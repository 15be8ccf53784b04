"""A model's routing is recorded while it samples, and replayed while it trains."""

from contextlib import contextmanager

import pytest
import torch
from tiny_models import EXPERTS, assert_match, blocks_of, results, tiny_model, tokens, transformers

import moefuse

PROMPT, NEW = 5, 6


def enabled(model_type="qwen2_moe", **changes):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip("it came in a later release")
    moefuse.enable(model := tiny_model(model_type, **changes))
    return model


def sample(model, **keywords):
    """Three prompts, two of them padded on the left. Return the sequences, their mask and their routing."""
    prompts, mask = tokens(PROMPT, 3), torch.arange(PROMPT) >= torch.tensor([[0], [2], [3]])
    torch.manual_seed(0)
    with moefuse.record_routing(model) as record:
        sequences = model.generate(prompts * mask, attention_mask=mask.long(), max_new_tokens=NEW, **keywords)
    return sequences, sequences.ne(0) | (torch.arange(PROMPT + NEW) >= PROMPT), record.ids


def forward(model, sequences, mask):
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return model(sequences, attention_mask=mask.long(), position_ids=positions, labels=sequences, use_cache=False)


@contextmanager
def block_calls(model):
    """Each block's inputs and outputs, by call."""
    calls = {block: [] for block in blocks_of(model)}

    def keep(block, args, output):
        calls[block].append((args[0], (output[0] if isinstance(output, tuple) else output).view_as(args[0])))

    hooks = [block.register_forward_hook(keep) for block in calls]
    yield calls
    for hook in hooks:
        hook.remove()


@pytest.mark.parametrize(
    "keywords",
    [{}, {"use_cache": False}, {"cache_implementation": "static"}, {"do_sample": True, "num_return_sequences": 2}],
    ids=str,
)
def test_the_record_is_what_one_pass_over_the_sequences_chooses(keywords):
    model = enabled()
    sequences, mask, ids = sample(model, **keywords)
    assert (ids.shape, ids.dtype) == ((len(sequences), PROMPT + NEW - 1, 2, 3), torch.int16)
    with moefuse.record_routing(model) as whole:
        forward(model, sequences, mask)
    assert torch.equal(ids[mask[:, :-1]], whole.ids[:, :-1][mask[:, :-1]])


def test_rejected_guesses_leave_no_trace():
    model, prompt = enabled(), tokens(4, 1).repeat(1, 3)
    with moefuse.record_routing(model) as record:
        sequences = model.generate(prompt, max_new_tokens=12, prompt_lookup_num_tokens=3)
    with moefuse.record_routing(model) as whole:
        model(sequences[:, :-1])
    assert torch.equal(record.ids[:, : sequences.shape[1] - 1], whole.ids)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("qwen2_moe", {}),
        ("deepseek_v3", {}),
        ("gpt_oss", {}),
        ("nemotron_h", {"moe_latent_size": 32, "layers_block_type": ["full_attention", "moe", "moe"]}),
        *(pytest.param(name, {}, marks=pytest.mark.slow) for name in ("inkling_text", "llama4_text", "longcat_flash")),
        *(pytest.param(name, {}, marks=pytest.mark.slow) for name in ("inkling2_text", "kolibri1")),
    ],
)
def test_every_moe_layer_gives_the_samplers_bits(model_type, changes, dtype):
    """Attention is not batch invariant, so each block is handed the inputs that it had while sampling."""
    model = enabled(model_type, **changes).to(dtype)
    with moefuse.options(batch_invariant=True):
        with block_calls(model) as sampled:
            sequences, mask, ids = sample(model, do_sample=True)
        sampled = {block: [torch.cat(each, 1) for each in zip(*calls, strict=True)] for block, calls in sampled.items()}
        for block in sampled:
            block.register_forward_pre_hook(lambda block, args: sampled[block][0].clone().requires_grad_())
            for name, bias in (*block.named_buffers(), *block.named_parameters()):
                if name.endswith("correction_bias"):  # It would choose other experts now, and weighs none.
                    bias.data.neg_()
        with moefuse.replay_routing(model.train(), ids), block_calls(model) as trained:
            forward(model, sequences[:, :-1], mask[:, :-1]).loss.backward()
    for block, [(_, output)] in trained.items():
        assert output.requires_grad and torch.equal(output, sampled[block][1])


def forced(model, ids):
    """A stock model whose routers are made to choose these experts, or their own for -1 and past the end."""

    def force(given):
        def hook(router, args, output):
            chosen = torch.where(given < 0, output[2], given)
            return output[0], output[0].softmax(-1).gather(1, chosen), chosen

        return hook

    ids = torch.nn.functional.pad(ids, (0, 0, 0, 0, 0, tokens().shape[1] - ids.shape[1]), value=-1)
    for block, given in zip(blocks_of(model), ids.long().flatten(0, 1).unbind(1), strict=True):
        block.gate.register_forward_hook(force(given))
    return model


def random_ids(positions, seed=0):
    ids = torch.rand(2, positions, 2, EXPERTS, generator=torch.Generator().manual_seed(seed)).topk(3).indices
    return ids.index_fill(1, torch.tensor([1]), -1) if positions < 7 else ids


@pytest.mark.parametrize("positions", [7, 6])
def test_replay_gives_the_gradients_of_a_forced_stock_model(positions):
    model, ids = enabled(), random_ids(positions)
    with moefuse.replay_routing(model, ids):
        replayed = results(model)
    assert_match(replayed, results(forced(tiny_model("qwen2_moe"), ids)))
    assert_match(results(model), results(tiny_model("qwen2_moe")))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_replays_its_own_batch_after_the_block_has_ended(reentrant):
    model, batches = enabled().train(), [random_ids(6, seed) for seed in (0, 1)]
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    losses, expected = [], [results(forced(tiny_model("qwen2_moe"), ids)) for ids in batches]
    for ids in batches:
        with moefuse.replay_routing(model, ids):
            losses.append(model(tokens(), labels=tokens(), use_cache=False).loss)
    sum(losses).backward()
    found = {f"gradient of {name}": parameter.grad for name, parameter in model.named_parameters()}
    assert_match(found, {name: expected[0][name] + expected[1][name] for name in found})


def test_replay_follows_a_cache():
    model, ids = enabled(), random_ids(7)
    with torch.no_grad(), moefuse.replay_routing(model, ids):
        cache = model(tokens()[:, :4]).past_key_values
        torch.testing.assert_close(model(tokens()[:, 4:], past_key_values=cache).logits, model(tokens()).logits[:, 4:])


def test_hash_layers_and_a_peft_model():
    peft = pytest.importorskip("peft")
    model = enabled("deepseek_v4", mlp_layer_types=["hash_moe", "moe"])
    table = blocks_of(model)[0].gate.tid2eid
    config = peft.LoraConfig(r=4, init_lora_weights=False, target_modules=[], target_parameters=["experts.down_proj"])
    model = peft.get_peft_model(model, config)
    with moefuse.record_routing(model) as record:
        expected = model(tokens()).logits
    assert torch.equal(record.ids[:, :, 0].long(), table[tokens()])
    with moefuse.replay_routing(model, record.ids[:, :-2]):
        torch.testing.assert_close(model(tokens()).logits, expected)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (random_ids(7)[:, :, :1], r"ids has shape \[2, 7, 1, 3\]; expected \[batch, positions, 2, k\]"),
        (random_ids(7).float(), "ids has dtype torch.float32"),
        (random_ids(7) + 1, "ids range from 1 to 8; expected -1 to 7"),
        (random_ids(7)[:1], "ids has 1 sequences; expected the batch's 2"),
        (random_ids(7)[..., :2], "ids has 2 experts for each token; expected 3"),
    ],
)
def test_bad_ids(ids, message):
    model = enabled()
    with pytest.raises((TypeError, ValueError), match=message), moefuse.replay_routing(model, ids):
        model(tokens())
    assert_match(results(model), results(tiny_model("qwen2_moe")))


def test_what_cannot_be_recorded_or_replayed_raises():
    model = enabled()
    with pytest.raises(ValueError, match="beam search"):
        sample(model, num_beams=2)
    with pytest.raises(ValueError, match=r"layers\.0\.mlp: its router is not fused"):
        sample(tiny_model("qwen2_moe"))
    with moefuse.record_routing(model) as record, pytest.raises(ValueError, match="already being recorded"):
        sample(model)
    with pytest.raises(ValueError, match="nothing was recorded"):
        _ = record.ids
    blocks_of(model)[1].gate.register_forward_hook(lambda *_: None)
    with (
        pytest.raises(ValueError, match=r"layers\.1\.mlp: .*Router has a hook"),
        moefuse.replay_routing(model, random_ids(7)),
    ):
        model(tokens())
