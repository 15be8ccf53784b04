"""`moefuse serve` and `moefuse chat` run Transformers' server and chat on a model that moefuse loads."""

import ipaddress
import logging
import os
import threading
from contextlib import suppress
from typing import Annotated, Any
from unittest.mock import patch

import typer
from rich.markdown import Markdown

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
)

_LOOPBACK = "127.0.0.1"


def serve(
    model: ModelArgument,
    host: Annotated[str, typer.Option(help="The address to listen on. The server asks for no key.")] = _LOOPBACK,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    budget: BudgetOption = None,
    quantize: QuantizeOption = None,
    quantize_dense: QuantizeDenseOption = None,
    gguf_file: GgufFileOption = None,
    dtype: DtypeOption = None,
    device: DeviceOption = "auto",
    backend: BackendOption = "auto",
    precision: PrecisionOption = "auto",
) -> None:
    """Serve a model with the OpenAI API."""
    source = Source(model, gguf_file, use_device(device), dtype, quantize, quantize_dense, budget)
    _checked_tokenizer(source, backend, precision)
    from .server import base_url, listening_socket, loaded_server

    with listening_socket(host, port) as listener:
        server = loaded_server(source, backend, precision)
        if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            note(f"warning: whoever can reach {host} can use this server, which asks for no key")
        note(f"serving {model} at {base_url(listener)}")
        server.run([listener])  # A signal ends it with KeyboardInterrupt.
    raise OSError("the server stopped by itself; its log above says why")


def chat(
    model: ModelArgument,
    system_prompt: Annotated[str | None, typer.Option(help="The conversation's first message.")] = None,
    max_new_tokens: Annotated[int, typer.Option("--max-new-tokens", "-n", min=1, help="For each answer.")] = 2048,
    budget: BudgetOption = None,
    quantize: QuantizeOption = None,
    quantize_dense: QuantizeDenseOption = None,
    gguf_file: GgufFileOption = None,
    dtype: DtypeOption = None,
    device: DeviceOption = "auto",
    backend: BackendOption = "auto",
    precision: PrecisionOption = "auto",
) -> None:
    """Chat with a model in the terminal."""
    source = Source(model, gguf_file, use_device(device), dtype, quantize, quantize_dense, budget)
    if not _checked_tokenizer(source, backend, precision).chat_template:
        raise ValueError(f"{model} has no chat template; `moefuse generate` continues a text without one")
    from .server import base_url, listening_socket, loaded_server

    with listening_socket(_LOOPBACK, 0) as listener:
        server = loaded_server(source, backend, precision)
        for name in ("uvicorn.access", "uvicorn.error"):
            logging.getLogger(name).setLevel(logging.WARNING)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            _converse(model, base_url(listener), system_prompt, max_new_tokens)
        finally:
            server.should_exit = True
            thread.join()


def _checked_tokenizer(source: Source, backend: str, precision: str) -> Any:
    for package in ("transformers", "accelerate", "fastapi", "uvicorn", "openai", "requests"):
        require(package, "serve")
    from ..integrations.transformers.pretrained import printable_logs

    with options(backend=backend, precision=precision), printable_logs():
        return source.tokenizer


def _converse(model: str, url: str, system_prompt: str | None, max_new_tokens: int) -> None:
    """Run Transformers' chat. Its client is the Hub's, which must neither use a proxy nor think itself offline."""
    from huggingface_hub import constants
    from transformers.cli import chat

    with (
        patch.dict(os.environ, no_proxy="*"),
        patch.object(constants, "HF_HUB_OFFLINE", False),
        patch.object(chat, "Markdown", _harmless_markdown),
        suppress(EOFError),
    ):
        chat.Chat(model, url, [f"max_new_tokens={max_new_tokens}"], system_prompt=system_prompt)


def _harmless_markdown(text: str, **style: Any) -> Markdown:
    """Render text without passing its control characters on, and show where its links lead."""
    return Markdown(printable(text), hyperlinks=False, **style)
