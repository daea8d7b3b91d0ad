"""A split model's parcels. Each rank has its own, and a second wire carries their bytes.

Threads of their own use that wire, so no rank's steps wait for a pull. The orders to pack and to
unpack go with all other orders, to keep their place among the steps. A request on the second wire
therefore says how many such orders it must follow.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from warmfleet.worker.ranks.processes import RankProcesses
from warmfleet.worker.ranks.wire import PATIENCE_S, RankWire, encode
from warmfleet.worker.runner.parcels import PinnedParcel, check_size
from warmfleet.worker.step import Bytes


class SplitParcel:
    """Rank 0's side. A block's bytes are its parts, in the order of the ranks."""

    def __init__(self, index: int, own: PinnedParcel, processes: RankProcesses) -> None:
        self.index, self.own = index, own
        self.num_orders = 0
        self._processes, self._num_ranks = processes, 1 + len(processes.wires)
        self.max_blocks, self.block_bytes = own.max_blocks, self._num_ranks * own.block_bytes

    def fill(self, num_blocks: int, data: Bytes) -> None:
        check_size(data, num_blocks, self.block_bytes)
        parts = np.frombuffer(data, np.uint8).reshape(num_blocks, self._num_ranks, -1)
        self.own.rows(num_blocks)[:] = parts[:, 0]
        with self._request(num_blocks, fills=True) as wires:
            for rank, wire in enumerate(wires, 1):
                wire.send(np.ascontiguousarray(parts[:, rank]).data)
            for wire in wires:
                wire.receive()  # Only now may it be told to unpack.

    def take(self, num_blocks: int) -> Bytes:
        parts = np.empty((num_blocks, self._num_ranks, self.own.block_bytes), np.uint8)
        parts[:, 0] = self.own.rows(num_blocks)
        with self._request(num_blocks, fills=False) as wires:
            for rank, wire in enumerate(wires, 1):
                for part in parts[:, rank]:
                    wire.receive_into(part.data)
        return parts.reshape(-1).data

    @contextmanager
    def _request(self, num_blocks: int, fills: bool) -> Iterator[Sequence[RankWire]]:
        processes = self._processes
        with processes.freight_lock, processes.explained():
            for wire in processes.freight_wires:
                wire.send(encode((self.index, self.num_orders, num_blocks, fills)))
            yield processes.freight_wires


class Depot:
    """A follower's side."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self.stock([])

    def stock(self, parcels: Sequence[PinnedParcel]) -> None:
        self._parcels, self._num_orders = parcels, [0] * len(parcels)

    @contextmanager
    def order(self, index: int) -> Iterator[PinnedParcel]:
        """The body packs or unpacks this parcel."""
        yield self._parcels[index]
        with self._changed:
            self._num_orders[index] += 1
            self._changed.notify()

    def serve(self, wire: RankWire) -> None:
        while True:
            index, num_orders, num_blocks, fills = wire.receive()
            rows = self._after(index, num_orders).rows(num_blocks)
            if fills:
                wire.receive_into(rows.reshape(-1).data)
                wire.send(encode(None))
            else:
                wire.send(rows.data)

    def _after(self, index: int, num_orders: int) -> PinnedParcel:
        with self._changed:
            if not self._changed.wait_for(
                lambda: self._num_orders[index] >= num_orders, PATIENCE_S
            ):
                raise TimeoutError("the order for a parcel never came")
        return self._parcels[index]
