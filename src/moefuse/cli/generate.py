"""`moefuse generate` streams a model's answer and times it."""

import sys
import time
from functools import partial
from typing import Annotated, Any

import torch
import typer

from ..settings import options
from ..text import printable
from .common import BackendOption, DeviceOption, PrecisionOption, require, use_device
from .models import (
    BudgetOption,
    DtypeOption,
    GgufFileOption,
    ModelArgument,
    QuantizeDenseOption,
    QuantizeOption,
    Source,
    note,
    static_cache_bytes,
)


class _TimingStreamer:
    """This times tokens, which it receives as a Transformers streamer: the prompt first, then one at a time."""

    def __init__(self, printer: Any) -> None:
        self.printer = printer
        self.tokens: list[list[int]] = []
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.tokens.append(tokens.flatten().tolist())  # this waits for the device
        self.times.append(time.perf_counter())
        if self.printer is not None:
            self.printer.put(tokens)

    def end(self) -> None:
        if self.printer is not None:
            self.printer.end()

    @property
    def rates(self) -> dict[str, tuple[int, float]]:
        """Return each phase's tokens and tokens per second. The prefill gives the first new token."""
        prompt, steps = len(self.tokens[0]), len(self.tokens) - 2
        rates = {"prefill": (prompt, prompt / (self.times[1] - self.times[0]))}
        return rates | ({"decode": (steps, steps / (self.times[-1] - self.times[1]))} if steps else {})

    def __str__(self) -> str:
        return "; ".join(
            f"{phase} {count} tokens at {rate:.1f} tokens/s" for phase, (count, rate) in self.rates.items()
        )


def generate(
    model: ModelArgument,
    prompt: Annotated[str, typer.Argument(help="The text to answer or continue; - reads standard input.")],
    max_new_tokens: Annotated[int, typer.Option("--max-new-tokens", "-n", min=1)] = 128,
    compare: Annotated[bool, typer.Option("--compare", help="Also run the stock model.")] = False,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the model's chat template.")] = False,
    budget: BudgetOption = None,
    quantize: QuantizeOption = None,
    quantize_dense: QuantizeDenseOption = None,
    gguf_file: GgufFileOption = None,
    dtype: DtypeOption = None,
    device: DeviceOption = "auto",
    backend: BackendOption = "auto",
    precision: PrecisionOption = "auto",
) -> None:
    """Stream a model's greedy answer, and report tokens per second."""
    prompt = sys.stdin.read() if prompt == "-" else prompt
    if not prompt.strip():
        raise ValueError("the prompt is empty")
    for package in ("transformers", "accelerate"):
        require(package, "transformers")
    from transformers import TextStreamer

    from ..integrations.transformers import disable
    from ..integrations.transformers.pretrained import printable_logs

    class Printer(TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            super().on_finalized_text(printable(text), stream_end)

    with options(backend=backend, precision=precision), printable_logs():
        source = Source(model, gguf_file, use_device(device), dtype, quantize, quantize_dense, budget)
        inputs = _prompt_tokens(source, prompt, raw).to(source.device)
        if (chosen := source.chosen_budget()) is not None and compare:
            raise ValueError(
                "--compare needs the whole model on the device; expected no --budget, and a model that fits"
            )
        loaded = source.load(chosen)
        printer = Printer(source.tokenizer, skip_prompt=True, skip_special_tokens=True)
        static = {"cache_implementation": "static", "max_cache_len": inputs["input_ids"].shape[1] + max_new_tokens}
        ours = _timed(loaded, {**inputs, **static} if static_cache_bytes(loaded) else inputs, max_new_tokens, printer)
    note(f"\nmoefuse: {ours}")
    if compare:
        disable(loaded)
        stock = _timed(loaded, inputs, max_new_tokens)
        note(f"stock:   {stock}\n{_comparison(ours, stock)}")


def _prompt_tokens(source: Source, prompt: str, raw: bool) -> Any:
    from ..integrations.transformers.pretrained import failing_to

    tokenizer = source.tokenizer
    with failing_to(f"apply the tokenizer and chat template of {source.name}"):
        inputs = _encode(tokenizer, prompt, raw)
    if inputs["input_ids"].numel() == 0:
        raise ValueError("the tokenizer makes no tokens of the prompt; the checkpoint may lack its tokenizer files")
    return inputs


def _encode(tokenizer: Any, prompt: str, raw: bool) -> Any:
    chat = tokenizer.chat_template and not raw
    if chat:
        turns = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    return tokenizer(prompt, add_special_tokens=not chat, return_token_type_ids=False, return_tensors="pt")


def _timed(model: Any, inputs: Any, tokens: int, printer: Any = None) -> _TimingStreamer:
    """Time greedy generation after a warm-up, which compiles the kernels and pages the weights in."""
    greedy, run = partial(model.generate, **inputs, do_sample=False, num_beams=1), _TimingStreamer(printer)
    greedy(max_new_tokens=2)
    greedy(max_new_tokens=tokens, streamer=run)
    return run


def _comparison(ours: _TimingStreamer, stock: _TimingStreamer) -> str:
    shared = (phase for phase in ours.rates if phase in stock.rates)
    speed = ", ".join(f"{phase} {ours.rates[phase][1] / stock.rates[phase][1]:.2f}x" for phase in shared)
    pairs = enumerate(zip(ours.tokens, stock.tokens, strict=False))
    parting = next((position for position, (a, b) in pairs if a != b), None)
    return f"moefuse against stock: {speed}; " + (f"the texts part at token {parting}" if parting else "the same text")
