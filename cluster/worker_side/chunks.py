"""The taker's side of a fetch: it asks its source for chunks ahead, and reads them in order."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Protocol
from zlib import crc32

from warmfleet.cluster.link.connection import Link
from warmfleet.cluster.link.messages import BLOCKS, Blocks, WantBlocks, WantState

CHUNKS_AHEAD = 4  # So that the holder's read, the network and the taker's write all overlap
CHUNK_BYTES = 16 << 20
FIRST_CHUNK_BLOCKS = 8  # Its size tells how many blocks make a chunk.

Want = Callable[[int, int], WantBlocks | WantState]  # Takes the first block and their number.


class Source(Protocol):
    """A peer or the disk. It answers in the order in which it was asked."""

    def ask(self, wanted: WantBlocks | WantState) -> None: ...

    async def answer(self) -> Blocks: ...


def checksum(blocks: Blocks) -> int:
    """It lets other threads run, and takes milliseconds for a chunk."""
    return crc32(blocks.data, crc32(b"%d %d" % (blocks.count, blocks.position)))


class PeerSource:
    def __init__(self, link: Link) -> None:
        self._link = link

    def ask(self, wanted: WantBlocks | WantState) -> None:
        self._link.send(wanted)

    async def answer(self) -> Blocks:
        blocks = await self._link.receive(BLOCKS)
        if blocks.checksum not in (None, await asyncio.to_thread(checksum, blocks)):
            raise ValueError("the peer's blocks fail their checksum")
        return blocks


class ChunkReader:
    def __init__(self, source: Source, want: Want, wanted: range) -> None:
        self._source, self._want, self._unasked = source, want, wanted
        self._asked: deque[range] = deque()
        self._chunk_blocks, self._num_ahead = FIRST_CHUNK_BLOCKS, 1

    async def read(self) -> tuple[int, Blocks] | None:
        """The next chunk and its first block. A short chunk is the last, and may be empty."""
        while self._unasked and len(self._asked) < self._num_ahead:
            part = self._unasked[: self._chunk_blocks]
            self._source.ask(self._want(part.start, len(part)))
            self._asked.append(part)
            self._unasked = self._unasked[len(part) :]
        if not self._asked:
            return None
        part, blocks = self._asked.popleft(), await self._source.answer()
        if blocks.count > len(part):
            raise ValueError(f"the peer sent {blocks.count} blocks for {len(part)}")
        if blocks.count < len(part):
            self._unasked = range(0)
            while self._asked:  # The source may have more to carry, after these answers.
                self._asked.popleft()
                await self._source.answer()
        self._chunk_blocks = max(CHUNK_BYTES * blocks.count // max(len(blocks.data), 1), 1)
        self._num_ahead = CHUNKS_AHEAD
        return part.start, blocks
