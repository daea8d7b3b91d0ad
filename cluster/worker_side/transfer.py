"""Moves KV between workers: a pull before a request, and a leaving worker's hottest prefixes."""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from weakref import WeakValueDictionary

from msgspec.structs import replace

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
from warmfleet.cluster.worker_side.chunks import CHUNKS_AHEAD, PeerSource, checksum
from warmfleet.cluster.worker_side.disk.reader import DiskReader
from warmfleet.cluster.worker_side.disk.tier import DiskTier
from warmfleet.cluster.worker_side.engine_thread import EngineThread
from warmfleet.cluster.worker_side.intake import Haul, Intake, Prefix
from warmfleet.cluster.worker_side.rates import PullRate
from warmfleet.worker.engine import Engine
from warmfleet.worker.protocol import Capacity, Request, hash_blocks
from warmfleet.worker.step import Parcel

log = logging.getLogger(__name__)

# Each has chunks in the links' buffers. The bound is by holder, so a frozen one delays no other.
_MAX_PULLS_FROM_ONE_HOLDER = 4
_ADOPT_TIMEOUT_S = 10.0


def prefix_to_pull(request: Request, num_blocks: int, block_size: int, state_blocks: int) -> Prefix:
    """The index places a state only to the block, so the holder is left to find the token."""
    stop = num_blocks * block_size
    if state_blocks:
        stop = min(stop + block_size, len(request.tokens)) - 1
    return Prefix(request.root, request.tokens, request.hashes).cut(stop, block_size)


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
        self.intake = Intake(engine, capacity.block_size, state_blocks)
        self.disk: DiskTier | None = None  # Peers may pull from it too.
        self._turns: WeakValueDictionary[Address, asyncio.Semaphore] = WeakValueDictionary()
        self.rate = PullRate()

    async def pull(
        self, holder: Address, prefix: Prefix, request_id: int | None, timeout_s: float
    ) -> None:
        """Fetch what this worker lacks of a prefix. What has not come in time gets computed."""
        first = await self._engine.call(lambda engine: engine.cached_blocks(*prefix))
        haul = Haul(len(prefix.hashes) - first + self._state_blocks)
        if not haul.wanted:
            return
        clock = asyncio.get_running_loop().time
        started_s = clock()
        turn = self._turns.setdefault(holder, asyncio.Semaphore(_MAX_PULLS_FROM_ONE_HOLDER))
        try:
            async with asyncio.timeout(timeout_s), turn:
                with closing(await connect(holder, self._credentials)) as link:
                    link.send(
                        Pull(self._layout, prefix.root, prefix.tokens, request_id is not None)
                    )
                    await self.intake.fetch(PeerSource(link), prefix, first, request_id, haul)
        except (*LINK_ERRORS, ValueError) as error:
            log.warning("A pull from %s:%d ended early: %r", *holder, error)
        size = self._capacity.block_size
        # A hand-over's pulls end with a leaving worker, and mislead.
        if request_id is not None and haul.wanted:
            self.rate.add(haul.wanted * size, haul.taken * size, started_s, clock())

    async def serve_pull(self, link: Link, pull: Pull) -> None:
        """Answer a peer's requests for chunks until it hangs up. The engine compares the tokens."""
        if pull.layout != self._layout:
            log.warning("A peer wants KV laid out as %r, not %r", pull.layout, self._layout)
            return
        prefix = self._prefix(pull.root, pull.tokens)
        reader = await self.disk.open(prefix) if self.disk else None
        answers: deque[asyncio.Task[None]] = deque()
        sent: list[range] = []  # Of KV

        async def answer(wanted: WantBlocks | WantState, before: asyncio.Task[None] | None) -> None:
            blocks = await self._gather(prefix, wanted, reader)
            blocks = replace(blocks, checksum=await asyncio.to_thread(checksum, blocks))
            if before:
                await before
            link.send(blocks)
            if isinstance(wanted, WantBlocks) and blocks.count:
                sent.append(range(wanted.first, wanted.first + blocks.count))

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
            if pull.moves and sent:
                given = prefix.root, prefix.tokens, prefix.hashes[: sent[-1].stop], sent[0].start
                self._engine.post(lambda engine: engine.give_up(*given))

    async def _gather(
        self, prefix: Prefix, wanted: WantBlocks | WantState, disk: DiskReader | None
    ) -> Blocks:
        """Take from memory what it has, and the rest from the disk."""
        if disk and disk.stored.state and isinstance(wanted, WantState):
            return await disk.read(wanted)
        part = range(wanted.first, wanted.first + wanted.count)
        blocks = await self.intake.staging.read(part, partial(_export_blocks, prefix, wanted))
        if not (disk and isinstance(wanted, WantBlocks) and (rest := part[blocks.count :])):
            return blocks
        more = await disk.read(WantBlocks(rest.start, len(rest)))
        return Blocks(blocks.count + more.count, b"".join([blocks.data, more.data]))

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
