"""Parse the arguments of `moefuse bench`, and print its results."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console

from ...settings import options
from ...text import printable
from ..common import BackendOption, DeviceOption, Dtype, Format, device_name, duration, require, use_device
from ..outputs import check_writable, write_atomically
from .cases import Result, Subject, run_cases
from .layers import NAMED, build, quantized_layer, spec_of
from .plot import FORMATS, draw
from .timing import Timer

_DEFAULTS = {"cpu": ("granite-1b", "1,16,256"), "cuda": ("qwen3-30b", "1,16,128,1024,8192")}
_ROW = "{:>6}  {:<9} {:>7} {:>10} {:>10} {:<12} {:>8} {:>8}"


def bench(
    layer: Annotated[
        str | None, typer.Argument(help=f"A config.json, a model's folder, a Hub id, or one of: {', '.join(NAMED)}.")
    ] = None,
    tokens: Annotated[list[str] | None, typer.Option("--tokens", "-t", help="Batch sizes, such as 1,16,256.")] = None,
    dtype: Dtype = Dtype.bfloat16,
    device: DeviceOption = "auto",
    backend: BackendOption = "auto",
    json_file: Annotated[Path | None, typer.Option("--json", help="Write the results here; - is stdout.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw the results in this .png, .svg or .pdf file.")] = None,
    formats: Annotated[
        list[str] | None, typer.Option("--format", help="Also time the routed experts in these, such as int4,fp8.")
    ] = None,
) -> None:
    """Check one layer, then time it against stock PyTorch and the device's roofline."""
    place = use_device(device)
    default_layer, default_tokens = _DEFAULTS[place.type]
    name, counts = default_layer if layer is None else layer, _token_counts(tokens or [default_tokens])
    formats = _formats(formats or [])
    spec, piped = spec_of(name), json_file == Path("-")
    if json_file and not piped:
        check_writable(json_file)
    if plot:
        if plot.suffix[1:].lower() not in FORMATS:
            raise ValueError(f"--plot is {plot}; expected a name that ends in .{', .'.join(FORMATS)}")
        require("matplotlib", "plot")
        check_writable(plot)

    console = Console(stderr=piped, highlight=False, markup=False, soft_wrap=True)
    with options(backend=backend, precision="a16"), torch.no_grad():
        torch.manual_seed(0)
        moe, timer = build(spec, place, dtype.in_torch, counts[-1], len(formats)), Timer(place)
        moe.explain(counts[0])  # a forced backend that cannot run says so before any output
        dense, packed = Subject.of(moe), {format: Subject.of(quantized_layer(moe, format)) for format in formats}
        rates = timer.rates(dtype.in_torch)
        console.print(f"{printable(name)} in {dtype}: {moe.extra_repr()}")
        read, gemm = rates.bytes_per_second / 1e9, rates.flops_per_second / 1e12
        console.print(f"{device_name(place)}: reads {read:,.0f} GB/s, multiplies at {gemm:.3g} TFLOP/s\n")
        console.print(
            _ROW.format("tokens", "backend", "error", "moefuse", "stock", "", "speed-up", "roofline"), style="bold"
        )
        cases, quantized = [], []
        for count in counts:
            case, in_formats = run_cases(dense, packed, count, timer, rates)
            cases.append(case)
            quantized += in_formats
            console.print(_row(count, case, case.stock_seconds, case.stock))
            for own in in_formats:
                console.print(_row(own.format, own, case.seconds, dtype))

    if plot:  # first, since drawing is slow: a run that is stopped in it leaves neither file
        title = f"{name} in {dtype}\n{device_name(place)}"
        write_atomically(plot, draw(cases, quantized, title, plot.suffix[1:].lower()))
    if json_file:
        setting = {"layer": name, "dtype": dtype, "device": device_name(place), "torch": torch.__version__}
        sizes = {key: getattr(spec, key) for key in ("hidden", "width", "experts", "shared_width")}
        maths = {"routing": asdict(spec.routing), "activation": asdict(spec.activation)}
        results = {"cases": list(map(asdict, cases)), "quantized": list(map(asdict, quantized))}
        text = json.dumps({**setting, **sizes, **maths, **rates._asdict(), **results}, indent=2)
        if piped:
            print(text)
        else:
            write_atomically(json_file, f"{text}\n".encode())


def _token_counts(given: list[str]) -> list[int]:
    words = re.split(r"[,\s]+", text := ",".join(given).strip(", "))
    # "8,192" is 8 and 192, but "1,024" can only be a thousands separator.
    if not all(re.fullmatch(r"[1-9][0-9]*", word) for word in words):
        raise ValueError(f"--tokens is {text!r}; expected positive whole numbers, such as 1,16,1024")
    return sorted(set(map(int, words)))


def _formats(given: list[str]) -> list[str]:
    words = list(dict.fromkeys(word for text in given for word in re.split(r"[,\s]+", text.strip(", "))))
    if not set(words) <= set(Format):
        raise ValueError(f"--format is {','.join(given)!r}; expected some of {', '.join(Format)}")
    return words


def _row(label: int | str, case: Result, baseline_seconds: float, baseline: str) -> str:
    times = (duration(case.seconds), duration(baseline_seconds), f"({baseline})")
    ratios = (f"{case.speedup:.2f}x", f"{case.floor_share:.0%}")
    return _ROW.format(label, case.backend, f"{case.error:.0e}", *times, *ratios)
