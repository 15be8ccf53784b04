"""One call of the layer, as the record that every backend takes.

Shapes: T tokens, H hidden size, I expert width, Is shared width, E experts, k experts per token.
"""

from typing import NamedTuple

from torch import Tensor

from .activations import Activation
from .routing import Routing
from .settings import Options


class Problem(NamedTuple):
    """Checked arguments. Either `router` and `routing` choose the experts, or `weights` and `ids` give them."""

    x: Tensor  # [T, H]
    gate_up: Tensor  # [E, 2I, H], or [E, I, H] if ungated
    down: Tensor  # [E, H, I]
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    weights: Tensor | None = None  # [T, k]
    ids: Tensor | None = None  # [T, k]
    expert_map: Tensor | None = None
    router: Tensor | None = None  # [E, H]
    router_bias: Tensor | None = None
    selection_bias: Tensor | None = None
    shared_activated: Tensor | None = None  # [Is, H]: the shared expert's gate rows, or all its rows if ungated
    shared_linear: Tensor | None = None  # [Is, H]: its up rows
    shared_down: Tensor | None = None  # [H, Is]
    shared_gate: Tensor | None = None  # [H]
    interleaved: bool = False
    weight_on_input: bool = False
    activation: Activation = Activation("swiglu")
    routing: Routing | None = None
    options: Options = Options()

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self[:TENSOR_FIELDS]  # type: ignore[return-value]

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


class Routed(NamedTuple):
    """What the router decided: float32 `[T, E]`, float32 `[T, k]` and int32 `[T, k]`."""

    logits: Tensor
    weights: Tensor
    ids: Tensor


def present(tensor: Tensor | None) -> Tensor:
    """A field that the checks guarantee, given another."""
    assert tensor is not None
    return tensor
