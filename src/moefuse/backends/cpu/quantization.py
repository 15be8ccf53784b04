"""Quantize whole models sooner, with the C++ kernels where they have the format."""

import torch
from torch import Tensor

from ... import formats
from ...formats import QuantizedWeight
from . import extension, records

_INT4_GROUP = 32
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def quantize(weight: Tensor, format: str) -> QuantizedWeight:
    """Give the result or the error of `formats.quantize`, for a dense `[E, N, K]` or `[N, K]` on any device."""
    plain = type(weight) in (Tensor, torch.nn.Parameter) and weight.is_cpu
    readable = plain and weight.dtype in _DTYPES and weight.is_contiguous() and weight.numel() > 0
    if format != "int4" or not readable or weight.shape[-1] % _INT4_GROUP or extension.missing():
        return formats.quantize(weight, format)
    *rows, columns = weight.shape
    data = weight.new_empty(*rows, columns // 2, dtype=torch.uint8)
    scale_dtype = torch.float16 if weight.dtype == torch.float16 else torch.bfloat16
    scale = weight.new_empty(*rows, columns // _INT4_GROUP, dtype=scale_dtype)
    finite = extension.module().quantize_int4(
        *(extension.kernels(), torch.get_num_threads(), records.type_of(weight.dtype), weight.data_ptr()),
        *(weight.numel() // columns, columns, data.data_ptr(), scale.data_ptr()),
    )
    return QuantizedWeight(format, data, scale, group_size=_INT4_GROUP) if finite else formats.quantize(weight, format)
