"""Carries the index through Redis: a worker's loop publishes batches, and a router's follows them.

`router/routing/announcements.py` makes the decisions. These loops only keep time.
"""

import asyncio
from contextlib import suppress

from warmfleet.cluster.store.client import Store
from warmfleet.cluster.store.tables import Cursor
from warmfleet.router.routing.announcements import IndexFollower, IndexPublisher

_RENEW_S = 1.0  # A batch renews its worker's lease, so an idle worker sends empty ones.
_GATHER_S = 0.02  # A busy worker sends one batch for several steps.
_AUDIT_S = 1.0
_READ_WAIT_S = 0.5


async def publish(store: Store, publisher: IndexPublisher, changed: asyncio.Event) -> None:
    """Keep Redis's copy of a worker's set current. The worker sets `changed` when there is news."""
    while store.configured:
        was_applied = False
        async with store.attempt("publish"):
            await store.connect()
            if not store.up:  # Starting again copies the whole set, so see that Redis answers.
                await store.index.read_newest()
            was_applied = await store.index.publish(publisher.next_batch())
            if not was_applied:
                store.log_loss("has evicted, expired or lost this worker's index: rewriting.")
        if not was_applied:
            publisher.start_again()
        elif not publisher.has_news:
            changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_RENEW_S):
                    await changed.wait()
            await asyncio.sleep(_GATHER_S)


async def follow(store: Store, follower: IndexFollower) -> None:
    """Keep a router's mirror current, and give it up for as long as Redis cannot be read."""
    clock, audit_s, cursor = asyncio.get_running_loop().time, 0.0, None
    while store.configured:
        async with store.attempt("follow"):
            try:
                await store.connect()
                if cursor is None or clock() >= audit_s:
                    cursor, audit_s = await _audit(store, follower, cursor), clock() + _AUDIT_S
                for place, batch in await store.index.read_batches(cursor, _READ_WAIT_S):
                    cursor = place
                    if not follower.take_batch(batch):
                        await _reload(store, follower, batch.worker_id)
            except Exception:
                cursor = None
                follower.lose_touch()
                raise


async def _audit(store: Store, follower: IndexFollower, cursor: Cursor | None) -> Cursor:
    """Load the sets that the stream has not brought, and return where to read it from."""
    end, newest = await store.index.read_newest()
    behind = follower.audit(newest)
    for worker_id in behind:
        await _reload(store, follower, worker_id)
    return end if behind or cursor is None else cursor


async def _reload(store: Store, follower: IndexFollower, worker_id: str) -> None:
    if not follower.take_set(worker_id, await store.index.read_set(worker_id)):
        await store.index.revoke(worker_id)
