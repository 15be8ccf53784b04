"""Records which experts a layer's cache holds, in one tensor on the device, and evicts the least recently used."""

from collections.abc import Iterable

import torch
from torch import Tensor

COUNTERS = CLOCK, HITS, MISSES, ARRIVED = range(4)  # The last is for the kernel's own use.


def new_state(experts: int, slots: int) -> list[int]:
    """Return each entry's slot or -1, then the time of each one's last use, then the counters.

    The entries are the experts, and then one stand-in for each slot, which holds it while it is empty.
    """
    return [*[-1] * experts, *range(slots), *[0] * (experts + slots + len(COUNTERS))]


class Directory:
    """Holds a copy of the state on the host, for one call. `values` are the state's."""

    def __init__(self, state: Tensor, values: list[int], experts: int, used: Iterable[int]) -> None:
        entries = (len(values) - len(COUNTERS)) // 2
        self._state, self.experts, self.used = state, experts, set(used)
        self.slot_of, self.last_used, self.counters = (
            values[:entries],
            values[entries : 2 * entries],
            values[2 * entries :],
        )
        self.misses = [expert for expert in sorted(self.used) if self.slot_of[expert] < 0]
        for counter, added in ((CLOCK, 1), (HITS, len(self.used) - len(self.misses)), (MISSES, len(self.misses))):
            self.counters[counter] += added
        for expert in self.used:
            self.last_used[expert] = self.counters[CLOCK]

    def empty_slots(self) -> int:
        return sum(slot >= 0 for slot in self.slot_of[self.experts :])

    def admit(self, experts: list[int]) -> list[tuple[int, int]]:
        """Give the first of `experts` those slots that no expert of this call has. Return the pairs."""
        holders = [entry for entry, slot in enumerate(self.slot_of) if slot >= 0 and entry not in self.used]
        victims = sorted(holders, key=self.last_used.__getitem__)[: len(experts)]
        self.place(pairs := list(zip(experts, sorted(self.slot_of[victim] for victim in victims), strict=False)))
        return pairs

    def place(self, pairs: list[tuple[int, int]]) -> None:
        """Give each expert its slot, whoever held that."""
        for expert, slot in pairs:
            self.slot_of[self.slot_of.index(slot)] = -1
            self.slot_of[expert] = slot

    def clear(self) -> None:
        slots = len(self.slot_of) - self.experts
        self.slot_of = new_state(self.experts, slots)[: len(self.slot_of)]

    def write(self) -> None:
        values = [*self.slot_of, *self.last_used, *self.counters]
        self._state.copy_(torch.tensor(values, device="cpu"), non_blocking=True)
