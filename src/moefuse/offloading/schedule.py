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

from .directory import Directory
from .store import Store


class Wave(NamedTuple):
    """Describes the rows whose experts are in one bank. They are padded with later waves', whose ids are past it."""

    rows: slice
    filled: int  # So many of the rows are its own.
    keys: range
    stacks: dict[str, Any]  # These are the bank's weights.
    places: dict[int, int]  # Each of its experts has a place in the bank.


class Schedule:
    """Sorts a batch's choices by key. `keys`, `tokens` and `weights` are by row, with room for a wave's padding."""

    def __init__(self, store: Store, ids: Tensor, weights: Tensor) -> None:
        self.store, experts, slots, nowhere = store, store.experts, store.slots, 2 * store.slots + store.experts
        away, every = store.expert_map < 0, torch.arange(slots + experts + 1, device=ids.device)
        key_of = torch.where(away, away.cumsum(0) + (slots - 1), store.expert_map)
        self.expert_of = key_of.new_zeros(nowhere).scatter_(0, key_of, every[:experts])
        key_of = F.pad(key_of.int(), (0, 1), value=nowhere)
        keys, self.order = key_of[ids.flatten().clamp(-1, experts)].sort(stable=True)
        table = torch.cat([torch.searchsorted(keys, every.int()), self.expert_of, store.state])
        self._table = table.to("cpu", non_blocking=True)
        self._read = torch.cuda.current_stream().record_event() if ids.is_cuda else None
        self._step = 1 << max(ids.numel().bit_length() - 6, 0)
        padded = F.pad(self.order, (0, self._step))
        self.keys, self.tokens = F.pad(keys, (0, self._step), value=nowhere)[:, None], padded // ids.shape[1]
        self.weights = weights.flatten()[padded, None]

    def opening(self) -> Wave:
        """Guess the first bank's wave, which keeps the device busy while the host waits and plans."""
        (bank, stacks), rows = self.store.banks[0], len(self.order)
        twice_its_share = min(rows, 1 + 2 * rows * len(bank) // self.store.experts)
        return Wave(slice(0, self._padded(twice_its_share)), 0, bank, stacks, {})

    def wait(self) -> None:
        """Wait for the sort. That sets `starts`, each key's first row, and `used`, the chosen experts by key."""
        if self._read is not None:
            self._read.synchronize()
        table, keys = self._table.tolist(), self.store.slots + self.store.experts
        self.starts, expert_of, self._state = table[: keys + 1], table[keys + 1 :], table[-len(self.store.state) :]
        self.used = {key: expert_of[key] for key in range(keys) if self.starts[key] < self.starts[key + 1]}

    def waves(self, done: int = 0) -> Iterator[Wave]:
        """Yield each wave that has rows, but for the opening's `done`. The caller enqueues its work before the next."""
        store, banks, plan = self.store, len(self.store.banks), self._plan(done)
        directory, copied = Directory(store.state, self._state, store.experts, self.used.values()), dict[int, Any]()
        try:
            for index, wave in enumerate(plan):
                if event := copied.pop(index, None):
                    torch.cuda.current_stream().wait_event(event)
                if wave.filled:
                    yield wave
                if index + banks < len(plan) and (following := plan[index + banks]).filled:
                    first = following.keys.start % store.slots
                    pairs = [(expert, first + place) for expert, place in following.places.items()]
                    copied[index + banks] = store.copy_aside(pairs)
                    directory.place(pairs)
        except BaseException:
            for event in filter(None, copied.values()):
                event.synchronize()
            directory.clear()  # It may lack a copy that was begun.
            raise
        finally:
            directory.write()

    def row_of(self, top_k: int) -> Tensor:
        """Return the row of each choice, as `[T, k]`."""
        rows = torch.arange(len(self.order), device=self.order.device)
        return torch.empty_like(rows).scatter_(0, self.order, rows).view(-1, top_k)

    def _plan(self, done: int) -> list[Wave]:
        """Return a wave for each bank in turn, until no key is left. Some have no rows."""
        store, last, plan = self.store, max(self.used, default=-1), list[Wave]()
        for first in range(0, last + 1, store.slots):
            for bank, stacks in store.banks:
                if (keys := range(first + bank.start, first + bank.stop)).start > last:
                    break
                start = self.starts[keys.start] if plan else done
                filled = max(self.starts[min(keys.stop, last + 1)] - start, 0)
                places = {self.used[key]: place for place, key in enumerate(keys) if key in self.used}
                plan.append(Wave(slice(start, start + self._padded(filled)), filled, keys, stacks, places))
        return plan

    def _padded(self, count: int) -> int:
        """Round up to one of a few sizes an octave, so that waves share their prepared calls."""
        step = min(1 << max(count.bit_length() - 3, 0), self._step)
        return -(-count // step) * step
