"""Offers the layer as a module that owns its weights."""

import os
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from . import checkpoints
from .activations import Activation, as_activation
from .backends import Dispatch, explain
from .checks import FLOATS, MAX_STACK, MAX_WIDTH, check_tensor, check_weight
from .formats import QuantizedWeight, Weight
from .formats.module import HeldWeight, onloaded
from .formats.slicing import repeat_first
from .functional import ActivationLike, fused_moe, layer_problem
from .placement import STACKS, Placement, held_experts
from .problem import LoRA, Problem
from .routing import MAX_EXPERTS, Routing
from .tensors import either

PARAMETERS = (
    *("router", "gate_up", "down", "router_bias", "gate_up_bias", "down_bias"),
    *("shared_gate_up", "shared_down", "shared_gate"),
)
MATRICES = ("down", "gate_up", "shared_down", "shared_gate_up")  # These may be quantized.
UP_HALVES = {"gate_up": "up", "shared_gate_up": "shared_up"}  # A pair's up rows are held under these names.


class LayerWeights(nn.Module):
    """Holds a layer's tensors by name, whole or as one rank's shard."""

    router: nn.Parameter
    gate_up: nn.Parameter
    down: nn.Parameter
    router_bias: nn.Parameter | None
    gate_up_bias: nn.Parameter | None
    down_bias: nn.Parameter | None
    shared_gate_up: nn.Parameter | None
    shared_down: nn.Parameter | None
    shared_gate: nn.Parameter | None
    selection_bias: Tensor | None  # a buffer: load balancing sets it, not a gradient
    router_dtype: torch.dtype | None = None  # If it is set, casts of the module leave the router in it.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep a float32 selection bias through casts, since 16 bits would lose its small updates."""
        kept = [self.selection_bias] if getattr(self.selection_bias, "dtype", None) == torch.float32 else []
        if self.router_dtype is not None:
            kept += [t for own in (self.router, self.router_bias) if own is not None for t in (own, own.grad)]

        def converted(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return (
                tensor.to(result.device) if result.dtype != tensor.dtype and any(tensor is t for t in kept) else result
            )

        return super()._apply(converted, recurse)

    def _hold(self, tensors: Mapping[str, Any]) -> None:
        for name in (*PARAMETERS, *(half for half in UP_HALVES.values() if half in tensors)):
            tensor: Any = tensors.get(name)
            if isinstance(tensor, QuantizedWeight):
                self.add_module(name, HeldWeight(tensor))
                continue
            if tensor is not None and not isinstance(tensor, nn.Parameter):
                tensor = nn.Parameter(tensor, requires_grad=not tensor.is_inference())
            self.register_parameter(name, tensor)
        self.register_buffer("selection_bias", tensors.get("selection_bias"))


class MoE(LayerWeights):
    """Computes the router, the top-k, the routed experts, the shared expert and their weighted sum.

    The constructor draws random weights. Its flags add the optional tensors of `from_weights`:
    `bias` both expert biases, and the others the tensor of their name.
    """

    activation: Any  # It is an `Activation`, or the caller's function.
    placement: Placement | None = None  # It is set if the stacks hold only one rank's experts.
    _pairs: tuple[str, ...] = ()  # These first matrices are held in halves.
    offloaded: Any = None  # `moefuse.offload` sets it.
    _extras: tuple[str, ...] = ()  # These fields of `Extras` are attributes.

    def __init__(
        self,
        hidden: int,
        width: int,
        experts: int,
        *,
        routing: Routing,
        shared_width: int = 0,
        activation: ActivationLike = "swiglu",
        interleaved: bool = False,
        weight_on_input: bool = False,
        bias: bool = False,
        router_bias: bool = False,
        selection_bias: bool = False,
        shared_gate: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        router_dtype: torch.dtype | None = None,
        identity_experts: int = 0,
        expert_norm: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        _check_size("identity_experts", identity_experts, 0, MAX_EXPERTS)
        if router_dtype is not None and router_dtype not in FLOATS:
            raise TypeError(f"router_dtype is {router_dtype!r}; expected {either(FLOATS)}")
        _check_size("hidden", hidden, 1, MAX_WIDTH)
        _check_size("width", width, 1, MAX_WIDTH)
        _check_size("experts", experts, 1, MAX_EXPERTS)
        _check_size("shared_width", shared_width, 0, MAX_WIDTH)
        activation = _named(activation)
        halves, choices = 2 if getattr(activation, "gated", True) else 1, experts + identity_experts
        _check_size("the number of weights in gate_up", experts * halves * width * hidden, 1, MAX_STACK)
        shapes = {
            "router": (choices, hidden),
            "gate_up": (experts, halves * width, hidden),
            "down": (experts, hidden, width),
            "router_bias": router_bias and (choices,),
            "gate_up_bias": bias and (experts, halves * width),
            "down_bias": bias and (experts, hidden),
            "shared_gate_up": shared_width > 0 and (halves * shared_width, hidden),
            "shared_down": shared_width > 0 and (hidden, shared_width),
            "shared_gate": shared_gate and (hidden,),
            "selection_bias": selection_bias and (choices,),
        }
        dtypes = {"router": router_dtype, "router_bias": router_dtype, "selection_bias": torch.float32}
        tensors = {
            n: torch.empty(shape, device=device, dtype=dtypes.get(n) or dtype) for n, shape in shapes.items() if shape
        }
        extras = {"identity_experts": identity_experts, "expert_norm": expert_norm}
        self._adopt(tensors, routing, activation, interleaved, weight_on_input, None, extras)
        self.router_dtype = router_dtype
        self.reset_parameters()

    @classmethod
    def from_weights(
        cls,
        router: Tensor,
        gate_up: Weight | tuple[Weight, Weight],
        down: Weight,
        *,
        routing: Routing,
        router_bias: Tensor | None = None,
        selection_bias: Tensor | None = None,
        shared_gate_up: Weight | tuple[Weight, Weight] | None = None,
        shared_down: Weight | None = None,
        shared_gate: Tensor | None = None,
        activation: ActivationLike = "swiglu",
        interleaved: bool = False,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        weight_on_input: bool = False,
        placement: Placement | None = None,
        identity_experts: int = 0,
        expert_norm: Callable[[Tensor, Tensor], Tensor] | None = None,
        latent_in: Callable[[Tensor], Tensor] | None = None,
        latent_out: Callable[[Tensor], Tensor] | None = None,
    ) -> Self:
        """Return a layer that shares these tensors' storage. Matrices are `[out, in]`; pass others as `.mT` views.

        A `QuantizedWeight` is frozen, and held as buffers: `down.data`, `down.scale` and so on.
        A tensor that was made in inference mode is frozen too.
        With a `placement`, the experts' stacks hold its `local_experts` alone, for `parallel.ExpertParallel`.
        A first matrix may be a pair `(gate, up)`. A function that is a module becomes a submodule.
        """
        extras: dict[str, Any] = {"identity_experts": identity_experts, "expert_norm": expert_norm}
        extras |= {"latent_in": latent_in, "latent_out": latent_out}
        given = (router, gate_up, down, router_bias, gate_up_bias, down_bias, shared_gate_up, shared_down, shared_gate)
        tensors = dict(zip(PARAMETERS, given, strict=True), selection_bias=selection_bias)
        layer = cls.__new__(cls)
        layer._adopt(tensors, routing, activation, interleaved, weight_on_input, placement, extras)
        return layer

    @classmethod
    def from_state_dict(cls, tensors: Mapping[str, Tensor], config: Any, *, prefix: str = "") -> Self:
        """Return the block whose tensors' names start with `prefix`. `config` is a dict, as in config.json.

        Experts that are already stacked are shared; those stored one by one are copied into a stack.
        """
        return cls.from_weights(**checkpoints.layer_arguments(tensors, checkpoints.describe(config), prefix))

    @classmethod
    def from_pretrained(
        cls,
        folder_or_hub_id: str | os.PathLike[str],
        *,
        layer: int,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        placement: Placement | None = None,
    ) -> Self:
        """Read one decoder layer's MoE block from a safetensors checkpoint, opening only the shards that hold it.

        By default it is on the CPU, in the dtype that it is stored in. With a `placement`, only that rank's experts
        are read, for `parallel.ExpertParallel`.
        """
        if dtype is not None and dtype not in FLOATS:
            raise TypeError(f"dtype is {dtype!r}; expected {either(FLOATS)}")
        arguments = checkpoints.pretrained_arguments(
            folder_or_hub_id, layer, device=device, dtype=dtype, placement=placement
        )
        return cls.from_weights(**arguments, placement=placement)

    def _adopt(
        self,
        tensors: dict[str, Any],
        routing: Routing,
        activation: ActivationLike,
        interleaved: bool,
        weight_on_input: bool,
        placement: Placement | None,
        extras: dict[str, Any],
    ) -> None:
        super().__init__()
        self.placement = placement
        self.routing, self.activation = routing, _named(activation)
        self.interleaved, self.weight_on_input = interleaved, weight_on_input
        self._extras = tuple(name for name, value in extras.items() if value not in (None, 0))
        for name in self._extras:
            setattr(self, name, extras[name])
        self._pairs = tuple(name for name in UP_HALVES if isinstance(tensors.get(name), tuple))
        for name in self._pairs:
            if len(tensors[name]) != 2 or placement is not None:
                raise ValueError(
                    f"{name} is a tuple of {len(tensors[name])}; expected a pair, and no placement with one"
                )
            tensors[name], tensors[UP_HALVES[name]] = tensors[name]
        halves = [UP_HALVES[name] for name in self._pairs]
        quantized = [name for name in (*MATRICES, *halves) if isinstance(tensors.get(name), QuantizedWeight)]
        for name, given in tensors.items():
            if given is not None and name not in quantized:
                check_tensor(name, given, getattr(given, "shape", ()), FLOATS, None)
        self._hold(tensors)
        self._problem(tokens=0)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw weights of unit gain, and zero the biases. Quantized weights stay as they are."""
        for name, tensor in (*self.named_parameters(recurse=False), *self.named_buffers(recurse=False)):
            if name.endswith("bias"):
                tensor.zero_()
            else:
                tensor.normal_(std=tensor.shape[-1] ** -0.5)

    def forward(
        self,
        x: Tensor,
        *,
        return_routing: bool = False,
        ids: Tensor | None = None,
        gate_up_lora: LoRA | None = None,
        down_lora: LoRA | None = None,
    ) -> Any:
        """Return y `[..., H]`, with `return_routing` also the flattened tokens' `(logits, weights, ids, counts)`.

        `ids` `[..., k]` replays a routing: those experts run, with weights from the live router.
        """
        if self.placement is not None and self.placement.ranks > 1:
            raise ValueError(
                f"this layer holds the experts of one rank in {self.placement.ranks}; "
                "expected a call through moefuse.parallel.ExpertParallel"
            )
        arguments = self._arguments()
        if "_hf_hook" in self.__dict__:
            arguments = {name: onloaded(value) for name, value in arguments.items()}
        if gate_up_lora is not None or down_lora is not None:
            arguments.update(gate_up_lora=gate_up_lora, down_lora=down_lora)
        return fused_moe(x, return_routing=return_routing, ids=ids, **arguments)

    def explain(
        self,
        tokens: int = 1,
        *,
        dtype: torch.dtype | None = None,
        gate_up_lora: LoRA | None = None,
        down_lora: LoRA | None = None,
    ) -> Dispatch:
        """Say which backend takes a call of that many tokens, why no earlier one does, and what runs its backward.

        `dtype` is x's. It defaults to the experts', or else the router's, which on a GPU stands for 16 bits.
        """
        _check_size("tokens", tokens, 0)
        problem = self._problem(tokens, dtype, gate_up_lora=gate_up_lora, down_lora=down_lora)
        choice = explain(problem)
        if not isinstance(self.activation, Activation):
            choice.slow_path = f"as two grouped GEMMs in {choice.backward}, around the activation function"
        return choice

    def extra_repr(self) -> str:
        experts, hidden, width = self.down.shape
        shared = "" if self.shared_down is None else f", shared_width={self.shared_down.shape[1]}"
        activation = getattr(self.activation, "name", "custom activation")
        return f"{hidden=}, {width=}, {experts=}, top_k={self.routing.top_k}{shared}, {activation}"

    def _arguments(self) -> dict[str, Any]:
        # A parametrisation or a wrapper may have moved a name out of these, which `getattr` then finds, slowly.
        held, buffers = self._parameters | self._modules, self._buffers
        arguments = {
            **{name: held[name] if name in held else getattr(self, name) for name in PARAMETERS},
            "selection_bias": buffers["selection_bias"] if "selection_bias" in buffers else self.selection_bias,  # noqa: SIM401
            "routing": self.routing,
            "activation": self.activation,
            "interleaved": self.interleaved,
            "weight_on_input": self.weight_on_input,
        }
        for name in self._pairs:
            arguments[name] = arguments[name], getattr(self, UP_HALVES[name])
        for name in self._extras:
            arguments[name] = getattr(self, name)
        if self.offloaded is not None:
            arguments["offloaded"] = self.offloaded
        return arguments

    def _problem(self, tokens: int, dtype: torch.dtype | None = None, **adapters: LoRA | None) -> Problem:
        check_weight("down", self.down, ("E", "H", "I"), FLOATS, None)
        arguments = self._arguments()
        if self.placement is not None:  # checked as a whole layer, whose experts all look like the first
            held, experts = len(held_experts(self.placement)), self.placement.experts
            for name in STACKS:
                if (stack := arguments[name]) is not None:
                    check_weight(name, stack, (held, *stack.shape[-1 if "bias" in name else -2 :]), FLOATS, None)
                    arguments[name] = repeat_first(stack, experts)
        dense = [matrix.dtype for name in MATRICES if isinstance(matrix := getattr(self, name), Tensor)]
        router = self.router if isinstance(self.router, Tensor) else torch.empty(0)
        beside = torch.bfloat16 if router.is_cuda and router.dtype == torch.float32 else router.dtype
        hidden = router.shape[-1] if "latent_in" in self._extras and router.dim() else self.down.shape[1]
        x = torch.empty(hidden, dtype=dtype or (*dense, beside)[0], device=(self.offloaded or self.down).device)
        return layer_problem(x.expand(tokens, -1), **arguments, **adapters)


def _named(activation: ActivationLike) -> Activation | Callable[..., Tensor]:
    return activation if callable(activation) else as_activation(activation)


def _check_size(name: str, size: Any, least: int, most: int | None = None) -> None:
    if not isinstance(size, int) or size < least:
        raise ValueError(f"{name} is {size!r}; expected an int of at least {least}")
    if most is not None and size > most:
        raise ValueError(f"{name} is {size}; expected at most {most}, which is moefuse's limit")
