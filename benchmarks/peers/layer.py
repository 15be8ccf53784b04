"""Every contender is given the layer that is defined here, and is checked against its float32 reference."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .cases import Shape
from .weights import Weight

Forward = Callable[[Tensor], Tensor]
LOGIT_MARGIN = 0.04  # The last chosen expert leads the next by more than this, so rounding cannot swap them.


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def _random_matrix(rows: int, columns: int) -> Tensor:
    return Weight.random("bf16", 1, rows, columns).data[0]


class Layer:
    """A layer has a router, renormalized softmax top-k, SwiGLU experts, and perhaps a bfloat16 shared expert.

    Its weights and tokens come from torch's global generator, so the order of the draws is part of the method.
    """

    def __init__(self, shape: Shape, mode: str, device: str = "cuda") -> None:
        self.shape, self.device = shape, torch.device(device)
        self.train, self.a8 = mode == "train", mode.endswith("-a8")
        self.format = "bf16" if self.train else mode.removesuffix("-a8")
        self.shared: dict[str, Tensor] = {}
        with self.device:  # It is the default device only here, so that contenders run as users run them.
            self.router = _random_matrix(shape.experts, shape.hidden)
            self.gate_up = Weight.random(self.format, shape.experts, 2 * shape.width, shape.hidden)
            self.down = Weight.random(self.format, shape.experts, shape.hidden, shape.width)
            if shared_width := shape.shared_experts * shape.width:
                self.shared["shared_gate_up"] = _random_matrix(2 * shared_width, shape.hidden)
                self.shared["shared_down"] = _random_matrix(shape.hidden, shared_width)
            self.drift = 0.3 * torch.randn(shape.hidden)  # All tokens share it, which skews the routing.
        self.checked_expert = int(self.logits(self.drift).argmax())  # Training checks the most favored one's wgrad.

    def parameters(self) -> dict[str, Tensor]:
        """Return the tensors that training differentiates, under the names that `moefuse.MoE` gives them."""
        return {"router": self.router, "gate_up": self.gate_up.data, "down": self.down.data, **self.shared}

    def bytes_per_expert(self) -> int:
        return self.gate_up.bytes_per_expert() + self.down.bytes_per_expert()

    def logits(self, x: Tensor) -> Tensor:
        return x.float() @ self.router.detach().float().T

    def tokens(self, count: int) -> Tensor:
        """Draw tokens whose choice of experts is too clear for rounding to change."""
        with self.device:
            kept = torch.empty(0, self.shape.hidden, dtype=torch.bfloat16)
            while len(kept) < count:
                x = (torch.randn(max(count, 64), self.shape.hidden) + self.drift).bfloat16()
                best = self.logits(x).topk(self.shape.top_k + 1).values
                kept = torch.cat([kept, x[best[:, -2] - best[:, -1] > LOGIT_MARGIN]])
            return kept[:count].clone()

    def reference(self, x: Tensor, upstream: Tensor) -> list[Tensor]:
        """Compute in float32 what a step must return.

        That is the output, or in training the gradients of x, the router and the checked expert's two matrices.
        """
        tensors = [x, self.router.detach(), *self._dequantize(self.checked_expert)]
        leaves = [tensor.float().requires_grad_(self.train) for tensor in tensors]
        out = self._forward(*leaves)
        return list(torch.autograd.grad(out, leaves, upstream.float())) if self.train else [out]

    def _dequantize(self, expert: int) -> tuple[Tensor, ...]:
        return self.gate_up.dequantize(expert), self.down.dequantize(expert)

    def _forward(self, x: Tensor, router: Tensor, *checked: Tensor) -> Tensor:
        logits, ids = (x @ router.T).topk(self.shape.top_k)
        weights, out = logits.softmax(-1), torch.zeros_like(x)
        for expert in ids.unique().tolist():
            rows, slots = (ids == expert).nonzero(as_tuple=True)
            gate_up, down = checked if expert == self.checked_expert else self._dequantize(expert)
            out = out.index_add(0, rows, swiglu(x[rows] @ gate_up.T) @ down.T * weights[rows, slots, None])
        if self.shared:
            gate_up, down = (matrix.detach().float() for matrix in self.shared.values())
            out = out + swiglu(x @ gate_up.T) @ down.T
        return out
