"""Streams more experts than the cache holds through it, forward and backward.

Each choice of the batch runs as a token of its own, under `batch_invariant`, and a token's choices are added at the
end. So no bit depends on which wave had an expert.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..functional import fused_experts
from ..problem import ADAPTERS, LoRA, Problem, present
from ..settings import options
from .schedule import Schedule, Wave
from .store import Store


def run_cached(p: Problem, stacks: dict[str, Any], expert_map: Tensor, function: Any) -> Tensor:
    """Run a problem's experts from other stacks, in which `expert_map` finds them."""

    def holders() -> Tensor:
        slots = torch.arange(stacks["down"].shape[0], device=expert_map.device)
        return (expert_map == slots[:, None]).int().argmax(1)

    return _run(p, stacks, holders, function, p.x, present(p.weights), present(p.ids), expert_map=expert_map)


def _run(
    p: Problem, stacks: dict[str, Any], holders: Callable[[], Tensor], function: Any, *rows: Tensor, **keywords: Any
) -> Tensor:
    """Take x, the weights and the ids as `rows`. Adapters are on the device whole, and `holders` gathers them."""
    keywords |= stacks
    if "up" in keywords:
        keywords["gate_up"] = stacks["gate_up"], keywords.pop("up")
    if p.adapted:
        held = holders()
        keywords |= {n: LoRA(lora.a[held], lora.b[held], lora.scale) for n in ADAPTERS if (lora := getattr(p, n))}
    return fused_experts(
        rows[0],
        weights=rows[1],
        ids=rows[2],
        activation=function or p.activation,
        interleaved=p.interleaved,
        weight_on_input=p.weight_on_input,
        **keywords,
    )


def _run_wave(
    p: Problem, schedule: Schedule, wave: Wave, function: Any, x: Tensor, weights: Tensor, out: Tensor | None = None
) -> Tensor:
    keys, ids = wave.keys, schedule.keys[wave.rows] - wave.keys.start
    return _run(p, wave.stacks, lambda: schedule.expert_of[keys.start : keys.stop], function, x, weights, ids, out=out)


def sum_rows(rows: Tensor, row_of: Tensor) -> Tensor:
    """Add each token's rows in the order of its choices, with float32 accumulators."""
    if rows.is_cuda:
        from .kernel import sum_rows

        return sum_rows(rows, row_of)
    return sum((rows[own].float() for own in row_of.unbind(1)[1:]), rows[row_of[:, 0]].float()).to(rows.dtype)


def forward(store: Store, p: Problem, function: Any) -> Tensor | None:
    """Return the result, or None if the chosen experts turn out to fit in the cache, which is then unchanged."""
    schedule = Schedule(store, present(p.ids), present(p.weights))
    parts = p.x.new_empty(len(schedule.tokens), p.x.shape[1])

    def run(wave: Wave) -> None:
        x = p.x.index_select(0, schedule.tokens[wave.rows])
        _run_wave(p, schedule, wave, function, x, schedule.weights[wave.rows], parts[wave.rows])

    with options(batch_invariant=True):
        run(opening := schedule.opening())
        schedule.wait()
        if len(schedule.used) <= store.slots:
            return None
        for wave in schedule.waves(opening.rows.stop):
            run(wave)
    parts[schedule.starts[-1] : len(schedule.order)] = 0  # These choices have no expert.
    return sum_rows(parts, schedule.row_of(p.top_k))


def backward(store: Store, p: Problem, grad_y: Tensor, wanted: list[str]) -> dict[str, Tensor]:
    """Return the wanted gradients by their paths. Each wave's forward pass runs again, hidden by the copies."""
    schedule = Schedule(store, present(p.ids), present(p.weights))
    schedule.wait()
    given, by_row = p.trainable, {"x": p.x, "weights": schedule.weights}
    grads = {
        n: by_row[n].new_zeros(len(schedule.order), by_row[n].shape[1]) if n in by_row else torch.zeros_like(given[n])
        for n in wanted
    }
    for wave in schedule.waves():
        tokens = schedule.tokens[wave.rows]
        leaves = {"x": p.x[tokens], "weights": schedule.weights[wave.rows], **p.factors, **wave.stacks}
        leaves |= {name: leaves[name].detach().requires_grad_() for name in wanted}
        loras = {n: LoRA(leaves[f"{n}.a"], leaves[f"{n}.b"], lora.scale) for n in ADAPTERS if (lora := getattr(p, n))}
        own = wave._replace(stacks={name: leaves[name] for name in wave.stacks})
        with torch.enable_grad(), options(**p.options._replace(batch_invariant=True)._asdict()):
            y = _run_wave(p.replace(**loras), schedule, own, None, leaves["x"], leaves["weights"])
        found = torch.autograd.grad(y, [leaves[name] for name in wanted], grad_y[tokens])
        for name, grad in zip(wanted, found, strict=True):
            if name in by_row:
                grads[name][wave.rows][: wave.filled] = grad[: wave.filled]
            elif name in wave.stacks:
                grads[name][list(wave.places)] = grad[list(wave.places.values())].cpu()
            else:
                grads[name] += grad  # It is zero but for this wave's experts.
    row_of = schedule.row_of(p.top_k)
    for name in by_row.keys() & grads.keys():
        grads[name] = sum_rows(grads[name], row_of) if name == "x" else grads[name][row_of, 0]
    return grads
