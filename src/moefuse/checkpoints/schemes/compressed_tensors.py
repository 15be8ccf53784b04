"""Read compressed-tensors. Its two global scales divide, and its packed integers are offset to be unsigned."""

import torch
from torch import Tensor

from ...checks import FLOATS, INTEGERS
from ...formats import QuantizedWeight
from ..matrix_parts import StoredMatrix
from .base import Scheme, Size, block_grid, by_row, bytes_of, check_g_idx, fields_of, fp8_in_blocks, int4, to_int8
from .patterns import Expressions
from .section import Section

_NVFP4, _MXFP4, _PACKED = "nvfp4-pack-quantized", "mxfp4-pack-quantized", "pack-quantized"
# Each format's types of element, and their bits. Unpacked 4-bit integers take a byte each.
_ELEMENTS: dict[str, dict[str, tuple[int, ...]]] = {
    _NVFP4: {"float": (4,)},
    _MXFP4: {"float": (4,)},
    _PACKED: {"int": (4, 8)},
    "float-quantized": {"float": (8,)},
    "int-quantized": {"int": (4, 8)},
    "naive-quantized": {"float": (8,), "int": (4, 8)},
}


class CompressedTensors(Scheme):
    exclusion_keys = ("ignore",)

    def __init__(self, section: Section) -> None:
        super().__init__(section)
        section.section("sparsity_config").choice("format", ("dense",), "dense")
        _check_no_transforms(section.section("transform_config").section("config_groups"))
        groups = section.section("config_groups", required=True)
        self.groups = {
            target: groups.section(name) for name in groups for target in groups.section(name).names("targets")
        }
        self.targets = self.matcher("config_groups", sorted(self.groups))

    def matcher(self, key: str, entries: list[str]) -> Expressions:
        """The most specific entry wins: a name, then a pattern, then the class."""
        patterns = {entry: entry.removeprefix("re:") for entry in entries if entry.startswith("re:")}
        return Expressions(
            f"{self.section.path}.{key}", entries, patterns | ({"Linear": ""} if "Linear" in entries else {})
        )

    def size(self, stored: StoredMatrix, dims: int) -> Size:
        format = self._layout(stored.module)[0]
        if format == _PACKED:
            return tuple(stored.read("weight_shape", (dims,), INTEGERS).tolist())
        if format in (_NVFP4, _MXFP4):
            *leading, pairs = stored.shape("weight_packed", dims)
            return (*leading, 2 * pairs)
        return stored.shape("weight", dims)

    def read(self, stored: StoredMatrix, size: Size) -> QuantizedWeight:
        format, weights = self._layout(stored.module)
        kind = weights.choice("type", _ELEMENTS[format], "int")
        bits = weights.choice("num_bits", _ELEMENTS[format][kind], 8)
        symmetric = weights.choice("symmetric", (True, False) if (format, bits) == (_PACKED, 4) else (True,), True)
        if symmetric:
            stored.allow_zeros("weight_zero_point")
        if format in (_NVFP4, _MXFP4):
            return _fp4(stored, size, weights, format)
        scale, block = _scale(stored, size, weights)
        if stored.has("weight_g_idx") or weights.get("actorder") in ("group", "dynamic", True):
            check_g_idx(stored, "weight_g_idx", size, block[1])
        input_scale = _input_scale(stored, size)
        if kind == "float":
            data = stored.read("weight", size, (torch.float8_e4m3fn,))
            if block == size[-2:]:
                return QuantizedWeight("fp8", data, scale[..., 0, 0].float(), input_scale=input_scale)
            return fp8_in_blocks(data, scale, block, input_scale)
        scale = by_row(scale, block[0], size[-2])
        if format != _PACKED:
            data = stored.read("weight", size, (torch.int8,))
        elif bits == 8:
            data = to_int8(_packed(stored, size, 8))
        else:
            zero = None if symmetric else _zero_points(stored, tuple(scale.shape))
            return int4(stored, _packed(stored, size, 4), scale, zero, block[1], input_scale)
        return QuantizedWeight("int8", data, scale, group_size=block[1], input_scale=input_scale)

    def _layout(self, module: str) -> tuple[str, Section]:
        if (target := self.targets.find(module)) is None:
            raise ValueError(
                f"{module} is quantized; expected a target in {self.section.path}.config_groups to name it"
            )
        group = self.groups[target]
        format = (group if "format" in group else self.section).choice("format", _ELEMENTS)
        return format, group.section("weights", required=True)


def _check_no_transforms(transforms: Section) -> None:
    """A rotation that is folded into the weights needs nothing more. One of a module's input or output does."""
    for name in transforms:
        for step in transforms.section(name).get("apply", []):
            where = Section(f"{transforms.path}.{name}.apply", step)
            where.choice("location", ("weight_input", "weight_output", "q_attn", "k_cache"))


def _fp4(stored: StoredMatrix, size: Size, weights: Section, format: str) -> QuantizedWeight:
    group_size = weights.choice("group_size", (16 if format == _NVFP4 else 32,))
    groups = (*size[:-1], stored.divided(size[-1], group_size))
    data = stored.read("weight_packed", (*size[:-1], size[-1] // 2), (torch.uint8,))
    if format == _MXFP4:
        return QuantizedWeight("mxfp4", data, stored.exponents("weight_scale", groups))
    scale = stored.read("weight_scale", groups, (torch.float8_e4m3fn,))
    global_scale = _reciprocal(stored, "weight_global_scale", size)
    if not global_scale.isfinite().all():
        raise ValueError(f"{stored.name('weight_global_scale')} holds zero or NaN; expected a number to divide by")
    input_scale = _reciprocal(stored, "input_global_scale", size) if stored.has("input_global_scale") else None
    return QuantizedWeight("nvfp4", data, scale, global_scale, input_scale=input_scale)


def _reciprocal(stored: StoredMatrix, part: str, size: Size) -> Tensor:
    return stored.per_matrix(part, size).reciprocal()


def _scale(stored: StoredMatrix, size: Size, weights: Section) -> tuple[Tensor, tuple[int, int]]:
    """Return the scales, and how many rows and columns each one covers."""
    implied = "tensor" if "group_size" not in weights else "group"
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "block"), implied)
    rows, columns = size[-2:]
    if strategy == "tensor":
        return stored.per_matrix("weight_scale", size)[..., None, None], (rows, columns)
    if strategy == "block":
        block = weights.block("block_structure")
    else:
        block = (1, columns if strategy == "channel" else weights.group_size(columns))
    return stored.read("weight_scale", block_grid(size, block), FLOATS), block


def _input_scale(stored: StoredMatrix, size: Size) -> Tensor | None:
    """Return the static activation scale. One that goes with a zero point means nothing alone, and is dropped."""
    scale = stored.per_matrix("input_scale", size) if stored.has("input_scale") else None
    if not stored.has("input_zero_point"):
        return scale
    stored.skip("input_zero_point")
    return None


def _packed(stored: StoredMatrix, size: Size, bits: int) -> Tensor:
    """Return the bytes of each row, without the padding of its last word."""
    words = stored.read("weight_packed", block_grid(size, (1, 32 // bits)), (torch.int32,))
    if (stated := stored.read("weight_shape", (len(size),), INTEGERS).tolist()) != list(size):
        raise ValueError(f"{stored.name('weight_shape')} holds {stated}; expected {list(size)}")
    return bytes_of(words)[..., : stored.divided(size[-1], 8 // bits)]


def _zero_points(stored: StoredMatrix, shape: Size) -> Tensor:
    """Read the zero points, which are packed along the rows."""
    words = stored.read("weight_zero_point", block_grid(shape, (8, 1)), (torch.int32,))
    return fields_of(words.mT, 4).mT[..., : shape[-2], :]
