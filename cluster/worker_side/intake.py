"""Brings a prefix into the cache, from a peer or from the disk.

If the model has states, that is one state and the KV before it. Either is useless without the
other, so the state is fetched first and known last, and KV whose state did not come is dropped.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from warmfleet.cluster.link.messages import WantBlocks, WantState
from warmfleet.cluster.worker_side.chunks import ChunkReader, Source
from warmfleet.cluster.worker_side.engine_thread import EngineThread
from warmfleet.cluster.worker_side.staging import Staging
from warmfleet.worker.cache.exchange import ArrivingState
from warmfleet.worker.engine import Engine
from warmfleet.worker.step import Parcel


class Prefix(NamedTuple):
    root: bytes
    tokens: Sequence[int]
    hashes: Sequence[int]

    def cut(self, num_tokens: int, block_size: int) -> "Prefix":
        return Prefix(self.root, self.tokens[:num_tokens], self.hashes[: num_tokens // block_size])


@dataclass
class Haul:
    """One fetch's blocks."""

    wanted: int
    taken: int = 0


class Intake:
    def __init__(self, engine: EngineThread, block_size: int, state_blocks: int) -> None:
        self.staging = Staging(engine)
        self._engine, self._block_size, self._state_blocks = engine, block_size, state_blocks

    async def fetch(
        self, source: Source, prefix: Prefix, first: int, request_id: int | None, haul: Haul
    ) -> None:
        """Take the prefix from block `first` on. What has come stays, if this raises."""
        fetch = self._fetch_resumable if self._state_blocks else self._fetch_kv
        await fetch(source, prefix, first, request_id, haul)

    async def _fetch_kv(
        self, source: Source, prefix: Prefix, first: int, request_id: int | None, haul: Haul
    ) -> None:
        def store(part: range, data: bytes | Parcel, engine: Engine) -> bool:
            taken = engine.import_blocks(*prefix, part.start, len(part), data, request_id)
            # What it did not take may be here already, brought by another fetch.
            held = part.stop if taken == len(part) else engine.cached_blocks(*prefix)
            haul.taken = max(held - first, haul.taken)
            return held >= part.stop

        chunks = ChunkReader(source, WantBlocks, range(first, len(prefix.hashes)))
        writes: list[asyncio.Future[bool]] = []
        while _none_failed(writes) and (chunk := await chunks.read()) and chunk[1].count:
            writes += await self.staging.write(*chunk, store)
        await _all_stored(writes)

    async def _fetch_resumable(
        self, source: Source, prefix: Prefix, first: int, request_id: int | None, haul: Haul
    ) -> None:
        own = await self._engine.call(lambda engine: engine.resumable_tokens(*prefix[:2]))
        if own // self._block_size == len(prefix.hashes):
            haul.wanted = 0  # Another fetch has brought it.
            return
        state = ArrivingState()
        try:
            if position := await self._fetch_state(source, state, len(prefix.tokens), own):
                prefix = prefix.cut(position, self._block_size)
                await self._complete(source, prefix, state, first, request_id, haul)
        finally:
            self._engine.post(lambda engine: engine.cache.discard(state.root))

    async def _fetch_state(self, source: Source, state: ArrivingState, limit: int, own: int) -> int:
        """Fetch the source's deepest state past `own`, and return its position, or else 0."""

        def store(part: range, data: bytes | Parcel, engine: Engine) -> bool:
            return engine.import_state_part(state, part, data)

        # Once its position is known, `limit` names this one state.
        chunks = ChunkReader(
            source, lambda *part: WantState(limit, *part), range(self._state_blocks)
        )
        writes: list[asyncio.Future[bool]] = []
        while _none_failed(writes) and (chunk := await chunks.read()):
            first, blocks = chunk
            if not own < blocks.position <= limit or (first and blocks.position < limit):
                return 0  # It has none, or has evicted it since the last chunk.
            limit = blocks.position
            if blocks.count:
                writes += await self.staging.write(first, blocks, store)
        return limit if await _all_stored(writes) else 0

    async def _complete(
        self,
        source: Source,
        prefix: Prefix,
        state: ArrivingState,
        first: int,
        request_id: int | None,
        haul: Haul,
    ) -> None:
        """Fetch the KV before a state that has come, and make the state known."""
        haul.wanted = max(len(prefix.hashes) - first, 0) + state.num_blocks
        try:
            await self._fetch_kv(source, prefix, first, request_id, Haul(haul.wanted))
            if await self._engine.call(
                lambda engine: engine.import_state(*prefix, state, request_id)
            ):
                haul.taken = haul.wanted
        finally:
            if not haul.taken:
                self._engine.post(lambda engine: engine.drop_stateless(*prefix[:2], first))


def _none_failed(writes: Sequence[asyncio.Future[bool]]) -> bool:
    return all(write.result() for write in writes if write.done())


async def _all_stored(writes: Sequence[asyncio.Future[bool]]) -> bool:
    """A write that was cancelled would free its parcel while the engine may be reading it."""
    if writes:
        await asyncio.wait(writes)
    return _none_failed(writes)
