"""`moefuse tune` autotunes one layer ahead of time."""

from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import Progress, TaskID

from .. import backends
from ..autotuning import Layer
from ..autotuning.keys import buckets, key_of
from ..autotuning.session import Session
from ..autotuning.tables import Entry, user_cache
from ..checkpoints import Checkpoint
from ..checks import check_problem
from ..layer import MoE
from ..problem import Problem
from ..settings import options
from ..text import printable
from .bench.layers import NAMED, build, quantized_layer, spec_of
from .common import BackendOption, DeviceOption, Dtype, Format, PrecisionOption, device_name, duration, use_device
from .errors import print_error

_ROW = "{:>6} {:>10} {:>10} {:>8}  {}"


def tune(
    layer: Annotated[str, typer.Argument(help=f"A config.json, a model's folder, a Hub id, or: {', '.join(NAMED)}.")],
    format: Annotated[Format | None, typer.Option(help="What to quantize the routed experts to.")] = None,
    group_size: Annotated[int | None, typer.Option(help="The format's group size, if not its default.")] = None,
    stored: Annotated[bool, typer.Option("--stored", help="Take the model's own weights, as they are stored.")] = False,
    given_ids: Annotated[bool, typer.Option("--given-ids", help="Tune fused_experts, not the whole layer.")] = False,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="Leave out the buckets of longer batches.")] = None,
    precision: PrecisionOption = "auto",
    batch_invariant: Annotated[bool, typer.Option("--batch-invariant", help="As in moefuse.options.")] = False,
    again: Annotated[bool, typer.Option("--again", help="Time even the buckets that are cached.")] = False,
    dtype: Dtype = Dtype.bfloat16,
    device: DeviceOption = "auto",
    backend: BackendOption = "auto",
) -> None:
    """Time one layer's schedules for every batch size, and keep the fastest."""
    if stored and (format is not None or layer.lower() in NAMED):
        raise ValueError(
            "--stored came with a layer's name or with --format; expected a model's folder or Hub id alone"
        )
    if group_size is not None and format is None:
        raise ValueError("--group-size came alone; expected --format too")
    place = use_device(device)
    edges = [edge for edge in buckets(place) if max_tokens is None or edge < 2 * max_tokens]
    with options(backend=backend, precision=precision, batch_invariant=batch_invariant), torch.no_grad():
        if stored:
            moe = MoE.from_pretrained(layer, layer=min(Checkpoint(layer).blocks), device=place, dtype=dtype.in_torch)
        else:
            with options(precision="auto"):  # it is not quantized yet
                moe = build(spec_of(layer), place, dtype.in_torch, edges[-1])
            moe = moe if format is None else quantized_layer(moe, format.value, group_size)
        calls = bucket_calls(moe, dtype.in_torch, edges, given_ids)
    if again or any(key_of(call) not in user_cache().entries for call in calls):
        _save()  # a cache that cannot be written is refused before the work
    print(
        f"{printable(layer)} in {format or dtype}: {moe.extra_repr()}\n{calls[0].backend} on {device_name(place)}\n",
        flush=True,
    )

    console, bars = Console(stderr=True), dict[str, TaskID]()
    # A thread that redraws the bars would disturb a CPU's times.
    with Progress(console=console, auto_refresh=False, transient=True, disable=not console.is_terminal) as progress:

        def show(phase: str, done: int, total: int) -> None:
            if phase not in bars:
                bars[phase] = progress.add_task(phase, total=total)
            progress.update(bars[phase], completed=done, refresh=True)

        with Session(again=again, progress=show) as session:
            session.meet(calls)

    print(_ROW.format("tokens", "before", "after", "speed-up", "schedule"))
    for call in calls:
        print(_row(call.tokens, user_cache().entries.get(key_of(call))))
    counts, cache = session.counts, user_cache()
    if cache.unsaved:
        _save()
    for note in session.notes:
        print_error(note)
    if failed := len(calls) - counts.tuned - counts.hits:
        raise ValueError(f"{failed} of {len(calls)} buckets could not be tuned")
    print(f"\n{counts.tuned} tuned and {counts.hits} already cached, in {cache.path}")


def _save() -> None:
    try:
        user_cache().add({})
    except OSError as error:
        problem = f"cannot write {user_cache().path}: {error.strerror or error}"
        raise OSError(f"{problem}; set MOEFUSE_CACHE_DIR to a writable folder") from error


def bucket_calls(moe: MoE, dtype: torch.dtype, edges: list[int], given_ids: bool) -> list[Layer]:
    """Return a call for each of those buckets that the backend meets. Their inputs have shapes, but no values."""
    whole = moe._problem(1)

    def call(tokens: int) -> Problem:
        def blank(columns: int, dtype: torch.dtype) -> torch.Tensor:
            return whole.x.new_empty(columns, dtype=dtype).expand(tokens, -1)

        problem = whole.replace(x=blank(whole.x.shape[1], dtype))
        choices = blank(whole.top_k, torch.float32), blank(whole.top_k, torch.int32)
        return problem.routed_experts(*choices) if given_ids else problem

    check_problem(first := call(1))
    name = backends.dispatch(first.options.backend, first.x.device, first).backend
    most = backends.load(name).tokens_per_call(first)  # longer batches run in chunks
    return [Layer(name, call(edge)) for edge in edges if edge < 2 * most]


def _row(tokens: int, entry: Entry | None) -> str:
    if entry is None:
        return _ROW.format(tokens, "", "", "", "not tuned")
    schedule, before, after = entry
    untuned, gain = ("failed", "") if before is None else (duration(before), f"{before / after:.2f}x")
    return _ROW.format(tokens, untuned, duration(after), gain, schedule or "the default")
