"""Record the experts that a model chooses while it samples, and make it choose them again while it trains."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from ...checks import INTEGERS, check_tensor
from .fusion import FusedBlock
from .guards import runs_class_forward
from .patching import check_model, moe_layers

_CHECKPOINT = "_gradient_checkpointing_func"


class RoutingRecord:
    """This holds the experts that each MoE layer chose for each position of the last batch."""

    def __init__(self) -> None:
        self._steps: list[Tensor] = []
        self._length = 0

    @property
    def ids(self) -> Tensor:
        """Return int16 ids `[batch, positions, MoE layers, k]`, with -1 where a position did not run.

        `generate` never runs its last token, so there is one position fewer than in its sequences.
        """
        if not self._steps:
            raise ValueError("nothing was recorded; expected a call of the model inside record_routing")
        return torch.cat(self._steps, 1)

    def _add(self, start: int, layers: list[Tensor | None]) -> None:
        """Put a forward pass at its position. What came after that was rejected, as assisted decoding's guesses are."""
        ran = [ids for ids in layers if ids is not None]
        if not ran:
            return
        if any(ids.shape != ran[0].shape for ids in ran):
            raise ValueError("the model's MoE layers differ in their tokens or top_k; expected them alike")
        step = torch.stack([torch.full_like(ran[0], -1) if ids is None else ids.to(ran[0].device) for ids in layers], 2)
        while self._steps and self._length > start:
            last = self._steps.pop()
            self._length -= last.shape[1]
            if self._length < start:
                self._steps.append(last[:, : start - self._length])
                self._length = start
        self._steps.append(
            F.pad(step, (0, 0, 0, 0, start - self._length, 0), value=-1) if start > self._length else step
        )
        self._length = start + step.shape[1]


class _Tape:
    """This is what a fused block asks for its ids, and tells of its choice, during one forward pass."""

    records = False

    def __init__(self, name: str) -> None:
        self.name = name

    def ids(self, x: Tensor, top_k: int, live: Callable[[], Tensor]) -> Tensor | None:
        """Return the ids `[T, k]` to replay, if any. `live` gives those that the block would choose."""
        if x.dim() != 3:
            self.refuse(f"its input has shape {list(x.shape)}, not [batch, length, hidden]")
        return None

    def refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"cannot record or replay the routing of {self.name}: {reason}")


class _Recording(_Tape):
    records = True
    chosen: Tensor | None = None

    @torch.compiler.disable
    def record(self, x: Tensor, ids: Tensor) -> None:
        if self.chosen is not None:
            self.refuse("it runs more than once in a forward pass")
        self.chosen = ids.to(torch.int16).unflatten(0, x.shape[:2])


class _Replaying(_Tape):
    def __init__(self, name: str, ids: Tensor, complete: bool) -> None:
        super().__init__(name)
        self.given, self.complete = ids, complete

    def ids(self, x: Tensor, top_k: int, live: Callable[[], Tensor]) -> Tensor:
        super().ids(x, top_k, live)
        if self.given.shape[2] != top_k:
            self.refuse(f"ids has {self.given.shape[2]} experts for each token; expected {top_k}")
        batch, length = x.shape[:2]
        if self.given.shape[0] != batch:
            self.refuse(f"ids has {self.given.shape[0]} sequences; expected the batch's {batch}")
        ids = self.given[:, :length].to(x.device, torch.int32)
        if self.complete and ids.shape[1] == length:
            return ids.flatten(0, 1)
        ids = F.pad(ids, (0, 0, 0, length - ids.shape[1]), value=-1).flatten(0, 1)
        return torch.where(ids < 0, live().int(), ids)


@contextmanager
def record_routing(model: nn.Module) -> Iterator[RoutingRecord]:
    """Record which experts an enabled model chooses, in `generate` or any other call. Read `.ids` from the result."""
    decoder, blocks = _blocks(model)
    record, first = RoutingRecord(), 0

    @torch.compiler.disable
    def begin(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal first
        cache, first = _cache_and_length(args, kwargs)
        if cache is not None and "reorder_cache" not in vars(cache):
            vars(cache)["reorder_cache"] = _refuse_beams
            stack.callback(vars(cache).pop, "reorder_cache")
        _set_tapes(blocks.values(), [_Recording(name) for name in blocks])

    @torch.compiler.disable
    def end(*_: Any) -> None:
        record._add(first, [block.moefuse_tape.chosen for block in blocks.values()])
        _set_tapes(blocks.values(), [None] * len(blocks))  # A checkpoint's recomputation is not recorded.

    with _taped(decoder, blocks, begin) as stack, decoder.register_forward_hook(end):
        yield record


@contextmanager
def replay_routing(model: nn.Module, ids: Tensor) -> Iterator[None]:
    """Make an enabled model run the experts `ids` `[batch, positions, MoE layers, k]`, weighted by its live routers.

    A position whose ids are -1, or that comes after the last, is routed as usual.
    """
    decoder, blocks = _blocks(model)
    check_tensor("ids", ids, ("batch", "positions", len(blocks), "k"), (torch.int16, *INTEGERS), None)
    routers = [block.get_submodule(block.moefuse_block.router) for block in blocks.values()]
    experts = max((weight.shape[0] for router in routers for weight in router.parameters()), default=0)
    lowest, highest = map(int, ids.aminmax()) if ids.numel() else (-1, -1)
    if lowest < -1 or highest >= experts:
        raise ValueError(f"ids range from {lowest} to {highest}; expected -1 to {experts - 1}")

    @torch.compiler.disable
    def begin(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        rest = ids[:, _cache_and_length(args, kwargs)[1] :]
        _set_tapes(blocks.values(), [_Replaying(name, rest[:, :, i], lowest >= 0) for i, name in enumerate(blocks)])

    with _taped(decoder, blocks, begin) as stack:
        for module in decoder.modules():
            if _CHECKPOINT in vars(module):
                checkpoint = vars(module)[_CHECKPOINT]
                inner = [block for block in module.modules() if isinstance(block, FusedBlock)]
                vars(module)[_CHECKPOINT] = partial(_checkpoint_with_tapes, checkpoint, inner)
                stack.callback(vars(module).__setitem__, _CHECKPOINT, checkpoint)
        yield


def _checkpoint_with_tapes(
    checkpoint: Callable[..., Any], blocks: list[FusedBlock], function: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Make a checkpoint's recomputation replay what its forward pass did, whenever it comes."""
    tapes = [block.moefuse_tape for block in blocks]

    def replayed(*args: Any, **kwargs: Any) -> Any:
        current = [block.moefuse_tape for block in blocks]
        _set_tapes(blocks, tapes)
        try:
            return function(*args, **kwargs)
        finally:
            _set_tapes(blocks, current)

    return checkpoint(replayed, *args, **kwargs)


def _set_tapes(blocks: Any, tapes: list[Any]) -> None:
    for block, tape in zip(blocks, tapes, strict=True):
        if tape is None:
            vars(block).pop("moefuse_tape", None)
        else:
            vars(block)["moefuse_tape"] = tape


@contextmanager
def _taped(decoder: nn.Module, blocks: dict[str, FusedBlock], begin: Callable[..., None]) -> Iterator[ExitStack]:
    """Call `begin` before each of the decoder's calls, and take the blocks' tapes away in the end."""
    if "moefuse_taped" in vars(decoder):
        raise ValueError("the model's routing is already being recorded or replayed; expected one at a time")
    with ExitStack() as stack, decoder.register_forward_pre_hook(begin, with_kwargs=True):
        vars(decoder)["moefuse_taped"] = True
        stack.callback(vars(decoder).pop, "moefuse_taped")
        stack.callback(_set_tapes, blocks.values(), [None] * len(blocks))
        yield stack


def _cache_and_length(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Cache | None, int]:
    cache = next((value for value in (*args, *kwargs.values()) if isinstance(value, Cache)), None)
    return cache, 0 if cache is None else int(cache.get_seq_length())


def _blocks(model: nn.Module) -> tuple[nn.Module, dict[str, FusedBlock]]:
    """Return the innermost Transformers model that holds the MoE layers, and those by name."""
    check_model(model)
    blocks, decoders = {}, set()
    for name, block, _ in moe_layers(model):
        if not (isinstance(block, FusedBlock) and block.moefuse_on and runs_class_forward(block)):
            _Tape(name).refuse("its router is not fused; expected moefuse.enable(model) first, whose report says why")
        blocks[name] = block
        steps = name.split(".")
        above = [model.get_submodule(".".join(steps[:depth])) for depth in range(len(steps))]
        decoders.add(next((module for module in reversed(above) if isinstance(module, PreTrainedModel)), model))
    if len(decoders) != 1:
        raise ValueError(
            f"the model has {len(decoders)} parts with MoE layers; expected one, such as its language model"
        )
    return decoders.pop(), blocks


def _refuse_beams(*args: Any) -> NoReturn:
    raise ValueError("cannot record the routing of a beam search, which reorders its sequences; expected num_beams=1")
