"""Makes a rank's experts module state that checkpoints, optimizers, DDP and FSDP2 handle rightly."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from ..autotuning.sharing import all_gather
from ..formats import QuantizedWeight
from ..formats.base import parts_of
from ..layer import MATRICES, LayerWeights
from ..placement import STACKS, Placement
from ..torch_compat import FakeTensor
from .collectives import averaging_gradients
from .data_parallel import Averaging, averaging_over, fully_shard_arguments
from .layout import Layout
from .ranks import Ranks
from .sharding import Cut


class ShardedWeights(LayerWeights):
    """Holds dense stacks as DTensors. Quantized ones are plain buffers, and DTensors in `state_dict()`."""

    placement: Placement
    tokens: str
    _ranks: Ranks
    _cut: Cut
    _averaging: Averaging | None = None
    _fsdp: dict[str, Any] | None = None  # the arguments of the `fully_shard` call that took this layer
    _averaged: Sequence[str] = ()  # The layer averages these stacks' gradients itself, and FSDP2 is not shown them.

    def expert_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that differ by rank."""
        return [parameter for name, parameter in self.named_parameters() if name in STACKS]

    def _local_stacks(self) -> dict[str, Any]:
        """Return this rank's stacks by name, as a call takes them."""
        stacks = {name: getattr(self, name) for name in STACKS}
        dense = {name: stack for name, stack in stacks.items() if isinstance(stack, Tensor)}
        if self._layouts:
            dense = {name: local_of(stack) for name, stack in dense.items()}
        if self._averaging is not None:
            dense |= averaging_gradients(*self._averaging, {n: dense[n] for n in self._averaged if n in dense})
        if self._fsdp is not None and (dtype := self._fsdp["mp_policy"].param_dtype) is not None:
            dense = {name: stack.to(dtype) for name, stack in dense.items()}
        return stacks | dense

    def _distribute(self, group: Any) -> None:
        """Turn the shards into DTensors. All ranks call this together."""
        self._layouts: dict[str, Layout] = {}
        # DistributedDataParallel reads this from the module that it wraps, and spells the names in both ways.
        packed = [name for name, _ in self.named_buffers() if name.startswith(MATRICES)]
        self._ddp_params_and_buffers_to_ignore = [dot + name for name in (*STACKS, *packed) for dot in ("", ".")]
        if self._ranks.everyone.size == 1:
            return
        everyone: Any = self._ranks.everyone.group
        if (device := self.down.device.type) == "meta":
            device = "cuda" if "nccl" in dist.get_backend(everyone) else "cpu"
        self._mesh = group if isinstance(group, DeviceMesh) else DeviceMesh.from_group(everyone, device)
        for name in STACKS:
            if isinstance(stack := getattr(self, name), QuantizedWeight):
                for part, tensor in parts_of(stack).items():
                    if tensor.dim():
                        self._layouts[f"{name}.{part}"] = self._part_layout(tensor)
            elif stack is not None:
                self._layouts[name] = self._layout(*self._cut.trailing(name, stack.shape, self.router.shape[1]))
                self._parameters[name] = nn.Parameter(self._shard(name, stack.detach()), stack.requires_grad)
        self.register_state_dict_post_hook(_distribute_parts)
        _watch_ddp()

    def _layout(self, sizes: Sequence[int], indices: Sequence[Sequence[int]]) -> Layout:
        routed, total = self.placement.experts, self.placement.experts + self.placement.shared
        experts = [*self.placement.local_experts, *range(routed, total)]
        distinct = routed if self.placement.rank else total
        return Layout(torch.Size([total, *sizes]), (experts, *indices), distinct, (self._ranks.everyone.group,))

    def _part_layout(self, part: Tensor) -> Layout:
        """Lay out a quantized part. Cutting the width repeats scales, so such pieces are no boxes of the whole part.

        An expert's pieces then lie end to end, and unit dimensions count them: another cut has another shape.
        """
        if (width := self._ranks.width).size == 1:
            return self._layout(part.shape[1:], [range(size) for size in part.shape[1:]])
        sizes = all_gather(width.group, part[0].numel())
        own = range(sum(sizes[: width.rank]), sum(sizes[: width.rank + 1]))
        return self._layout([sum(sizes), *[1] * width.size], [own, *[range(1)] * width.size])

    def _shard(self, name: str, local: Tensor) -> Any:
        from torch.distributed.tensor import Shard

        from .dtensor import ExpertShard

        cut = 2 if name == "down" else 1
        placements = [Shard(cut if axis == "tp" else 0) for axis in self._mesh.mesh_dim_names or [None]]
        return ExpertShard.of(local, self._layouts[name], self._mesh, placements)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:  # type: ignore[override]
        """Take each stack as a DTensor, as the whole, or as the plain shard that a rank's own file has."""
        for name in self._layouts:
            held: Any = self._parameters[name] if name in STACKS else self._shard(name, self.get_buffer(name))
            local = local_of(held.detach())
            given: Any = state_dict.get(prefix + name, None if local.numel() else local)
            if hasattr(given, "shard_layout"):
                if given.shard_layout.chunks != held.shard_layout.chunks:
                    arguments[-1].append(f"{prefix}{name} is sharded in another way; expected its full_tensor()")
                    return
                given = local_of(given.detach())
            elif hasattr(given, "full_tensor"):
                given = given.full_tensor()
            if isinstance(given, Tensor):
                if given.shape == held.shape != local.shape:
                    given = held.shard_layout.take(given).view(local.shape)
                fits = name in STACKS and given.shape == local.shape
                state_dict[prefix + name] = held.like(given.detach()) if fits else given
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _average_over(self, groups: Sequence[Any], names: Sequence[str] = STACKS) -> None:
        held = (*self.named_parameters(), *self.named_buffers())
        shards = [local_of(tensor.detach()) for name, tensor in held if name.partition(".")[0] in names]
        self._averaged = names
        self._averaging = averaging_over(groups, self._ranks, self.tokens, shards)

    def named_parameters(self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True) -> Iterator[Any]:
        """Yield the parameters. FSDP2 is not shown experts that it cannot shard further."""
        found = super().named_parameters(prefix, recurse, remove_duplicate)
        if recurse or not self._layouts or (arguments := fully_shard_arguments()) is None:
            return found
        if self._fsdp is None:  # Later calls wrap the modules around the one that took this layer.
            self._meet_fsdp(arguments)
        return (item for item in found if item[0].rpartition(".")[2] not in self._averaged)

    def _meet_fsdp(self, arguments: dict[str, Any]) -> None:
        self._fsdp, mesh, ignored = arguments, arguments["mesh"], arguments["ignored_params"] or ()
        if all(parameter in ignored for parameter in self.expert_parameters()):
            return
        shared_ranks = set(mesh.mesh.flatten().tolist()) & set(self._mesh.mesh.flatten().tolist())
        if len(shared_ranks) > 1 or mesh._get_root_mesh() != self._mesh._get_root_mesh():
            self._average_over(mesh.get_all_groups())
        elif self._ranks.width.size > 1 and self.down_bias is not None:  # FSDP2 takes no empty shard.
            self._average_over(mesh.get_all_groups(), ["down_bias"])

    def __delattr__(self, name: str) -> None:
        if name in STACKS:
            vars(self)["_deleted"] = getattr(self, name)  # for `__setattr__`
        super().__delattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Give a layout to the finer shards that FSDP2 makes across copies of the layer, and to what it gathers."""
        if name in STACKS and self._fsdp is not None and type(value).__name__ == "DTensor":
            layout = self._layouts[name]
            for dim, placement in enumerate(value.placements[: -self._mesh.ndim]):
                if not placement.is_replicate():
                    layout = layout.chunked(placement.dim, value.device_mesh.get_group(dim))
            getattr(self, name).recast(value, layout)
        deleted = vars(self).pop("_deleted", None)
        if hasattr(value, "_st_info") and hasattr(deleted, "shard_layout"):
            # Given a slice of a mesh, DDP swaps DTensors for plain tensors, whose norms and checkpoints would be wrong.
            value = deleted
            value._local_tensor.requires_grad_(False)
        super().__setattr__(name, value)


def local_of(tensor: Any) -> Tensor:
    return tensor if type(tensor) in (Tensor, nn.Parameter, FakeTensor) else tensor.to_local()


def _distribute_parts(layer: ShardedWeights, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
    buffers = dict(layer.named_buffers())
    for name in layer._layouts.keys() & buffers.keys():
        if (part := state_dict[prefix + name]) is not buffers[name]:  # `keep_vars` asks for the buffers themselves.
            state_dict[prefix + name] = layer._shard(name, part)


@cache
def _watch_ddp() -> None:
    register_module_module_registration_hook(_meet_ddp)


def _meet_ddp(ddp: nn.Module, name: str, model: nn.Module | None) -> None:
    """Keep DDP off sharded experts. It registers its module after it reads what to ignore, and before it uses that."""
    if not isinstance(ddp, DistributedDataParallel) or name != "module" or model is None:
        return
    for path, layer in model.named_modules():
        if not isinstance(layer, ShardedWeights):
            continue
        held = (*layer.named_parameters(), *layer.named_buffers())
        names = {f"{path}.{key}" for key, _ in held if key.partition(".")[0] in STACKS}
        if layer._layouts and not names <= ddp.parameters_to_ignore:
            ddp.parameters_to_ignore |= names
            layer._average_over([ddp.process_group])
