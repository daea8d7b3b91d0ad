"""The final hidden states of the blocks that scoring requests computed.

They lie in host memory, whichever tier holds their block, and are allocated as they are written,
so they take no room from the KV cache. A written piece never changes: copying a block only shares
its pieces, and the host never touches their contents, so it never waits for the device.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from warmfleet.worker.step import Copy, Place


class HiddenStore:
    def __init__(self, block_size: int, device: torch.device) -> None:
        self._block_size = block_size
        self._device = device
        self._pieces: dict[Place, list[tuple[int, Tensor]]] = {}  # (offset, rows), in order

    def copy(self, copies: Sequence[Copy]) -> None:
        for copy in copies:
            if copy.hidden and copy.source in self._pieces:
                self._pieces[copy.target] = self._pieces[copy.source]
            else:
                self._pieces.pop(copy.target, None)

    def write(self, block_ids: Sequence[int], start: int, hidden: Tensor) -> None:
        """Store the rows for positions from `start` on. They end what their blocks hold."""
        done = 0
        for place, low, high in self._split(block_ids, start, start + len(hidden)):
            kept = [(at, rows[: low - at]) for at, rows in self._pieces.get(place, ()) if at < low]
            rows = hidden[done : done + high - low].to("cpu", non_blocking=True, copy=True)
            self._pieces[place] = [*kept, (low, rows)]
            done += high - low

    def read(self, block_ids: Sequence[int], start: int, stop: int) -> Tensor:
        parts = [
            rows[max(low - at, 0) : high - at].to(self._device, non_blocking=True)
            for place, low, high in self._split(block_ids, start, stop)
            for at, rows in self._pieces[place]
            if at < high
        ]
        hidden = torch.cat(parts)
        assert len(hidden) == stop - start, "scored a position whose hidden state was not kept"
        return hidden

    def _split(
        self, block_ids: Sequence[int], start: int, stop: int
    ) -> Iterator[tuple[Place, int, int]]:
        """Each block that holds some of positions [start, stop), and their offsets in it."""
        size = self._block_size
        for first in range(start - start % size, stop, size):
            place = Place("device", block_ids[first // size])
            yield place, max(start - first, 0), min(stop - first, size)
