"""What a follower does when rank 0 tells it to. It decides nothing, and knows of no request."""

import logging
from collections.abc import Callable, Sequence

import torch

from warmfleet.kernels.interface import Batch
from warmfleet.worker.ranks.collectives import Collectives
from warmfleet.worker.ranks.freight import Depot
from warmfleet.worker.ranks.wire import RankWire, encode
from warmfleet.worker.runner.blueprint import Blueprint
from warmfleet.worker.runner.fit import check_fit, measure_room
from warmfleet.worker.runner.part import RankPart, Rows
from warmfleet.worker.runner.shelves import Ids
from warmfleet.worker.runner.sizing import PoolSizes, StepGauge
from warmfleet.worker.step import Copy, Place

StartThread = Callable[[Callable[[], None]], None]


def follow(index: int, wire: RankWire, freight: RankWire, start: StartThread) -> None:
    """Each message is a method of `Follower`, its arguments, and whether to send its result."""
    logging.disable(logging.WARNING)  # Rank 0 says the same.
    follower = Follower(index, freight, start)
    while True:
        method, arguments, is_asked = wire.receive()
        result = method(follower, *arguments)
        if is_asked:
            wire.send(encode(result))


class Follower:
    """Its methods come in the order of their first calls."""

    def __init__(self, index: int, freight: RankWire, start: StartThread) -> None:
        self._index, self._freight, self._start = index, freight, start
        self._depot = Depot()

    def prepare(self, blueprint: Blueprint) -> None:
        self._blueprint, config = blueprint, blueprint.config
        self._collectives = Collectives(config, self._index)
        torch.set_num_threads(1)
        if not config.ranks_share_memory:
            torch.cuda.set_device(self._index)
            check_fit(config, blueprint.shape, measure_room(config.device))
        self._start(self._serve_freight)

    def load(self, meeting_file: int) -> None:
        self._collectives.join(meeting_file)
        self._model = self._blueprint.load(self._collectives.rank)

    def catch_up(self) -> None:
        """Its answer shows that all earlier calls have ended."""

    def allocate(self, sizes: PoolSizes) -> None:
        kv, graphs = sizes.allocate(self._model)
        num_ranks = self._collectives.rank.count
        self._part = RankPart(
            self._model, kv, sizes.block_size, sizes.num_host_blocks, graphs, num_ranks
        )
        self._depot.stock([*self._part.parcels, self._part.blocks.spare_parcel])

    def count_host_blocks(self) -> int:
        return self._part.num_host_blocks

    def shrink_host_tier(self, num_blocks: int) -> None:
        self._part.blocks.host.shrink(num_blocks)

    def start_gauge(self) -> None:
        self._gauge = StepGauge(self._blueprint.config)

    @torch.inference_mode()
    def forward(self, batch: Batch, rows: Rows) -> None:
        starts, stops = batch.spans.T
        tokens = torch.empty((stops - starts).sum(), dtype=torch.int64, device=self._model.device)
        self._collectives.broadcast(tokens)
        self._part.forward(tokens, batch, rows)

    def read_gauge(self) -> int | None:
        return self._gauge.read()

    def copy(self, copies: Sequence[Copy], overwritten: Ids) -> None:
        self._part.copy(copies, overwritten)

    def pack(self, places: Sequence[Place], index: int) -> None:
        with self._depot.order(index) as parcel:
            self._part.pack(places, parcel)

    def unpack(self, block_ids: Sequence[int], index: int, first: int) -> None:
        with self._depot.order(index) as parcel:
            self._part.unpack(block_ids, parcel, first)

    def _serve_freight(self) -> None:
        if not self._blueprint.config.ranks_share_memory:
            torch.cuda.set_device(self._index)  # A new thread starts on the first GPU.
        self._depot.serve(self._freight)
