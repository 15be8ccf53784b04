"""Describes one call of the layer, as the record that every backend takes.

Shapes: T tokens, H hidden size, I expert width, Is shared width, E experts, k experts per token.
"""

from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .activations import Activation
from .formats import QuantizedWeight, Weight
from .formats.activation import activation_format, shared_activation_format
from .routing import Routing
from .settings import Options


class LoRA(NamedTuple):
    """Updates a stack `[E, N, K]` by a low-rank term: expert e's matrix acts as `W[e] + scale · b[e] @ a[e]`."""

    a: Tensor  # [E, r, K]
    b: Tensor  # [E, N, r]
    scale: float = 1.0


@dataclass(kw_only=True, eq=False)
class Problem:
    """Holds a call's arguments. Either `router` and `routing` choose the experts, or `weights` and `ids` give them.

    Exported programs store these fields by name: add one with a default, and rename none.
    """

    x: Tensor  # [T, H]
    gate_up: Weight  # [E, 2I, H]; or [E, I, H] if ungated, or if `up` has the up rows
    up: Weight | None = None  # [E, I, H]
    down: Weight  # [E, H, I]
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    weights: Tensor | None = None  # [T, k]
    ids: Tensor | None = None  # [T, k]
    expert_map: Tensor | None = None
    router: Tensor | None = None  # [E, H]
    router_bias: Tensor | None = None
    selection_bias: Tensor | None = None
    replayed_ids: Tensor | None = None  # [T, k]: the router weighs these, and chooses none
    shared_gate_up: Weight | None = None  # [2·Is, H]; or [Is, H] if ungated, or if `shared_up` has the up rows
    shared_up: Weight | None = None  # [Is, H]
    shared_down: Weight | None = None  # [H, Is]
    shared_gate: Tensor | None = None  # [H]
    gate_up_lora: LoRA | None = None
    down_lora: LoRA | None = None
    interleaved: bool = False
    weight_on_input: bool = False
    activation: Activation = Activation("swiglu")  # noqa: RUF009 (immutable)
    routing: Routing | None = None
    options: Options = Options()  # noqa: RUF009 (immutable)

    def replace(self, **changes: Any) -> "Problem":
        return Problem(**{**vars(self), **changes})

    @property
    def adapted(self) -> bool:
        return self.gate_up_lora is not None or self.down_lora is not None

    @property
    def factors(self) -> dict[str, Tensor]:
        """Return the adapters' tensors by their paths, such as `down_lora.a`."""
        given = [name for name in ADAPTERS if getattr(self, name) is not None]
        return {f"{name}.{factor}": getattr(getattr(self, name), factor) for name in given for factor in "ab"}

    @property
    def trainable(self) -> dict[str, Tensor]:
        """Return the tensors that can have a gradient, by their paths. Quantized weights are frozen."""
        named = zip(TENSORS, tensors_of(self), strict=True)
        return {name: t for name, t in named if name in TRAINABLE and isinstance(t, Tensor)} | self.factors

    @property
    def quantized(self) -> list[QuantizedWeight]:
        """Return the experts' matrices that are quantized."""
        matrices = (self.gate_up, self.down, self.up, self.shared_gate_up, self.shared_up, self.shared_down)
        return [matrix for matrix in matrices if isinstance(matrix, QuantizedWeight)]

    @property
    def activation_formats(self) -> tuple[str | None, str | None]:
        """Return the formats that the precision asks of the routed and of the shared experts' activations."""
        precision, routed = self.options.precision, (self.gate_up, self.down)
        shared = shared_activation_format(precision, routed, self.shared_gate_up, self.shared_down)
        return activation_format(precision, *routed), shared

    @property
    def experts(self) -> int:
        return self.down.shape[0]

    @property
    def global_experts(self) -> int:
        """Return how many experts the ids spread over."""
        return self.experts if self.expert_map is None else self.expert_map.shape[0]

    @property
    def width(self) -> int:
        return self.down.shape[2]

    @property
    def shared_width(self) -> int:
        return 0 if self.shared_down is None else self.shared_down.shape[1]

    @property
    def top_k(self) -> int:
        return self.routing.top_k if self.routing is not None else present(self.ids).shape[1]

    def for_tokens(self, rows: slice | Tensor) -> "Problem":
        given = [name for name in ("x", "weights", "ids", "replayed_ids") if getattr(self, name) is not None]
        return self.replace(**{name: getattr(self, name)[rows] for name in given})

    def routed_experts(self, weights: Tensor, ids: Tensor, **changes: Any) -> "Problem":
        """Return the routed experts alone, with those choices."""
        return self.replace(weights=weights, ids=ids, **dict.fromkeys((*ROUTER, *SHARED)), **changes)

    def shared_expert(self, scores: Tensor | None) -> "Problem":
        """Return the shared expert as a layer of one expert that every token chooses, weighted by `scores` `[T, 1]`."""
        ids, options = self.x.new_zeros(self.x.shape[0], 1, dtype=torch.int32), self.options
        if self.activation_formats[1] != self.activation_formats[0]:
            options = options._replace(precision="a16")
        return Problem(
            x=self.x,
            gate_up=present(self.shared_gate_up)[None],
            up=None if self.shared_up is None else self.shared_up[None],
            down=present(self.shared_down)[None],
            weights=torch.ones_like(ids, dtype=torch.float32) if scores is None else scores,
            ids=ids,
            activation=self.activation,
            options=options,
        )


# Every field is in exactly one of the first three, by its annotation. So a new one reaches the signature cache.
TENSORS = tuple(field.name for field in fields(Problem) if "Tensor" in str(field.type))
ADAPTERS = tuple(field.name for field in fields(Problem) if "LoRA" in str(field.type))
SETTINGS = tuple(field.name for field in fields(Problem) if field.name not in TENSORS + ADAPTERS)
tensors_of, settings_of = attrgetter(*TENSORS), attrgetter(*SETTINGS)

QUANTIZABLE = ("gate_up", "down", "shared_gate_up", "shared_down")
ROUTER = ("routing", "router", "router_bias", "selection_bias", "replayed_ids")
SHARED = ("shared_gate_up", "shared_up", "shared_down", "shared_gate")
TRAINABLE = (
    *(name for name in TENSORS if name not in ("ids", "replayed_ids", "expert_map", "selection_bias")),
    *(f"{name}.{factor}" for name in ADAPTERS for factor in "ab"),
)
_Field = TypeVar("_Field")


class RouterProblem(NamedTuple):
    """Holds the arguments of the router alone. Without a `router`, x is the logits `[T, E]`."""

    x: Tensor
    routing: Routing
    options: Options
    router: Tensor | None = None
    router_bias: Tensor | None = None
    selection_bias: Tensor | None = None
    replayed_ids: Tensor | None = None

    @property
    def experts(self) -> int:
        return self.x.shape[1] if self.router is None else self.router.shape[0]


class GroupedLinear(NamedTuple):
    """Holds the arguments of one grouped GEMM. Its result has a row for each slot: zeros where the id is -1."""

    rows: Tensor  # [T·k, K], or [T, K] if `by_token`
    weight: Weight  # [E, N, K], or [E, K, N] if `transposed`
    ids: Tensor  # int32 [T, k], local
    options: Options
    by_token: bool = False
    transposed: bool = False


class Routed(NamedTuple):
    """Holds what the router decided: float32 `[T, E]`, float32 `[T, k]` and int32 `[T, k]`."""

    logits: Tensor
    weights: Tensor
    ids: Tensor

    @classmethod
    def empty(cls, p: Problem | RouterProblem) -> "Routed":
        """Allocate the three. Logits that no router computes have no columns, nor have choices that are given."""
        sizes = (0 if p.router is None else p.experts, 0 if p.routing is None else p.routing.top_k)
        logits, weights = (p.x.new_empty(p.x.shape[0], columns, dtype=torch.float32) for columns in sizes)
        return cls(logits, weights, torch.empty_like(weights, dtype=torch.int32))


class Saved(NamedTuple):
    """Holds what a forward pass keeps for the backward one, contiguous and in x's dtype.

    A pre-activation is after the bias, and after the routing weight if that is on the input.
    Columns are in the order of the weight's rows. A slot that has no expert need not be written.
    """

    preact: Tensor  # [T·k, 2I], or [T·k, I] if ungated: slot (t, j) has row t·k + j
    shared: Tensor  # [T, 2·Is], gate columns first, or [T, Is]; no columns without a shared expert
    lora_x: Tensor  # [T·k, r] by slot: `scale · x @ a.T` of the first adapter; no columns without one
    lora_h: Tensor  # the same of the second adapter. Neither has a routing weight

    @classmethod
    def empty(cls, p: Problem, tokens: int) -> "Saved":
        slots, halves = tokens * p.top_k, 2 if p.activation.gated else 1
        ranks = (0 if lora is None else lora.a.shape[1] for lora in (p.gate_up_lora, p.down_lora))
        shapes = (slots, halves * p.width), (tokens, halves * p.shared_width), *((slots, rank) for rank in ranks)
        return cls(*(p.x.new_empty(shape) for shape in shapes))

    def for_tokens(self, rows: slice, top_k: int) -> "Saved":
        slots = slice(rows.start * top_k, rows.stop * top_k)
        return Saved(self.preact[slots], self.shared[rows], self.lora_x[slots], self.lora_h[slots])


def present(field: _Field | None) -> _Field:
    """Return a field that the checks guarantee, given another."""
    assert field is not None
    return field
