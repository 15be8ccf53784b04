"""Read AutoRound's integer checkpoints, which are packed as GPTQ's or AWQ's and may set each module's bits."""

from ...formats import QuantizedWeight
from ..matrix_parts import StoredMatrix
from .awq import Awq
from .base import Scheme, Size
from .gptq import Gptq
from .patterns import Expressions
from .section import Section

# Each `packing_format` stands for one of GPTQ's two versions, or for AWQ.
_PACKINGS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}


class AutoRound(Scheme):
    def __init__(self, section: Section) -> None:
        super().__init__(section)
        key = "backend" if "packing_format" not in section and "backend" in section else "packing_format"
        self.packing = _PACKINGS[section.choice(key, _PACKINGS, "auto_round:auto_gptq")]
        section.choice("data_type", ("int",), "int")
        if section.get("rotation_config"):
            raise section.wrong("rotation_config", "no rotation of the activations")
        self.extra = section.section("extra_config")
        patterns = {name: f".*?(?:{name})" for name in self.extra if not set(name).isdisjoint("*^$|([?+\\")}
        self._entry = Expressions(self.extra.path, self.extra, patterns).find

    def exclusion(self, module: str) -> str | None:
        if self._settings(module).get("bits") in (16, 32):
            return f"{self._entry(module)!r} in {self.extra.path}"
        return super().exclusion(module)

    def size(self, stored: StoredMatrix, dims: int) -> Size:
        return self._packed(stored.module).size(stored, dims)

    def read(self, stored: StoredMatrix, size: Size) -> QuantizedWeight:
        return self._packed(stored.module).read(stored, size)

    def _settings(self, module: str) -> Section:
        entry = self._entry(module)
        return self.section if entry is None else self.section.overridden(self.extra.section(entry))

    def _packed(self, module: str) -> Scheme:
        settings = self._settings(module)
        settings.choice("data_type", ("int",), "int")
        keys = {key: settings.get(key) for key in ("bits", "group_size", "sym")}
        if self.packing == "awq":
            return Awq(Section(settings.path, keys))
        return Gptq(Section(settings.path, keys | {"checkpoint_format": self.packing}))
