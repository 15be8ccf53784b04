"""One call of the layer, as the record that every backend takes.

Shapes: T tokens, H hidden size, I expert width, Is shared width, E experts, k experts per token.
"""

from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from .activations import Activation
from .formats import QuantizedWeight, Weight
from .routing import Routing
from .settings import Options


class LoRA(NamedTuple):
    """A low-rank update of a stack `[E, N, K]`: expert e's matrix acts as `W[e] + scale · b[e] @ a[e]`."""

    a: Tensor  # [E, r, K]
    b: Tensor  # [E, N, r]
    scale: float = 1.0


class Problem(NamedTuple):
    """Checked arguments. Either `router` and `routing` choose the experts, or `weights` and `ids` give them."""

    x: Tensor  # [T, H]
    gate_up: Weight  # [E, 2I, H], or [E, I, H] if ungated
    down: Weight  # [E, H, I]
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    weights: Tensor | None = None  # [T, k]
    ids: Tensor | None = None  # [T, k]
    expert_map: Tensor | None = None
    router: Tensor | None = None  # [E, H]
    router_bias: Tensor | None = None
    selection_bias: Tensor | None = None
    shared_activated: Weight | None = None  # [Is, H]: the shared expert's gate rows; all rows if ungated or quantised
    shared_linear: Tensor | None = None  # [Is, H]: its up rows
    shared_down: Weight | None = None  # [H, Is]
    shared_gate: Tensor | None = None  # [H]
    interleaved: bool = False
    weight_on_input: bool = False
    activation: Activation = Activation("swiglu")
    routing: Routing | None = None
    options: Options = Options()
    gate_up_lora: LoRA | None = None
    down_lora: LoRA | None = None

    @property
    def tensors(self) -> tuple[Any, ...]:
        """Each is a tensor, a `QuantizedWeight` or None."""
        return self[:TENSOR_FIELDS]

    @property
    def adapted(self) -> bool:
        return self.gate_up_lora is not None or self.down_lora is not None

    @property
    def factors(self) -> tuple[Any, ...]:
        """The adapters' four tensors, which `tensors` leaves out; None for those of an absent one."""
        first, second = self.gate_up_lora, self.down_lora
        return *((None, None) if first is None else first[:2]), *((None, None) if second is None else second[:2])

    @property
    def trainable(self) -> dict[str, Tensor]:
        """The tensors that can have a gradient. Quantised weights are frozen."""
        named = zip((*self._fields[:TENSOR_FIELDS], *FACTORS), (*self.tensors, *self.factors), strict=True)
        return {name: tensor for name, tensor in named if name in TRAINABLE and isinstance(tensor, Tensor)}

    @property
    def quantized(self) -> list[QuantizedWeight]:
        """The matrices that are."""
        matrices = (self.gate_up, self.down, self.shared_activated, self.shared_down)
        return [matrix for matrix in matrices if isinstance(matrix, QuantizedWeight)]

    @property
    def experts(self) -> int:
        return self.down.shape[0]

    @property
    def global_experts(self) -> int:
        """How many experts the ids spread over."""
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

    def for_tokens(self, rows: slice) -> "Problem":
        if self.ids is None:
            return self._replace(x=self.x[rows])
        return self._replace(x=self.x[rows], weights=present(self.weights)[rows], ids=self.ids[rows])


TENSOR_FIELDS = Problem._fields.index("interleaved")
QUANTIZABLE = ("gate_up", "down", "shared_activated", "shared_down")
FACTORS = ("gate_up_a", "gate_up_b", "down_a", "down_b")
TRAINABLE = tuple(
    name for name in (*Problem._fields[:TENSOR_FIELDS], *FACTORS) if name not in ("ids", "expert_map", "selection_bias")
)
_Field = TypeVar("_Field")


class Routed(NamedTuple):
    """What the router decided: float32 `[T, E]`, float32 `[T, k]` and int32 `[T, k]`."""

    logits: Tensor
    weights: Tensor
    ids: Tensor


class Saved(NamedTuple):
    """What a forward pass keeps for the backward one. Contiguous, and in x's dtype.

    A pre-activation is after the bias, and after the routing weight if that is on the input.
    Columns are in the order of the weight's rows. A slot that has no expert need not be written.
    """

    projected: Tensor  # [T·k, 2I], or [T·k, I] if ungated: slot (t, j) has row t·k + j
    shared: Tensor  # [T, 2·Is], gate columns first, or [T, Is]; no columns without a shared expert
    narrowed_x: Tensor  # [T·k, r] by slot: `scale · x @ a.T` of the first adapter; no columns without one
    narrowed_h: Tensor  # the same of the second. Neither has a routing weight

    @classmethod
    def empty(cls, p: Problem, tokens: int) -> "Saved":
        slots, halves = tokens * p.top_k, 2 if p.activation.gated else 1
        ranks = (0 if a is None else a.shape[1] for a in p.factors[::2])
        shapes = (slots, halves * p.width), (tokens, halves * p.shared_width), *((slots, rank) for rank in ranks)
        return cls(*(p.x.new_empty(shape) for shape in shapes))

    def for_tokens(self, rows: slice, top_k: int) -> "Saved":
        slots = slice(rows.start * top_k, rows.stop * top_k)
        return Saved(self.projected[slots], self.shared[rows], self.narrowed_x[slots], self.narrowed_h[slots])


def present(tensor: _Field | None) -> _Field:
    """A field that the checks guarantee, given another."""
    assert tensor is not None
    return tensor
