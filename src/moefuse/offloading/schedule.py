"""Plans the waves in which a long batch's experts pass through the cache.

The slots form banks, of which one is multiplied while the others are filled. Each expert has a key: its slot if it is
cached, and otherwise the number of slots plus its rank among the rest. A wave is a run of keys that falls in one bank,
modulo the slots. So the device sorts the rows before the host knows anything, and the first copy starts early.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .store import Store


class Wave(NamedTuple):
    """Describes the rows whose experts are in one bank. They are padded with later waves', whose ids are past it."""

    rows: slice
    filled: int  # So many of the rows are its own.
    keys: range
    stacks: dict[str, Any]  # These are the bank's weights.
    places: dict[int, int]  # Each of its experts has a place in the bank.


class Schedule:
    """Sorts a batch's choices by key. Making it waits for the device."""

    def __init__(self, store: Store, ids: Tensor, weights: Tensor) -> None:
        self.store, experts, slots = store, store.experts, store.slots
        away, every = store.expert_map < 0, torch.arange(slots + experts + 1, dtype=torch.int32, device=ids.device)
        key_of = torch.where(away, away.cumsum(0) + (slots - 1), store.expert_map)
        self.expert_of = key_of.new_zeros(2 * slots + experts).scatter_(0, key_of, every[:experts].long())
        nowhere, padding = len(self.expert_of), (0, ids.numel() // 4)
        keys, self.order = F.pad(key_of.int(), (0, 1), value=nowhere)[ids.flatten().clamp(-1, experts)].sort(
            stable=True
        )
        padded = F.pad(self.order, padding)
        self.keys, self.tokens = F.pad(keys, padding, value=nowhere)[:, None], padded // ids.shape[1]
        self.weights = weights.flatten()[padded, None]
        table = torch.cat([torch.searchsorted(keys, every), self.expert_of]).tolist()
        self.starts, expert_of = table[: len(every)], table[len(every) :]
        self.used = {key: expert_of[key] for key in range(slots + experts) if self.starts[key] < self.starts[key + 1]}

    def plan(self) -> list[Wave]:
        """Return a wave for each bank in turn, until no key is left. Some have no rows."""
        store, last, waves = self.store, max(self.used, default=-1), list[Wave]()
        for first in range(0, last + 1, store.slots):
            for bank, stacks in store.banks:
                if (keys := range(first + bank.start, first + bank.stop)).start > last:
                    break
                start, end = self.starts[keys.start], self.starts[min(keys.stop, last + 1)]
                places = {self.used[key]: place for place, key in enumerate(keys) if key in self.used}
                waves.append(Wave(slice(start, start + _padded(end - start)), end - start, keys, stacks, places))
        return waves

    def run(self, waves: list[Wave]) -> Iterator[Wave]:
        """Yield each wave that has rows. The caller enqueues its work before it asks for the next."""
        store, banks = self.store, len(self.store.banks)
        directory, copied = store.directory(self.used.values()), dict[int, Any]()
        try:
            for index, wave in enumerate(waves):
                if event := copied.pop(index, None):
                    torch.cuda.current_stream().wait_event(event)
                if wave.filled:
                    yield wave
                if index + banks < len(waves) and (following := waves[index + banks]).filled:
                    first = following.keys.start % store.slots
                    pairs = [(expert, first + place) for expert, place in following.places.items()]
                    directory.place(pairs)
                    copied[index + banks] = store.copy_aside(pairs)
        except BaseException:
            for event in filter(None, copied.values()):
                event.synchronize()
            directory.clear()  # A copy that it records may not have been made.
            raise
        finally:
            directory.write()

    def row_of(self, top_k: int) -> Tensor:
        """Return the row of each choice, as `[T, k]`."""
        rows = torch.arange(len(self.order), device=self.order.device)
        return torch.empty_like(rows).scatter_(0, self.order, rows).view(-1, top_k)


def _padded(count: int) -> int:
    """Round up by less than a quarter, to one of four sizes an octave, so that waves share their prepared calls."""
    step = 1 << max(count.bit_length() - 3, 0)
    return -(-count // step) * step
