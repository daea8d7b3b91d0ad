"""Moves KV between workers: a pull before a request, and a leaving worker's hottest prefixes."""

import asyncio
import logging
from collections.abc import Sequence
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
)
from warmfleet.cluster.worker_side.engine_thread import EngineThread
from warmfleet.cluster.worker_side.rates import PullRate
from warmfleet.worker.engine import Engine
from warmfleet.worker.protocol import Capacity, hash_blocks

log = logging.getLogger(__name__)

_CHUNK_BYTES = 16 << 20  # Each chunk holds up the holder's steps while it is read.
_FIRST_CHUNK_BLOCKS = 8  # Its size tells how many blocks make a chunk.
_ADOPT_TIMEOUT_S = 10.0


class Prefix(NamedTuple):
    root: bytes
    tokens: Sequence[int]
    hashes: Sequence[int]


class Transfers:
    def __init__(
        self, engine: EngineThread, capacity: Capacity, layout: str, credentials: Credentials
    ) -> None:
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
        if first >= len(prefix.hashes):
            return
        clock = asyncio.get_running_loop().time
        started_s, taken = clock(), [0]
        try:
            async with asyncio.timeout(timeout_s):
                await self._fetch(holder, prefix, first, request_id, taken)
        except (*LINK_ERRORS, ValueError) as error:
            log.warning("A pull from %s:%d ended early: %r", *holder, error)
        size, wanted = self._capacity.block_size, len(prefix.hashes) - first
        if request_id is not None:  # A hand-over's pulls end with a leaving worker, and mislead.
            self.rate.add(wanted * size, taken[0] * size, started_s, clock())

    async def _fetch(
        self, holder: Address, prefix: Prefix, first: int, request_id: int | None, taken: list[int]
    ) -> None:
        link = await connect(holder, self._credentials)
        try:
            link.send(Pull(self._layout, prefix.root, prefix.tokens))
            wanted = _FIRST_CHUNK_BLOCKS
            while (start := first + taken[0]) < len(prefix.hashes):
                link.send(WantBlocks(start, wanted))
                blocks = await link.receive(BLOCKS)
                if not blocks.count:
                    return
                store = partial(_import_blocks, prefix, start, blocks, request_id)
                held = await self._engine.call(store)
                taken[0] = max(held - first, taken[0])
                if held < start + blocks.count:
                    return
                wanted = max(_CHUNK_BYTES * blocks.count // max(len(blocks.data), 1), 1)
        finally:
            link.close()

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


def _export_blocks(prefix: Prefix, wanted: WantBlocks, engine: Engine) -> Blocks:
    return Blocks(*engine.export_blocks(*prefix, wanted.first, wanted.count))


def _import_blocks(
    prefix: Prefix, first: int, blocks: Blocks, request_id: int | None, engine: Engine
) -> int:
    """Return how many of the prefix's blocks are now here, whichever pull brought them."""
    engine.import_blocks(*prefix, first, blocks.count, blocks.data, request_id)
    return engine.cached_blocks(*prefix)
