"""Read 4- and 8-bit GPTQ: `[in, out]`, with weights packed along the inputs and zero points along the outputs."""

import torch

from ...checks import FLOATS
from ...formats import QuantizedWeight
from ..matrix_parts import StoredMatrix
from .base import Scheme, Size, block_grid, bytes_of, check_g_idx, fields_of, int4, to_int8
from .section import Section

_ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}  # the first version stores each zero point less one


class Gptq(Scheme):
    def __init__(self, section: Section) -> None:
        super().__init__(section)
        section.choice("is_marlin_format", (False,), False)
        version = section.choice(
            "checkpoint_format" if "checkpoint_format" in section else "format", _ZERO_OFFSETS, "gptq"
        )
        section.choice("format", (version,), version)
        self.zero_offset, self.rules = _ZERO_OFFSETS[version], section.section("dynamic")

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
        zero = fields_of(zeros, bits).T + self.zero_offset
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

    def _rule(self, module: str) -> str | None:
        """Return the first `dynamic` pattern that matches: `-:` excludes, and any other overrides keys."""
        patterns = ((rule, rule.removeprefix("-:").removeprefix("+:")) for rule in self.rules)
        return next((rule for rule, pattern in patterns if self.section.matches("dynamic", pattern, module)), None)

    def _settings(self, module: str) -> Section:
        if (rule := self._rule(module)) is None:
            return self.section
        own = self.rules.section(rule)
        return Section(own.path, {**self.section.values, **own.values})
