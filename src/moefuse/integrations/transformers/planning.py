"""Decode one token on the CPU in one call a layer, in models whose projections are packed.

Transformers' modules spend about as long in Python as the kernels take to read a small model. So for the
architectures below, a decoder layer runs from a plan. Anything unusual, such as a hook, takes the stock forward.
"""

from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer

from ... import backends
from ...activations import Activation
from ...backends.cpu import extension
from ...backends.cpu.decoder import HEAD_UNIT, DecoderLayer, Dense, Norm
from ...checks import FLOATS, check_problem
from ...functional import layer_problem
from ...ops import is_watched
from ...problem import Problem
from ...settings import Options, current_options
from .dense import PackedLinear, cpu_kernel
from .fusion import FusedBlock
from .guards import defined_in, unsupported_call, unsupported_hooks
from .parts import experts_part, router_part, shared_part

# By model folder: the prefix of its classes, and the name of a layer's MoE block.
LAYERS = {
    "granitemoe": ("GraniteMoe", "block_sparse_moe"),
    "mixtral": ("Mixtral", "mlp"),
    "olmoe": ("Olmoe", "mlp"),
    "qwen2_moe": ("Qwen2Moe", "mlp"),
    "qwen3_moe": ("Qwen3Moe", "mlp"),
}

_ROOM = 256  # The cache grows by this many positions at a time.
_PLAIN_EXPERTS = {"gate_up", "down", "gate_up_bias", "down_bias", "activation", "interleaved"}
_DICTS = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks", "__dict__")
_plans: WeakKeyDictionary[nn.Module, tuple["_Snapshot", Any, "_Plan | None"]] = WeakKeyDictionary()


class PlannedLayer(nn.Module):
    """Is the first base of a decoder layer's class, as `FusedBlock` is of a block's."""

    moefuse_stock: ClassVar[Any]
    moefuse_folder: ClassVar[str]

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        x, past = hidden_states, kwargs.get("cache", kwargs.get("past_key_values"))  # The name depends on the release.
        decoding = past is not None and not args and x.shape[1] == 1 and x.is_cpu and not torch.is_grad_enabled()
        if decoding and not (is_watched((x,)) or torch.is_autocast_enabled("cpu") or unsupported_hooks()):
            plan = _plan_of(self, x) if "position_embeddings" in kwargs else None
            if plan is not None and (cached := plan.cache_in(past)) is not None:
                (cos, sin), mask = kwargs["position_embeddings"], kwargs.get("attention_mask")
                if plan.kernel.takes(cos, sin, mask, cached.keys.shape[2]):
                    return plan(x, cos, sin, mask, cached)
        return self.moefuse_stock.forward(self, x, *args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        _plans.pop(self, None)
        return super()._apply(fn, recurse)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self.moefuse_stock,), self.__getstate__()


def plan_layers(model: nn.Module) -> None:
    """Switch the decoder layers that are known, and whose projections are packed, to their planned class."""
    for module in model.modules():
        cls: Any = type(module)
        folder = cls.__module__.rpartition(".modeling_")[2]
        known = folder in LAYERS and _is_stock(cls, folder, "DecoderLayer") and "forward" not in vars(module)
        if known and any(isinstance(part, PackedLinear) for part in module.modules()):
            module.__class__ = _planned_class(cls)


def unplan_layers(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, PlannedLayer) and type(module) is _planned_class(module.moefuse_stock):
            _plans.pop(module, None)
            module.__class__ = module.moefuse_stock


@cache
def _planned_class(stock: Any) -> type[PlannedLayer]:
    fields = {"moefuse_stock": stock, "moefuse_folder": stock.__module__.rpartition(".modeling_")[2]}
    return type(stock.__name__, (PlannedLayer, stock), fields)


def _blank(stock: Any) -> PlannedLayer:
    return object.__new__(_planned_class(stock))


def _is_stock(cls: Any, folder: str, kind: str) -> bool:
    module = f"transformers.models.{folder}.modeling_{folder}"
    return (cls.__module__, cls.__qualname__) == (module, LAYERS[folder][0] + kind) and defined_in(cls.forward, module)


def _plan_of(layer: Any, x: Tensor) -> "_Plan | None":
    if isinstance(extension.module(), str):
        return None
    key, kept = (current_options(), x.shape, x.dtype, layer.moefuse_stock.forward), _plans.get(layer)
    if kept is None or kept[1] != key or not kept[0].holds():
        kept = _plans[layer] = _Snapshot(layer), key, _Plan.of(layer, x, key[0])
    return kept[2]


class _Snapshot:
    """Tells whether any attribute, hook, class or storage under a layer has changed, without a loop in Python."""

    def __init__(self, layer: Any) -> None:
        self.modules = list(layer.modules())[1:]  # The layer itself would never leave `_plans`.
        self.dicts = [getattr(module, name) for module in self.modules for name in _DICTS]
        self.dicts += [layer._modules, vars(layer), *(vars(m.config) for m in layer.children() if hasattr(m, "config"))]
        self.values = [list(own.values()) for own in self.dicts]  # While these live, no other has their addresses.
        self.tensors = [*layer.parameters(), *layer.buffers()]
        self.state = self._state()

    def _state(self) -> list[Any]:
        forwards = map(attrgetter("__class__.forward"), self.modules)
        return [extension.module().identities(self.dicts), *map(Tensor.data_ptr, self.tensors), *forwards]

    def holds(self) -> bool:
        return self._state() == self.state


class _Plan:
    """Computes a pre-norm layer of grouped-query attention and experts, for one token of each sequence."""

    @classmethod
    def of(cls, layer: Any, x: Tensor, options: Options) -> Self | None:
        """Return a plan, or None unless the layer's parts are the stock ones, and nothing needs them called."""
        folder, attention = layer.moefuse_folder, layer.self_attn
        if not (
            _is_stock(layer.moefuse_stock, folder, "DecoderLayer") and _is_stock(type(attention), folder, "Attention")
        ):
            return None
        projections = [getattr(attention, f"{name}_proj") for name in "qkvo"]
        norms = [layer.input_layernorm, layer.post_attention_layernorm]
        norms += [attention._modules[name] for name in ("q_norm", "k_norm") if name in attention._modules]
        if not all(_is_stock(type(norm), folder, "RMSNorm") and norm.weight.dtype == x.dtype for norm in norms):
            return None
        if not all(type(linear) is PackedLinear and linear.columns is None for linear in projections):
            return None
        if any(unsupported_call(module) for part in (attention, *norms) for module in part.modules()):
            return None
        config = attention.config
        if config._attn_implementation != "sdpa" or attention.training or getattr(config, "clip_qkv", None) is not None:
            return None
        size, hidden = attention.head_dim, x.shape[2]
        queries, keys, values, outputs = (linear.out_features for linear in projections)
        inputs = [linear.in_features for linear in projections]
        fits = keys == values and outputs == hidden and inputs == [hidden, hidden, hidden, queries]
        if not fits or size % HEAD_UNIT or keys % size or queries % keys:
            return None
        widths = ((hidden,), (hidden,), (size, queries), (size, keys))
        if len(norms) == 3 or not all(map(_is_vector, (norm.weight for norm in norms), widths)):
            return None
        first, last = _projection(projections[:3], options), _projection(projections[3:], options)
        if first is None or last is None:
            return None
        block, multiplier = layer._modules[LAYERS[folder][1]], getattr(layer, "residual_multiplier", 1)
        described = [Norm(norm.weight.detach(), norm.variance_epsilon) for norm in norms]
        sizes, scales = (len(x), keys // size, size), (attention.scaling, multiplier)
        kernel = DecoderLayer(x.dtype, sizes, described, first, last, scales, _problem(block, x))
        return cls(kernel, attention.layer_idx, block, multiplier)

    def __init__(self, kernel: DecoderLayer, index: int, block: nn.Module, multiplier: float) -> None:
        self.kernel, self.index, self.block, self.multiplier = kernel, index, block, multiplier

    def cache_in(self, past: Any) -> Any:
        """Return this layer's part of the cache, or None unless that is the plain kind and holds a prompt."""
        if type(past) is not DynamicCache or past.offloading or self.index >= len(past.layers):
            return None
        cached: Any = past.layers[self.index]
        plain = type(cached) is DynamicLayer and cached.is_initialized
        if not plain or (shape := cached.keys.shape) != cached.values.shape or len(shape) != 4:
            return None
        typed = all(own.dtype == self.kernel.dtype and own.is_cpu for own in (cached.keys, cached.values))
        return cached if typed and (shape[0], shape[1], shape[3]) == self.kernel.cache else None

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None, cached: Any) -> Tensor:
        """Add the position in the cache's spare room, where `update` would copy all of the cache.

        The room belongs to the newest keys alone, so a cache that was copied, cropped or reordered gets its own.
        """
        length = cached.keys.shape[2]
        keys, values, newest = vars(cached.keys).pop("moefuse_room", (None,) * 3)
        if newest is not cached.values or keys.shape[2] == length:
            keys, values = (
                nn.functional.pad(own, (0, 0, 0, _ROOM)).contiguous() for own in (cached.keys, cached.values)
            )
        y, normalized = self.kernel(x, cos, sin, mask, keys, values, length)
        cached.keys, cached.values = keys.narrow(2, 0, length + 1), values.narrow(2, 0, length + 1)
        cached.keys.moefuse_room = keys, values, cached.values
        return y if self.kernel.runs_block else y.add_(self.block(normalized), alpha=self.multiplier)


def _is_vector(tensor: Tensor, sizes: tuple[int, ...]) -> bool:
    plain = not is_watched((tensor,), grad=False) and tensor.is_cpu and tensor.dtype in FLOATS
    return plain and tensor.dim() == 1 and len(tensor) in sizes and tensor.is_contiguous()


def _projection(linears: list[Any], options: Options) -> Dense | None:
    """Describe packed projections that share their input as one, with their results side by side."""
    kernel = cpu_kernel([part for linear in linears for part in linear.parts], options)
    biases = [linear.bias.detach() for linear in linears if linear.bias is not None]
    sizes = [linear.out_features for linear in linears]
    if kernel is None or (kernel.in_features, kernel.out_features) != (linears[0].in_features, sum(sizes)):
        return None
    if len(biases) not in (0, len(linears)) or not all(map(_is_vector, biases, zip(sizes))):
        return None
    places = torch.arange(sum(sizes)).split(sizes)
    order = [own if linear.rows is None else own[linear.rows] for own, linear in zip(places, linears, strict=True)]
    return Dense(kernel, torch.cat(order).tolist(), biases)


def _problem(block: Any, x: Tensor) -> Problem | None:
    """Return a block's problem, if one call of the CPU backend is all that it would run."""
    if type(block).forward is not FusedBlock.forward or not block.moefuse_on or unsupported_call(block):
        return None
    experts = experts_part(block)
    if isinstance(experts, str) or block.moefuse_tape is not None or not isinstance(experts["activation"], Activation):
        return None
    router, shared = router_part(block, experts), shared_part(block, experts)
    if isinstance(router, str) or isinstance(shared, str) or not _PLAIN_EXPERTS.issuperset(experts):
        return None
    if any(module._forward_hooks or "forward" in vars(module) for module in block.modules()):
        return None
    if experts["down"].dtype != x.dtype:
        return None
    problem = layer_problem(torch.empty(len(x), x.shape[2], dtype=x.dtype), **experts, **router, **shared)
    check_problem(problem)
    return problem if backends.dispatch(problem.options.backend, x.device, problem).backend == "cpu" else None
