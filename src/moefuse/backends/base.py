"""Defines what a backend offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..activations import Activation
from ..formats import QuantizedWeight, Weight
from ..formats.activation import ACTIVATION_FORMATS
from ..problem import Problem, Routed, RouterProblem
from ..routing import Routing
from .backward import Backward
from .stages import Stages

Forward = Callable[..., None]  # It takes (problem, out, routed), and in training also `saved`: see `Backend.saves`.

SCRATCH_BYTES = 3 * 2**29  # One `Forward` may take this. It leaves room under 2 GiB for tables and dense copies.
MOST_TOKENS = 2**22  # Their tiles must fit a launch grid's second dimension.
SCALED_FORMATS = ("fp8", "int8", "nvfp4", "mxfp4", "int4")
GGUF_FORMATS = (  # The GPU kernels read these by their layouts.
    *("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "iq4_nl", "gguf_mxfp4"),
    *("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs"),
)
# Any other field of a problem, an activation or a routing is a feature, which a backend declines unless it lists it.
_READ_BY_ALL = frozenset(
    "x gate_up down gate_up_bias down_bias weights ids expert_map router router_bias selection_bias shared_gate_up "  # noqa: SIM905
    "shared_up shared_down shared_gate gate_up_lora down_lora interleaved weight_on_input activation routing options "
    "name limit alpha up_offset top_k scoring renormalize groups top_groups scale group_score".split()
)


class Needs(NamedTuple):
    """Holds the choices of a call that a backend must have code for."""

    weights: Sequence[Weight] = ()  # The routed experts' come first.
    activation: Activation | None = None
    routing: Routing | None = None
    precision: str = "auto"
    features: Sequence[str] = ()  # These are the problem's own, besides those of its activation and routing.

    @classmethod
    def of(cls, p: Problem) -> "Needs":
        halves = [half for half in (p.up, p.shared_up) if isinstance(half, QuantizedWeight)]
        own_scales = ["scaled up"] * any(half.scale is not None for half in halves)  # The up half has its own scales.
        return cls(p.quantized, p.activation, p.routing, p.options.precision, _features(p) + own_scales)


def _features(record: Any) -> list[str]:
    """Return the fields that are in use, of those that not every backend reads."""
    given = [field for field in (fields(record) if record else ()) if field.name not in _READ_BY_ALL]
    return [f.name for f in given if isinstance(value := getattr(record, f.name), Tensor) or value != f.default]


class Capabilities(NamedTuple):
    """Lists what a backend's kernels implement. Whatever is not listed is declined, so nothing new runs wrongly."""

    formats: Collection[str]
    functions: Collection[str]  # These are values of `Activation.function`.
    scorings: Collection[str]
    precisions: Mapping[str, Collection[str]]  # For "a8" and "a4", it gives the routed experts' formats.
    features: Collection[str] = ()  # These are fields of `Problem`, `Activation` and `Routing`, and "scaled up".


class Backend(ABC):
    """Computes checked problems of at least one token, outside autograd, on the current device and stream."""

    capabilities: Capabilities | None  # With None it runs the specification, and so implements everything.

    @abstractmethod
    def unavailable(self, device: torch.device) -> str | None:
        """Return why nothing can run on this device, or None."""

    def lacks(self, needs: Needs) -> str | None:
        """Return which of the needs it does not implement, or None."""
        if (has := self.capabilities) is None:
            return None
        formats = [weight.format for weight in needs.weights if isinstance(weight, QuantizedWeight)]
        missing = [f"the format {format}" for format in formats if format not in has.formats]
        if needs.activation is not None and needs.activation.function not in has.functions:
            missing.append(f"the activation {needs.activation.name}")
        if needs.routing is not None and needs.routing.scoring not in has.scorings:
            missing.append(f"the scoring {needs.routing.scoring}")
        features = (*needs.features, *_features(needs.activation), *_features(needs.routing))
        missing += [f"the feature {name!r}" for name in features if name not in has.features]
        if needs.precision in ACTIVATION_FORMATS:
            others = [format for format in formats[:2] if format not in has.precisions.get(needs.precision, ())]
            missing += [f"precision={needs.precision!r} with {format} weights" for format in others]
        return f"it does not implement {missing[0]}" if missing else None

    def declines(self, problem: Problem) -> str | None:
        """Return why it cannot run a problem whose needs it implements, for its sizes, layout or options; or None."""
        return None

    def slower_than_triton(self, problem: Problem) -> str | None:
        """Return why "auto" should leave a problem that it can run to the `triton` backend, or None."""
        return None

    def slow_path(self, problem: Problem) -> str | None:
        """Return how and why it runs a problem without its own kernels, or None."""
        return None

    def compiler(self, device: torch.device) -> str:
        """Return what its machine code depends on besides its sources and the device, such as a compiler's version."""
        return ""

    def tokens_per_call(self, problem: Problem) -> int:
        """Return the most tokens that a `Forward` is given at once."""
        p = problem
        rows = (p.top_k + 1) * p.x.shape[1] + p.top_k * p.width + p.shared_width
        tables = 16 * p.experts + 32 * p.top_k  # These are the logits in up to four split-K parts, and the sort.
        return max(1, min(MOST_TOKENS, SCRATCH_BYTES // (rows * p.x.itemsize + tables)))

    def schedules(self, problem: Problem) -> Sequence[Any]:
        """Return the ways to run it that are worth timing, the heuristics' choice first.

        Tuning caches know one by its fields' values, in order. Under `batch_invariant` all give the same bits.
        """
        return (None,)

    @abstractmethod
    def prepare(self, problem: Problem, schedule: Any = None) -> Forward:
        """Return a function for all problems that have this one's options, sizes, strides, dtypes and alignment.

        It fills `out`, and `routed` if that is given. Both are contiguous and share no memory with an input.
        `schedule` is one of `schedules(problem)`, or None for the first.
        """

    def saves(self, problem: Problem) -> bool:
        """Return whether `prepare`'s function takes a `Saved` as an optional fourth argument, and fills it.

        It is given one only if gradients are wanted, 16-byte aligned, and `out` must get the same bits as without.
        Otherwise `Backward.recompute` runs the first GEMM again. A backend that takes adapters saves for them.
        """
        return False

    @abstractmethod
    def backward(self, device: torch.device) -> Backward:
        """Return what runs the backward pass on a device that is available, for experts of one signature."""

    @abstractmethod
    def stages(self, device: torch.device) -> Stages:
        """Return what runs `moefuse.stages` on a device that is available."""

    @abstractmethod
    def route(self, problem: RouterProblem, routed: Routed) -> None:
        """Fill `routed` as `routing.choose` does, and its logits if the problem has a router."""
