"""What the kernels are compiled for, and the generated header that tells them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from ...problem import Problem
from ...routing import Routing
from . import abi, lora
from .formats import C_TYPES, WeightLayout, layouts_of
from .matrices import Gemms, Role

THREADS = 512
Grid = tuple[int, int, int, int]  # These are the blocks in x, y and z, and the threads of each.


class Schedule(NamedTuple):
    """Holds the kernels' tunable constants. Tuning caches match them by position, so add fields only at the end."""

    few_tokens: bool = False  # Each block routes for itself, a warp to a token.
    gemv: bool = False  # The one-token kernel runs, which has no tiles.
    prefetch_mib: int = 12  # So much of the weights is prefetched into L2 while the router runs.
    consumers: int = 1  # Each consumer warpgroup multiplies 128 weight rows.
    cluster: int = 1  # The blocks of a cluster multicast their weight loads.
    tile_tokens: int = 16  # This is the widest token tile. The device picks each tile's width, in steps of 8.
    k_slices: int = 2  # BLOCK_K of 16-bit weights is 64 times this.
    packed_bytes: int = 128  # A stage of weights that are dequantized holds so much of each row.
    fp8_mma: bool = False
    max_stages: int = 4  # There are fewer where they do not fit.
    lead_steps: int = 4  # A block takes its next tile index this many stages before its tile's loads end.
    group_tiles: int = 8  # So many token tiles sweep an expert's weights together.
    tiled_logits: bool = False  # Few tokens' logits are summed in the order of many's, and so have the same bits.


class Kernel(NamedTuple):
    name: str
    shared_bytes: int = 0
    carveout: int = 100  # This is the percentage of L1 that serves as shared memory.


class Architecture(ABC):
    """Describes one generation of GPUs to the code that compiles and launches its kernels."""

    target: str  # This is NVRTC's name for it. From a `compute_` target the driver compiles PTX.
    folder: str  # Its sources are in kernels/common and in this folder beside it.
    pdl: bool  # A kernel may start while the one before it still runs.

    @abstractmethod
    def declarations(self, variant: "Variant") -> Iterable[str]:
        """Return the C++ that its own kernels need in variant.cuh."""

    @abstractmethod
    def logit_splits(self, p: Problem, schedule: Schedule, device_sms: int) -> int:
        """Return the split-K factor of the router's GEMM."""

    @abstractmethod
    def launches(self, p: Problem, variant: "Variant", splits: int, device_sms: int) -> dict[Kernel, Grid]:
        """Return a call's kernels in order, with their grids. Only the grids may depend on T."""

    def dgrad_schedule(self, p: Problem, gemms: Gemms) -> Schedule:
        """Return the schedule of a dgrad, if its kernels have those roles."""
        raise NotImplementedError(f"{self.folder} has no dgrads")

    def tma_box_widths(self, variant: "Variant") -> Sequence[int]:
        """Return the bytes of a box's row for each `Matrix`, which is 0 if it has no tensor map; or nothing at all."""
        return ()


class Variant(NamedTuple):
    """Holds all that the kernels are compiled for. T is no part of it."""

    architecture: Architecture
    schedule: Schedule
    role: Role
    sms: int
    partitions: int
    dtype: torch.dtype
    layouts: tuple[WeightLayout, ...]
    declarations: tuple[str, ...]

    def header(self) -> str:
        roles = declared({role.name: role is self.role for role in Role})
        structs = (shared.declaration() for shared in (abi.GROUP, abi.PROGRESS, abi.LORA, abi.ARGUMENTS))
        return "\n".join((*self.declarations, *roles, *structs, *self.architecture.declarations(self)))


def declared(constants: dict[str, Any]) -> list[str]:
    return [f"constexpr {type(v).__name__} {name.upper()} = {str(v).lower()};" for name, v in constants.items()]


def logit_count(p: Problem) -> int:
    return p.experts + (p.shared_gate is not None)


def few_token_splits(p: Problem) -> int:
    """Return split-K for a few tokens' logits: enough to fill the GPU, yet few, since every block sums them."""
    return max(1, min(4, 1056 // logit_count(p), p.x.shape[1] // 512))


def variant_of(architecture: Architecture, p: Problem, gemms: Gemms, schedule: Schedule, sms: int) -> Variant:
    routing, activation, matrices = p.routing or Routing(p.top_k), p.activation, gemms.matrices
    forward, layouts = not gemms.role.dgrad, layouts_of(gemms.weights(p), schedule.fp8_mma, gemms.role.dgrad)
    partitions = p.options.partitions if forward else 1
    types = {kind: getattr(p, field) for kind, field in abi.INPUTS.values()} | {"Element": p.x}
    types |= {} if forward else {"GateUpBias": None, "DownBias": None}
    constants: dict[str, Any] = {
        "hidden": p.x.shape[1],
        "width": gemms.width,
        "shared_width": p.shared_width,
        "experts": p.experts,
        "mapped_experts": 0 if p.expert_map is None else len(p.expert_map),
        "top_k": p.top_k,
        "transposed": gemms.transposed_mask,
        "interleaved": bool(p.interleaved) and activation.gated,
        "weight_on_input": bool(p.weight_on_input),
        "adds_to_out": gemms.adds_to_out,
        "gate_up_rank": lora.rank_of(gemms.loras[0], schedule.gemv),
        "down_rank": lora.rank_of(gemms.loras[1], schedule.gemv),
        "gated": activation.gated and forward,  # A dgrad's tiles do not pair gate and up rows.
        "preact_halves": 1 + activation.gated,
        "limited": activation.limit is not None,
        "limit": float(min(activation.limit or 0, torch.finfo(torch.float32).max)),
        "limit_after": activation.limit_after,
        "gate_softcap": float(activation.gate_softcap or 0),
        "up_softcap": float(activation.up_softcap or 0),
        "alpha": float(activation.alpha),
        "up_offset": float(activation.up_offset),
        "renormalize": bool(routing.renormalize),
        "scale": float(routing.scale),
        "groups": routing.groups if routing.top_groups < routing.groups else 1,
        "top_groups": routing.top_groups,
        "bias_on_logits": routing.bias_on == "logits",
        "best_two": routing.sums_best_two(p.experts, p.selection_bias is not None),
        "sms": sms,
        "partitions": partitions,
        "counter_head_words": abi.counter_head_words(partitions, p.experts),
        "few_splits": architecture.logit_splits(p, schedule, sms) if schedule.tiled_logits else few_token_splits(p),
        **schedule._asdict(),
    }
    macros = {
        **{name.upper(): int(constants.pop(name)) for name in ("few_tokens", "tiled_logits", "gemv", "cluster")},
        "W4A8": int(layouts[0].folded),
        "ROUTES": int(p.routing is not None),
        "GATE_UP_STRIDE": matrices[0].strides[0],
        "DOWN_STRIDE": matrices[2].strides[0],
        "RUN_STRIDES": ", ".join(str(matrix.run_stride) for matrix in matrices),
        "FORMATS": ", ".join(layout.format for layout in layouts),
        "PARAM_STRIDES": ", ".join(_braced(layout.strides) for layout in layouts),
        "SCORING": routing.scoring,
        "ACTIVATION": activation.function,
        "DERIVATIVE": f"{activation.function}_derivative",
        "FACTORS": ", ".join(lora.factor_types(gemms.loras)) if schedule.gemv else "",
    }
    declarations = (
        *(f"#define {name} {value}" for name, value in macros.items()),
        *(f"using {name} = {'Absent' if like is None else C_TYPES[like.dtype]};" for name, like in types.items()),
        *declared(constants),
    )
    return Variant(architecture, schedule, gemms.role, sms, partitions, p.x.dtype, layouts, declarations)


def _braced(value: tuple | int) -> str:
    return f"{{{', '.join(map(_braced, value))}}}" if isinstance(value, tuple) else str(value)
