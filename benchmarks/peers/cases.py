"""A case is one layer shape in one mode at one number of tokens. This module lists them, and who runs each."""

from collections.abc import Sequence
from typing import NamedTuple


class Shape(NamedTuple):
    """A shape gives the sizes of one model's MoE layer, and the modes in which it is timed."""

    hidden: int
    width: int
    experts: int
    top_k: int
    shared_experts: int
    modes: tuple[str, ...]


# A mode is a weight format. "-a8" adds FP8 activations, and "train" is a forward and backward pass in bfloat16.
SHAPES = {
    "tilelang": Shape(7168, 2048, 8, 4, 1, ("bf16",)),
    "mixtral": Shape(4096, 14336, 8, 2, 0, ("bf16", "fp8", "int4", "int4-a8", "train")),
    "qwen3-30b": Shape(2048, 768, 128, 8, 0, ("bf16", "fp8", "nvfp4", "int4", "nvfp4-a8", "int4-a8", "train")),
    "qwen3-next": Shape(2048, 512, 512, 10, 1, ("bf16", "nvfp4", "train")),
    "gpt-oss-20b": Shape(2880, 2880, 32, 4, 0, ("bf16", "mxfp4", "mxfp4-a8")),
    "deepseek-v3-tp8": Shape(7168, 256, 256, 8, 1, ("bf16", "fp8", "nvfp4")),
}
TOKENS = (1, 16, 128, 1024, 8192)
DECODE_TOKENS, BATCH_TOKENS = 16, 1024  # These are the most tokens that count as decode, and as a batch.
W4A16_MODES = ("nvfp4", "mxfp4", "int4")
W4A8_MODES = tuple(f"{mode}-a8" for mode in W4A16_MODES)

# Each suite's peers can be installed together. The table gives them for each mode.
SUITES = {
    "serving": {
        "bf16": ("vllm_triton", "triton_kernels", "flashinfer", "transformers"),
        "fp8": ("vllm_triton", "deepgemm"),
        "nvfp4": ("marlin", "humming"),
        "mxfp4": ("marlin", "humming", "triton_kernels"),
        "int4": ("marlin", "humming"),
        **dict.fromkeys(W4A8_MODES, ("humming", "humming_a8")),
    },
    "training": {"bf16": ("sonicmoe",), "train": ("sonicmoe", "liger", "transformers")},
}
DEFAULT_MODES = {"serving": ("bf16", "fp8", *W4A16_MODES, *W4A8_MODES), "training": ("train",)}
LABELS = {
    "moefuse": "moefuse",
    "vllm_triton": "vLLM",
    "triton_kernels": "triton_kernels",
    "transformers": "Transformers",
    "flashinfer": "FlashInfer",
    "deepgemm": "DeepGEMM",
    "marlin": "Marlin",
    "humming": "Humming",
    "humming_a8": "Humming W4A8",
    "sonicmoe": "SonicMoE",
    "liger": "Liger",
}


def token_counts(mode: str, tokens: Sequence[int]) -> list[int]:
    """Return the counts that a mode is timed at: the largest for training, and those from 1,024 for W4A8."""
    if mode == "train":
        return [max(tokens)]
    return [count for count in tokens if count >= BATCH_TOKENS or mode not in W4A8_MODES]


def error_limit(mode: str) -> float:
    """Return the largest relative L2 error against float32 at which a time still counts."""
    return {"fp8": 6e-2, "train": 2e-2, **dict.fromkeys(W4A8_MODES, 7e-2)}.get(mode, 1.2e-2)
