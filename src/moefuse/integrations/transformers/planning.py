"""Decode one token on the CPU in a few calls a layer, in models whose projections are packed.

Transformers' modules spend about as long in Python as the kernels take to read a small model. So for the
architectures below, a decoder layer runs from a plan. Anything unusual, such as a hook, takes the stock forward.
"""

from collections.abc import Callable
from functools import cache
from itertools import accumulate, chain
from operator import attrgetter, is_
from typing import Any, ClassVar, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer

from ...activations import Activation
from ...functional import layer_problem
from ...ops import is_watched
from ...ops.prepared import prepare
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
        x, past = hidden_states, kwargs.get("past_key_values")
        decoding = past is not None and not args and x.shape[1] == 1 and x.is_cpu and not torch.is_grad_enabled()
        if decoding and not (is_watched((x,)) or torch.is_autocast_enabled("cpu") or unsupported_hooks()):
            plan = _plan_of(self, x)
            if plan is not None and "position_embeddings" in kwargs:
                cos, sin = kwargs["position_embeddings"]
                return plan(x, cos, sin, kwargs.get("attention_mask"), past)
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
        self.sizes = list(map(len, self.dicts))
        self.dicts, self.all = [own for own in self.dicts if own], self.dicts
        self.values = list(chain.from_iterable(map(dict.values, self.dicts)))
        self.tensors = [*layer.parameters(), *layer.buffers()]
        self.state = self._state()

    def _state(self) -> list[Any]:
        return [*map(Tensor.data_ptr, self.tensors), *map(attrgetter("__class__.forward"), self.modules)]

    def holds(self) -> bool:
        values = chain.from_iterable(map(dict.values, self.dicts))
        return (
            list(map(len, self.all)) == self.sizes
            and all(map(is_, values, self.values))
            and self._state() == self.state
        )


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
        first, last = _projection(projections[:3], options), _projection(projections[3:], options)
        return first and last and cls(layer, x, first, last, norms)

    def __init__(self, layer: Any, x: Tensor, qkv: Any, output: Any, norms: list[Any]) -> None:
        attention, size = layer.self_attn, layer.self_attn.head_dim
        self.qkv, self.output, self.norms = qkv, output, [_norm(norm, len(x)) for norm in norms]
        self.index, self.scaling, self.size = attention.layer_idx, attention.scaling, size
        self.heads = [linear.out_features // size for linear in (attention.q_proj, attention.k_proj, attention.v_proj)]
        self.multiplier = getattr(layer, "residual_multiplier", 1)
        # This product is `rotate_half`, exactly.
        self.turn = torch.eye(size, dtype=x.dtype).roll(size // 2, 1)
        self.turn[size // 2 :].neg_()
        self.block = _block(layer._modules[LAYERS[layer.moefuse_folder][1]], x)

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None, past: Any) -> Tensor:
        (queries, keys, _), norms, batch = self.heads, self.norms, len(x)
        heads = self.qkv(norms[0](x)).view(batch, -1, self.size)
        turned, value = heads.split_with_sizes((queries + keys, keys), 1)
        if len(norms) > 2:
            query, key = turned.split_with_sizes((queries, keys), 1)
            turned = torch.cat((norms[2](query), norms[3](key)), 1)
        query, key = (turned @ self.turn).mul_(sin).addcmul_(turned, cos).split_with_sizes((queries, keys), 1)
        all_keys, all_values = _append(past, self.index, key, value)
        # The queries that share a key head stand in for positions, so the cache is read once.
        query = query.view(batch, keys, -1, self.size)
        mixed = nn.functional.scaled_dot_product_attention(query, all_keys, all_values, mask, scale=self.scaling)
        x = torch.add(x, self.output(mixed.reshape(batch, 1, -1)), alpha=self.multiplier)
        return x.add_(self.block(norms[1](x)), alpha=self.multiplier)


def _projection(linears: list[Any], options: Options) -> Callable[[Tensor], Tensor] | None:
    """Return one call for packed projections that share their input, with their results side by side."""
    kernel = cpu_kernel([part for linear in linears for part in linear.parts], options)
    biases = [linear.bias for linear in linears if linear.bias is not None]
    if kernel is None or len(biases) not in (0, len(linears)):
        return None
    starts = accumulate((linear.out_features for linear in linears), initial=0)
    rows = [torch.arange(linear.out_features) if linear.rows is None else linear.rows for linear in linears]
    order = torch.cat([own + start for own, start in zip(rows, starts, strict=False)])
    reordered = any(linear.rows is not None for linear in linears)

    def project(x: Tensor) -> Tensor:
        y = kernel(x).view(len(x), -1).index_select(1, order)[:, None] if reordered else kernel(x)
        return y.add_(torch.cat(biases)) if biases else y

    return project if reordered or biases else kernel


def _norm(module: Any, batch: int) -> Callable[[Tensor], Tensor]:
    """Return an RMS norm over as many of the last values as its weight has."""
    weight, epsilon, size = module.weight.detach(), module.variance_epsilon, len(module.weight)
    zero, single = weight.new_zeros(()), batch == 1 and weight.dtype == torch.float32

    def normalize(x: Tensor) -> Tensor:
        if single and x.numel() == size:
            row = x.view(-1)
            return torch.addcmul(zero, row, weight, value=(row.dot(row).item() / size + epsilon) ** -0.5).view(x.shape)
        return nn.functional.rms_norm(x.reshape(-1, size), (size,), weight, epsilon).view(x.shape)

    return normalize


def _block(block: Any, x: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a block's prepared kernel if that is all it would run, and else the block."""
    if type(block).forward is not FusedBlock.forward or not block.moefuse_on or unsupported_call(block):
        return block
    experts = experts_part(block)
    if isinstance(experts, str) or block.moefuse_tape is not None or not isinstance(experts["activation"], Activation):
        return block
    router, shared = router_part(block, experts), shared_part(block, experts)
    if isinstance(router, str) or isinstance(shared, str) or not _PLAIN_EXPERTS.issuperset(experts):
        return block
    if any(module._forward_hooks for module in block.modules()) or experts["down"].dtype != x.dtype:
        return block
    problem = layer_problem(torch.empty(len(x), x.shape[2], dtype=x.dtype), **experts, **router, **shared)
    forward = prepare(problem)

    def run(rows: Tensor) -> Tensor:
        y, rows = torch.empty_like(rows), rows.view(problem.x.shape)
        forward(problem.replace(x=rows), y.view(rows.shape), None)
        return y

    return run


def _append(past: Any, index: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Add a position's `[batch, heads, size]` to the cache, in spare room where `update` would copy all of it.

    The room belongs to the newest keys alone, so a cache that was copied, cropped or reordered gets its own.
    """
    layer: Any = past.layers[index] if type(past) is DynamicCache and index < len(past.layers) else None
    plain = type(layer) is DynamicLayer
    if not plain or past.offloading or not layer.is_initialized or layer.keys.dim() != 4:
        return past.update(key[:, :, None], value[:, :, None], index)
    length, mode = layer.keys.shape[2], torch.is_inference_mode_enabled()
    keys, values, newest, made_in = vars(layer.keys).pop("moefuse_room", (None,) * 4)
    if newest is not layer.values or made_in != mode or keys.shape[2] == length:
        keys, values = (nn.functional.pad(own, (0, 0, 0, _ROOM)) for own in (layer.keys, layer.values))
    keys.select(2, length).copy_(key)
    values.select(2, length).copy_(value)
    layer.keys, layer.values = keys.narrow(2, 0, length + 1), values.narrow(2, 0, length + 1)
    layer.keys.moefuse_room = keys, values, layer.values, mode
    return layer.keys, layer.values
