"""Seeded checkpoints of one small MoE block, in each scheme that vLLM loads. Integers are packed by other libraries."""

from dataclasses import dataclass

import torch
import vllm_worker  # noqa: F401 (makes vLLM importable, or skips)
from compressed_tensors.compressors import pack_to_int32
from support import normal

# isort: split
from vllm.model_executor.layers.quantization.utils.quant_utils import awq_pack, gptq_pack, pack_cols

import moefuse


def uneven(matrix, seed):
    """Scale blocks of 32 x 32 differently, so that a scale which is read from the wrong place shows."""
    rows, columns = matrix.shape
    gains = normal(-(-rows // 32), -(-columns // 32), seed=seed).sigmoid() + 0.5
    return matrix.float() * gains.repeat_interleave(32, 0).repeat_interleave(32, 1)[:rows, :columns]


def dense(matrix):
    return {"weight": matrix.bfloat16()}, matrix.bfloat16()


def fp8(key, block):
    """`block` is the rows and columns that share a scale, with None for all of them."""

    def store(matrix):
        rows, columns = (own or whole for own, whole in zip(block, matrix.shape, strict=True))
        scale = matrix.unflatten(0, (-1, rows)).unflatten(2, (-1, columns)).abs().amax((1, 3)) / 448
        each = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        data = (matrix / each).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {"weight": data, key: scale if any(block) else scale.squeeze()}, data.double() * each

    return store


def fp4(format, data, scale, factor=None, divides=False):
    def store(matrix):
        w = moefuse.quantize(matrix, format)
        parts = {data: w.data, scale: w.scale}
        if factor:
            parts[factor] = 1 / w.global_scale if divides else w.global_scale
        return parts, w.dequantize(torch.float64)

    return store


def int8_by_channel(matrix):
    w = moefuse.quantize(matrix, "int8")
    return {"weight": w.data, "weight_scale": w.scale}, w.dequantize(torch.float64)


def integers(container, bits, group, symmetric=True):
    def store(matrix):
        (rows, columns), middle = matrix.shape, 2 ** (bits - 1)
        groups = matrix.unflatten(1, (-1, group or columns))
        scale = (groups.abs().amax(2) / middle).bfloat16()
        zero = middle + (0 if symmetric else 2 * normal(*scale.shape)) + torch.zeros(scale.shape)
        zero = zero.round().clamp(0, 2 * middle - 1).int()
        codes = ((groups / scale[..., None]).round() + zero[..., None]).clamp(0, 2 * middle - 1).int()
        exact, codes = ((codes - zero[..., None]) * scale[..., None].double()).flatten(1), codes.flatten(1)
        if container == "gptq":
            qzeros = pack_cols(zero.T - 1, bits, *zero.T.shape)
            return {"qweight": gptq_pack(codes.T, bits, columns, rows), "scales": scale.T, "qzeros": qzeros}, exact
        if container == "awq":
            qweight, qzeros = (awq_pack(part.T, bits, *part.T.shape) for part in (codes, zero))
            return {"qweight": qweight, "scales": scale.T, "qzeros": qzeros}, exact
        parts = {"weight_packed": pack_to_int32((codes - middle).to(torch.int8), bits), "weight_scale": scale}
        if not symmetric:
            parts["weight_zero_point"] = pack_to_int32((zero - middle).to(torch.int8), bits, packed_dim=0)
        return {**parts, "weight_shape": torch.tensor([rows, columns])}, exact

    return store


@dataclass
class Scheme:
    store: object  # Given a matrix, it returns the checkpoint's tensors and the weights that they mean.
    config: dict | None = None
    format: str | None = None


OTHERS = ["self_attn", "shared_expert", "lm_head"]  # Only the routed experts are quantized.
NAMED = ["lm_head", "model.layers.0.mlp.gate", *(f"model.layers.0.self_attn.{name}_proj" for name in "qkvo")]
BY_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}


def compressed(store, format, container, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    ignore = [*(f"re:.*{name}.*" for name in OTHERS), "re:.*mlp.gate$"]
    config = {"format": container, "config_groups": {"group_0": group}, "ignore": ignore}
    return Scheme(store, {"quant_method": "compressed-tensors", **config}, format)


def packed(bits, group, symmetric=True):
    grouping = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    store = integers("compressed-tensors", bits, group, symmetric)
    return compressed(store, f"int{bits}", "pack-quantized", num_bits=bits, symmetric=symmetric, **grouping)


def gptq(bits, group):
    skipped = {f"-:.*{name}.*": {} for name in (*OTHERS, "mlp.gate$")}
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": False, "sym": True}
    blocks = {"dynamic": skipped, "modules_in_block_to_quantize": ["mlp.experts"]}
    return Scheme(integers("gptq", bits, group), config | blocks, f"int{bits}")


def modelopt(store, algorithm):
    config = {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": 16}
    return Scheme(store, {**config, "ignore": [*(f"*{name}*" for name in OTHERS), "*mlp.gate"]}, algorithm.lower())


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "modules_to_not_convert": NAMED}
FLOAT = {"type": "float", "num_bits": 8}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}
SCHEMES = {
    "bf16": Scheme(dense),
    "fp8-block": Scheme(fp8("weight_scale_inv", (128, 128)), {**FP8, "weight_block_size": [128, 128]}, "fp8"),
    "fp8-tensor": Scheme(fp8("weight_scale", (None, None)), FP8, "fp8"),
    "mxfp4": Scheme(fp4("mxfp4", "weight", "weight_scale"), {"quant_method": "mxfp4"}, "mxfp4"),
    "modelopt-fp8": modelopt(fp8("weight_scale", (None, None)), "FP8"),
    "modelopt-nvfp4": modelopt(fp4("nvfp4", "weight", "weight_scale", "weight_scale_2"), "NVFP4"),
    "ct-fp8-channel": compressed(
        fp8("weight_scale", (1, None)), "fp8", "float-quantized", BY_TOKEN | FLOAT, strategy="channel", **FLOAT
    ),
    "ct-fp8-block": compressed(
        fp8("weight_scale", (64, 32)),
        "fp8",
        "float-quantized",
        {**FLOAT, "strategy": "group", "group_size": 32, "dynamic": True},
        strategy="block",
        block_structure=[64, 32],
        **FLOAT,
    ),
    "ct-nvfp4": compressed(
        fp4("nvfp4", "weight_packed", "weight_scale", "weight_global_scale", divides=True),
        "nvfp4",
        "nvfp4-pack-quantized",
        type="float",
        num_bits=4,
        strategy="tensor_group",
        group_size=16,
    ),
    "ct-mxfp4": compressed(
        fp4("mxfp4", "weight_packed", "weight_scale"),
        "mxfp4",
        "mxfp4-pack-quantized",
        type="float",
        num_bits=4,
        strategy="group",
        group_size=32,
    ),
    "ct-int4": packed(4, 128),
    "ct-int4-zeros": packed(4, 32, symmetric=False),
    "ct-int8": packed(8, 64),
    "ct-int8-channel": packed(8, None),
    "ct-w8a8": compressed(int8_by_channel, "int8", "int-quantized", BY_TOKEN, num_bits=8, strategy="channel"),
    "gptq-4": gptq(4, 128),
    "gptq-8": gptq(8, 64),
    "awq": Scheme(integers("awq", 4, 64, False), {**AWQ, "modules_to_not_convert": [*OTHERS, "mlp.gate"]}, "int4"),
}


def separate_experts(case, scheme, names=("gate_proj", "up_proj", "down_proj")):
    """Return the tensors of a checkpoint with a matrix for each projection, and the case that they stand for."""
    tensors, exact = {}, {name: [] for name in names}
    for name, stack in zip(names, (*case["gate_up"].chunk(2, 1), case["down"]), strict=True):
        for expert, matrix in enumerate(stack):
            parts, weights = scheme.store(uneven(matrix, seed=len(tensors)))
            tensors |= {f"experts.{expert}.{name}.{key}": part for key, part in parts.items()}
            exact[name].append(weights.double())
    gate, up, down = map(torch.stack, exact.values())
    return tensors, {**case, "gate_up": torch.cat([gate, up], 1), "down": down}


def gpt_oss_experts(case, scheme):
    tensors, case = {}, dict(case)
    for name in ("gate_up", "down"):
        key, tensors[f"experts.{name}_proj_bias"] = f"experts.{name}_proj", case[f"{name}_bias"].clone()
        if scheme.format is None:
            tensors[key] = case[name].mT
        else:
            case[name] = w = moefuse.quantize(case[name], "mxfp4")
            tensors |= {f"{key}_blocks": w.data.unflatten(2, (-1, 16)), f"{key}_scales": w.scale}
    return tensors, case
