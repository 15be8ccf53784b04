"""Describes what differs between targets, and defines the device functions that hide it."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq
from triton.tools.tensor_descriptor import TensorDescriptor

from .heuristics import Gpu

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Target(NamedTuple):
    gpu: Gpu
    sms: int
    pdl: bool  # programmatic dependent launch: a kernel is set up while the one before it runs
    nvidia: bool

    def launch(self, warps: int, stages: int = 1) -> dict[str, Any]:
        """Return the keywords for a launch. Every kernel takes `PDL` and calls `pdl_wait`."""
        dependent = {"launch_pdl": True} if self.pdl else {}
        fused = {"enable_fp_fusion": True}  # Triton's default changes between releases
        return {"PDL": self.pdl, "num_warps": warps, "num_stages": stages, **fused, **dependent}


@cache
def target_of(device: torch.device) -> Target:
    if INTERPRETED:
        return Target(Gpu(2**18, "none", tma=True, ptx=True), sms=4, pdl=False, nvidia=False)
    driver = triton.runtime.driver.active
    target = driver.get_current_target()
    nvidia = target.backend == "cuda"
    properties = driver.utils.get_device_properties(device.index)
    fp8 = "fn" if nvidia and target.arch >= 89 else "fnuz" if target.arch == "gfx942" else "none"
    fp4 = ("nvfp4", "mxfp4") if nvidia and target.arch >= 100 else ("mxfp4",) if target.arch == "gfx950" else ()
    mma_sync = nvidia and not 90 <= target.arch < 120
    gpu = Gpu(
        properties["max_shared_mem"], fp8, tma=nvidia and target.arch >= 90, fp4=fp4, ptx=nvidia, mma_sync=mma_sync
    )
    return Target(gpu, properties["multiprocessor_count"], nvidia and target.arch >= 90, nvidia)


def fits_tma(tensor: Tensor) -> bool:
    *outer, inner = tensor.stride()
    aligned = all(stride > 0 and stride * tensor.itemsize % 16 == 0 for stride in outer)
    return inner == 1 and aligned and tensor.data_ptr() % 16 == 0


def tensor_map(tensor: Tensor, block: tuple[int, ...]) -> TensorDescriptor | None:
    """Return a descriptor for TMA to move blocks of the tensor, or None if its layout does not allow one."""
    return TensorDescriptor.from_tensor(tensor, list(block)) if fits_tma(tensor) else None


@triton.jit
def pdl_wait(PDL: tl.constexpr):
    """Wait for the kernel before. Only then let the next one start, so that at most two overlap."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def accumulator(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def dot(left, right, acc, TF32X3: tl.constexpr = False):
    """Return `acc + left @ right`. `TF32X3` takes float32 operands through NVIDIA's tensor cores in three passes."""
    if INTERPRETED or left.dtype != right.dtype:  # the interpreter has no bfloat16 arithmetic
        left, right = left.to(tl.float32), right.to(tl.float32)
    if left.dtype == tl.float32:
        return tl.dot(left, right, acc, input_precision="tf32x3" if TF32X3 else "ieee")
    else:
        return tl.dot(left, right, acc)


@triton.jit
def awaited(acc):
    """Finish the dot that gives `acc`. A loop must, if it computes that dot's left operand.

    wgmma reads such an operand from registers while it runs, and Triton lets the next iteration overwrite them
    (triton-lang/triton#9433). It does wait for a result that the loop uses, so this uses it with no instruction.
    """
    if not INTERPRETED:  # noqa: SIM102
        if cuda_capability_geq(9) and not cuda_capability_geq(10):
            acc = tl.inline_asm_elementwise("", "=r,0", [acc], tl.float32, is_pure=True, pack=1)
    return acc


@triton.jit
def plus_2_23(unsigned):
    """Add a small integer to 2²³ by making it the float's mantissa. A conversion instruction is far slower."""
    return (unsigned.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def as_float(unsigned, LOWEST: tl.constexpr):
    """Return `unsigned + LOWEST` in float32."""
    return plus_2_23(unsigned) - (2.0**23 - LOWEST)


@triton.jit
def rounded(values, DTYPE: tl.constexpr):
    """Round float32 values to `DTYPE`, to nearest even."""
    if INTERPRETED and tl.bfloat16 == DTYPE:  # the interpreter would truncate
        bits = values.to(tl.uint32, bitcast=True)
        values = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    return values.to(DTYPE)


@triton.jit
def store_rounded(pointers, values, mask):
    tl.store(pointers, rounded(values, pointers.dtype.element_ty), mask)
