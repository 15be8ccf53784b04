"""These requests measure a running engine's speed, its logprobs and its routing."""

import random
import time
from typing import Any
from unittest.mock import patch

BATCHES, PROMPT, STEPS, PREFILL = (1, 16, 128), 64, 64, 8192
Logprobs = list[tuple[int, float]]  # A sequence is a list of pairs of a token and its logprob.


def _generate(llm: Any, count: int, length: int, new: int, **options: int) -> list[Any]:
    """Sample with a seed for each request, since greedy decoding of random weights soon repeats one token."""
    from vllm import SamplingParams

    words = random.Random(count * length)
    prompts = [{"prompt_token_ids": words.choices(range(150_000), k=length)} for _ in range(count)]
    common = {"max_tokens": new, "ignore_eos": True, "detokenize": False, **options}
    return llm.generate(prompts, [SamplingParams(seed=n, **common) for n in range(count)], use_tqdm=False)


def _seconds(llm: Any, count: int, length: int, new: int) -> float:
    start = time.perf_counter()
    _generate(llm, count, length, new)
    return time.perf_counter() - start


def speeds(llm: Any, steps: int) -> dict[str, float]:
    """Return tokens per second for each workload. Decoding's time is what `steps` more tokens add to a call."""
    rates = {}
    for batch in BATCHES:
        short, long = _seconds(llm, batch, PROMPT, 2), _seconds(llm, batch, PROMPT, 2 + steps)
        rates[f"decode {batch}"] = batch * steps / (long - short)
    return {**rates, "prefill": PREFILL / min(_seconds(llm, 1, PREFILL, 1) for _ in range(2))}


def logprobs(llm: Any) -> dict[str, list[Logprobs]]:
    """Return the logprobs of one prompt, and of the tokens that a batch samples from its CUDA graph."""
    (read,), sampled = _generate(llm, 1, 512, 1, prompt_logprobs=0), _generate(llm, 16, PROMPT, 17, logprobs=0)

    def pairs(tokens: list[int], tables: list[dict[int, Any]]) -> Logprobs:
        return [(token, table[token].logprob) for token, table in zip(tokens[1:], tables[1:], strict=True)]

    decode = [pairs(request.outputs[0].token_ids, request.outputs[0].logprobs) for request in sampled]
    return {"prefill": [pairs(read.prompt_token_ids, read.prompt_logprobs)], "decode": decode}


def experts_of(llm: Any) -> dict[str, Any]:
    """Return which kernels run the experts, and how many experts of each layer a batch's last tokens choose."""
    from vllm.model_executor.layers.fused_moe.layer import MoERunner

    (layers,) = llm.apply_model(lambda model: [module for module in model.modules() if isinstance(module, MoERunner)])
    kernels = {type(layer._quant_method.moe_kernel.fused_experts).__name__ for layer in layers}
    chosen, apply = [], MoERunner._apply_quant_method

    def spy(layer: Any, *, router_logits: Any, **rest: Any) -> Any:
        chosen.append(router_logits[PROMPT - 1 :: PROMPT].topk(layer.moe_config.experts_per_token).indices)
        return apply(layer, router_logits=router_logits, **rest)

    with patch.object(MoERunner, "_apply_quant_method", spy):  # A batch this long replays no graph.
        _generate(llm, max(BATCHES), PROMPT, 1)
    touched = {batch: [len(set(ids[:batch].flatten().tolist())) for ids in chosen] for batch in BATCHES[1:]}
    return {"kernels": "+".join(sorted(kernels)), "touched": touched}
