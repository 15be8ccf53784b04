"""`moefuse generate` streams a model's answer and times it."""

import sys
import time
from functools import partial
from typing import Annotated, Any

import torch
import typer

from ..checkpoints.files import Files
from ..checkpoints.gguf import GgufFile, is_gguf
from ..settings import options
from ..text import printable
from .common import BackendOption, DeviceOption, Dtype, Format, device_name, require, use_device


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
    model: Annotated[str, typer.Argument(help="A folder, a GGUF file or a Hugging Face Hub id.")],
    prompt: Annotated[str, typer.Argument(help="The text to answer or continue; - reads standard input.")],
    max_new_tokens: Annotated[int, typer.Option("--max-new-tokens", "-n", min=1)] = 128,
    compare: Annotated[bool, typer.Option("--compare", help="Also run the stock model.")] = False,
    raw: Annotated[bool, typer.Option("--raw", help="Skip the model's chat template.")] = False,
    quantize: Annotated[Format | None, typer.Option(help="Quantize the routed experts to this format.")] = None,
    quantize_dense: Annotated[Format | None, typer.Option(help="Quantize the other matrices to this format.")] = None,
    gguf_file: Annotated[str | None, typer.Option(help="The GGUF file to take from the folder or the Hub.")] = None,
    dtype: Annotated[Dtype | None, typer.Option(help="By default the checkpoint's.")] = None,
    device: DeviceOption = "auto",
    backend: BackendOption = "auto",
) -> None:
    """Stream a model's greedy answer, and report tokens per second."""
    prompt = sys.stdin.read() if prompt == "-" else prompt
    if not prompt.strip():
        raise ValueError("the prompt is empty")
    for package in ("transformers", "accelerate"):
        require(package, "transformers")
    from transformers import TextStreamer

    from ..integrations.transformers import disable, enable, load
    from ..integrations.transformers.pretrained import printable_logs

    class Printer(TextStreamer):
        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            super().on_finalized_text(printable(text), stream_end)

    with options(backend=backend), printable_logs():
        place = use_device(device)
        tokenizer, inputs = _prepare(model, gguf_file, prompt, raw)
        formats = {"quantize": quantize and quantize.value, "quantize_dense": quantize_dense and quantize_dense.value}
        loaded = load(model, gguf_file=gguf_file, device=place, dtype=dtype.in_torch if dtype else None, **formats)
        inputs = inputs.to(place)
        report = enable(loaded)
        if not any(layer.fused for layer in report.layers):
            raise ValueError(f"{model} has no layer that moefuse can run: {report}")
        _note(f"{report}\non {device_name(place)}, in {str(loaded.dtype).removeprefix('torch.')}\n")
        printer = Printer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        ours = _timed(loaded, inputs, max_new_tokens, printer)
    _note(f"\nmoefuse: {ours}")
    if compare:
        disable(loaded)
        stock = _timed(loaded, inputs, max_new_tokens)
        _note(f"stock:   {stock}\n{_comparison(ours, stock)}")


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr)  # standard output carries the answer alone


def _prepare(model: str, gguf_file: str | None, prompt: str, raw: bool) -> tuple[Any, Any]:
    """Return the tokenizer and the prompt's tokens, refusing all that can be refused without the weights."""
    from transformers import logging

    from ..integrations.transformers import load_tokenizer
    from ..integrations.transformers.gguf import gguf_skeleton
    from ..integrations.transformers.patching import moe_layers
    from ..integrations.transformers.pretrained import failing_to, meta_model, model_config

    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    if gguf_file is not None or is_gguf(model):
        skeleton, _ = gguf_skeleton(GgufFile(model, gguf_file))
    else:
        skeleton = meta_model(files := Files(model), model_config(files))
    if not any(moe_layers(skeleton)):
        raise ValueError(f"{model} has no layer that moefuse can run; expected a model with experts")
    tokenizer = load_tokenizer(model, gguf_file=gguf_file, clean_up_tokenization_spaces=False)
    with failing_to(f"apply the tokenizer and chat template of {model}"):
        inputs = _encode(tokenizer, prompt, raw)
    if inputs["input_ids"].numel() == 0:
        raise ValueError("the tokenizer makes no tokens of the prompt; the checkpoint may lack its tokenizer files")
    return tokenizer, inputs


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
