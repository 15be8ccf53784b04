"""Defines the DTensor that holds sharded experts. Importing DTensor takes a second, so `import moefuse` does not."""

import copy
from functools import wraps
from multiprocessing.reduction import ForkingPickler
from typing import Any, cast

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import ChunkStorageMetadata, WriteItem
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..torch_compat import allow_in_foreach, dtensor_like, new_dtensor, pytree
from .layout import Layout

aten = torch.ops.aten
_COPIES = ("detach", "alias", "clone", "_to_copy", "_pin_memory", "is_pinned")
_GRAD: Any = Tensor.grad


class _Context(tuple[Any, ...]):
    """Carries a layout through the compiler, which insists on the four fields of a DTensor's flattened context."""

    layout: Layout


class ExpertShard(DTensor):
    """Holds a rank's share of a stack of experts, in any `Layout`.

    Elementwise and in-place operations run on the shards. Unlike `DTensor` it takes plain tensors beside it, in the
    shard's shape or the whole's, so an optimizer or `clip_grad_norm_` may mix it with any other parameters. A norm is
    the whole's, as a plain tensor. Any other operation gathers the whole first, so every rank must make it.
    """

    shard_layout: Layout

    @classmethod
    def of(cls, local: Tensor, layout: Layout, mesh: DeviceMesh, placements: Any) -> "ExpertShard":
        stride = torch.empty(layout.shape, device="meta").stride()
        return cls.recast(new_dtensor(local, mesh, placements, layout.shape, stride), layout)

    @classmethod
    def recast(cls, tensor: Any, layout: Layout) -> "ExpertShard":
        """Make a DTensor one of these in place, since FSDP2 and autograd keep the object."""
        tensor.__class__, tensor.shard_layout = cls, layout
        return cast(ExpertShard, tensor)

    def like(self, local: Tensor) -> "ExpertShard":
        return self.recast(dtensor_like(self, local), self.shard_layout)

    @property
    def grad(self) -> Any:
        """Return the gradient in this layout. FSDP2 and the compiler leave a DTensor that does not know it."""
        grad = _GRAD.__get__(self)
        if isinstance(grad, DTensor):
            self.recast(grad, self.shard_layout)
        elif type(grad) is Tensor:
            self.grad = grad
        return _GRAD.__get__(self)

    @grad.setter
    def grad(self, grad: Any) -> None:
        _GRAD.__set__(self, self.like(self._own(grad)) if type(grad) is Tensor else grad)

    def to_local(self, *, grad_placements: Any = None) -> Tensor:
        return _Local.apply(self) if torch.is_grad_enabled() else self._local_tensor

    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        return _Whole.apply(self)

    def redistribute(self, device_mesh: Any = None, placements: Any = None, **keywords: Any) -> DTensor:
        whole = DTensor.from_local(self.full_tensor(), self.device_mesh, [Replicate()] * self.device_mesh.ndim)
        return whole.redistribute(device_mesh, placements, **keywords)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle the shard as a plain tensor, so that a rank's own file opens without a process group."""
        return self._local_tensor.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ExpertShard":
        twin = self.like(copy.deepcopy(self._local_tensor, memo))
        vars(twin).update(vars(self))
        return cast(ExpertShard, twin.requires_grad_(self.requires_grad))

    def __tensor_flatten__(self) -> Any:
        names, context = super().__tensor_flatten__()
        (context := _Context(context)).layout = self.shard_layout
        return names, context

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, size: Any, stride: Any) -> "ExpertShard":
        return ExpertShard.recast(DTensor.__tensor_unflatten__(inner, context, size, stride), context.layout)

    # `torch.distributed.checkpoint` calls these three. Its files then hold the whole stack, whatever the layout was.

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        boxes = self.shard_layout.chunks.items()
        return [ChunkStorageMetadata(at, torch.Size(part.stop - part.start for part in box)) for at, (box, _) in boxes]

    def __create_write_items__(self, fqn: str, object: Any) -> list[WriteItem]:
        properties = TensorProperties.create_from_tensor(self._local_tensor)
        items = [TensorWriteData(chunk, properties, self.shape) for chunk in self.__create_chunk_list__()]
        return [WriteItem(MetadataIndex(fqn, i.chunk.offsets), WriteItemType.SHARD, tensor_data=i) for i in items]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        layout = self.shard_layout
        return self._local_tensor.view(layout.local_shape)[layout.chunks[index.offset][1]]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        first = next(tensor for tensor in tensors if isinstance(tensor, cls))
        if func is aten._foreach_norm.Scalar:
            return [torch.linalg.vector_norm(tensor, *args[1:2], **kwargs) for tensor in args[0]]
        if func is aten.linalg_vector_norm.default and len(args) < 3 and (order := (*args, 2)[1]) > 0:
            return first.shard_layout.norm(first._local_tensor, order, kwargs.get("dtype"))
        if name.startswith(("_foreach_", "_fused_", "_amp_foreach_")) or func.namespace == "c10d":
            return _on_lists(func, args, kwargs, first)
        if name.startswith("new_") and tuple(args[1]) == first.shape:  # as an asynchronous checkpoint stages a tensor
            return first.like(func(first._local_tensor, first._local_tensor.shape, *args[2:], **kwargs))
        elementwise = torch.Tag.pointwise in func.tags or name in _COPIES or name.endswith("_like")
        beside_shard = any(type(t) is Tensor and t.shape == first._local_tensor.shape != first.shape for t in tensors)
        if not (elementwise or beside_shard or func._schema.is_mutable or name.startswith("new_")):
            args, kwargs = pytree.tree_map_only(DTensor, _whole, (args, kwargs))
            return func(*args, **kwargs)
        if func._schema.is_mutable and type(args[0]) is Tensor and args[0].shape == first.shape:
            return func(*pytree.tree_map_only(DTensor, _whole, args), **kwargs)
        local_args, local_kwargs = pytree.tree_map_only(Tensor, first._own, (args, kwargs))
        result = func(*local_args, **local_kwargs)
        if func._schema.is_mutable:
            return kwargs.get("out", args[0])
        return first.like(result) if getattr(result, "shape", None) == first._local_tensor.shape else result

    def _own(self, operand: Tensor) -> Tensor:
        """Return the part of an operand that goes with this shard."""
        if isinstance(operand, DTensor):
            return _local(operand)
        whole = operand.shape == self.shape != self._local_tensor.shape
        return self.shard_layout.take(operand).view(self._local_tensor.shape) if whole else operand


def _distribute_state(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Make DTensors of the plain state from a rank's own file, which a distributed checkpoint would call replicated."""
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, ExpertShard):
            for name, value in state.items():
                if type(value) is Tensor and value.shape == parameter._local_tensor.shape:
                    state[name] = parameter.like(value)


def _on_own_shards(function: Any) -> Any:
    """Give a function of safetensors a state's shards as plain tensors, as `torch.save` gets them."""

    @wraps(function)
    def wrapper(state: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(state, dict):
            state = {key: t._local_tensor.contiguous() if isinstance(t, ExpertShard) else t for key, t in state.items()}
        return function(state, *args, **kwargs)

    return wrapper


# safetensors reads a tensor's memory by its shape, and has no hook for subclasses. Its writers all call one of these.
for _name in {"_flatten", "_flatten_as_ptr", "_remove_duplicate_names"} & vars(safetensors.torch).keys():
    setattr(safetensors.torch, _name, _on_own_shards(getattr(safetensors.torch, _name)))
register_optimizer_step_pre_hook(_distribute_state)
# An asynchronous checkpoint may be written by another process, which must get the layout too.
ForkingPickler.register(
    ExpertShard, lambda s: (ExpertShard.of, (s._local_tensor, s.shard_layout, s.device_mesh, s.placements))
)
allow_in_foreach(ExpertShard)


def _on_lists(func: Any, args: Any, kwargs: Any, first: ExpertShard) -> Any:
    """Run an operation on lists that may mix these, other DTensors and plain tensors."""
    local_args, local_kwargs = pytree.tree_map_only(DTensor, _local, (args, kwargs))
    results = func(*local_args, **local_kwargs)
    if func is aten._amp_foreach_non_finite_check_and_unscale_.default:  # All ranks skip the step, or none.
        first.shard_layout.all_reduce(local_args[1], dist.ReduceOp.MAX)
    if results is None or func.namespace == "c10d":
        return results
    if any(
        isinstance(tensor, DTensor) and _local(tensor).shape != r.shape
        for tensor, r in zip(args[0], results, strict=True)
    ):
        raise NotImplementedError(f"{func} reduces sharded experts; expected a call on their full_tensor()")
    return [_wrapped_like(tensor, r) for tensor, r in zip(args[0], results, strict=True)]


def _wrapped_like(tensor: Tensor, local: Tensor) -> Tensor:
    if isinstance(tensor, ExpertShard):
        return tensor.like(local)
    return dtensor_like(tensor, local) if isinstance(tensor, DTensor) else local


def _local(tensor: DTensor) -> Tensor:
    """Return a DTensor's shard. A scalar, such as a norm under FSDP2, may still have to be reduced."""
    return tensor._local_tensor if tensor.dim() else tensor.full_tensor()


def _whole(tensor: DTensor) -> Tensor:
    return tensor.shard_layout.gather(tensor._local_tensor) if isinstance(tensor, ExpertShard) else tensor.full_tensor()


class _Local(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: ExpertShard) -> Tensor:
        ctx.shard = shard
        return shard._local_tensor.view_as(shard._local_tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        local = ctx.shard._local_tensor  # A fused optimizer needs a gradient with its parameter's strides.
        return ctx.shard.like(grad if grad.stride() == local.stride() else torch.empty_like(local).copy_(grad))


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: ExpertShard) -> Tensor:
        ctx.shard = shard
        return _whole(shard)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return ctx.shard.like(ctx.shard._own(grad))
