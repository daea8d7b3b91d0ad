"""Moves KV between workers: a pull before a request, and a leaving worker's hottest prefixes.

If the model has states, a pull moves one state and the KV before it. Either is useless without the
other, so the state is fetched first and stored last, and KV whose state did not come is dropped.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from warmfleet.cluster.link.connection import LINK_ERRORS, Credentials, Link, connect
from warmfleet.cluster.link.messages import (
    ADOPTED,
    BLOCKS,
    WANT_BLOCKS,
    Address,
    Adopt,
    Adopted,
    Blocks,
    Pull,
    WantBlocks,
    WantState,
)
from warmfleet.cluster.worker_side.engine_thread import EngineThread
from warmfleet.cluster.worker_side.rates import PullRate
from warmfleet.worker.engine import Engine
from warmfleet.worker.protocol import Capacity, Request, hash_blocks

log = logging.getLogger(__name__)

_CHUNK_BYTES = 16 << 20  # Each chunk holds up the holder's steps while it is read.
_FIRST_CHUNK_BLOCKS = 8  # Its size tells how many blocks make a chunk.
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
        try:
            async with asyncio.timeout(timeout_s):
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
        wanted = _FIRST_CHUNK_BLOCKS
        while (start := first + tally.taken) < len(prefix.hashes):
            link.send(WantBlocks(start, min(wanted, len(prefix.hashes) - start)))
            blocks = await link.receive(BLOCKS)
            if not blocks.count:
                return
            held = await self._engine.call(
                partial(_import_blocks, prefix, start, blocks, request_id)
            )
            tally.taken = max(held - first, tally.taken)
            if held < start + blocks.count:
                return
            wanted = _chunk_blocks(blocks)

    async def _fetch_resumable(
        self, link: Link, prefix: Prefix, first: int, request_id: int | None, tally: _Tally
    ) -> None:
        own = await self._engine.call(lambda engine: engine.resumable_tokens(*prefix[:2]))
        if own // self._capacity.block_size == len(prefix.hashes):
            tally.wanted = 0  # Another pull has brought it.
            return
        position, num_blocks, data = await self._fetch_state(link, len(prefix.tokens), own)
        if position <= own:
            return
        prefix = prefix.cut(position, self._capacity.block_size)
        tally.wanted = max(len(prefix.hashes) - first, 0) + num_blocks
        try:
            await self._fetch_kv(link, prefix, first, request_id, _Tally(tally.wanted))
            if await self._engine.call(
                lambda engine: engine.import_state(*prefix, data, request_id)
            ):
                tally.taken = tally.wanted
        finally:
            if not tally.taken:
                self._engine.post(lambda engine: engine.drop_stateless(*prefix[:2], first))

    async def _fetch_state(self, link: Link, limit: int, own: int) -> tuple[int, int, bytes]:
        """Return the position, size and bytes of the holder's deepest state past `own`, if any."""
        chunks: list[bytes] = []
        num_blocks, wanted = 0, _FIRST_CHUNK_BLOCKS
        while num_blocks <= self._state_blocks:
            link.send(WantState(limit, num_blocks, wanted))
            blocks = await link.receive(BLOCKS)
            if not own < blocks.position <= limit or (chunks and blocks.position < limit):
                break  # It has none, or has evicted it since the last chunk.
            chunks.append(blocks.data)
            limit, num_blocks = blocks.position, num_blocks + blocks.count
            if blocks.count < wanted:
                return limit, num_blocks, b"".join(chunks)
            wanted = _chunk_blocks(blocks)
        return 0, 0, b""

    async def serve_pull(self, link: Link, pull: Pull) -> None:
        """Answer a peer's requests for chunks until it hangs up. The engine compares the tokens."""
        if pull.layout != self._layout:
            log.warning("A peer wants KV laid out as %r, not %r", pull.layout, self._layout)
            return
        prefix = self._prefix(pull.root, pull.tokens)
        while True:
            async with asyncio.timeout(_ADOPT_TIMEOUT_S):
                wanted = await link.receive(WANT_BLOCKS)
            link.send(await self._engine.call(partial(_export_blocks, prefix, wanted)))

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


def _chunk_blocks(last: Blocks) -> int:
    return max(_CHUNK_BYTES * last.count // max(len(last.data), 1), 1)


def _export_blocks(prefix: Prefix, wanted: WantBlocks | WantState, engine: Engine) -> Blocks:
    if isinstance(wanted, WantBlocks):
        return Blocks(*engine.export_blocks(*prefix, wanted.first, wanted.count))
    position = engine.resumable_tokens(prefix.root, prefix.tokens[: wanted.num_tokens])
    tokens = prefix.tokens[:position]
    return Blocks(*engine.export_state(prefix.root, tokens, wanted.first, wanted.count), position)


def _import_blocks(
    prefix: Prefix, first: int, blocks: Blocks, request_id: int | None, engine: Engine
) -> int:
    """Return how many of the prefix's blocks are now here, whichever pull brought them."""
    engine.import_blocks(*prefix, first, blocks.count, blocks.data, request_id)
    return engine.cached_blocks(*prefix)
