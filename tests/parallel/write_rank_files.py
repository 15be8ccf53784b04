"""Write each of two ranks' own files: `PYTHONPATH=RELEASE/src python processes.py write_rank_files 2 FOLDER`.

Run it with a released commit on the path. `released/v1/ranks/` is from 62477c0.
"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from moefuse import MoE, Routing, quantize
from moefuse.parallel import ExpertParallel, Placement


def layers_of_released_files():
    dense = MoE(8, 8, 3, routing=Routing(2), bias=True)
    gate_up, down = (quantize(torch.randn(3, rows, 32) / 6, "nvfp4") for rows in (64, 32))
    packed = MoE.from_weights(router=torch.randn(3, 32), gate_up=gate_up, down=down, routing=Routing(2))
    placement = Placement(experts=3, ranks=2, rank=dist.get_rank(), owners="round_robin")
    width = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    yield "dense", ExpertParallel(dense, placement=placement)
    yield "packed", ExpertParallel(packed)
    yield "dense-tp", ExpertParallel(MoE(8, 8, 3, routing=Routing(2)), width)
    yield "packed-tp", ExpertParallel(packed, width)


def step(layer, optimizer, x):
    optimizer.zero_grad()
    layer(x).square().sum().backward()
    optimizer.step()
    return layer(x).detach()


def check_writing(folder):
    torch.manual_seed(0)
    for name, layer in layers_of_released_files():
        optimizer, x = torch.optim.Adam(layer.parameters(), 0.01), torch.randn(5, layer.router.shape[1])
        step(layer, optimizer, x)
        torch.save(
            {"layer": layer.state_dict(), "optimizer": optimizer.state_dict()},
            file := folder / f"{name}-{dist.get_rank()}.pt",
        )
        torch.save({**torch.load(file), "x": x, "y": step(layer, optimizer, x)}, file)
