"""The backends' grouped products as operators, so that a backward pass can be compiled."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .execution import backend_for, made_current
from .formats.weight import PARTS, QuantizedWeight, Weight, from_parts, parts_of
from .gradients import Products


def products_of(backend: str) -> Products:
    return Products(partial(_matmul, backend=backend), partial(_grouped_outer, backend=backend))


def _matmul(rows: Tensor, weight: Weight, ids: Tensor, transposed: bool, backend: str) -> Tensor:
    if isinstance(weight, QuantizedWeight):
        return _quantized_matmul(rows, ids, transposed, backend, weight.format, weight.group_size, *parts_of(weight))
    return _grouped_matmul(rows, weight.mT if transposed else weight, ids, backend)


def _empty_product(rows: Tensor, ids: Tensor, transposed: bool, backend: str, *weight: Any) -> Tensor:
    return rows.new_empty(*ids.shape, from_parts(*weight).shape[2 if transposed else 1])


@torch.library.custom_op(
    "moefuse::quantized_matmul",
    mutates_args=(),
    schema="(Tensor rows, Tensor ids, bool transposed, str backend, str format, SymInt group_size, "
    f"{', '.join(f'Tensor? {part}' for part in PARTS)}) -> Tensor",
)
def _quantized_matmul(rows: Tensor, ids: Tensor, transposed: bool, backend: str, *weight: Any) -> Tensor:
    if not ids.numel():
        return _empty_product(rows, ids, transposed, backend, *weight)
    with made_current(rows.device):
        return backend_for(backend, rows.device).grouped_matmul(rows, from_parts(*weight), ids, transposed)


@torch.library.custom_op("moefuse::grouped_matmul", mutates_args=())
def _grouped_matmul(rows: Tensor, weight: Tensor, ids: Tensor, backend: str) -> Tensor:
    if not ids.numel():
        return rows.new_empty(*ids.shape, weight.shape[1])
    with made_current(rows.device):
        return backend_for(backend, rows.device).grouped_matmul(rows, weight, ids)


@torch.library.custom_op("moefuse::grouped_outer", mutates_args=())
def _grouped_outer(left: Tensor, right: Tensor, ids: Tensor, experts: int, backend: str) -> Tensor:
    if not ids.numel():
        return left.new_zeros(experts, left.shape[2], right.shape[2])
    with made_current(left.device):
        return backend_for(backend, left.device).grouped_outer(left, right, ids, experts)


_quantized_matmul.register_fake(_empty_product)
_grouped_matmul.register_fake(lambda rows, weight, ids, backend: rows.new_empty(*ids.shape, weight.shape[1]))
_grouped_outer.register_fake(
    lambda left, right, ids, experts, backend: left.new_empty(experts, left.shape[2], right.shape[2])
)
