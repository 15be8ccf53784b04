"""Read 4- and 8-bit GPTQ: `[in, out]`, with weights packed along the inputs and zero points along the outputs."""

import re

import torch
from torch import Tensor

from ...checks import FLOATS
from ...formats import QuantizedWeight
from ..matrix_parts import StoredMatrix
from .base import Scheme, Size, block_grid, bytes_of, check_g_idx, fields_of, int4, to_int8
from .patterns import Expressions
from .section import Section

_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}  # The first version stores each zero point less one, so 0 wraps to all ones.
# Up to this release GPTQModel subtracts from whole words, so 0 also borrows from the next field.
_LAST_TO_BORROW = (7, 7)


class Gptq(Scheme):
    def __init__(self, section: Section) -> None:
        super().__init__(section)
        section.choice("is_marlin_format", (False,), False)
        section.choice("pack_dtype", ("int32", "torch.int32"), "int32")
        version = section.choice(
            "checkpoint_format" if "checkpoint_format" in section else "format", _ZERO_OFFSETS, "gptq"
        )
        section.choice("format", (version,), version)
        self.zero_offset, self.rules = _ZERO_OFFSETS[version], section.section("dynamic")
        writer = re.search(
            r"gptqmodel:(\d{1,9})\.(\d{1,9})", str(section.section("meta").get("quantizer")), re.IGNORECASE
        )
        self.borrows = writer is not None and (int(writer[1]), int(writer[2])) <= _LAST_TO_BORROW
        # The first rule that matches counts: `-:` excludes, and any other overrides keys.
        patterns = {rule: rule.removeprefix("-:").removeprefix("+:") for rule in self.rules}
        self._rule = Expressions(self.rules.path, (), patterns).find

    def exclusion(self, module: str) -> str | None:
        rule = self._rule(module)
        return f"{rule!r} in {self.rules.path}" if rule and rule.startswith("-:") else super().exclusion(module)

    def size(self, stored: StoredMatrix, dims: int) -> Size:
        words, rows = stored.shape("qweight", 2)
        return rows, words * 32 // self._settings(stored.module).choice("bits", (4, 8))

    def read(self, stored: StoredMatrix, size: Size) -> QuantizedWeight:
        (rows, columns), settings = stored.single(size), self._settings(stored.module)
        bits, group_size = settings.choice("bits", (4, 8)), settings.group_size(columns)
        groups, per_word = block_grid(size, (1, group_size))[1], 32 // bits
        data = bytes_of(stored.read("qweight", (stored.divided(columns, per_word), rows), (torch.int32,)).T)
        zeros = stored.read("qzeros", (groups, stored.divided(rows, per_word)), (torch.int32,))
        zero = self._zero_points(zeros, bits).T
        scale = stored.read("scales", (groups, rows), FLOATS).T
        if stored.has("g_idx") or settings.flag("desc_act", False):
            check_g_idx(stored, "g_idx", size, group_size)
        stored.allow_zeros("bias")
        if bits == 4 and not settings.flag("sym", False):
            return int4(stored, data, scale, zero, group_size)
        if (zero != (middle := 2 ** (bits - 1))).any():
            reason = f"{settings.path}.sym is true" if bits == 4 else "8-bit weights must be symmetric"
            raise ValueError(
                f"{stored.name('qzeros')} gives other zero points than {middle}; expected none, since {reason}"
            )
        if bits == 4:
            return int4(stored, data, scale, None, group_size)
        return QuantizedWeight("int8", to_int8(data), scale, group_size=group_size)

    def _zero_points(self, words: Tensor, bits: int) -> Tensor:
        largest = 2**bits - 1
        if self.borrows:
            return fields_of(words + self.zero_offset * (0xFFFFFFFF // largest), bits)
        return (fields_of(words, bits) + self.zero_offset) & largest

    def _settings(self, module: str) -> Section:
        rule = self._rule(module)
        return self.section if rule is None else self.section.overridden(self.rules.section(rule))
