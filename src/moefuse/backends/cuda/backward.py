"""The dgrads and wgrads on the Hopper kernels. Triton runs the small steps, and what these kernels do not take."""

import torch
from torch import Tensor

from ...problem import Problem, present
from ..backward import DownGradients, GateUpGradients, Operand
from ..layout import dense_as, is_dense
from ..stages import Plan
from ..triton.backward import TritonBackward
from . import lora, wgrad
from .abi import ARGUMENTS
from .launcher import launcher_for, sm_count, table_words
from .limits import unsupported_dgrad
from .matrices import Gemms, Role
from .variant import Architecture, variant_of

_CONSUMER_OUTPUTS = 128


class HopperBackward(TritonBackward):
    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture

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

    def down_dgrad(self, p: Problem, plan: Plan, grad_y: Tensor, preact: Tensor, with_h: bool) -> DownGradients:
        if unsupported_dgrad(p, Role.DOWN_DGRAD):
            return super().down_dgrad(p, plan, grad_y, preact, with_h)
        grad_preact = preact.new_empty(preact.shape)
        h = preact.new_empty(len(preact), p.width) if with_h else None
        shape = (-(-p.width // _CONSUMER_OUTPUTS), *plan.row_of.shape)
        partials = None if p.weight_on_input else preact.new_zeros(shape, dtype=torch.float32)
        inputs = {"x": grad_y, "given_weights": p.weights, "preact": dense_as(preact)}
        outputs = {"grad_preact": grad_preact, "h": h, "grad_weights": partials}
        grad_lora = self._dgrad(p, Gemms.dgrad(p, Role.DOWN_DGRAD), plan, inputs | outputs)
        return DownGradients(grad_preact, h, None if partials is None else partials.sum(0), grad_lora)

    def gate_up_dgrad(self, p: Problem, plan: Plan, grad_preact: Tensor, start: Tensor | None) -> GateUpGradients:
        if unsupported_dgrad(p, Role.GATE_UP_DGRAD) or not all(t is None or is_dense(t) for t in (grad_preact, start)):
            return super().gate_up_dgrad(p, plan, grad_preact, start)
        out = torch.empty_like(p.x) if start is None else start
        gemms = Gemms.dgrad(p, Role.GATE_UP_DGRAD)._replace(adds_to_out=start is not None)
        tensors = {"out": out, "h": grad_preact, "parts": out.new_empty(len(grad_preact), out.shape[1])}
        return GateUpGradients(out, None, self._dgrad(p, gemms, plan, tensors))

    def wgrad(self, left: Operand, right: Operand, plan: Plan, out: Tensor, factors: Tensor | None = None) -> None:
        if wgrad.unsupported(out, plan.rows, factors is not None) or not wgrad.reads(left, right, out):
            return super().wgrad(left, right, plan, out, factors)
        wgrad.grouped_wgrad(self.architecture, left, right, plan, out)

    def _dgrad(self, p: Problem, gemms: Gemms, plan: Plan, given: dict) -> Tensor | None:
        """Run one grouped GEMM on rows that are already sorted. `given` maps kernel arguments to tensors.

        Return the output of its LoRA shrink by row, if it has one.
        """
        architecture, sms = self.architecture, sm_count(p.x.device)
        variant = variant_of(architecture, p, gemms, architecture.dgrad_schedule(p), sms)
        words, gemm = table_words(p, variant), int(gemms.role is Role.GATE_UP_DGRAD)
        given |= {name: plan.slots.new_empty(count) for name, count in words.items()}
        given |= {f"matrices[{index}]": getattr(p, matrix.field) for index, matrix in enumerate(gemms.matrices * 2)}
        given |= {"bounds": plan.bounds, "experts": present(p.ids), "slots": plan.slots}
        given |= {"tokens": len(p.x), "counter_words": words["counters"]}
        if own := gemms.loras[gemm]:
            given |= lora.arguments_of(p, gemm, own, gemv=False)
        launches = architecture.launches(p, variant, 0, sms)
        launcher = launcher_for(variant, (*launches,), gemms.matrices, p.x.device.index)
        launcher.launch([*launches.values()], ARGUMENTS.update(bytearray(ARGUMENTS.size), given))
        return own and given[f"loras[{gemm}].shrunk"][:, : own.a.shape[1]].contiguous()
