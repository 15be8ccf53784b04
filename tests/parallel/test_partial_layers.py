"""Loading one rank's experts."""

import json
from itertools import product

import pytest
import torch
from comparison import STACKS, small_case
from safetensors.torch import save_file
from support import module_of, quantized

import moefuse
from moefuse import MoE
from moefuse.parallel import Placement

BLOCK, H, WIDTH, E = "model.layers.0.mlp.", 8, 6, 5
SIZES = {"hidden_size": H, "num_experts_per_tok": 2}
PLACEMENT = Placement(experts=E, ranks=2, rank=1, owners="round_robin")


def save(folder, config, shards):
    """A shape stands for a random tensor."""
    (folder / "config.json").write_text(json.dumps({**SIZES, **config}))
    shard_of = {}
    for shard, given in shards.items():
        tensors = {BLOCK + name: torch.randn(t) if isinstance(t, tuple) else t.clone() for name, t in given.items()}
        save_file(tensors, folder / shard)
        shard_of |= dict.fromkeys(tensors, shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    return MoE.from_pretrained(folder, layer=0)


def assert_holds_its_share(folder, whole):
    part = MoE.from_pretrained(folder, layer=0, placement=PLACEMENT)
    assert part.placement == PLACEMENT and part.state_dict().keys() == whole.state_dict().keys()
    for name, tensor in part.state_dict().items():
        assert torch.equal(tensor.float(), whole.state_dict()[name].float()[[1, 3] if name.startswith(STACKS) else ...])
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
    with pytest.raises(ValueError, match="holds the experts of one rank in 2"):
        part(torch.zeros(1, H))


def test_other_ranks_shards_are_not_opened(tmp_path):
    shapes = {"gate_proj": (WIDTH, H), "up_proj": (WIDTH, H), "down_proj": (H, WIDTH)}
    shards = {f"{e}.safetensors": {f"experts.{e}.{n}.weight": shape for n, shape in shapes.items()} for e in range(E)}
    config = {"model_type": "qwen3_moe", "num_experts": E, "moe_intermediate_size": WIDTH}
    whole = save(tmp_path, config, {**shards, "router.safetensors": {"gate.weight": (E, H)}})
    for expert in (0, 2, 4):
        (tmp_path / f"{expert}.safetensors").unlink()
    assert_holds_its_share(tmp_path, whole)
    with pytest.raises(ValueError, match="the placement has experts=4; expected the layer's 5"):
        MoE.from_pretrained(tmp_path, layer=0, placement=Placement(experts=4, ranks=2, rank=0))
    with pytest.raises(TypeError, match="placement is a list"):
        MoE.from_pretrained(tmp_path, layer=0, placement=[1, 3])


def test_transposed_stacks_with_biases(tmp_path):
    shapes = {
        "router.weight": (E, H),
        "router.bias": (E,),
        "experts.gate_up_proj": (E, H, 2 * WIDTH),
        "experts.gate_up_proj_bias": (E, 2 * WIDTH),
        "experts.down_proj": (E, WIDTH, H),
        "experts.down_proj_bias": (E, H),
    }
    config = {"model_type": "gpt_oss", "num_local_experts": E, "intermediate_size": WIDTH}
    assert_holds_its_share(tmp_path, save(tmp_path, config, {"all.safetensors": shapes}))


@pytest.mark.parametrize(
    ("format", "quantization", "stored_as"),
    [
        ("fp8", {"quant_method": "fp8", "weight_block_size": [128, 128]}, {"scale": "weight_scale_inv"}),
        (
            "nvfp4",
            {"quant_method": "modelopt", "quant_algo": "NVFP4"},
            {"scale": "weight_scale", "global_scale": "weight_scale_2"},
        ),
    ],
)
def test_other_ranks_quantized_shards_are_not_opened(tmp_path, format, quantization, stored_as):
    shards = {"router.safetensors": {"gate.weight": torch.randn(E, 32)}}
    for expert, matrix in product(range(E), ("gate_proj", "up_proj", "down_proj")):
        weight = moefuse.quantize(torch.randn(32, 32), format)
        for part, name in {"data": "weight", **stored_as}.items():
            shards.setdefault(f"{expert}.safetensors", {})[f"experts.{expert}.{matrix}.{name}"] = getattr(weight, part)
    config = {"model_type": "qwen3_moe", "num_experts": E, "hidden_size": 32, "moe_intermediate_size": 32}
    whole = save(tmp_path, {**config, "quantization_config": quantization}, shards)
    assert whole.down.format == format
    for expert in (0, 2, 4):
        (tmp_path / f"{expert}.safetensors").unlink()
    assert_holds_its_share(tmp_path, whole)


def test_quantized_stacks_with_biases(tmp_path):
    tensors = {"router.weight": torch.randn(E, 32), "router.bias": torch.randn(E)}
    for name, rows in (("experts.gate_up_proj", 64), ("experts.down_proj", 32)):
        weight = moefuse.quantize(torch.randn(E, rows, 32), "mxfp4")
        parts = {"blocks": weight.data[:, :, None], "scales": weight.scale, "bias": torch.randn(E, rows)}
        tensors |= {f"{name}_{part}": tensor for part, tensor in parts.items()}
    config = {"model_type": "gpt_oss", "num_local_experts": E, "hidden_size": 32, "intermediate_size": 32}
    config["quantization_config"] = {"quant_method": "mxfp4"}
    assert_holds_its_share(tmp_path, save(tmp_path, config, {"all.safetensors": tensors}))


def test_stacks_must_fit_the_placement():
    with pytest.raises(ValueError, match=r"gate_up has shape \[5, 24, 16\]; expected \[2, 24, 16\]"):
        module_of({**small_case(experts=E), "placement": PLACEMENT})
    with pytest.raises(ValueError, match=r"gate_up has shape \[5, 24, 16\] once unpacked; expected \[2, 24, 16\]"):
        module_of({**quantized(small_case(experts=E), "int4"), "placement": PLACEMENT})


def test_there_must_be_a_process_group():
    with pytest.raises(ValueError, match="there is no process group"):
        moefuse.parallel.ExpertParallel(module_of(small_case()))
