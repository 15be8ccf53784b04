"""Write one small file of each kind that users store: `PYTHONPATH=RELEASE/src python write_files.py FOLDER`.

Run it with a released commit on the path. `v1/` is from 62477c0. The results that the files gave are in `results.pt`.
"""

import os
import sys
from pathlib import Path

import torch

import moefuse
from moefuse import Activation, LoRA, MoE, QuantizedWeight, Routing, quantize, stages

FORMATS = ("fp8", "int8", "nvfp4", "mxfp4", "int4")
HIDDEN, EXPERTS, VOCABULARY = 32, 4, 16
TOKEN_IDS = torch.arange(1, 8)[None]
GROUPED = Routing(2, scoring="sigmoid", groups=2, top_groups=1, renormalize=True, scale=1.5)
CLAMPED = Activation("swiglu", limit=1.5, alpha=1.702, up_offset=1.0)


def layer(format=None):
    """Has every optional tensor. The shared expert is in the routed experts' format."""
    flags = dict.fromkeys(("bias", "router_bias", "selection_bias", "shared_gate"), True)
    moe = MoE(HIDDEN, HIDDEN, EXPERTS, routing=GROUPED, activation=CLAMPED, shared_width=HIDDEN, **flags)
    tensors = {name: torch.randn_like(t) / 8 if "bias" in name else t for name, t in moe.state_dict().items()}
    for name in ("gate_up", "down", "shared_gate_up", "shared_down") if format else ():
        tensors[name] = w = quantize(tensors[name], format)
        if format == "int4":
            tensors[name] = QuantizedWeight(format, w.data, w.scale, zero=torch.randint(6, 10, w.scale.shape).byte())
        if format == "nvfp4":
            tensors[name] = QuantizedWeight(format, w.data, w.scale, w.global_scale, input_scale=torch.tensor(0.01))
    return MoE.from_weights(**tensors, routing=GROUPED, activation=CLAMPED)


class Adapted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.moe = layer("int4")
        self.a, self.b = (torch.nn.Parameter(torch.randn(EXPERTS, *sizes) / 4) for sizes in ((2, HIDDEN), (HIDDEN, 2)))

    def forward(self, x):
        return self.moe(x, down_lora=LoRA(self.a, self.b, 0.5))


class Halves(torch.nn.Module):
    """Calls `route`, then `fused_experts` and the stages."""

    def __init__(self):
        super().__init__()
        self.moe = layer("nvfp4")

    def forward(self, x):
        gate_up, down = self.moe.gate_up, self.moe.down
        weights, ids = moefuse.route(x @ self.moe.router.T, GROUPED, selection_bias=self.moe.selection_bias)
        plan = stages.plan(ids, EXPERTS)
        h = stages.gather_gemm_activation(x, gate_up, plan, activation=CLAMPED, out_format="fp8")
        staged = stages.gemm_finalize(h, down, plan, weights, dtype=x.dtype)
        return staged + moefuse.fused_experts(x, gate_up, down, weights, ids, activation="geglu", interleaved=True)


def write_layers(results):
    x = results["x"] = torch.randn(5, HIDDEN)
    for format in (None, *FORMATS):
        name, moe = format or "dense", layer(format)
        torch.save(moe, f"module-{name}.pt")
        torch.save(moe.state_dict(), f"state-{name}.pt")
        results[name] = moe(x).detach()
    torch.save(weight := quantize(torch.randn(2, 4, HIDDEN), "nvfp4"), "weight.pt")
    results["weight"] = weight.dequantize(torch.float32)

    exports = {"layer": layer(), "quantized": layer("mxfp4"), "halves": Halves()}
    for name, module in {**exports, "trainable": layer(), "adapted": Adapted()}.items():
        with torch.set_grad_enabled(name not in exports):
            program = torch.export.export(module, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
            leaf = x.clone().requires_grad_(name not in exports)
            results[f"export-{name}"] = (y := module(leaf)).detach()
            if leaf.requires_grad:
                results[f"gradient-{name}"] = torch.autograd.grad(y, leaf, x)[0]
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It holds the writer's paths.
        torch.export.save(program, f"export-{name}.pt2")


def write_models(results):
    import peft
    import transformers

    from moefuse.cli import main

    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": HIDDEN, "vocab_size": VOCABULARY, "num_experts": EXPERTS}
    counts = {"num_hidden_layers": 1, "num_experts_per_tok": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen3MoeConfig(**sizes, **counts, initializer_range=0.2)
    transformers.Qwen3MoeForCausalLM(config).save_pretrained("model")
    for format in FORMATS:
        assert main(["quantize", "model", f"model-{format}", "--format", format]) == 0
        results[f"model-{format}"] = moefuse.load(f"model-{format}")(TOKEN_IDS).logits.detach()
    torch.save(packed := moefuse.load("model-int4"), "model-pickled.pt")
    torch.save(packed.state_dict(), "model-state.pt")

    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    adapted = moefuse.load("model-int4", adapter=peft.LoraConfig(r=2, init_lora_weights=False, **targets)).eval()
    adapted.save_pretrained("adapter")
    os.remove("adapter/README.md")
    results["adapter"] = adapted(TOKEN_IDS).logits.detach()


def write_tuning_cache():
    """Each backend's second schedule wins. The GPU backends' entries are made from tensors on a CPU."""
    from moefuse.autotuning import Layer, keys, tables

    keys.device_name = lambda device: "any device"
    os.environ["MOEFUSE_CACHE_DIR"] = "tuning"
    for backend in ("cpu", "triton", "hopper"):
        for format in (None, "int4"):
            call = Layer(backend, layer(format).bfloat16()._problem(64))
            tables.user_cache().add({keys.key_of(call): tables.Entry(repr(call.schedules()[1]), 2.0, 1.0)})
    os.remove(tables.user_cache().path.with_suffix(".lock"))


if __name__ == "__main__":
    os.environ["TRITON_INTERPRET"] = "1"
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    torch.manual_seed(0)
    results = {}
    write_layers(results)
    write_models(results)
    write_tuning_cache()
    torch.save(results, "results.pt")
