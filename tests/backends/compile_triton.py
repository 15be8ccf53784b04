"""Compile the Triton kernels for a GPU that is not there: `python compile_triton.py cuda 90 every`.

The real launch code runs on CPU tensors, with each launch turned into a compilation. Prints one JSON line a kernel.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from machine_code import loops_around
from support import quantized
from triton.backends.compiler import GPUTarget

import moefuse
from moefuse.backends import load
from moefuse.backends.base import GGUF_FORMATS
from moefuse.backends.stages import Plan
from moefuse.functional import layer_problem
from moefuse.ops.backward import Steps, layer_gradients
from moefuse.problem import Routed, Saved

SHARED_MEMORY = {"80": 166912, "86": 101376, "90": 232448, "100": 232448, "gfx942": 65536}
SHARED_MEMORY |= {"89": 101376, "120": 101376, "gfx950": 163840}
FP4_PRODUCT = re.compile(r"mma\S*kind::mxf4|v_mfma_scale\S*f8f6f4.* cbsz:4 blgp:4")
FP8_PRODUCT = re.compile(r"mma\S*(\.e4m3|f8f6f4)|v_mfma\S*fp8")


def pretend(backend, arch):
    """Make launches compile only. Returns the kernels compiled so far, by hash."""
    target = GPUTarget(backend, int(arch), 32) if backend == "cuda" else GPUTarget(backend, arch, 64)
    properties = {"max_shared_mem": SHARED_MEMORY[arch], "multiprocessor_count": 132}
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )
    triton.runtime.driver.set_active(driver)
    run, compiled = triton.JITFunction.run, {}

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    def zeroed_plan(*args, empty=Plan.empty):  # no kernel fills it, and torch indexes with it
        plan = empty(*args)
        plan.row_of.zero_()
        return plan

    triton.JITFunction.run, Plan.empty = compile_only, zeroed_plan
    load("triton").unavailable = lambda device: None
    return compiled


def launch(layer, tokens):
    x = torch.empty(tokens, layer.down.shape[1], dtype=layer.router.dtype)
    p = layer_problem(x, **layer._arguments())
    load("triton").prepare(p)(p, torch.empty_like(x), None)


def train(layer, tokens, wanted=None, **adapters):
    x = torch.empty(tokens, layer.down.shape[1], dtype=layer.router.dtype)
    p = layer_problem(x, **layer._arguments(), **adapters)
    routed, saved = Routed.empty(p), Saved.empty(p, tokens)
    load("triton").prepare(p)(p, torch.empty_like(x), routed, saved)
    steps = Steps(*[load("triton").backward(x.device)] * 2)
    layer_gradients(p, routed, list(saved), (x, None, None), wanted or list(p.trainable), steps)


def launch_a_training_step():
    """Of a plain layer, with few and with many rows for an expert."""
    layer = moefuse.MoE(1024, 512, 4, routing=moefuse.Routing(2, renormalize=True), dtype=torch.bfloat16)
    for tokens in (512, 4096):
        train(layer, tokens)


def launch_training_variants():
    activation = moefuse.Activation("swiglu", limit=7.0, alpha=1.702, up_offset=1.0)
    routing = moefuse.Routing(2, scoring="sqrt_softplus")
    layer = moefuse.MoE(200, 72, 3, routing=routing, activation=activation, interleaved=True, dtype=torch.float16)
    for name in ("gate_up", "down"):
        getattr(layer, name).data = getattr(layer, name).mT.contiguous().mT
    adapters = {
        "gate_up_lora": moefuse.LoRA(torch.empty(3, 8, 200), torch.empty(144, 8, 3).permute(2, 0, 1)),
        "down_lora": moefuse.LoRA(torch.empty(3, 40, 72), torch.empty(3, 200, 40), 2.0),
    }
    train(layer, 512, **adapters)
    train(layer, 1, ["down_a"], **adapters)
    layer = moefuse.MoE(47, 47, 3, routing=moefuse.Routing(1), activation="gelu", weight_on_input=True)
    train(layer, 20, ["x", "gate_up"])


def launch_every_kernel():
    routing = moefuse.Routing(3, scoring="sigmoid", groups=4, top_groups=2, renormalize=True)
    options = {"shared_width": 320, "shared_gate": True, "selection_bias": True, "bias": True}
    layer = moefuse.MoE(1088, 192, 16, routing=routing, dtype=torch.bfloat16, **options)
    for tokens in (1, 8, 16, 4096):
        launch(layer, tokens)
    activation = moefuse.Activation("geglu", limit=7.0, up_offset=1.0)
    launch(moefuse.MoE(47, 47, 3, routing=moefuse.Routing(2), activation=activation, interleaved=True), 20)


def launch_every_format():
    """Every format meets both schedules, and the ways of sharing a scale are dealt out among them."""
    dense = moefuse.MoE(1088, 192, 4, routing=moefuse.Routing(2), shared_width=128, dtype=torch.bfloat16)._arguments()

    def layer_in(**formats):
        packed = {name: moefuse.quantize(dense[name], format) for name, format in formats.items()}
        return moefuse.MoE.from_weights(**{**dense, **packed})

    for tokens in (1, 16):
        launch(layer_in(gate_up="nvfp4", down="fp8", shared_gate_up="int8", shared_down="mxfp4"), tokens)
    for tokens in (1, 4096):
        launch(layer_in(gate_up="int4", down="nvfp4"), tokens)
    odd_groups = {name: moefuse.quantize(dense[name], "int8", group_size=47) for name in ("gate_up", "down")}
    launch(moefuse.MoE.from_weights(dense["router"], **odd_groups, routing=dense["routing"]), 16)
    train(layer_in(gate_up="nvfp4", down="mxfp4"), 64, ["x"])


def launch_gguf(formats, training):
    """Each format meets both schedules, and gate and up lie apart."""
    dense = moefuse.MoE(768, 256, 4, routing=moefuse.Routing(2), dtype=torch.bfloat16)._arguments()
    for first, second in zip(formats[::2], formats[1::2], strict=True):
        pair = tuple(moefuse.quantize(half, first) for half in dense["gate_up"].chunk(2, 1))
        layer = moefuse.MoE.from_weights(**{**dense, "gate_up": pair, "down": moefuse.quantize(dense["down"], second)})
        for tokens in (1, 16, 4096):
            launch(layer, tokens)
        if training:
            train(layer, 512, ["x"])


def launch_every_precision():
    """Each main loop and epilogue for quantized activations, and a capped grid."""
    dense = moefuse.MoE(1088, 192, 4, routing=moefuse.Routing(2), shared_width=128, dtype=torch.bfloat16)._arguments()

    def layer_in(format, *more):
        packed = {name: moefuse.quantize(dense[name], format) for name in ("gate_up", "down", *more)}
        return moefuse.MoE.from_weights(**{**dense, **packed})

    with moefuse.options(precision="a8"):
        launch(layer_in("fp8", "shared_gate_up", "shared_down"), 4096)
        launch(layer_in("nvfp4"), 100)
        with moefuse.options(partitions=2):
            launch(layer_in("fp8"), 100)
    with moefuse.options(precision="a4"):
        launch(layer := layer_in("nvfp4"), 100)
    with moefuse.options(backend="triton"), torch.no_grad():
        plan = moefuse.stages.plan(torch.empty(16, 2, dtype=torch.int32), 4)
        x, keywords = torch.empty(16, 1088, dtype=torch.bfloat16), {"swizzle": True, "global_scale": torch.ones(4)}
        h = moefuse.stages.gather_gemm_activation(x, layer.gate_up, plan, out_format="nvfp4", **keywords)
        moefuse.stages.gemm_finalize(h, dense["down"], plan, None, **keywords)


def launch_fp4(format):
    """With static scales, as calibrated checkpoints have them, at each height of the tiles."""
    dense = moefuse.MoE(1088, 192, 4, routing=moefuse.Routing(2), dtype=torch.bfloat16)._arguments()
    packed = {name: moefuse.quantize(dense[name], format) for name in ("gate_up", "down")}
    for weight in packed.values():
        weight.input_scale = torch.ones(4)
    with moefuse.options(precision="a4"):
        for tokens in (1, 100, 4096):
            launch(moefuse.MoE.from_weights(**{**dense, **packed}), tokens)


def launch_each_height(*formats):
    """Without a shared expert, and then beside a dense one."""
    for format, shared_width in itertools.product(formats, (0, 512)):
        layer = moefuse.MoE(1024, 1024, 16, routing=moefuse.Routing(2), shared_width=shared_width, dtype=torch.bfloat16)
        layer = moefuse.MoE.from_weights(**quantized(layer._arguments(), gate_up=format, down=format))
        for tokens in (16, 256, 4096):
            launch(layer, tokens)


def sweep_token_counts():
    layer = moefuse.MoE(1024, 512, 32, routing=moefuse.Routing(8), shared_width=512, dtype=torch.bfloat16)
    for tokens in (*range(1, 300), *range(1000, 1101), 2048, 4097, 8191, 8192):
        launch(layer, tokens)


def spilled_bytes(kernel):
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def spills_in_main_loops(kernel):
    with tempfile.TemporaryDirectory() as folder:
        loops = loops_around(("HMMA", "QMMA", "HGMMA", "QGMMA", "UTC"), kernel.asm["cubin"], kernel.name, Path(folder))
    if not loops:  # ptxas unrolls a loop of a few steps.
        return spilled_bytes(kernel)
    return sum(opcode.startswith(("LDL", "STL")) for loop in loops for opcode in loop)


def overwrites_operands(kernel):
    """Whether a wgmma that reads registers may still run when its loop goes round."""
    running = False
    for line in kernel.asm["ttgir"].splitlines():
        running |= re.search(r"warp_group_dot .* : tensor<\S+ #ttg.dot_op", line) is not None
        running &= "pendings = 0" not in line
        if running and "scf.yield" in line:
            return True
    return False


if __name__ == "__main__":
    backend, arch, job = sys.argv[1:]
    kernels = pretend(backend, arch)
    jobs = {"every": launch_every_kernel, "formats": launch_every_format, "precisions": launch_every_precision}
    jobs |= {"training": launch_a_training_step, "training variants": launch_training_variants}
    jobs["4 bits"] = partial(launch_each_height, "nvfp4")
    jobs["spills"] = partial(launch_each_height, None, "fp8", "nvfp4", "mxfp4", "int4")
    jobs["q4_k_m"] = lambda: launch_gguf(("q4_k", "q6_k"), training=True)
    jobs["gguf"] = lambda: launch_gguf([*GGUF_FORMATS, GGUF_FORMATS[0]], training=False)
    {**jobs, "sweep": sweep_token_counts, **{own: partial(launch_fp4, own) for own in ("nvfp4", "mxfp4")}}[job]()
    for kernel in kernels.values():
        narrow_loads = kernel.asm.get("ptx", "").count("ld.global.b16")
        fp8_cores = FP8_PRODUCT.search(kernel.asm.get("ptx") or kernel.asm["amdgcn"]) is not None
        facts = {"shared": kernel.metadata.shared, "narrow_loads": narrow_loads, "fp8_cores": fp8_cores}
        facts["fp4_cores"] = FP4_PRODUCT.search(kernel.asm.get("ptx") or kernel.asm["amdgcn"]) is not None
        facts["races"] = overwrites_operands(kernel)
        if backend == "cuda" and job == "training":
            facts |= {"wgmma": "wgmma" in kernel.asm["ptx"], "tma": "bulk.tensor" in kernel.asm["ptx"]}
            facts["spilled"] = spilled_bytes(kernel)
        if job == "spills" and kernel.name == "_gemm_kernel":
            facts["spilled"] = spills_in_main_loops(kernel)
        print(json.dumps({"name": kernel.name, **facts}))
