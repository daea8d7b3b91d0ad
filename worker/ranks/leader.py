"""Rank 0's side: it gives the followers their orders, and makes all ranks' parts act as one."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from warmfleet.kernels.interface import Batch
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.ranks.collectives import Collectives, new_meeting_file
from warmfleet.worker.ranks.follower import Follower
from warmfleet.worker.ranks.freight import SplitParcel
from warmfleet.worker.ranks.processes import RankError, RankProcesses
from warmfleet.worker.ranks.wire import PATIENCE_S, encode
from warmfleet.worker.runner.blueprint import Blueprint
from warmfleet.worker.runner.parcels import read_through, write_through
from warmfleet.worker.runner.part import RankPart, Rows
from warmfleet.worker.runner.shelves import Ids
from warmfleet.worker.step import Copy, Place

Order = Callable[..., Any]  # A method of `Follower`


class Followers:
    """Ranks 1 and up. Once one is lost, all are ended, and every call raises `RankError`."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint, self._meeting_file = blueprint, new_meeting_file()
        self.collectives = Collectives(blueprint.config, 0)
        count = blueprint.config.tensor_parallel_size
        self.processes = RankProcesses(count, self._meeting_file, self.collectives.abort)
        self._own: RankPart | None = None

    def load(self) -> Transformer:
        """Have every rank load its part, and return rank 0's."""
        self.ask(Follower.prepare, self._blueprint)
        with self.alongside(Follower.load, self._meeting_file):
            self._join()
            return self._blueprint.load(self.collectives.rank)

    def lead(self, own: RankPart) -> "AllParts":
        """Each rank has made its part. All keep as much of a host tier as the least has."""
        self._own = own
        least = min(own.num_host_blocks, *self.ask(Follower.count_host_blocks))
        self.tell(Follower.shrink_host_tier, least)
        own.blocks.host.shrink(least)
        return AllParts(own, self)

    def tell(self, order: Order, *arguments: object) -> None:
        self._send(encode((order, arguments, False)))

    def ask(self, order: Order, *arguments: object) -> list[Any]:
        self._send(encode((order, arguments, True)))
        with self.processes.explained():
            return [wire.receive() for wire in self.processes.wires]

    @contextmanager
    def alongside(self, order: Order, *arguments: object) -> Iterator[None]:
        """Have them carry out an order while rank 0 does its own part, and then wait for them."""
        self.tell(order, *arguments)
        with self.processes.explained():
            yield
        self.ask(Follower.catch_up)

    def on_failure(self, callback: Callable[[Exception], object]) -> None:
        self.processes.failure.add_done_callback(lambda cause: callback(RankError(cause.result())))

    def close(self) -> None:
        if self._own:
            self._own.graphs = None  # NCCL does not let go while a graph holds its kernels.
        self.processes.close()

    def _send(self, message: bytes) -> None:
        with self.processes.explained():
            for wire in self.processes.wires:
                wire.send(message)

    def _join(self) -> None:
        """Joining cannot be interrupted, so it runs on a thread that a failure can leave behind."""
        joined: futures.Future[Any] = futures.Future()

        def join() -> None:
            try:
                self.collectives.join(self._meeting_file)
                joined.set_result(None)
            except Exception as error:
                joined.set_exception(error)

        threading.Thread(target=join, name="join", daemon=True).start()
        futures.wait([joined, self.processes.failure], PATIENCE_S, futures.FIRST_COMPLETED)
        joined.result(timeout=0)


class AllParts:
    """Stands for rank 0's `RankPart`, and has the followers do the same to theirs.

    All pools have the same blocks, so a block's id means the same everywhere. No order waits for an
    answer: each rank orders its own streams, by its own events.
    """

    def __init__(self, own: RankPart, followers: Followers) -> None:
        self._own, self._followers = own, followers
        self.check = followers.processes.check
        parcels = enumerate([*own.parcels, own.blocks.spare_parcel])
        *self.parcels, self._spare = (SplitParcel(*it, followers.processes) for it in parcels)

    def copy(self, copies: Sequence[Copy], overwritten: Ids) -> None:
        self._followers.tell(Follower.copy, copies, overwritten)
        self._own.copy(copies, overwritten)

    def forward(self, tokens: Tensor, batch: Batch, rows: Rows) -> Tensor:
        self._followers.tell(Follower.forward, batch, rows)
        with self._followers.processes.explained():
            # From device to device, since the step in flight may still be sampling some of them.
            self._followers.collectives.broadcast(tokens)
            return self._own.forward(tokens, batch, rows)

    def pack(self, places: Sequence[Place], parcel: SplitParcel) -> None:
        self._followers.tell(Follower.pack, places, parcel.index)
        parcel.num_orders += 1
        self._own.pack(places, parcel.own)

    def unpack(self, block_ids: Sequence[int], parcel: SplitParcel, first: int) -> None:
        self._followers.tell(Follower.unpack, block_ids, parcel.index, first)
        parcel.num_orders += 1
        self._own.unpack(block_ids, parcel.own, first)

    def read(self, places: Sequence[Place]) -> bytes:
        return read_through(self._spare, self.pack, places)

    def write(self, block_ids: Sequence[int], data: bytes) -> None:
        write_through(self._spare, self.unpack, block_ids, data)
