"""Runs the backward pass on the Hopper kernels. Triton takes the LoRA's small steps, and what these kernels do not."""

from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ...problem import Problem
from ...routing import Routing
from ..backward import DownGradients, GateUpGradients, Operand
from ..layout import dense_as
from ..stages import Plan
from ..triton.backward import TritonBackward
from . import lora, small_steps, wgrad
from .abi import ARGUMENTS
from .launcher import launcher_for, offsets_of, sm_count, table_words, weight_arguments
from .limits import MAX_EXPERTS, WARP, unsupported_dgrad
from .matrices import Gemms, Role, transposed_lora
from .variant import Architecture, variant_of

_CONSUMER_OUTPUTS = 128


class Dgrad:
    """Runs one grouped GEMM on rows that are already sorted, for the problems that have this one's signature."""

    def __init__(self, architecture: Architecture, p: Problem, gemms: Gemms, names: tuple[str, ...]) -> None:
        sms, self.gemm = sm_count(p.x.device), int(gemms.role is Role.GATE_UP_DGRAD)
        variant = variant_of(architecture, p, gemms, architecture.dgrad_schedule(p, gemms), sms)
        launches, words = architecture.launches(p, variant, 0, sms), table_words(p, variant)
        self.launcher = launcher_for(variant, (*launches,), gemms.matrices, p.x.device.index)
        inputs = weight_arguments(p, gemms, variant) | {"experts": ("ids", 0)}
        self.grids, self.inputs_of = list(launches.values()), attrgetter(*(path for path, _ in inputs.values()))
        *self.offsets, self.table_bytes = offsets_of(4 * count for count in words.values())
        self.scalars = len(p.x), words["counters"]
        self.pack = ARGUMENTS.packer([*inputs, "bounds", "slots", *names, *words, "tokens", "counter_words"])

    def __call__(self, p: Problem, plan: Plan, *given: Tensor | None) -> Tensor | None:
        """Take a tensor for each of `names`. Return the LoRA shrink's output by row, if the GEMM has one."""
        tables = plan.slots.new_empty(self.table_bytes // 4)
        values = [0 if t is None else t.data_ptr() for t in (*self.inputs_of(p), plan.bounds, plan.slots, *given)]
        base, own = tables.data_ptr(), transposed_lora(p.gate_up_lora if self.gemm else p.down_lora)
        arguments = self.pack([*values, *[base + offset for offset in self.offsets], *self.scalars])
        adapter = {} if own is None else lora.arguments_of(p, self.gemm, own, gemv=False)
        self.launcher.launch(self.grids, ARGUMENTS.update(arguments, adapter))
        return own and adapter[f"loras[{self.gemm}].shrunk"][:, : own.a.shape[1]].contiguous()


class HopperBackward(TritonBackward):
    """Prepares each step at its first use, and so serves the problems of one signature alone."""

    def __init__(self, architecture: Architecture) -> None:
        self.architecture, self._prepared = architecture, dict[Hashable, Any]()

    def _step(self, key: Hashable, prepare: Callable[[], Any]) -> Any:
        if key not in self._prepared:
            self._prepared[key] = prepare()
        return self._prepared[key]

    def _dgrad(self, p: Problem, role: Role, adds_to_out: bool, *names: str) -> Dgrad | None:
        def prepare() -> Dgrad | None:
            if unsupported_dgrad(p, role):
                return None
            return Dgrad(self.architecture, p, Gemms.dgrad(p, role)._replace(adds_to_out=adds_to_out), names)

        return self._step((names, adds_to_out), prepare)

    def describe(self, p: Problem) -> str:
        """Name those of the routed experts' dgrads and wgrads that fall to Triton, and why."""
        choices = torch.empty(len(p.x), p.top_k, device="meta")
        p = p.routed_experts(choices, choices)
        reasons = {"down dgrad": unsupported_dgrad(p, Role.DOWN_DGRAD)}
        reasons["gate_up dgrad"] = unsupported_dgrad(p, Role.GATE_UP_DGRAD)
        for name, weighted in (("down", False), ("gate_up", p.weight_on_input)):
            if isinstance(weight := getattr(p, name), Tensor):  # Quantized weights have no wgrad.
                reasons[f"{name} wgrad"] = wgrad.unsupported(weight, choices.numel(), weighted)
        fallen = [f"{step} ({reason})" for step, reason in reasons.items() if reason]
        rest = ", the rest on hopper" * (len(fallen) < len(reasons))
        return f"triton for {', '.join(fallen)}{rest}" if fallen else "hopper"

    def sort(self, ids: Tensor, experts: int) -> Plan:
        if experts > MAX_EXPERTS:
            return super().sort(ids, experts)
        return self._step("sort", lambda: small_steps.Sort(self.architecture, ids, experts))(ids)

    def down_dgrad(self, p: Problem, plan: Plan, grad_y: Tensor, preact: Tensor, with_h: bool) -> DownGradients:
        dgrad = self._dgrad(
            p, Role.DOWN_DGRAD, False, "x", "given_weights", "preact", "grad_preact", "h", "grad_weights"
        )
        if dgrad is None:
            return super().down_dgrad(p, plan, grad_y, preact, with_h)
        grad_preact, width = torch.empty_like(preact := dense_as(preact)), p.width
        h = preact.new_empty(preact.shape[0], width) if with_h else None
        shape = (-(-width // _CONSUMER_OUTPUTS), *plan.row_of.shape)
        partials = None if p.weight_on_input else preact.new_zeros(shape, dtype=torch.float32)
        grad_lora = dgrad(p, plan, grad_y, p.weights, preact, grad_preact, h, partials)
        return DownGradients(grad_preact, h, None if partials is None else partials.sum(0), grad_lora)

    def gate_up_dgrad(self, p: Problem, plan: Plan, grad_preact: Tensor, start: Tensor | None) -> GateUpGradients:
        dgrad = self._dgrad(p, Role.GATE_UP_DGRAD, start is not None, "out", "h", "parts")
        if dgrad is None:
            return super().gate_up_dgrad(p, plan, grad_preact, start)
        out = torch.empty_like(p.x) if start is None else dense_as(start)
        parts = out.new_empty(grad_preact.shape[0], out.shape[1])
        return GateUpGradients(out, None, dgrad(p, plan, out, dense_as(grad_preact), parts))

    def wgrad(self, left: Operand, right: Operand, plan: Plan, out: Tensor, factors: Tensor | None = None) -> None:
        def prepare() -> Any:
            if wgrad.unsupported(out, plan.rows, factors is not None) or not wgrad.reads(left, right, out):
                return TritonBackward.wgrad
            return wgrad.Wgrad(self.architecture, left, right, out)

        key = out.shape, out.dtype, left.rows.dtype, right.rows.dtype, left.sharing, right.sharing, factors is None
        self._step(key, prepare)(left, right, plan, out, factors)

    def routing_backward(
        self, grad_weights: Tensor, logits: Tensor, ids: Tensor, routing: Routing, dtype: torch.dtype
    ) -> Tensor:  # type: ignore[override]
        if logits.shape[1] > MAX_EXPERTS or routing.top_k > WARP:
            return super().routing_backward(grad_weights, logits, ids, routing, dtype)
        return small_steps.routing_backward(
            self.architecture, grad_weights.contiguous(), logits.contiguous(), ids.contiguous(), routing, dtype
        )
