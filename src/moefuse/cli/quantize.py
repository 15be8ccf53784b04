"""`moefuse quantize` writes a quantized checkpoint."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import track

from ..checkpoints import Checkpoint, write_quantized
from .common import DeviceOption, Format, use_device
from .outputs import new_folder


def quantize(
    model: Annotated[str, typer.Argument(help="A folder or a Hugging Face Hub id.")],
    out: Annotated[Path, typer.Argument(help="The folder to make.")],
    format: Annotated[Format, typer.Option(help="What to quantize the routed experts to.")],
    device: DeviceOption = "auto",
) -> None:
    """Write a compressed-tensors checkpoint of a model, with its routed experts quantized."""
    place, console, out = use_device(device), Console(stderr=True), out.expanduser()
    with new_folder(out) as folder:
        source = Checkpoint(model, copy=False)
        layers = write_quantized(source, folder, format.value, place)
        count = len(source.blocks)
        written = list(track(layers, "Quantizing", count, console=console, disable=not console.is_terminal))
        size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    print(f"wrote {out}: {len(written)} MoE layers in {format.value}, {size / 1e6:,.1f} MB; open it with moefuse.load")
