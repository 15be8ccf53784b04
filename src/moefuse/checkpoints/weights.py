"""Find a layer's weights under the names that its family gives them, and account for every tensor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..formats import Weight
from ..formats.slicing import kind_of
from ..formats.weight import dequantized
from ..placement import Placement, held_experts
from ..routing import MAX_EXPERTS
from ..text import printable_errors
from .readers import DenseReader, QuantizedReader, refuse_scales
from .spec import LayerSpec
from .stacking import join_halves


class _Mlp(NamedTuple):
    """This names an MLP's matrices: those whose rows make up `gate_up`, and `down`."""

    first: tuple[str, ...]
    down: str

    def under(self, prefix: str) -> "_Mlp":
        return _Mlp(tuple(prefix + name for name in self.first), prefix + self.down)


_UNGATED = (_Mlp(("up_proj",), "down_proj"),)
_FUSED = _Mlp(("gate_up_proj",), "down_proj")
_GRANITE = _Mlp(("input_linear",), "output_linear")
_GATED = (
    _Mlp(("gate_proj", "up_proj"), "down_proj"),
    _Mlp(("w1", "w3"), "w2"),
    _Mlp(("0", "1"), "2"),
    _FUSED,
    _GRANITE,
)
_ROUTERS = ("gate", "router", "router.layer", "router.gate", "gate.wg")
_SHARED = ("shared_experts.", "shared_expert.", "shared_mlp.")
_SELECTION_BIASES = (
    *(f"{owner}e_score_correction_bias" for owner in ("gate.", "", "moe_statics.", "gate.moe_statics.")),
    "expert_bias",
    "gate.bias",
    "router_bias",
)


@printable_errors()
def layer_arguments(
    tensors: Mapping[str, Tensor],
    spec: LayerSpec,
    prefix: str,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    copy: bool = False,
    placement: Placement | None = None,
) -> dict[str, Any]:
    """Return the arguments of `MoE.from_weights` for the block under `prefix`.

    `copy` forbids sharing storage. With a `placement`, other ranks' experts are not read.
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors is a {type(tensors).__name__}; expected a dict of tensors by name")
    if not isinstance(prefix, str):
        raise TypeError(f"prefix is {prefix!r}; expected a string")
    prefix = f"{prefix.removesuffix('.')}." if prefix else ""
    shared = _shared_prefixes(spec, prefix)
    names = [name for name in tensors if name.startswith((prefix, *shared))]
    reader = _reader(tensors, spec, names, device, dtype, copy)
    block = _Block(reader, spec, prefix, names)
    reader.shape(block.router_name, 2)  # A wrong prefix is best explained by its lack of a router.
    held = None if placement is None else held_experts(placement)
    if placement is not None and placement.experts != block.experts:
        raise ValueError(f"the placement has experts={placement.experts}; expected the layer's {block.experts}")
    activation = spec.activation_under(prefix)
    weights = block.routed(held)
    arguments = {**weights, **block.shared(shared), **block.latent(dtype), **block.router()}
    # Transformers gives a block without a shared expert one of no width.
    reader.used.update(name for name in block.unread() if name.startswith(shared) and _is_empty(tensors[name]))
    block.check_all_read()
    return arguments | {
        "routing": spec.routing,
        "activation": activation,
        "interleaved": spec.family.interleaved,
        "weight_on_input": spec.family.weight_on_input,
    }


def routed_stacks(
    tensors: Mapping[str, Tensor],
    spec: LayerSpec,
    prefix: str,
    names: Sequence[str],
    device: Any,
    dtype: Any,
    copy: bool = True,
    only: list[int] | None = None,
) -> tuple[Weight, Weight]:
    """Return the block's `gate_up` and `down`, which must account for all of `names`, or `only` some experts'."""
    block = _Block(_reader(tensors, spec, names, device, dtype, copy), spec, prefix, names)
    weights = block.routed(only)
    if only is None:
        block.check_all_read()
    return weights["gate_up"], weights["down"]


def check_block(tensors: Mapping[str, Tensor], spec: LayerSpec, prefix: str) -> None:
    """Raise unless the block has the router, the shared expert and the projections that the config calls for."""
    spec = replace(spec, shared_width=0 if spec.shared_width == 0 else None)  # Any width will do.
    block = _Block(_reader(tensors, spec, (), "meta", torch.float32, copy=False), spec, prefix, [f"{prefix}experts"])
    block.reader.used.update(block.names)
    block.shared(_shared_prefixes(spec, prefix))
    block.latent(torch.float32)
    if f"{block.router_name}.tid2eid" not in tensors:
        block.router()


def _shared_prefixes(spec: LayerSpec, prefix: str) -> tuple[str, ...]:
    parent, inside = "".join(prefix[:-1].rpartition(".")[:2]), tuple(prefix + name for name in _SHARED)
    return (f"{parent}{spec.family.shared_beside}.", *inside) if spec.family.shared_beside else inside


def _reader(
    tensors: Mapping[str, Tensor], spec: LayerSpec, names: Sequence[str], device: Any, dtype: Any, copy: bool
) -> DenseReader:
    if (scheme := spec.scheme) is None:
        refuse_scales(names)
        return DenseReader(tensors, device, dtype, copy)
    return QuantizedReader(scheme, tensors, device, dtype, copy)


class _Block:
    def __init__(self, reader: DenseReader, spec: LayerSpec, prefix: str, names: Sequence[str]) -> None:
        self.reader, self.spec, self.family, self.prefix, self.names = reader, spec, spec.family, prefix, names
        self.namings: Sequence[_Mlp] = _GATED if spec.activation.gated else _UNGATED
        self.halves = 2 if spec.activation.gated else 1
        self.experts = spec.experts or reader.shape(self.router_name, 2)[0]
        self.hidden = spec.hidden or reader.shape(self.router_name, 2)[1]
        self.inputs = spec.latent.size if spec.latent else self.hidden  # of a routed expert
        if self.experts > MAX_EXPERTS:
            raise ValueError(f"{self.router_name}.weight has {self.experts} experts; expected at most {MAX_EXPERTS}")

    def routed(self, held: list[int] | None) -> dict[str, Weight]:
        """Read the routed experts, or only those that are `held`."""
        stacks = [(_FUSED if self.halves == 2 else _UNGATED[0]).under(f"{self.prefix}experts.")]
        if stacked := self._present([*stacks, _GRANITE.under(self.prefix)]):
            return self._stacked(stacked, held)
        if self.prefix.endswith("moe.") and self._has_first(apart := self.namings[0].under(self.prefix)):
            return self._stacked_apart(apart, held)
        prefixes = [f"{self.prefix}experts.{expert}." for expert in range(self.experts)]
        naming = next((mlp for prefix in prefixes for mlp in self.namings if self._has_first(mlp.under(prefix))), None)
        if self.family.biases:
            raise self._missing(stacks[0].first[0])
        if naming is None:
            raise self._missing(f"{stacks[0].first[0]} or {prefixes[0]}{self.namings[0].first[0]}.weight")
        mlps = [naming.under(prefix) for prefix in prefixes]
        if held is not None:
            matrices = {matrix for mlp in mlps for matrix in (*mlp.first, mlp.down)}
            self.reader.skip(matrices, self.names)
            mlps = [mlps[expert] for expert in held]
        gate_up, down = self._separate(mlps, self.spec.width, self.inputs)
        return {"gate_up": gate_up, "down": down}

    def shared(self, prefixes: Sequence[str]) -> dict[str, Weight]:
        if self.spec.shared_width == 0:
            if self.family.shared_gate:  # it gates nothing
                self.reader.used.add(f"{self.prefix}shared_expert_gate.weight")
            return {}
        candidates = [naming.under(prefix) for prefix in prefixes for naming in self.namings]
        if (mlp := self._present(candidates)) is None:
            raise self._missing(f"the shared expert that the config calls for, under {' or '.join(prefixes)}")
        gate_up, down = self._separate([mlp], self.spec.shared_width, self.hidden)
        weights = {"shared_gate_up": gate_up[0], "shared_down": down[0]}
        if self.family.shared_gate:
            weights["shared_gate"] = self.reader.plain(f"{self.prefix}shared_expert_gate.weight", (self.hidden,))
        return weights

    def latent(self, dtype: torch.dtype | None) -> dict[str, nn.Module]:
        """Read the projections around latent experts. Quantized ones are dequantized."""
        if (latent := self.spec.latent) is None:
            return {}

        def linear(name: str, rows: int, columns: int) -> nn.Module:
            weight = self.reader.matrix(self.prefix + name, (rows, columns), False)
            dense = weight if isinstance(weight, Tensor) else dequantized(weight, dtype or latent.dtype)
            return _holding(nn.Linear(columns, rows, bias=False, device="meta"), dense)

        inward = linear(latent.names.inward, latent.size, self.hidden)
        outward = linear(latent.names.outward, self.hidden, latent.size)
        if latent.norm_eps is not None:
            name, like = f"{self.prefix}{latent.names.norm}.weight", next(outward.parameters())
            norm = nn.RMSNorm(latent.size, latent.norm_eps, device="meta")
            outward = nn.Sequential(_holding(norm, self.reader.plain(name, (latent.size,), like.dtype)), outward)
        return {"latent_in": inward, "latent_out": outward}

    def router(self) -> dict[str, Weight]:
        weights: dict[str, Weight] = {
            "router": self.reader.plain(f"{self.router_name}.weight", (self.experts, self.hidden))
        }
        if self.family.biases:
            weights["router_bias"] = self.reader.plain(f"{self.router_name}.bias", (self.experts,))
        if (table := f"{self.router_name}.tid2eid") in self.reader.tensors:
            raise ValueError(
                f"{table} gives the experts by token, as in the config's num_hash_layers; "
                "expected a later layer, whose router chooses them"
            )
        if self.spec.selection_bias:
            if (name := self._first(_SELECTION_BIASES, self.reader.tensors.__contains__)) is None:
                raise self._missing(f"the selection bias, such as {self.prefix}{_SELECTION_BIASES[0]}")
            weights["selection_bias"] = self.reader.plain(name, (self.experts,), torch.float32)
        return weights

    def unread(self) -> list[str]:
        return [name for name in self.names if name not in self.reader.used]

    def check_all_read(self) -> None:
        if unread := self.unread():
            raise ValueError(f"the layer that the config describes has no use for {_first_few(unread)}")

    @cached_property
    def router_name(self) -> str:
        if name := self._first(_ROUTERS, self.reader.has):
            return name
        if not self.names:
            raise ValueError(f"no tensor's name starts with the prefix {self.prefix!r}")
        if self._present([mlp.under(self.prefix) for mlp in self.namings if mlp != _GRANITE]):
            raise ValueError(f"the block under the prefix {self.prefix!r} is a dense MLP: it has no router or experts")
        raise self._missing(f"the router, {self.prefix}gate.weight or {self.prefix}router.weight")

    def _stacked(self, mlp: _Mlp, held: list[int] | None) -> dict[str, Weight]:
        (first,), reader, experts = mlp.first, self.reader, self.experts
        transposed = self.family.transposed in ("stacks", "all")
        if self.family.transposed == "by_shape":  # 2I against I, or H against H: unambiguous even if one is square
            transposed = reader.shape(first, 3)[1] == reader.shape(mlp.down, 3)[2]
        width = self.spec.width or reader.shape(mlp.down, 3, transposed)[2]
        weights = {
            "gate_up": reader.matrix(first, (experts, self.halves * width, self.inputs), transposed, held),
            "down": reader.matrix(mlp.down, (experts, self.inputs, width), transposed, held),
        }
        if self.family.biases:
            own = slice(None) if held is None else held
            weights["gate_up_bias"] = reader.plain(f"{first}_bias", (experts, self.halves * width))[own]
            weights["down_bias"] = reader.plain(f"{mlp.down}_bias", (experts, self.hidden))[own]
        return weights

    def _stacked_apart(self, mlp: _Mlp, held: list[int] | None) -> dict[str, Weight]:
        """Read Step's stacks, of which the gates are one and the ups another."""
        width = self.spec.width or self.reader.shape(mlp.down, 3)[2]
        halves = [self.reader.matrix(half, (self.experts, width, self.hidden), False, held) for half in mlp.first]
        if len({kind_of(half) for half in halves}) > 1:
            raise ValueError(f"{' and '.join(mlp.first)} are stored differently; expected them alike, to share a stack")
        down = self.reader.matrix(mlp.down, (self.experts, self.hidden, width), False, held)
        return {"gate_up": join_halves(halves), "down": down}

    def _separate(self, mlps: Sequence[_Mlp], width: int | None, inputs: int) -> tuple[Weight, Weight]:
        transposed = self.family.transposed == "all"
        width = width or self.reader.shape(mlps[0].down, 2, transposed)[1]
        rows = self.halves * width // len(mlps[0].first)
        gate_up = self.reader.stack([mlp.first for mlp in mlps], (rows, inputs), transposed)
        return gate_up, self.reader.stack([[mlp.down] for mlp in mlps], (inputs, width), transposed)

    def _first(self, names: Sequence[str], exists: Callable[[str], bool]) -> str | None:
        return next(filter(exists, (self.prefix + name for name in names)), None)

    def _has_first(self, mlp: _Mlp) -> bool:
        return any(map(self.reader.has, mlp.first))

    def _present(self, candidates: Sequence[_Mlp]) -> _Mlp | None:
        return next(filter(self._has_first, candidates), None)

    def _missing(self, what: str) -> ValueError:
        unread = self.unread()
        return ValueError(f"missing: {what}" + (f"; found {_first_few(unread)}" if unread else ""))


def _holding(module: nn.Module, weight: Tensor) -> nn.Module:
    module.weight = nn.Parameter(weight, requires_grad=not weight.is_inference())
    return module


def _is_empty(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.numel() == 0


def _first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
