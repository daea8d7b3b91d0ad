"""Moves KV between workers: a pull before a request, and a leaving worker's hottest prefixes."""

import asyncio
import logging
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from warmfleet.cluster.link.connection import LINK_ERRORS, Address, Credentials, Link, connect
from warmfleet.cluster.link.packing import pack_tokens, unpack_tokens
from warmfleet.cluster.worker_side.engine_thread import EngineThread, Rate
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
        self.rate = Rate()

    async def pull(
        self, holder: Address, prefix: Prefix, request_id: int | None, timeout_s: float
    ) -> None:
        """Fetch what this worker lacks of a prefix. What has not come in time gets computed."""
        first = await self._engine.call(lambda engine: engine.cached_blocks(*prefix))
        if first >= len(prefix.hashes):
            return
        started_s, taken = time.monotonic(), [0]
        try:
            async with asyncio.timeout(timeout_s):
                await self._fetch(holder, prefix, first, request_id, taken)
        except (*LINK_ERRORS, ValueError) as error:
            log.warning("A pull from %s:%d ended early: %r", *holder, error)
        self.rate.add(taken[0] * self._capacity.block_size, time.monotonic() - started_s)

    async def _fetch(
        self, holder: Address, prefix: Prefix, first: int, request_id: int | None, taken: list[int]
    ) -> None:
        link = await connect(holder, self._credentials)
        try:
            link.send("pull", self._layout, prefix.root, pack_tokens(prefix.tokens))
            wanted = _FIRST_CHUNK_BLOCKS
            while (start := first + taken[0]) < len(prefix.hashes):
                link.send(start, wanted)
                count, data = await link.receive()
                if not count:
                    return
                store = partial(_import_blocks, prefix, start, count, data, request_id)
                stored = await self._engine.call(store)
                taken[0] += stored
                if stored < count:
                    return
                wanted = max(_CHUNK_BYTES * count // max(len(data), 1), 1)
        finally:
            link.close()

    async def serve_pull(self, link: Link, layout: str, root: bytes, tokens: bytes) -> None:
        """Answer a peer's requests for chunks until it hangs up. The engine compares the tokens."""
        if layout != self._layout:
            log.warning("A peer wants KV laid out as %r, not %r", layout, self._layout)
            return
        prefix = self._prefix(root, tokens)
        while True:
            first, count = await asyncio.wait_for(link.receive(), _ADOPT_TIMEOUT_S)
            link.send(*await self._engine.call(partial(_export_blocks, prefix, first, count)))

    async def serve_adopt(self, link: Link, holder: Address, root: bytes, tokens: bytes) -> None:
        await self.pull(holder, self._prefix(root, tokens), None, _ADOPT_TIMEOUT_S)
        link.send("adopted")
        await asyncio.wait_for(link.receive(), _ADOPT_TIMEOUT_S)  # Until the holder hangs up.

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
                        link.send("adopt", own, root, pack_tokens(tokens))
                        await link.receive()
                    finally:
                        link.close()
            except LINK_ERRORS as error:
                log.warning("%s:%d took no more prefixes: %r", *peer, error)

        await asyncio.gather(*(give(p, prefixes[i :: len(peers)]) for i, p in enumerate(peers)))

    def _prefix(self, root: bytes, packed: bytes) -> Prefix:
        tokens = unpack_tokens(packed)
        return Prefix(root, tokens, hash_blocks(root, tokens, self._capacity.block_size))


def _export_blocks(prefix: Prefix, first: int, count: int, engine: Engine) -> tuple[int, Any]:
    return engine.export_blocks(*prefix, first, count)


def _import_blocks(
    prefix: Prefix, first: int, count: int, data: bytes, request_id: int | None, engine: Engine
) -> int:
    return engine.import_blocks(*prefix, first, count, data, request_id)
