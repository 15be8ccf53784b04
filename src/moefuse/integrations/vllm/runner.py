"""Runs the whole layer as one call, inside the custom operator that vLLM's compiled graph calls."""

import logging
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder

from ... import backends
from ...functional import fused_moe, layer_problem
from ...problem import Problem
from ...settings import current_options
from .experts import MoefuseBatchedExperts, takes_w4a8, vllms_options
from .method import MoefuseMethod
from .settings import log_once
from .structure import routing_of, stored_router, stored_shared, why_router_left, why_shared_left

# Fusing the router saves launches, which count in a short call. A longer one keeps vLLM's router, which marks padding
# tokens without a copy of x.
MOST_FUSED_TOKENS = 512


class MoefuseRunner(MoERunner):
    """Behaves as vLLM's runner unless moefuse has the experts. What shapes the traced graph is fixed as it is built."""

    routed_scaling_factor: float

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.taken = isinstance(self.routed_experts.quant_method, MoefuseMethod)
        self.model_gates: tuple[Any, ...] = ()  # In a tuple, the model's gate does not become a submodule here too.
        self.fuses_router: bool | None = None  # The first call settles it, on the loaded weights.
        self.adds_shared = (
            self.taken
            and self.shared_experts is not None
            and not (why_router_left(self, self.gate) or why_shared_left(self))
        )
        self.routed_scale = 1.0
        if self.adds_shared:  # The operator then has one result, in which the routed experts' part is scaled already.
            self._forward_entry = torch.ops.vllm.moe_forward
            self.routed_scale, self.routed_scaling_factor = float(self.routed_scaling_factor), 1.0

    def adopt_gate(self, gate: Any) -> None:
        """Take over a gate that the model calls itself. The compiler then drops that call, whose result is unused."""
        if self.taken and self.gate is None and not why_router_left(self, gate):
            self.model_gates = (gate,)

    def forward(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        input_ids: Tensor | None = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        logits = hidden_states if self.model_gates else router_logits
        return super().forward(hidden_states, logits, input_ids, shared_experts_input)

    def _forward_impl(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        shared_experts_input: Tensor | None,
        input_ids: Tensor | None = None,
    ) -> Any:
        if self.taken and self.fuses_router is None:
            self._start(hidden_states)
        recorded = self.fuses_router and (self.router.capture_fn or self.router._routing_replay_out is not None)
        if self.fuses_router and len(hidden_states) <= MOST_FUSED_TOKENS and not recorded:
            return self._fused(hidden_states, shared_experts_input)
        if self.model_gates:
            result = self.model_gates[0](hidden_states)
            router_logits = result[0] if isinstance(result, tuple) else result
        result = super()._forward_impl(hidden_states, router_logits, shared_experts_input, input_ids)
        return torch.add(*result, alpha=self.routed_scale) if self.adds_shared else result

    def _fused(self, x: Tensor, shared_input: Tensor | None) -> Any:
        shared = None if self.adds_shared else self.shared_experts
        if shared is None:
            return fused_moe(_without_padding(x), **self._keywords())
        overlaps = shared.maybe_forward_async(shared_input)
        shared(shared_input, SharedExpertsOrder.NO_OVERLAP)  # It runs in whichever of the two its order names.
        y = fused_moe(_without_padding(x), **self._keywords())
        if overlaps:
            shared.wait()
        return shared.output, y

    @property
    def _gate(self) -> Any:
        return self.model_gates[0] if self.model_gates else self.gate

    @property
    def _experts(self) -> Any:
        return self.routed_experts.quant_method.moe_kernel.fused_experts

    def _keywords(self) -> dict[str, Any]:
        return {
            **self._experts.stored(),
            **stored_router(self._gate, self.router),
            **(stored_shared(self.shared_experts._layer) if self.adds_shared else {}),
            "routing": self.routing,
            "weight_on_input": self.routed_experts.apply_router_weight_on_input,
        }

    def _start(self, x: Tensor) -> None:
        """Settle whether the router is fused, say so, and compile the kernels of every batch size."""
        config, x = self.moe_config, x.new_empty(1, x.shape[1])
        with vllms_options():
            experts = self._experts_problem(x)
        backend, calls, first_unfused = _backend_of(experts), [], 1
        if not (reason := why_router_left(self, self._gate)):
            self.routing = routing_of(self.router, self.routed_scale)
            whole = layer_problem(x, **self._keywords())
            if _backend_of(whole) == backend:
                calls, first_unfused = [(whole, range(1, MOST_FUSED_TOKENS + 1))], MOST_FUSED_TOKENS + 1
            else:
                reason = f"{backend} declines the whole layer: {backends.explain(whole).declined.get(backend)}"
        self.fuses_router = not reason
        end = config.max_num_tokens * config.dp_size + 1
        if takes_w4a8(experts.gate_up, experts.down):
            first = min(end, max(first_unfused, self._experts.first_w4a8_tokens))
            calls.append((experts.replace(options=experts.options._replace(precision="a8")), range(first, end)))
            log_once(logging.INFO, f"moefuse gives 4-bit experts FP8 activations from {first} tokens")
            end = first
        self._report(backend, reason)
        if backend == "hopper" and not isinstance(self._experts, MoefuseBatchedExperts):
            from .warmup import compile_kernels  # It needs NVRTC, which only this backend has.

            compile_kernels([*calls, (experts, range(first_unfused, end))])

    def _experts_problem(self, x: Tensor) -> Problem:
        layer, shape = self.routed_experts, (1, self.moe_config.experts_per_token)
        return Problem(
            x=x,
            weights=x.new_empty(shape, dtype=torch.float32),
            ids=x.new_empty(shape, dtype=layer.quant_method.topk_indices_dtype or torch.int32),
            expert_map=layer.expert_map,
            weight_on_input=layer.apply_router_weight_on_input,
            options=current_options(),
            **self._experts.stored(),
        )

    def _report(self, backend: str, reason: str | None) -> None:
        if reason:
            return log_once(
                logging.INFO, f"moefuse runs the experts on {backend}, and leaves the router to vLLM: {reason}"
            )
        parts = "router, the experts and the shared expert" if self.adds_shared else "router and the experts"
        log_once(logging.INFO, f"moefuse runs the {parts} as one call on {backend}, up to {MOST_FUSED_TOKENS} tokens")
        if self.shared_experts is not None and not self.adds_shared:
            log_once(logging.INFO, f"moefuse leaves the shared expert to vLLM: {why_shared_left(self)}")


def _backend_of(problem: Problem) -> str:
    return backends.dispatch(problem.options.backend, problem.x.device, problem).backend


def _without_padding(x: Tensor) -> Tensor:
    """Make the tokens that pad a CUDA graph's batch copies of the first, so that they load no further experts."""
    is_padding = get_forward_context().is_padding
    if is_padding is None or not 1 < len(x) <= len(is_padding) or not envs.VLLM_MOE_SKIP_PADDING:
        return x
    return torch.where(is_padding[: len(x), None], x[:1], x)
