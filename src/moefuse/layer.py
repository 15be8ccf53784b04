"""Offers the layer as a module that owns its weights."""

import os
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from . import checkpoints
from .activations import Activation, as_activation
from .backends import Dispatch, explain
from .checks import FLOATS, check_tensor, check_weight
from .formats import QuantizedWeight, Weight
from .formats.module import HeldWeight
from .formats.slicing import repeat_first
from .functional import fused_moe, layer_problem
from .placement import STACKS, Placement, held_experts
from .problem import LoRA, Problem
from .routing import Routing
from .tensors import either

PARAMETERS = (
    *("router", "gate_up", "down", "router_bias", "gate_up_bias", "down_bias"),
    *("shared_gate_up", "shared_down", "shared_gate"),
)
MATRICES = ("down", "gate_up", "shared_down", "shared_gate_up")  # those that may be quantized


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

    def _hold(self, tensors: Mapping[str, Any]) -> None:
        for name in PARAMETERS:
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

    placement: Placement | None = None  # if the stacks hold only one rank's experts

    def __init__(
        self,
        hidden: int,
        width: int,
        experts: int,
        *,
        routing: Routing,
        shared_width: int = 0,
        activation: str | Activation = "swiglu",
        interleaved: bool = False,
        weight_on_input: bool = False,
        bias: bool = False,
        router_bias: bool = False,
        selection_bias: bool = False,
        shared_gate: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        _check_size("hidden", hidden, 1)
        _check_size("width", width, 1)
        _check_size("experts", experts, 1)
        _check_size("shared_width", shared_width, 0)
        halves = 2 if as_activation(activation).gated else 1
        shapes = {
            "router": (experts, hidden),
            "gate_up": (experts, halves * width, hidden),
            "down": (experts, hidden, width),
            "router_bias": router_bias and (experts,),
            "gate_up_bias": bias and (experts, halves * width),
            "down_bias": bias and (experts, hidden),
            "shared_gate_up": shared_width > 0 and (halves * shared_width, hidden),
            "shared_down": shared_width > 0 and (hidden, shared_width),
            "shared_gate": shared_gate and (hidden,),
        }
        tensors = {name: torch.empty(shape, device=device, dtype=dtype) for name, shape in shapes.items() if shape}
        if selection_bias:
            tensors["selection_bias"] = torch.empty(experts, device=device, dtype=torch.float32)
        self._adopt(tensors, routing, activation, interleaved, weight_on_input)
        self.reset_parameters()

    @classmethod
    def from_weights(
        cls,
        router: Tensor,
        gate_up: Weight,
        down: Weight,
        *,
        routing: Routing,
        router_bias: Tensor | None = None,
        selection_bias: Tensor | None = None,
        shared_gate_up: Weight | None = None,
        shared_down: Weight | None = None,
        shared_gate: Tensor | None = None,
        activation: str | Activation = "swiglu",
        interleaved: bool = False,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        weight_on_input: bool = False,
        placement: Placement | None = None,
    ) -> Self:
        """Return a layer that shares these tensors' storage. Matrices are `[out, in]`; pass others as `.mT` views.

        A `QuantizedWeight` is frozen, and held as buffers: `down.data`, `down.scale` and so on.
        A tensor that was made in inference mode is frozen too.
        With a `placement`, the experts' stacks hold its `local_experts` alone, for `parallel.ExpertParallel`.
        """
        given = (router, gate_up, down, router_bias, gate_up_bias, down_bias, shared_gate_up, shared_down, shared_gate)
        tensors = dict(zip(PARAMETERS, given, strict=True), selection_bias=selection_bias)
        layer = cls.__new__(cls)
        layer._adopt(tensors, routing, activation, interleaved, weight_on_input, placement)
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
        activation: str | Activation,
        interleaved: bool,
        weight_on_input: bool,
        placement: Placement | None = None,
    ) -> None:
        super().__init__()
        self.placement = placement
        self.routing, self.activation = routing, as_activation(activation)
        self.interleaved, self.weight_on_input = interleaved, weight_on_input
        quantized = [name for name in MATRICES if isinstance(tensors.get(name), QuantizedWeight)]
        for name, given in tensors.items():
            if given is not None and name not in quantized:
                check_tensor(name, given, getattr(given, "shape", ()), FLOATS, None)
        self._hold(tensors)
        self._problem(tokens=0)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw weights of unit gain, and zero the biases. Quantized weights stay as they are."""
        for name, tensor in (*self.named_parameters(), *self.named_buffers(recurse=False)):
            if name.endswith("bias"):
                tensor.zero_()
            else:
                tensor.normal_(std=tensor.shape[-1] ** -0.5)

    def forward(
        self,
        x: Tensor,
        *,
        return_routing: bool = False,
        gate_up_lora: LoRA | None = None,
        down_lora: LoRA | None = None,
    ) -> Any:
        """Return y `[..., H]`, with `return_routing` also the flattened tokens' `(logits, weights, ids, counts)`."""
        if self.placement is not None and self.placement.ranks > 1:
            raise ValueError(
                f"this layer holds the experts of one rank in {self.placement.ranks}; "
                "expected a call through moefuse.parallel.ExpertParallel"
            )
        arguments = self._arguments()
        if gate_up_lora is not None or down_lora is not None:
            arguments.update(gate_up_lora=gate_up_lora, down_lora=down_lora)
        return fused_moe(x, return_routing=return_routing, **arguments)

    def explain(self, tokens: int = 1, *, gate_up_lora: LoRA | None = None, down_lora: LoRA | None = None) -> Dispatch:
        """Say which backend takes a call of that many tokens, why no earlier one does, and what runs its backward."""
        _check_size("tokens", tokens, 0)
        problem = self._problem(tokens, gate_up_lora=gate_up_lora, down_lora=down_lora)
        return explain(problem)

    def extra_repr(self) -> str:
        experts, hidden, width = self.down.shape
        shared = "" if self.shared_down is None else f", shared_width={self.shared_down.shape[1]}"
        return f"{hidden=}, {width=}, {experts=}, top_k={self.routing.top_k}{shared}, {self.activation.name}"

    def _arguments(self) -> dict[str, Any]:
        # A parametrisation or a wrapper may have moved a name out of these, which `getattr` then finds, slowly.
        held, buffers = self._parameters | self._modules, self._buffers
        return {
            **{name: held[name] if name in held else getattr(self, name) for name in PARAMETERS},
            "selection_bias": buffers["selection_bias"] if "selection_bias" in buffers else self.selection_bias,  # noqa: SIM401
            "routing": self.routing,
            "activation": self.activation,
            "interleaved": self.interleaved,
            "weight_on_input": self.weight_on_input,
        }

    def _problem(self, tokens: int, **adapters: LoRA | None) -> Problem:
        check_weight("down", self.down, ("E", "H", "I"), FLOATS, None)
        arguments = self._arguments()
        if self.placement is not None:  # checked as a whole layer, whose experts all look like the first
            held, experts = len(held_experts(self.placement)), self.placement.experts
            for name in STACKS:
                if (stack := arguments[name]) is not None:
                    check_weight(name, stack, (held, *stack.shape[-1 if "bias" in name else -2 :]), FLOATS, None)
                    arguments[name] = repeat_first(stack, experts)
        dense = (arguments[name] for name in (*MATRICES, "router") if isinstance(arguments[name], Tensor))
        x = torch.empty(self.down.shape[1], dtype=next(dense, torch.empty(0)).dtype, device=self.down.device)
        return layer_problem(x.expand(tokens, -1), **arguments, **adapters)


def _check_size(name: str, size: Any, least: int) -> None:
    if not isinstance(size, int) or size < least:
        raise ValueError(f"{name} is {size!r}; expected an int of at least {least}")
