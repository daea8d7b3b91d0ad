"""The taker's side of a pull's traffic: it asks for chunks ahead, and reads them in order."""

from collections import deque
from collections.abc import Callable

from warmfleet.cluster.link.connection import Link
from warmfleet.cluster.link.messages import BLOCKS, Blocks, WantBlocks, WantState

CHUNKS_AHEAD = 4  # So that the holder's read, the network and the taker's write all overlap
CHUNK_BYTES = 16 << 20
FIRST_CHUNK_BLOCKS = 8  # Its size tells how many blocks make a chunk.

Want = Callable[[int, int], WantBlocks | WantState]  # Takes the first block and their number.


class ChunkReader:
    def __init__(self, link: Link, want: Want, wanted: range) -> None:
        self._link, self._want, self._unasked = link, want, wanted
        self._asked: deque[range] = deque()
        self._chunk_blocks, self._num_ahead = FIRST_CHUNK_BLOCKS, 1

    async def read(self) -> tuple[int, Blocks] | None:
        """The next chunk and its first block. A short chunk is the last, and may be empty."""
        while self._unasked and len(self._asked) < self._num_ahead:
            part = self._unasked[: self._chunk_blocks]
            self._link.send(self._want(part.start, len(part)))
            self._asked.append(part)
            self._unasked = self._unasked[len(part) :]
        if not self._asked:
            return None
        part, blocks = self._asked.popleft(), await self._link.receive(BLOCKS)
        if blocks.count > len(part):
            raise ValueError(f"the peer sent {blocks.count} blocks for {len(part)}")
        if blocks.count < len(part):
            self._unasked = range(0)
            while self._asked:  # The link may have more to carry, after these answers.
                self._asked.popleft()
                await self._link.receive(BLOCKS)
        self._chunk_blocks = max(CHUNK_BYTES * blocks.count // max(len(blocks.data), 1), 1)
        self._num_ahead = CHUNKS_AHEAD
        return part.start, blocks
