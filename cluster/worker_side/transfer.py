"""Moves KV between workers: a pull before a request, and a leaving worker's hottest prefixes.

If the model has states, a pull moves one state and the KV before it. Either is useless without the
other, so the state is fetched first and known last, and KV whose state did not come is dropped.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

from warmfleet.cluster.link.connection import LINK_ERRORS, Credentials, Link, connect
from warmfleet.cluster.link.messages import (
    ADOPTED,
    WANT_BLOCKS,
    Address,
    Adopt,
    Adopted,
    Blocks,
    Pull,
    WantBlocks,
    WantState,
)
from warmfleet.cluster.worker_side.chunks import CHUNKS_AHEAD, ChunkReader
from warmfleet.cluster.worker_side.engine_thread import EngineThread
from warmfleet.cluster.worker_side.rates import PullRate
from warmfleet.cluster.worker_side.staging import Staging
from warmfleet.worker.cache.exchange import ArrivingState
from warmfleet.worker.engine import Engine
from warmfleet.worker.protocol import Capacity, Request, hash_blocks
from warmfleet.worker.step import Parcel

log = logging.getLogger(__name__)

# Each has chunks in the links' buffers. The bound is by holder, so a frozen one delays no other.
_MAX_PULLS_FROM_ONE_HOLDER = 4
_ADOPT_TIMEOUT_S = 10.0


class Prefix(NamedTuple):
    root: bytes
    tokens: Sequence[int]
    hashes: Sequence[int]

    def cut(self, num_tokens: int, block_size: int) -> "Prefix":
        return Prefix(self.root, self.tokens[:num_tokens], self.hashes[: num_tokens // block_size])


def prefix_to_pull(request: Request, num_blocks: int, block_size: int, state_blocks: int) -> Prefix:
    """The index places a state only to the block, so the holder is left to find the token."""
    stop = num_blocks * block_size
    if state_blocks:
        stop = min(stop + block_size, len(request.tokens)) - 1
    return Prefix(request.root, request.tokens, request.hashes).cut(stop, block_size)


@dataclass
class _Tally:
    """One pull's blocks."""

    wanted: int
    taken: int = 0


class Transfers:
    def __init__(
        self,
        engine: EngineThread,
        capacity: Capacity,
        layout: str,
        credentials: Credentials,
        state_blocks: int = 0,
    ) -> None:
        self._state_blocks = state_blocks
        self._engine = engine
        self._capacity = capacity
        self._layout = layout
        self._credentials = credentials
        self._staging = Staging(engine)
        self._turns: WeakValueDictionary[Address, asyncio.Semaphore] = WeakValueDictionary()
        self.rate = PullRate()

    async def pull(
        self, holder: Address, prefix: Prefix, request_id: int | None, timeout_s: float
    ) -> None:
        """Fetch what this worker lacks of a prefix. What has not come in time gets computed."""
        first = await self._engine.call(lambda engine: engine.cached_blocks(*prefix))
        tally = _Tally(len(prefix.hashes) - first + self._state_blocks)
        if not tally.wanted:
            return
        clock = asyncio.get_running_loop().time
        started_s, fetch = clock(), self._fetch_resumable if self._state_blocks else self._fetch_kv
        turn = self._turns.setdefault(holder, asyncio.Semaphore(_MAX_PULLS_FROM_ONE_HOLDER))
        try:
            async with asyncio.timeout(timeout_s), turn:
                with closing(await connect(holder, self._credentials)) as link:
                    link.send(Pull(self._layout, prefix.root, prefix.tokens))
                    await fetch(link, prefix, first, request_id, tally)
        except (*LINK_ERRORS, ValueError) as error:
            log.warning("A pull from %s:%d ended early: %r", *holder, error)
        size = self._capacity.block_size
        # A hand-over's pulls end with a leaving worker, and mislead.
        if request_id is not None and tally.wanted:
            self.rate.add(tally.wanted * size, tally.taken * size, started_s, clock())

    async def _fetch_kv(
        self, link: Link, prefix: Prefix, first: int, request_id: int | None, tally: _Tally
    ) -> None:
        def store(part: range, data: bytes | Parcel, engine: Engine) -> bool:
            taken = engine.import_blocks(*prefix, part.start, len(part), data, request_id)
            # What it did not take may be here already, brought by another pull.
            held = part.stop if taken == len(part) else engine.cached_blocks(*prefix)
            tally.taken = max(held - first, tally.taken)
            return held >= part.stop

        chunks = ChunkReader(link, WantBlocks, range(first, len(prefix.hashes)))
        writes: list[asyncio.Future[bool]] = []
        while _none_failed(writes) and (chunk := await chunks.read()) and chunk[1].count:
            writes += await self._staging.write(*chunk, store)
        await _all_stored(writes)

    async def _fetch_resumable(
        self, link: Link, prefix: Prefix, first: int, request_id: int | None, tally: _Tally
    ) -> None:
        own = await self._engine.call(lambda engine: engine.resumable_tokens(*prefix[:2]))
        if own // self._capacity.block_size == len(prefix.hashes):
            tally.wanted = 0  # Another pull has brought it.
            return
        state = ArrivingState()
        try:
            if position := await self._fetch_state(link, state, len(prefix.tokens), own):
                prefix = prefix.cut(position, self._capacity.block_size)
                await self._complete(link, prefix, state, first, request_id, tally)
        finally:
            self._engine.post(lambda engine: engine.cache.discard(state.root))

    async def _fetch_state(self, link: Link, state: ArrivingState, limit: int, own: int) -> int:
        """Fetch the holder's deepest state past `own`, and return its position, or else 0."""

        def store(part: range, data: bytes | Parcel, engine: Engine) -> bool:
            return engine.import_state_part(state, part, data)

        # Once its position is known, `limit` names this one state.
        chunks = ChunkReader(link, lambda *part: WantState(limit, *part), range(self._state_blocks))
        writes: list[asyncio.Future[bool]] = []
        while _none_failed(writes) and (chunk := await chunks.read()):
            first, blocks = chunk
            if not own < blocks.position <= limit or (first and blocks.position < limit):
                return 0  # It has none, or has evicted it since the last chunk.
            limit = blocks.position
            if blocks.count:
                writes += await self._staging.write(first, blocks, store)
        return limit if await _all_stored(writes) else 0

    async def _complete(
        self,
        link: Link,
        prefix: Prefix,
        state: ArrivingState,
        first: int,
        request_id: int | None,
        tally: _Tally,
    ) -> None:
        """Fetch the KV before a state that has come, and make the state known."""
        tally.wanted = max(len(prefix.hashes) - first, 0) + state.num_blocks
        try:
            await self._fetch_kv(link, prefix, first, request_id, _Tally(tally.wanted))
            if await self._engine.call(
                lambda engine: engine.import_state(*prefix, state, request_id)
            ):
                tally.taken = tally.wanted
        finally:
            if not tally.taken:
                self._engine.post(lambda engine: engine.drop_stateless(*prefix[:2], first))

    async def serve_pull(self, link: Link, pull: Pull) -> None:
        """Answer a peer's requests for chunks until it hangs up. The engine compares the tokens."""
        if pull.layout != self._layout:
            log.warning("A peer wants KV laid out as %r, not %r", pull.layout, self._layout)
            return
        prefix = self._prefix(pull.root, pull.tokens)
        answers: deque[asyncio.Task[None]] = deque()

        async def answer(wanted: WantBlocks | WantState, before: asyncio.Task[None] | None) -> None:
            part = range(wanted.first, wanted.first + wanted.count)
            blocks = await self._staging.read(part, partial(_export_blocks, prefix, wanted))
            if before:
                await before
            link.send(blocks)

        try:
            while True:
                async with asyncio.timeout(_ADOPT_TIMEOUT_S):
                    wanted = await link.receive(WANT_BLOCKS)
                if len(answers) == CHUNKS_AHEAD:
                    await answers[0]
                    answers.popleft()
                answers.append(
                    asyncio.create_task(answer(wanted, answers[-1] if answers else None))
                )
        finally:
            for task in answers:
                task.cancel()

    async def serve_adopt(self, link: Link, adopt: Adopt) -> None:
        await self.pull(
            adopt.holder, self._prefix(adopt.root, adopt.tokens), None, _ADOPT_TIMEOUT_S
        )
        link.send(Adopted())
        async with asyncio.timeout(_ADOPT_TIMEOUT_S):
            await link.receive(ADOPTED)  # Closing would drop the answer, so the holder hangs up.

    async def hand_over(self, own: Address, peers: Sequence[Address]) -> None:
        """Have the peers pull the hottest prefixes, up to a quarter of a cache for each."""
        capacity = self._capacity
        room = (capacity.num_blocks + capacity.num_host_blocks) * len(peers) // 4
        prefixes = await self._engine.call(lambda engine: engine.hottest_prefixes(room))

        async def give(peer: Address, share: Sequence[tuple[bytes, Sequence[int]]]) -> None:
            try:
                for root, tokens in share:
                    link = await connect(peer, self._credentials)
                    try:
                        link.send(Adopt(own, root, tokens))
                        await link.receive(ADOPTED)
                    finally:
                        link.close()
            except LINK_ERRORS as error:
                log.warning("%s:%d took no more prefixes: %r", *peer, error)

        await asyncio.gather(*(give(p, prefixes[i :: len(peers)]) for i, p in enumerate(peers)))

    def _prefix(self, root: bytes, tokens: Sequence[int]) -> Prefix:
        return Prefix(root, tokens, hash_blocks(root, tokens, self._capacity.block_size))


def _export_blocks(
    prefix: Prefix, wanted: WantBlocks | WantState, part: range, into: Parcel | None, engine: Engine
) -> Blocks:
    if isinstance(wanted, WantBlocks):
        return Blocks(*engine.export_blocks(*prefix, part.start, len(part), into))
    position = engine.resumable_tokens(prefix.root, prefix.tokens[: wanted.num_tokens])
    tokens = prefix.tokens[:position]
    return Blocks(*engine.export_state(prefix.root, tokens, part.start, len(part), into), position)


def _none_failed(writes: Sequence[asyncio.Future[bool]]) -> bool:
    return all(write.result() for write in writes if write.done())


async def _all_stored(writes: Sequence[asyncio.Future[bool]]) -> bool:
    """A write that was cancelled would free its parcel while the engine may be reading it."""
    if writes:
        await asyncio.wait(writes)
    return _none_failed(writes)
