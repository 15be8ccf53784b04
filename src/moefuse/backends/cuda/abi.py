"""The structs that the host and the kernels share. One table gives each one's C++ declaration and its packer."""

import struct
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

_CODES = {"int": "i", "float": "f"}


class Struct:
    """Lays out a C++ struct from rows of a type and its members. Scalars are addressed by paths, as in `loras[0].a`."""

    def __init__(self, name: str, *rows: "tuple[str | Struct, str]") -> None:
        self.name, self.members = name, [(kind, member) for kind, members in rows for member in members.split()]
        self.codes: dict[str, str] = {}
        for kind, member in self.members:
            stem, _, length = member.rstrip("]").partition("[")
            for path in [f"{stem}[{index}]" for index in range(int(length))] if length else [stem]:
                if isinstance(kind, Struct):
                    self.codes |= {f"{path}.{inner}": code for inner, code in kind.codes.items()}
                else:
                    self.codes[path] = "Q" if kind.endswith("*") else _CODES[kind]
        codes = "".join(self.codes.values())
        self.offsets = {path: struct.calcsize(f"{codes[:i]}0{codes[i]}") for i, path in enumerate(self.codes)}
        self.size = struct.calcsize(codes + "0Q" * ("Q" in codes))

    def __str__(self) -> str:
        return self.name

    def declaration(self) -> str:
        """Return the struct in C++, with checks that the compiler lays it out as the packer does."""
        checks = [f"offsetof({self}, {path}) == {offset}" for path, offset in self.offsets.items()]
        members = "".join(f"{kind} {member}; " for kind, member in self.members)
        asserts = (f"static_assert({check});" for check in (*checks, f"sizeof({self}) == {self.size}"))
        return "\n".join((f"struct {self} {{ {members}}};", *asserts))

    def packer(self, paths: Sequence[str]) -> Callable[[Sequence[float]], bytearray]:
        """Return a function that packs one value for each of two or more paths. All other members are zero."""
        order, layout = sorted(range(len(paths)), key=lambda index: self.offsets[paths[index]]), "="
        for path in (paths[index] for index in order):
            layout += f"{self.offsets[path] - struct.calcsize(layout)}x{self.codes[path]}"
        pack, in_order = struct.Struct(f"{layout}{self.size - struct.calcsize(layout)}x").pack, itemgetter(*order)
        return lambda values: bytearray(pack(*in_order(values)))

    def update(self, packed: bytearray, values: Mapping[str, Any]) -> bytearray:
        """Set members of a packed struct in place, and return it. A tensor stands for its address, None for null."""
        for path, value in values.items():
            scalar = value.data_ptr() if value is not None and self.codes[path] == "Q" else value or 0
            struct.pack_into(self.codes[path], packed, self.offsets[path], scalar)
        return packed


# Rows of one expert that sweep its weights together. Expert -1 is the shared one, whose rows are the tokens.
# The table's last entry holds only the totals.
GROUP = Struct("Group", ("int", "expert first_row rows up_items_before down_items_before"))
PROGRESS = Struct("Progress", ("int", "up_tiles shrink_tiles[2]"))  # It counts a group's finished tiles.
# It adds `scale · b @ a` to a routed expert's matrix. `shrunk` is `scale · input @ a.T`: by slot, or in a dgrad by row.
LORA = Struct("Lora", ("const void*", "a b"), ("Element*", "shrunk"))
INPUTS = {  # Each argument has a C++ type, which is `Absent` if it is not given, and a field of `Problem`.
    "x": ("Element", "x"),
    "gate_up_bias": ("GateUpBias", "gate_up_bias"),
    "down_bias": ("DownBias", "down_bias"),
    "given_weights": ("GivenWeight", "weights"),
    "given_ids": ("GivenId", "ids"),
    "expert_map": ("MappedId", "expert_map"),
    "replayed_ids": ("ReplayedId", "replayed_ids"),
    "router": ("Router", "router"),
    "router_bias": ("RouterBias", "router_bias"),
    "selection_bias": ("SelectionBias", "selection_bias"),
    "shared_gate": ("SharedGate", "shared_gate"),
}
ARGUMENTS = Struct(
    "Arguments",
    ("const Element*", "matrices[6]"),  # They are indexed by `Matrix`.
    ("const char*", "params[12]"),  # Each of the four weight tensors has one for each `Param`.
    ("Element*", "out"),
    *((f"const {kind}*", name) for name, (kind, _) in INPUTS.items()),
    ("float*", "kept_logits kept_weights"),  # These and the next are null unless the caller wants the routing.
    ("int*", "kept_ids"),
    ("Element*", "preact shared_preact"),  # The first is by slot, and the second by token.
    ("const int*", "bounds"),  # In a dgrad it holds 0, and where each expert's rows end.
    ("Element*", "grad_preact"),  # The down dgrad writes it by row.
    ("float*", "grad_weights"),  # The down dgrad writes [WIDTH / 128, slots], still to be summed.
    ("struct Counters*", "counters"),
    ("float*", "partial_logits"),  # [tokens, splits, LOGITS]
    ("int*", "experts"),  # [slots]: local, or -1
    ("float*", "weights shared_scores"),  # [slots] and [tokens]
    ("int*", "ranks slots group_count"),  # [slots], each one's place among its expert's rows; [rows]; and one
    ("Group*", "groups"),
    ("Element*", "routed_x shared_x h shared_h"),  # They are laid out as inputs.cuh says; only h is by row.
    ("float*", "row_scales"),  # W4A8 has a gain for each weight row, and the factor that undoes it.
    ("Element*", "parts"),  # [slots, HIDDEN]
    (LORA, "loras[2]"),  # Each GEMM has one.
    ("float", "lora_scales[2]"),
    ("int", "tokens splits counter_words"),
    ("int", "partition"),  # It counts the first GEMM's partitions, then the second's, then the combine.
)
WGRAD_ARGUMENTS = Struct(
    "Arguments", ("const uint4*", "gathered"), ("const int*", "slots bounds"), ("int*", "next_index")
)

SMALL_STEP_ARGUMENTS = Struct(
    "Arguments",
    ("const int*", "ids"),
    ("int*", "span_counts row_of slots bounds tiles"),  # All but the first are a `Plan`'s.
    ("const float*", "grad_weights logits"),
    ("void*", "grad_logits"),
    ("int", "count span tile_rows"),  # `count` is that of the slots for the sort, and that of the tokens otherwise.
)


def counter_head_words(partitions: int, experts: int) -> int:
    """Return how many words suffice for `Counters` up to its `groups`. arguments.cuh asserts it."""
    return 96 + 2 * partitions + experts
