"""Each contender turns a `Layer` into a forward pass, wired as its own makers wire it.

A maker imports its library only when it is called, and raises NotImplementedError for a layer that it cannot run.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..layer import Forward, Layer
from . import flashinfer, humming, liger, marlin, moefuse, sonicmoe, transformers, triton_kernels, vllm


class Contender(NamedTuple):
    """A contender has a maker, the modules that must be importable, and the packages whose versions are recorded."""

    make: Callable[[Layer], Forward]
    modules: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()


CONTENDERS = {
    "moefuse": Contender(moefuse.make),
    "vllm_triton": Contender(vllm.make_triton, ("vllm",), ("vllm",)),
    "triton_kernels": Contender(triton_kernels.make, ("vllm",), ("vllm",)),
    "transformers": Contender(transformers.make, ("transformers",), ("transformers",)),
    "flashinfer": Contender(flashinfer.make, ("vllm", "flashinfer"), ("flashinfer-python", "nvidia-cutlass-dsl")),
    "deepgemm": Contender(vllm.make_deepgemm, ("vllm",), ("vllm",)),
    "marlin": Contender(marlin.make, ("vllm",), ("vllm",)),
    "humming": Contender(humming.make, ("vllm", "humming"), ("vllm", "humming-kernels")),
    "humming_a8": Contender(humming.make_a8, ("vllm", "humming"), ("vllm", "humming-kernels")),
    "sonicmoe": Contender(sonicmoe.make, ("sonicmoe",), ("sonic-moe", "quack-kernels", "nvidia-cutlass-dsl-libs-cu13")),
    "liger": Contender(liger.make, ("liger_kernel",), ("liger-kernel",)),
}
