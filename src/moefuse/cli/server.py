"""Make Transformers' server hold one model of moefuse's. Importing this needs the `serve` extra."""

import socket
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import uvicorn
from transformers import GenerationConfig
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager

from ..integrations.transformers.pretrained import printable_logs
from ..settings import set_options
from .common import free_bytes, use_device
from .models import Source, static_cache_bytes

# Transformers 5.17 loads models in its manager. Later releases pickle a loader, and load in a process of its own.
_Stock: Any = getattr(model_manager, "ModelLoader", model_manager.ModelManager)


class _Loader(_Stock):
    """This loads `source`, whatever it is asked for. The server is pinned to that name."""

    source: Source
    options: dict[str, str]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "source": self.source, "options": self.options}

    def _load_model(self, *args: Any, **kwargs: Any) -> Any:
        use_device(str(self.source.device))
        set_options(**self.options)  # A block of options would not reach the server's threads.
        with printable_logs():
            model = self.source.load(self.source.chosen_budget())
        if position_bytes := static_cache_bytes(model):
            model.generation_config.cache_implementation = "static"
            positions = (free_bytes(model.device) or 0) * 3 // 4 // position_bytes  # The rest is for activations.
            model.generate = partial(_generate_within, positions, model.generate)
        return model

    def load_processor(self, *args: Any, **kwargs: Any) -> Any:
        return self.source.tokenizer

    _load_processor = load_processor

    def load_config(self, model_id: str) -> tuple[Any, GenerationConfig]:
        """Return the config, and no generation settings, so that the loaded model's own apply."""
        return self.source.skeleton().config, GenerationConfig()

    def load_model_streaming(self, model_id: str) -> Any:
        """Report on the one model, where Transformers 5.17 would load a copy for each name that it is sent."""
        return super().load_model_streaming(self.process_model_name(self.source.name))

    def get_gen_models(self) -> list[dict[str, Any]]:
        """List the one model, where Transformers 5.17 would list all that the user has ever downloaded."""
        return [{"id": self.source.name, "object": "model", "created": 0, "owned_by": "moefuse"}]


def _generate_within(positions: int, generate: Callable[..., Any], **options: Any) -> Any:
    """Generate no more than fits. A static cache is allocated whole, and is never smaller in a later call."""
    length, config = options["input_ids"].shape[-1], options.get("generation_config")
    if length >= positions:
        raise ValueError(
            f"the prompt has {length} tokens, and the GPU has room for {positions}; try a smaller --budget"
        )
    wanted = options.get("max_new_tokens") or getattr(config, "max_new_tokens", None) or positions
    if config is None:
        options["max_new_tokens"] = min(wanted, positions - length)
    else:
        config.max_new_tokens = min(wanted, positions - length)
    return generate(**options)


def listening_socket(host: str, port: int) -> socket.socket:
    """Take the port before the model is loaded, which is slow."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from error


def base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


def loaded_server(source: Source, backend: str, precision: str) -> uvicorn.Server:
    """Load the model, and return the server that `transformers serve` would run on it."""
    _Loader.source, _Loader.options = source, {"backend": backend, "precision": precision}
    with (
        patch.object(model_manager, _Stock.__name__, _Loader),
        patch.object(uvicorn.Server, "run", autospec=True) as run,
    ):
        Serve(source.name)
    return run.call_args.args[0]
