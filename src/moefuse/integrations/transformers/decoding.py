"""Replay `generate`'s decoding step from a CUDA graph, where Transformers would compile it.

With a static cache on a GPU, `generate` asks `get_compiled_call` for the function that runs its steps. It makes each
step's tokens, positions and masks itself. A graph lasts for one call of `generate`, as the cache does, so nothing that
happens to the model between calls can outdate it.
"""

import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationMixin
from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer

from ...offloading import as_in_a_graph
from ...torch_compat import pytree
from .graphs import CudaGraph
from .guards import unsupported_hooks
from .lean import Span, lean_view

logger = logging.getLogger("moefuse")

GRAPHS: dict[str, Any] = {"cuda": CudaGraph}  # by device type
SHORTEST_SPAN = 512  # Attention reads this many cached positions, or a power of two more. Each span takes a capture.
_WARM_UPS = 3  # The first steps may wait while they set something up.


def use_graphs(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, GenerationMixin):
            vars(module).setdefault("get_compiled_call", GraphedCalls(module))


def stop_using_graphs(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(vars(module).get("get_compiled_call"), GraphedCalls):
            del module.get_compiled_call


class GraphedCalls:
    """This stands in for one model's `get_compiled_call`, without keeping the model alive. Pickles name it."""

    def __init__(self, model: Any) -> None:
        self.model: Any = weakref.ref(model)
        self.logged: set[str] = set()

    def __call__(self, compile_config: Any = None) -> Callable[..., Any]:
        model = self.model()
        if compile_config is not None or model.device.type not in GRAPHS:
            return type(model).get_compiled_call(model, compile_config)
        return _Decoder(model, self._log)

    def __reduce__(self) -> tuple[Any, ...]:
        return GraphedCalls, (self.model(),)

    def _log(self, reason: str) -> None:
        if reason not in self.logged:
            self.logged.add(reason)
            logger.warning("moefuse decodes eagerly, without a CUDA graph: %s", reason)


class _Decoder:
    """This runs the steps of one `generate`: one as a warm-up, and those like it from a graph."""

    def __init__(self, model: Any, log: Callable[[str], None]) -> None:
        self.model, self.device, self.log = model, model.device, log
        self.eager, self.warm_ups = False, 0
        self.length: int | None = None  # no less than the cache's, which only the device knows
        self.signature: Any = None  # of the steps that the graph serves, once a warm-up has gone well
        self.outputs: Any = None

    def __call__(self, **inputs: Any) -> Any:
        tokens = inputs.get("input_ids", inputs.get("decoder_input_ids"))
        if self.eager or tokens is None or tokens.shape[1] != 1:
            self.length = None
            return self.model(**inputs)
        if self.length is None and not self._begin(inputs):
            return self.model(**inputs)
        assert self.length is not None
        self.length += 1
        leaves, structure = pytree.tree_flatten(inputs)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        used = min(max(SHORTEST_SPAN, 1 << (self.length - 1).bit_length()), self.capacity)
        full = [layer.cumulative_length_int >= layer.max_cache_len for layer in self.windows]
        kinds = [(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        if (signature := (structure, kinds, used, full)) != self.signature:
            outputs = self._warm_up(inputs, used, signature)
        elif self.outputs is not None or self._capture(inputs, used):
            for static, tensor in zip(self.inputs, tensors, strict=True):
                static.copy_(tensor)
            self.graph.replay()
            outputs = pytree.tree_map_only(Tensor, torch.clone, self.outputs)
        else:
            return self.model(**inputs)
        for layer in self.windows:
            layer.cumulative_length_int += 1
        return outputs

    def _begin(self, inputs: dict[str, Any]) -> bool:
        """Read the cache's length, and tell whether steps may be captured from here on."""
        if reason := _unsupported_model(self.model) or _unsupported_inputs(inputs, self.device):
            return self._give_up(reason)
        self.cache = next(value for value in inputs.values() if isinstance(value, Cache))
        self.length = int(self.cache.get_seq_length()) or None  # An empty cache has yet to be set up.
        self.capacity, self.signature = self.cache.get_max_length(), None
        self.windows: list[Any] = [layer for layer in self.cache.layers if type(layer) is StaticSlidingWindowLayer]
        self.span = Span()
        self.lean = lean_view(self.model, self.span)
        return self.length is not None

    def _warm_up(self, inputs: dict[str, Any], used: int, signature: Any) -> Any:
        """Run a step eagerly, and see whether a replay could have done all that it did."""
        self.graph, self.outputs = GRAPHS[self.device.type](self.device), None
        for layer in self.windows:
            layer.cumulative_length.fill_(layer.cumulative_length_int)  # A full window stops counting on the device.
        before = _host_state(self.cache)
        outputs, waited = self.graph.warm_up(partial(self._step, inputs, used))
        problem = "a step waits for the device" if waited else None
        if _host_state(self.cache) != before:
            problem = "a step changes the cache on the host"
        self.signature, self.warm_ups = None if problem else signature, self.warm_ups + 1
        if self.warm_ups > _WARM_UPS:
            self._give_up(problem or "the inputs' shapes change from step to step")
        return outputs

    def _capture(self, inputs: dict[str, Any], used: int) -> bool:
        static = pytree.tree_map_only(Tensor, torch.clone, inputs)
        self.inputs, self.warm_ups = [leaf for leaf in pytree.tree_leaves(static) if isinstance(leaf, Tensor)], 0
        try:
            self.outputs = self.graph.capture(partial(self._step, static, used))
        except RuntimeError as error:
            return self._give_up(f"the capture failed: {str(error.__context__ or error).splitlines()[0]}")
        return True

    def _step(self, inputs: dict[str, Any], used: int) -> Any:
        self.span.begin_step(used, self.capacity)
        with _counting_on_the_device(self.cache), as_in_a_graph():
            return self.lean(**inputs)

    def _give_up(self, reason: str) -> bool:
        self.eager = True
        self.log(reason)
        return False


def _unsupported_model(model: nn.Module) -> str | None:
    """Say what Python code a replay would leave out. Transformers' own hooks only collect outputs."""
    if "forward" in vars(model):
        return "the model is spread over devices, or its forward is replaced"
    for name, module in model.named_modules():
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        if any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks):
            return f"{name or 'the model'} has a hook"
    return unsupported_hooks()


def _unsupported_inputs(inputs: dict[str, Any], device: torch.device) -> str | None:
    caches = [value for value in inputs.values() if isinstance(value, Cache)]
    if len(caches) != 1 or not any(isinstance(layer, StaticLayer) for layer in getattr(caches[0], "layers", ())):
        return "the cache is not a decoder's static cache"
    if caches[0].offloading:
        return "the cache is offloaded"
    masks = pytree.tree_leaves(inputs.get("attention_mask"))
    if not any(isinstance(mask, Tensor) and mask.dim() == 4 for mask in masks):
        return "its attention takes no mask of a fixed size, as sdpa and eager do"
    if any(isinstance(leaf, Tensor) and leaf.device != device for leaf in pytree.tree_leaves(inputs)):
        return f"an input is not on {device}"
    return None


def _host_state(cache: Cache) -> list[Any]:
    """Return what Python holds of the cache: its numbers and flags, and where its tensors are."""
    leaves = pytree.tree_leaves([vars(holder) for holder in (cache, *cache.layers)])
    return [(leaf.data_ptr(), leaf.shape) if isinstance(leaf, Tensor) else leaf for leaf in leaves]


class _Window(StaticLayer):
    """This adds one token to a sliding window's tensors. Transformers' own layer counts and indexes on the host."""

    is_sliding = True
    cumulative_length: Any

    def __init__(self, layer: StaticSlidingWindowLayer) -> None:
        vars(self).update(vars(layer))
        self.full = layer.cumulative_length_int >= layer.max_cache_len

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.full:
            return super().update(key_states, value_states, *args, **kwargs)
        self.cumulative_length.add_(1)
        pairs: Any = ((self.keys, key_states), (self.values, value_states))
        return tuple(held.copy_(torch.cat((held[:, :, 1:], new), dim=2)) for held, new in pairs)


@contextmanager
def _counting_on_the_device(cache: Cache) -> Iterator[None]:
    layers = cache.layers
    cache.layers = [_Window(layer) if type(layer) is StaticSlidingWindowLayer else layer for layer in layers]
    try:
        yield
    finally:
        cache.layers = layers
