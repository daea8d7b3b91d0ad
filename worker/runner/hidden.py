"""The final hidden states of the blocks that scoring requests computed.

They lie in host memory, whichever tier holds their block, so they take no room from the KV cache.
A block's rows fill a *slot* of a slab, and slabs are allocated when they are needed. Copying a
block only shares its slot, and whoever writes to a shared slot gets another. The host never touches
the rows, so it never waits for the device, and the computing stream's order makes reuse safe.

`cache/hidden_budget.py` decides what is kept.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from heapq import heapify, heappop, heappush

import torch
from torch import Tensor

from warmfleet.worker.step import Copy, Place

BUDGET_BYTES = 256 << 20
SLAB_BYTES = 16 << 20  # A power of two, to which torch would round pinned memory up anyway


class HiddenStore:
    def __init__(self, block_size: int, device: torch.device, token_bytes: int = 8192) -> None:
        self._block_size = block_size
        self._device = device
        self._slab_slots = max(SLAB_BYTES // (block_size * token_bytes), 1)
        self.max_blocks = self._slab_slots * (BUDGET_BYTES // SLAB_BYTES)
        self._slabs: dict[int, Tensor] = {}  # By number, each [slots * block_size, hidden]
        self._slots: dict[Place, int] = {}
        self._num_owners: Counter[int] = Counter()  # Of the slots in use
        self._free: list[int] = []  # A heap, so that a span gets neighbouring slots

    @property
    def num_blocks(self) -> int:
        return len(self._num_owners)

    @property
    def num_bytes(self) -> int:
        return sum(slab.nbytes for slab in self._slabs.values())

    def keep_only(self, places: Collection[Place]) -> None:
        """Drop the rows of all other blocks, and the slabs that this leaves empty."""
        for place in self._slots.keys() - places:
            self._assign(place, None)
        used = {slot // self._slab_slots for slot in self._num_owners}
        self._slabs = {number: slab for number, slab in self._slabs.items() if number in used}
        self._free = [slot for slot in self._free if slot // self._slab_slots in used]
        heapify(self._free)

    def copy(self, copies: Sequence[Copy]) -> None:
        if self._slots:
            for source, target, hidden in copies:
                self._assign(target, self._slots.get(source) if hidden else None)

    def write(self, block_ids: Sequence[int], start: int, hidden: Tensor) -> None:
        """Store the rows for positions from `start` on. They end what their blocks hold."""
        places, offset = self._places(block_ids, start, start + len(hidden))
        if offset and self._num_owners[self._slots[places[0]]] > 1:
            hidden, offset = torch.cat([self.read(block_ids, start - offset, start), hidden]), 0
        for place in places[bool(offset) :]:
            self._assign(place, None)
        for place in dict.fromkeys(places[bool(offset) :]):  # A warm-up repeats one block.
            self._assign(place, self._take_slot(hidden))
        for stored, rows in self._pair(places, offset, hidden):
            stored.copy_(rows, non_blocking=True)

    def read(self, block_ids: Sequence[int], start: int, stop: int) -> Tensor:
        slab = next(iter(self._slabs.values()))
        hidden = torch.empty(stop - start, slab.shape[1], dtype=slab.dtype, device=self._device)
        for stored, rows in self._pair(*self._places(block_ids, start, stop), hidden):
            rows.copy_(stored, non_blocking=True)
        return hidden

    def _places(self, block_ids: Sequence[int], start: int, stop: int) -> tuple[list[Place], int]:
        """The blocks of positions [start, stop), and the offset of the first in its block."""
        first, offset = divmod(start, self._block_size)
        blocks = block_ids[first : -(-stop // self._block_size)]
        return [Place("device", block) for block in blocks], offset

    def _pair(
        self, places: Sequence[Place], offset: int, hidden: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """For each run of neighbouring slots, its stored rows and their part of `hidden`."""
        runs: list[list[int]] = []  # [first slot, count]
        for slot in map(self._slots.__getitem__, places):
            if runs and slot == sum(runs[-1]) and slot % self._slab_slots:
                runs[-1][1] += 1
            else:
                runs.append([slot, 1])
        done = 0
        for slot, count in runs:
            number, index = divmod(slot, self._slab_slots)
            rows = hidden[done : done + count * self._block_size - offset]
            yield self._slabs[number].narrow(0, index * self._block_size + offset, len(rows)), rows
            done, offset = done + len(rows), 0

    def _take_slot(self, like: Tensor) -> int:
        if not self._free:
            number = min(set(range(len(self._slabs) + 1)) - self._slabs.keys())
            shape = self._slab_slots * self._block_size, like.shape[1]
            pins = self._device.type == "cuda"
            self._slabs[number] = torch.empty(shape, dtype=like.dtype, pin_memory=pins)
            self._free = list(range(number * self._slab_slots, (number + 1) * self._slab_slots))
        return heappop(self._free)

    def _assign(self, place: Place, slot: int | None) -> None:
        old = self._slots.pop(place, None)
        if slot is not None:
            self._slots[place] = slot
            self._num_owners[slot] += 1
        if old is not None:
            self._num_owners[old] -= 1
            if not self._num_owners[old]:
                del self._num_owners[old]
                heappush(self._free, old)
