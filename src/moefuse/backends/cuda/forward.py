"""Turns a forward problem into the kernels' scratch and arguments."""

import math
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ...problem import Problem, Routed, Saved
from ..layout import not_dense, with_dense_copies
from . import lora
from .abi import ARGUMENTS, INPUTS
from .formats import activation_bytes
from .launcher import launcher_for, offsets_of, sm_count, table_words, weight_arguments
from .matrices import Gemms, Role
from .variant import Architecture, Schedule, logit_count, variant_of


class Call:
    """Computes the problems that have this one's sizes, strides and dtypes. It keeps none of its tensors."""

    def __init__(self, architecture: Architecture, p: Problem, schedule: Schedule) -> None:
        gemms, device_sms, tokens = Gemms.forward(p), sm_count(p.x.device), len(p.x)
        variant = variant_of(architecture, p, gemms, schedule, min(device_sms, p.options.max_sms or device_sms))
        splits = 0 if p.routing is None else architecture.logit_splits(p, schedule, device_sms)
        launches = architecture.launches(p, variant, splits, device_sms)
        self.grids, self.gemv, self.adapted = list(launches.values()), schedule.gemv, p.adapted
        self.copied = not_dense(p, tuple(field for _, field in INPUTS.values()))
        # Each role is built at its first use, since a trainer may never need the one for inference.
        for_variant = partial(launcher_for, kernels=(*launches,), matrices=gemms.matrices, device=p.x.device.index)
        self.launcher = cache(lambda saves: for_variant(variant._replace(role=Role.SAVES) if saves else variant))

        inputs = {name: (field, 0) for name, (_, field) in INPUTS.items() if getattr(p, field) is not None}
        inputs |= weight_arguments(p, gemms, variant)
        paths, self.input_offsets = zip(*inputs.values(), strict=True)
        self.inputs_of = attrgetter(*paths)

        slots, words = tokens * p.top_k, table_words(p, variant)
        words |= {"partial_logits": tokens * splits * logit_count(p), "shared_scores": tokens}
        words |= dict.fromkeys(("experts", "weights", "ranks", "slots"), slots)
        sizes = {name: 4 * words[name] for name in sorted(words, key=ARGUMENTS.offsets.__getitem__)}
        sizes |= {name: tokens * size for name, size in activation_bytes(p, variant.layouts, schedule.gemv).items()}
        if variant.layouts[0].folded:
            sizes["row_scales"] = 8 * sum(math.prod(weight.shape[:-1]) for weight in gemms.weights(p))
        if schedule.gemv:
            sizes["parts"] = lora.partial_sum_bytes(p)
        *self.scratch_offsets, total = offsets_of(sizes.values())
        scalars = {"tokens": tokens, "splits": splits, "counter_words": words["counters"]}
        self.scratch_elements, self.scalars = total // 2, tuple(scalars.values())
        self.pack = ARGUMENTS.packer([*inputs, *sizes, "out", *scalars])

    def __call__(self, p: Problem, out: Tensor, routed: Routed | None, saved: Saved | None = None) -> None:
        p = with_dense_copies(p, self.copied) if self.copied else p
        aligned = out if out.data_ptr() % 16 == 0 else torch.empty_like(out)
        scratch = out.new_empty(self.scratch_elements)
        base = scratch.data_ptr()
        values = [t.data_ptr() + offset for t, offset in zip(self.inputs_of(p), self.input_offsets, strict=True)]
        values += [base + offset for offset in self.scratch_offsets]
        values += aligned.data_ptr(), *self.scalars

        optional: dict[str, Any] = {}
        if routed is not None:
            optional.update(zip(("kept_logits", "kept_weights", "kept_ids"), routed, strict=True))
        if saved is not None:
            optional |= {"preact": saved.preact, "shared_preact": saved.shared}
        kept = (None, None) if saved is None else (saved.lora_x, saved.lora_h)
        for gemm, own in enumerate((p.gate_up_lora, p.down_lora) if self.adapted else ()):
            optional |= {} if own is None else lora.arguments_of(p, gemm, own, self.gemv, kept[gemm])

        self.launcher(saved is not None).launch(self.grids, ARGUMENTS.update(self.pack(values), optional))
        for gemm, target in enumerate(kept if self.adapted else ()):
            if target is not None and (padded := optional.get(f"loras[{gemm}].shrunk", target)) is not target:
                target.copy_(padded[:, : target.shape[1]])
        if aligned is not out:
            out.copy_(aligned)
