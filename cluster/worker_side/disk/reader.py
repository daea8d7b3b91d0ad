"""Reads one prompt's blocks from their files, for this worker's cache or for a peer."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor

from warmfleet.cluster.link.messages import Blocks, WantBlocks, WantState
from warmfleet.cluster.worker_side.disk.direct import new_buffer
from warmfleet.cluster.worker_side.disk.folder import Folder
from warmfleet.cluster.worker_side.disk.run_file import Provenance
from warmfleet.worker.cache.disk import Entry
from warmfleet.worker.scheduling.disk_planner import Read, Stored

Piece = tuple[Entry, range]  # Some blocks of a run, counted from its first


class DiskReader:
    """An answer stops short at the first file that cannot be read, which `on_loss` is told of."""

    def __init__(
        self,
        folder: Folder,
        stored: Stored,
        provenance: Provenance,
        threads: Executor,
        on_loss: Callable[[Entry, OSError], None],
    ) -> None:
        self.stored = stored
        self._folder, self._provenance = folder, provenance
        self._threads, self._on_loss = threads, on_loss

    async def read(self, wanted: WantBlocks | WantState) -> Blocks:
        loop, pieces = asyncio.get_running_loop(), self._pieces(wanted)
        count, data, loss = await loop.run_in_executor(self._threads, self._read, pieces)
        if loss:
            self._on_loss(*loss)
        is_state = isinstance(wanted, WantState) and not loss
        return Blocks(count, data, self.stored.num_tokens if is_state else 0)  # type: ignore[arg-type]

    def _pieces(self, wanted: WantBlocks | WantState) -> list[Piece]:
        stored, stop = self.stored, wanted.first + wanted.count
        if isinstance(wanted, WantState):
            assert stored.state
            return [(stored.state, range(stored.state.run.num_blocks)[wanted.first : stop])]
        pieces, stop = [], min(stop, stored.num_blocks)
        for entry in reversed(stored.runs):  # Each is left where the next one branches off.
            if (start := max(entry.start, wanted.first)) < stop:
                pieces.append((entry, range(start - entry.run.first, stop - entry.run.first)))
                stop = start
        return pieces[::-1]

    def _read(self, pieces: list[Piece]) -> tuple[int, memoryview, tuple[Entry, OSError] | None]:
        run_format, size = self._folder.format, self._folder.format.block_bytes
        data, count = new_buffer(size * sum(len(part) for _, part in pieces)), 0
        for entry, part in pieces:
            assert entry.name
            into = data[count * size : (count + len(part)) * size]
            try:
                path = self._folder.file(entry.name)
                run_format.read(path, entry.run, self._provenance, part.start, into)
            except OSError as error:
                return count, data[: count * size], (entry, error)
            count += len(part)
        return count, data, None


class DiskSource:
    """The `Source` of a waiting prompt. It raises TimeoutError once that has waited long enough."""

    def __init__(self, reader: DiskReader, read: Read) -> None:
        self.num_blocks, self.waited_s = 0, 0.0
        self._reader, self._read = reader, read
        self._answers: deque[asyncio.Task[Blocks]] = deque()

    def ask(self, wanted: WantBlocks | WantState) -> None:
        self._answers.append(asyncio.create_task(self._reader.read(wanted)))

    async def answer(self) -> Blocks:
        clock = asyncio.get_running_loop().time
        started_s = clock()
        try:
            async with asyncio.timeout(self._read.patience_s - self.waited_s):
                blocks = await self._answers.popleft()
        finally:
            self.waited_s += clock() - started_s
        self.num_blocks += blocks.count
        return Blocks(0, b"") if self._read.is_over else blocks

    def close(self) -> None:
        for task in self._answers:
            task.cancel()
