"""Keep a model's dense projections, its embedding and its head packed. Pickled models name these classes."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from ...backends.cpu import linear as cpu
from ...checkpoints.gguf import Matrix
from ...formats import QuantizedWeight, quantize
from ...formats.base import FORMATS
from ...formats.module import HeldWeight
from ...formats.slicing import select_rows
from ...formats.weight import map_parts, tensors_in
from ...ops import is_watched
from ...ops.grouped import grouped_linear
from ...problem import GroupedLinear
from ...settings import Options, current_options
from ...torch_compat import make_wrapper_subclass, pytree

_ADAPTER = re.compile(r"\blora_|\bmodules_to_save\b")
_FEWEST_ROWS = 32  # A smaller projection is a gate or a router, which gains nothing and is sensitive.


class PackedMatrix(nn.Module):
    """Holds a module's frozen matrix as `cat(parts)[rows]`, which reads its input in the order `columns`."""

    parts: Any  # These are `HeldWeight`s, which a tied module shares.
    rows: Tensor | None
    columns: Tensor | None
    dtype: torch.dtype  # It is that of the activations, and follows the model's.
    stock: Any  # It is the module's class before it was packed.
    weight_shape: torch.Size

    @property
    def weight(self) -> Tensor:
        """Return a read-only stand-in that dequantizes when it is used, for code that reads a module's weight."""
        return self.dequantize() if torch.compiler.is_compiling() else _ReadOnlyWeight(self)

    def dequantize(self) -> Tensor:
        return Matrix(tuple(self.parts), self.rows, self.columns).dense(self.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        vars(self).pop("_kernel", None)
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=self.parts[0].device)).dtype
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_kernel"}


class PackedLinear(PackedMatrix, nn.Linear):  # type: ignore[misc, override]
    """Multiplies by a packed matrix on the experts' kernels. It is a `Linear`, so PEFT adapts it as any other."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        options, parts = current_options(), _loaded(self.parts)
        x = x if self.columns is None else x.index_select(-1, self.columns)
        kernel = None if is_watched((x, *parts)) or not x.is_cpu else self._cpu_kernel(parts, options)
        y = _as_one_expert(x, parts, options) if kernel is None else kernel(x)
        y = y if self.rows is None else y.index_select(-1, self.rows)
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def _cpu_kernel(self, parts: list[QuantizedWeight], options: Options) -> cpu.Linear | None:
        key = options, [tensor.data_ptr() for tensor in tensors_in(*parts)]
        kept = vars(self).get("_kernel")
        if kept is None or kept[0] != key:
            kept = key, cpu_kernel(parts, options)
            if isinstance(parts[0], HeldWeight):  # A kernel would keep offloaded weights in memory.
                vars(self)["_kernel"] = kept
        return kept[1]


class PackedEmbedding(PackedMatrix, nn.Embedding):  # type: ignore[misc, override]
    """Dequantizes only the rows that are looked up."""

    def forward(self, ids: Tensor) -> Tensor:
        (table,), flat = _loaded(self.parts), ids.flatten()
        if not flat.numel():
            return torch.empty(*ids.shape, self.embedding_dim, dtype=self.dtype, device=ids.device)
        if FORMATS[table.format].parts == ("data",):
            rows: Any = QuantizedWeight(table.format, nn.functional.embedding(flat, table.data))
        else:
            rows = select_rows(table, _checked_ids(flat.tolist(), self.num_embeddings))
        y = rows.dequantize(self.dtype).view(*ids.shape, -1)
        return y if self.stock is nn.Embedding else y * self.embed_scale.to(self.dtype)  # type: ignore[operator]


def cpu_kernel(parts: Sequence[QuantizedWeight], options: Options) -> cpu.Linear | None:
    """Return the C++ kernels' call for matrices that share their input, or None if they may not run them."""
    if options.backend not in ("auto", "cpu") or cpu.unsupported(parts):
        return None
    return cpu.Linear(parts, precision=options.precision, batch_invariant=options.batch_invariant)


def can_pack(module: nn.Module) -> bool:
    """Tell whether the module computes what its packed class does. Gemma's embedding also scales its rows."""
    cls = type(module)
    scaled = cls.__module__.startswith("transformers.") and cls.__name__.endswith("ScaledWordEmbedding")
    return cls is nn.Linear or ((cls is nn.Embedding or scaled) and module.max_norm is None)


def pack(module: Any, matrix: Matrix) -> None:
    """Replace a module's weight by a matrix whose parts are all quantized, in place."""
    weight = module._parameters.pop("weight")
    module.stock, module.__class__ = type(module), PackedLinear if isinstance(module, nn.Linear) else PackedEmbedding
    parts: Any = matrix.parts
    module.parts = nn.ModuleList(part if isinstance(part, HeldWeight) else HeldWeight(part) for part in parts)
    for name, order in (("rows", matrix.rows), ("columns", matrix.columns)):
        module.register_buffer(name, order, persistent=order is None)  # Accelerate fails on a transient None.
    module.dtype, module.weight_shape = weight.dtype, weight.shape


def unpack_dense(model: nn.Module) -> None:
    """Give each packed module in the model its class back, and a parameter. Modules that were tied are again."""
    made: dict[nn.Module, nn.Parameter] = {}
    for module in [module for module in model.modules() if isinstance(module, PackedMatrix)]:
        if module.parts[0] not in made:
            made[module.parts[0]] = nn.Parameter(module.dequantize(), requires_grad=False)
        weight, stock = made[module.parts[0]], module.stock
        for name in ("parts", "rows", "columns", "dtype", "weight_shape", "stock"):
            delattr(module, name)
        vars(module).pop("_kernel", None)
        module.__class__ = stock
        module._parameters = {"weight": weight, **module._parameters}
    for state in map(vars, model.modules()):
        state.update(state.pop("moefuse_ties", {}))


def untie(model: nn.Module) -> None:
    """Keep Transformers from looking for tied parameters, where packed modules share their parts instead."""
    for module in model.modules():
        ties = {name: getattr(module, name, None) for name in ("_tied_weights_keys", "all_tied_weights_keys")}
        names = [name.removesuffix(".weight") for name in ties["all_tied_weights_keys"] or ()]
        if any(isinstance(module.get_submodule(name), PackedMatrix) for name in names):
            vars(module).update(moefuse_ties=ties, _tied_weights_keys=None, all_tied_weights_keys={})


def pack_dense(model: nn.Module, format: str, blocks: Sequence[nn.Module]) -> None:
    """Quantize and pack the model's matrices, or raise before any has changed. The routers of the MoE blocks stay.

    So do adapters, and matrices that are tiny or have a width that the format cannot hold.
    """
    routers = [child for block in blocks for name, child in block.named_children() if name in ("gate", "router")]
    skipped, spec = {module for router in routers for module in router.modules()}, FORMATS[format]
    users: dict[Tensor, dict[str, nn.Module]] = {}
    for name, module in model.named_modules():
        if (weight := module._parameters.get("weight")) is not None:
            users.setdefault(weight, {})[name] = module
    chosen = []
    for weight, modules in users.items():
        name = next(iter(modules))
        if _ADAPTER.search(name) or not all(can_pack(module) and module not in skipped for module in modules.values()):
            continue
        if len(weight) < _FEWEST_ROWS or weight.shape[1] % (spec.fixed_group or spec.block_columns):
            continue
        if weight.is_meta or any("forward" in vars(module) for module in modules.values()):
            raise ValueError(f"cannot quantize {name}: it is offloaded, sharded or on the meta device")
        try:
            chosen.append((HeldWeight(quantize(weight, format)), modules.values()))
        except ValueError as error:
            raise ValueError(f"cannot quantize {name}: {error}") from error
    for held, tied in chosen:
        for module in tied:
            pack(module, Matrix((held,)))
    untie(model)


def _loaded(parts: nn.ModuleList) -> list[Any]:
    """Return the parts. Accelerate loads offloaded ones only while they are called."""
    return [part() if "forward" in part.__dict__ else part for part in parts._modules.values()]  # type: ignore[misc]


def _as_one_expert(x: Tensor, parts: Sequence[QuantizedWeight], options: Options) -> Tensor:
    """Multiply by the grouped GEMM, which runs on any device, is differentiable, and can be traced."""
    if x.shape[-1] != parts[0].shape[1]:
        raise ValueError(f"x has shape {list(x.shape)}; expected [..., {parts[0].shape[1]}]")
    rows = x.reshape(-1, x.shape[-1])
    ids, options = rows.new_zeros(rows.shape[0], 1, dtype=torch.int32), options._replace(precision="auto")
    stacks = [map_parts(part, lambda tensor: tensor[None]) for part in parts]
    products = [grouped_linear(GroupedLinear(rows, stack, ids, options)) for stack in stacks]
    y = products[0] if len(products) == 1 else torch.cat(products, 1)
    return y.view(*x.shape[:-1], y.shape[1])


def _checked_ids(ids: list[int], rows: int) -> list[int]:
    if not 0 <= min(ids) <= max(ids) < rows:
        raise IndexError(f"the ids reach from {min(ids)} to {max(ids)}; expected 0 to {rows - 1}")
    return ids


class _ReadOnlyWeight(Tensor):
    """Has a packed matrix's shape, dtype and device at no cost. A write raises, since it would be lost."""

    owner: PackedMatrix

    def __new__(cls, owner: PackedMatrix) -> Self:
        weight = make_wrapper_subclass(cls, owner.weight_shape, dtype=owner.dtype, device=owner.parts[0].device)
        weight.owner = owner
        return weight

    data: Any = property(Tensor.detach, lambda self, value: _refuse_write())

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        _refuse_write()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return cls(args[0].owner)
        if func._schema.is_mutable and isinstance(args[0], cls):
            _refuse_write()
        args, kwargs = pytree.tree_map_only(cls, lambda weight: weight.owner.dequantize(), (args, kwargs or {}))
        return func(*args, **kwargs)


def _refuse_write() -> NoReturn:
    raise ValueError("this weight is packed, and cannot be changed; expected moefuse.disable(model) first")
