"""`moefuse quantize` writes a quantized checkpoint."""

from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import track

from ..checkpoints import Checkpoint, write_quantized
from ..checkpoints.gguf import is_gguf
from .common import DeviceOption, Format, require, use_device
from .outputs import new_folder


def quantize(
    model: Annotated[str, typer.Argument(help="A folder, a GGUF file or a Hugging Face Hub id.")],
    out: Annotated[Path, typer.Argument(help="The folder to make.")],
    format: Annotated[Format, typer.Option(help="What to quantize the routed experts to.")],
    device: DeviceOption = "auto",
) -> None:
    """Write a compressed-tensors checkpoint of a model, with its routed experts quantized."""
    place, out = use_device(device), out.expanduser()
    with new_folder(out) as folder:
        layers = (_from_gguf if is_gguf(model) else _from_checkpoint)(model, folder, format.value, place)
        size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    print(f"wrote {out}: {layers} MoE layers in {format.value}, {size / 1e6:,.1f} MB; open it with moefuse.load")


def _from_checkpoint(model: str, folder: Path, format: str, device: torch.device) -> int:
    source, console = Checkpoint(model, copy=False), Console(stderr=True)
    layers, count = write_quantized(source, folder, format, device), len(source.blocks)
    return len(list(track(layers, "Quantizing", count, console=console, disable=not console.is_terminal)))


def _from_gguf(model: str, folder: Path, format: str, device: torch.device) -> int:
    """Quantize an unquantized file on the CPU, by way of its Transformers model, which names the tensors."""
    require("transformers", "transformers")
    from ..integrations.transformers import enable, load, load_tokenizer

    load_tokenizer(model).save_pretrained(folder)
    loaded = load(model, quantize=format)
    loaded.save_pretrained(folder)
    return len(enable(loaded).layers)
