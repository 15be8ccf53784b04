"""What every rank checks of quantized weights, for any number of ranks."""

import re

import pytest
import torch
import torch.distributed as dist
from comparison import MODES, assert_like_one_process, own_rows, small_case
from layer_checks import placed
from support import FORMATS, GPT_OSS, allowance, assert_close, assert_same_bits, exact, module_of, quantized
from torch.distributed.device_mesh import init_device_mesh

import moefuse
from moefuse import quantize
from moefuse.parallel import ExpertParallel

MIXED = {"gate_up": "nvfp4", "down": "int4", "shared_gate_up": "fp8", "shared_down": "mxfp4"}


def roomy_case(**changes):
    return small_case(**{"hidden": 32, "width": 96, "shared_width": 32, **changes})


def cutting_mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("tp",))


def check_every_format(_):
    for group in (None, cutting_mesh()):
        for format in FORMATS:
            case = quantized(roomy_case(shared_gate=True), format)
            for mode in MODES:
                layer = assert_like_one_process(case, mode, group)
                assert layer.down.format == layer.shared_down.format == format
                assert all(part.untyped_storage().nbytes() == part.nbytes for part in layer.buffers())


def check_each_matrix_in_its_own_format(_):
    cases = (
        quantized(roomy_case(dtype=torch.bfloat16), **MIXED),
        quantized(roomy_case(activation=GPT_OSS, interleaved=True, bias=True), down="mxfp4", shared_down="int8"),
        quantized(roomy_case(activation="relu2"), gate_up="fp8", shared_gate_up="int4"),
        quantized(roomy_case(interleaved=True), gate_up="fp8", down="nvfp4"),
    )
    mesh = cutting_mesh()
    for index, case in enumerate(cases):
        assert_like_one_process(case, MODES[index % 2])
        assert_like_one_process(case, MODES[1 - index % 2], mesh)


def check_fewer_groups_than_ranks(_):
    case, mesh = quantized(small_case(hidden=32, width=32), "int4"), cutting_mesh()
    assert_like_one_process(case, "replicated", mesh)
    with pytest.raises(ValueError, match=r"width is 32; expected at least 32 columns of mxfp4 for each of the . ranks"):
        ExpertParallel(module_of(quantized(small_case(width=32), down="mxfp4")), mesh)


def check_fused_quantized_shared_experts(_):
    for index, format in enumerate(FORMATS):
        case = quantized(roomy_case(shared_width=192, shared_gate=True, interleaved=bool(index % 2)), format)
        layer = assert_like_one_process(case, "replicated", placement=placed(shared=2))
        assert layer.shared_down is None and layer.down.shape[0] == len(placed().local_experts) + 2
    for other, named in (("int8", "int8 with"), (None, "not quantized")):
        moe = module_of(quantized(roomy_case(shared_width=96), "fp8", shared_down=other))
        with pytest.raises(ValueError, match=f"expected 0, since down is fp8 with .* and shared_down is {named}"):
            ExpertParallel(moe, placement=placed(shared=1))


def check_a_quantized_layer_that_holds_only_its_experts(_):
    case, placement = quantized(roomy_case(), **MIXED), placed(owners="round_robin")
    own = {name: case[name][placement.local_experts] for name in ("gate_up", "down")}
    for mode in MODES:
        layer = ExpertParallel(module_of({**case, **own, "placement": placement}), tokens=mode)
        rows = own_rows(23, mode)
        assert layer.down.data.data_ptr() == own["down"].data.data_ptr()
        assert_close(layer(case["x"][rows]), exact(case)[rows], allowance(torch.float32))
        with moefuse.options(batch_invariant=True):
            assert_same_bits(layer(case["x"][5]), layer(case["x"])[5])


def check_a_quantized_share_loads_into_a_meta_layer(_):
    case, mesh = quantized(roomy_case(), **MIXED), cutting_mesh()
    built, layer = ExpertParallel(module_of(case), mesh), ExpertParallel(module_of(case).to("meta"), mesh)
    layer.to_empty(device="cpu").load_state_dict(built.state_dict())
    assert_same_bits(layer(case["x"]), built(case["x"]))


def check_ranks_that_disagree_on_a_format(_):
    case, last = roomy_case(), dist.get_world_size() - 1
    for name, other, message in (
        ("down", quantize(case["down"], "int8"), "int8 [7, 32, 96] in groups of 96"),
        ("down", quantize(case["down"], "fp8", group_size=128), "fp8 [7, 32, 96] in groups of 128"),
        ("shared_down", case["shared_down"], "torch.float32 [32, 32]"),
    ):
        moe = module_of(quantized(case, "fp8") | ({name: other} if dist.get_rank() == last else {}))
        with pytest.raises(ValueError, match=rf"^{name} is fp8 .* on rank 0 and {re.escape(message)} on rank {last}"):
            ExpertParallel(moe)


def check_the_dtype_of_x_beside_quantized_weights(_):
    case, last = roomy_case(), dist.get_world_size() - 1
    layer = ExpertParallel(module_of(quantized(case, "int8")), tokens="sharded")
    with pytest.raises(TypeError, match=f"x has dtype torch.bfloat16 on rank 0 and torch.float16 on rank {last}"):
        layer(case["x"].to(torch.float16 if dist.get_rank() == last else torch.bfloat16))
    with pytest.raises(TypeError, match=r"x has dtype torch\.bfloat16; expected torch\.float32"):
        ExpertParallel(module_of(quantized(case, "int8", shared_down=None)))(case["x"].bfloat16())
