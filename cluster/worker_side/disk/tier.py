"""Does the disk planner's jobs, off the engine's thread and off the event loop.

Reads run side by side. All that changes the folder is a *chore*, and chores run one at a time and
in order, so a file is never made after the reset or the deletion that should remove it. No error of
the disk's goes further than a line in the log.
"""

import asyncio
import errno
import logging
from array import array
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from math import inf
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from warmfleet.cluster.background import Background
from warmfleet.cluster.link.messages import Blocks
from warmfleet.cluster.worker_side import chunks
from warmfleet.cluster.worker_side.disk.direct import zeros
from warmfleet.cluster.worker_side.disk.folder import Files, Folder
from warmfleet.cluster.worker_side.disk.reader import DiskReader, DiskSource
from warmfleet.cluster.worker_side.disk.run_file import Provenance, RunFormat, fingerprint
from warmfleet.cluster.worker_side.engine_thread import EngineThread
from warmfleet.cluster.worker_side.intake import Haul, Intake, Prefix
from warmfleet.worker.cache.disk import DiskRun, Entry
from warmfleet.worker.cache.exchange import ArrivingState
from warmfleet.worker.engine import Engine
from warmfleet.worker.scheduling.disk_planner import (
    Delete,
    DiskJob,
    DiskLimits,
    Read,
    Stored,
    Write,
)
from warmfleet.worker.step import Parcel

log = logging.getLogger(__name__)
T = TypeVar("T")

LOOK_EVERY_S = 2.0  # For a folder that has vanished, and for those that others have left
START_WAIT_S = 2.0  # After this long, a worker serves while its files are still being listed.
MAX_READS = 4
_REHEARSED_BYTES = 192 << 20
_ADOPTED_BLOCKS = 4096  # The engine takes files over in batches of this many blocks, between steps.
_LOG_EVERY_S = 60.0
_CLOCK_TICK_S = 0.001  # Serve's event loop counts whole milliseconds.


class DiskConfig(NamedTuple):
    base: Path  # The cluster's folder on this machine
    max_bytes: int
    model: str  # Names the weights, and the form in which they are served.
    workers_on_host: int = 1


class DiskTier:
    def __init__(
        self,
        thread: EngineThread,
        engine: Engine,
        intake: Intake,
        config: DiskConfig,
        worker_id: str,
    ) -> None:
        """The engine must be idle."""
        self._size, block_bytes = engine.capacity.block_size, engine.block_bytes
        meaning = fingerprint([config.model, engine.layout, self._size, block_bytes])
        run_format = RunFormat(meaning, self._size, block_bytes)
        self.folder = Folder(config.base, run_format, worker_id, config.workers_on_host)
        self.planner = engine.add_disk(DiskLimits(config.max_bytes, block_bytes))
        self._num_rehearsed = min(_REHEARSED_BYTES // block_bytes, engine.capacity.num_blocks)
        self._thread, self._intake, self._base = thread, intake, config.base
        self._loop = asyncio.get_running_loop()
        self._readers = ThreadPoolExecutor(chunks.CHUNKS_AHEAD, "disk-read")
        self._writer = ThreadPoolExecutor(1, "disk-write")
        self._read_turns = asyncio.Semaphore(MAX_READS)
        self._chores: asyncio.Queue[Callable[[], Awaitable[object]]] = asyncio.Queue()
        self._num_resets = 0  # Those whose files have been removed
        self._logged_s: dict[str, float] = {}

    async def start(self, tasks: Background) -> None:
        self._tasks, self._thread.on_disk_jobs = tasks, self._take
        tasks.start(self._do_chores())
        looked = self._in_turn(self._look_around)
        tasks.start(self._keep_looking())
        await asyncio.gather(asyncio.wait([looked], timeout=START_WAIT_S), self._rehearse())

    async def flush(self) -> None:
        """Wait for the writes of all that has been computed."""
        await self._thread.call(lambda _: None)
        await self._in_turn(lambda: asyncio.sleep(0))

    def reset(self) -> asyncio.Future[bool]:
        """Remove the files, which the engine has forgotten. The result is whether all went."""
        return self._in_turn(self._clear)

    def close(self) -> None:
        """The folder stays locked until a write that is under way has ended."""
        self._loop.run_in_executor(self._writer, self.folder.close)

    async def open(self, prefix: Prefix) -> DiskReader | None:
        """A reader for a peer's pull, if the disk has more of the prefix than memory."""

        def look_up(engine: Engine) -> Stored:
            stored = self.planner.lookup(*prefix[1:], len(prefix.tokens))
            if stored.state:
                has_more = stored.num_tokens > engine.resumable_tokens(*prefix[:2])
            else:
                has_more = stored.num_blocks > engine.cached_blocks(*prefix)
            return stored if has_more else Stored()

        stored = await self._thread.call(look_up)
        return self._reader(stored, prefix) if stored.runs else None

    def _take(self, jobs: Sequence[DiskJob]) -> None:
        for job in jobs:
            match job:
                case Read():
                    self._tasks.start(self._restore(job))
                case Write():
                    self._in_turn(partial(self._write_all, job))
                case Delete(names):
                    self._in_turn(partial(self._aside, self.folder.delete, names))

    # Reading.

    async def _rehearse(self) -> None:
        """Take zeros the way that a read goes, and drop them again.

        On a virtual machine, the first touch of the buffers and of a CPU's cache can take many
        times as long as the read, and the first prompts after a start would pay for that.
        """
        scratch, block_bytes = ArrivingState(), self.folder.format.block_bytes

        def store(part: range, data: bytes | Parcel, engine: Engine) -> bool:
            return engine.import_state_part(scratch, part, data)

        for parts in self._batches(range(self._num_rehearsed)):
            sizes = [len(part) * block_bytes for part in parts]
            buffers: list[Any] = await asyncio.to_thread(list, map(zeros, sizes))
            writes = []
            for part, data in zip(parts, buffers, strict=True):
                writes += await self._intake.staging.write(
                    part.start, Blocks(len(part), data), store
                )
            await asyncio.wait(writes)
        await self._thread.call(lambda engine: engine.cache.discard(scratch.root))

    def _reader(self, stored: Stored, prefix: Prefix) -> DiskReader:
        provenance = Provenance(prefix.root, array("I", prefix.tokens))
        return DiskReader(self.folder, stored, provenance, self._readers, self._lose)

    async def _restore(self, read: Read) -> None:
        request, stored = read.request, read.stored
        length = max(stored.num_tokens, stored.num_blocks * self._size)
        prefix = Prefix(request.root, request.tokens, request.hashes).cut(length, self._size)
        with closing(DiskSource(self._reader(stored, prefix), read)) as source:
            try:
                async with self._read_turns:
                    if not read.is_over:
                        await self._intake.fetch(source, prefix, read.first, request.id, Haul(1))
            except TimeoutError:
                self._warn("is slower than computing, so a prompt did not wait for it")
            except ValueError as error:
                self._warn("gave what the cache cannot take", error)
        # A file that has gone says nothing of the disk's speed.
        is_timed = source.num_blocks or source.waited_s >= read.patience_s - _CLOCK_TICK_S
        seconds = max(source.waited_s, _CLOCK_TICK_S) if is_timed else 0.0
        num_tokens = source.num_blocks * self._size
        self._thread.post(lambda _: self.planner.finish_read(read, num_tokens, seconds))

    def _lose(self, entry: Entry, error: OSError) -> None:
        if not entry.is_gone:
            self._warn("has a file that cannot be read, which is dropped", error)
            self._thread.post(lambda _: self.planner.catalog.remove(entry))

    # Chores.

    def _in_turn(self, chore: Callable[[], Awaitable[object]]) -> asyncio.Future[bool]:
        """Queue a chore. The result is whether the disk let it succeed."""
        done: asyncio.Future[bool] = self._loop.create_future()

        async def run() -> None:
            succeeded = False
            try:
                await chore()
                succeeded = True
            except OSError as error:
                self._warn("cannot be used", error)
            if not done.cancelled():
                done.set_result(succeeded)

        self._chores.put_nowait(run)
        return done

    async def _do_chores(self) -> None:
        while True:
            await (await self._chores.get())()

    async def _keep_looking(self) -> None:
        while True:
            await asyncio.sleep(LOOK_EVERY_S)
            await self._in_turn(self._look_around)

    async def _look_around(self) -> None:
        if await self._aside(self.folder.is_in_place):
            return await self._adopt(await self._aside(self.folder.take_over, self._loop.time()))
        if self.folder.path:
            self._warn("has vanished, and starts again")
            await self._thread.call(lambda _: self.planner.catalog.clear())
        await self._adopt(await self._aside(self.folder.claim))

    async def _adopt(self, files: Files) -> None:
        def adopt(batch: Files, _: Engine) -> None:
            self.planner.adopt(batch, self._num_resets)

        start = num_blocks = 0
        for stop, (_, run) in enumerate(files, 1):
            if (num_blocks := num_blocks + run.num_blocks) >= _ADOPTED_BLOCKS or stop == len(files):
                await self._thread.call(partial(adopt, files[start:stop]))
                start, num_blocks = stop, 0
        if files:
            log.info("The disk cache took over %d files in %s", len(files), self.folder.path)

    async def _clear(self) -> None:
        self._num_resets += 1
        await self._aside(self.folder.clear)

    async def _write_all(self, write: Write) -> None:
        def finish(entry: Entry, name: str | None, is_full: bool, _: Engine) -> None:
            self.planner.finish_write(entry, name, is_full)

        length = max(it.run.position or it.stop * self._size for it in write.entries)
        provenance = Provenance(write.root, array("I", write.tokens[:length]))
        for entry in write.entries:
            name, is_full, is_wanted = None, False, not entry.is_gone
            try:
                name = await self._write(provenance, write.hashes, entry.run) if is_wanted else None
            except OSError as error:
                is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
                self._warn("is full" if is_full else "cannot be written", error)
            told = self._thread.ask(partial(finish, entry, name, is_full))
            if is_wanted and not name:
                await told  # The planner calls off the runs that follow this one.
                with suppress(OSError):
                    await self._aside(self.folder.drop_draft)

    async def _write(
        self, provenance: Provenance, hashes: Sequence[int], run: DiskRun
    ) -> str | None:
        """Return the file's name, or None if the run has left memory."""
        folder, catalog, draft = self.folder, self.planner.catalog, self.folder.draft
        prefix = Prefix(*provenance, hashes)

        def export(part: range, into: Parcel | None, engine: Engine) -> Blocks:
            if not run.position:
                place = run.first + part.start, len(part)
                return Blocks(*engine.export_blocks(*prefix, *place, into))
            tokens = prefix.tokens[: run.position]
            return Blocks(*engine.export_state(prefix.root, tokens, part.start, len(part), into))

        def append(parts: Sequence[range], pieces: Sequence[Blocks]) -> None:
            folder.trim_foreign(catalog.max_bytes - catalog.num_bytes)
            for part, piece in zip(parts, pieces, strict=True):
                folder.format.append(draft, run, provenance, part.start, piece.data)

        def finish() -> str:
            folder.format.finish(draft, run)
            return folder.publish(draft)

        for parts in self._batches(range(run.num_blocks)):
            pieces = await asyncio.gather(*(self._intake.staging.read(it, export) for it in parts))
            if [piece.count for piece in pieces] != [*map(len, parts)]:
                return None
            await self._aside(append, parts, pieces)
        return await self._aside(finish)

    def _batches(self, blocks: range) -> list[list[range]]:
        """The engine hands out blocks only between steps, so ask for several parts at once."""
        size = max(chunks.CHUNK_BYTES // self.folder.format.block_bytes, 1)
        size, count = min(size, self._intake.staging.max_blocks or size), chunks.CHUNKS_AHEAD
        parts = [blocks[at : at + size] for at in blocks[::size]]
        return [parts[at : at + count] for at in range(0, len(parts), count)]

    def _aside(self, work: Callable[..., T], *arguments: object) -> Awaitable[T]:
        return self._loop.run_in_executor(self._writer, work, *arguments)

    def _warn(self, trouble: str, error: Exception | None = None) -> None:
        if self._loop.time() - self._logged_s.get(trouble, -inf) >= _LOG_EVERY_S:
            self._logged_s[trouble] = self._loop.time()
            log.warning(
                "The disk cache in %s %s%s", self._base, trouble, f": {error}" if error else "."
            )
