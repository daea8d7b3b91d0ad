"""The connection to Redis, the names of its keys, and whether it works."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from math import inf
from typing import Any, cast
from urllib.parse import urlsplit

from redis import exceptions as errors
from redis.asyncio import Redis, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from warmfleet.cluster.store.tables import IndexTable, LedgerTable

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
RETRY_S = 0.5
TIMEOUT_S = 2.0
_LOG_LOSS_EVERY_S = 60.0
REDIS_ERRORS = (errors.RedisError, errors.RedisClusterException, OSError)
_CALM_S = 3.0  # An outage ends when nothing has failed for this long, so that it is logged once.

_NO_KNOWN_CAUSE = "refuses a command"
# What is wrong with Redis, by the class of its error or by words in it. The first match counts.
_CAUSES: tuple[tuple[str, tuple[type[Exception], ...], tuple[str, ...]], ...] = (
    (
        "refuses the password, or needs one (WARMFLEET_REDIS_PASSWORD)",
        (errors.AuthenticationError,),
        ("WRONGPASS",),
    ),
    (
        "is in Cluster mode, which has only database 0",
        (),
        ("cluster mode",),
    ),
    (
        "is a cluster that is down, or has slots with no node",
        (errors.ClusterError, errors.AskError, errors.TryAgainError, errors.RedisClusterException),
        (),
    ),
    (
        "is a read-only replica, and refuses writes",
        (errors.ReadOnlyError,),
        ("READONLY", "master -> replica"),
    ),
    ("has reached its maxmemory, and refuses writes", (errors.OutOfMemoryError,), ("OOM",)),
    ("cannot save to its disk, and refuses writes", (), ("MISCONF",)),
    ("has too few replicas, and refuses writes", (), ("NOREPLICAS",)),
    (
        "does not allow this user a command or a key (see its ACL)",
        (errors.NoPermissionError,),
        ("user executing the script", "ACL failure"),
    ),
    ("is loading its data", (errors.BusyLoadingError,), ()),
    ("does not answer", (errors.ConnectionError, errors.TimeoutError, OSError), ()),
)


def diagnose(error: Exception) -> str:
    """Say what is wrong, in words that follow "Redis" and quote no command."""
    text = str(error) if isinstance(error, errors.ResponseError) else ""
    for cause, classes, words in _CAUSES:
        if isinstance(error, classes) or any(word in text for word in words):
            return cause
    return _NO_KNOWN_CAUSE


class Store:
    """Owns a replica's connection to Redis, and which of the jobs that use it are failing.

    With no URL, it behaves as a Redis that is always down.
    """

    def __init__(self, url: str | None, password: str | None, cluster_name: str) -> None:
        self.configured = url is not None
        self.place = urlsplit(url or "").netloc.rpartition("@")[2] or url
        # The braces are a hash tag: in Cluster mode all keys share a slot, as scripts need.
        self._prefix = f"warmfleet:v{FORMAT_VERSION}:{{{cluster_name}}}"
        self._old_prefix = f"warmfleet:v1:{cluster_name}"
        self._knows_mode = False
        self._failing: set[str] = set()
        self._logged: set[str] = set()  # The causes that this outage has had.
        self._failed_s = 0.0
        self._logged_loss_s = -inf
        self._open(url or "redis://unused.invalid", password)

    def _open(self, url: str, password: str | None) -> None:
        self._url = url
        self._options: dict[str, Any] = {
            "password": password,
            "socket_timeout": TIMEOUT_S,
            "socket_connect_timeout": TIMEOUT_S,
        }
        single = Redis.from_url(url, retry=Retry(NoBackoff(), 0), **self._options)
        self._use(single, self._old_prefix)

    def _use(self, redis: Redis, old_prefix: str | None) -> None:
        self.redis = redis
        self.index = IndexTable(redis, self.key)
        self.ledger = LedgerTable(redis, self.key, old_prefix)

    async def connect(self) -> None:
        """Find out, once, whether the URL names one node of a cluster. If so, use the cluster."""
        if self._knows_mode:
            return
        try:
            await self.redis.execute_command("CLUSTER SLOTS")
            is_cluster = not self._url.startswith("unix:")
        except errors.ResponseError as error:
            if diagnose(error) != _NO_KNOWN_CAUSE and not isinstance(
                error, errors.NoPermissionError
            ):
                raise
            is_cluster = False  # Cluster mode is off, or this user may not ask.
        if is_cluster and not self._knows_mode:
            single, retry = self.redis, Retry(NoBackoff(), 1)
            cluster = RedisCluster.from_url(self._url, retry=retry, **self._options)
            # Format 1 never worked in Cluster mode, so there is none to read.
            self._use(cast(Redis, cluster), None)
            self._knows_mode = True
            await single.connection_pool.disconnect(inuse_connections=False)
        self._knows_mode = True

    async def read_memory(self) -> dict[str, Any]:
        """`INFO memory`, of the node that has our keys."""
        if not isinstance(cluster := cast(object, self.redis), RedisCluster):
            return await self.redis.info("memory")
        await cluster.initialize()
        return await cluster.info("memory", target_nodes=cluster.get_node_from_key(self._prefix))

    @property
    def up(self) -> bool:
        """Whether every job's last attempt worked. Redis may serve reads and refuse writes."""
        return self.configured and not self._failing

    def key(self, *parts: str) -> str:
        return ":".join((self._prefix, *parts))

    def log_loss(self, what: str) -> None:
        """Say what Redis has lost. One that is short of memory keeps evicting, so say it seldom."""
        now_s = asyncio.get_running_loop().time()
        if now_s - self._logged_loss_s >= _LOG_LOSS_EVERY_S:
            self._logged_loss_s = now_s
            log.warning("Redis at %s %s", self.place, what)

    @asynccontextmanager
    async def attempt(self, job: str = "") -> AsyncIterator[None]:
        """Try one round of a job. A failure ends it, is logged once an outage, and pauses."""
        assert self.configured
        if (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError  # One that came during a command can get lost in it.
        clock = asyncio.get_running_loop().time
        try:
            yield
        except REDIS_ERRORS as error:
            if (cause := diagnose(error)) not in self._logged:
                log.warning(
                    "Redis at %s %s. Requests are served; hit rates may fall. The error: %.200r",
                    *(self.place, cause, str(error)),
                )
            self._logged.add(cause)
            self._failing.add(job)
            self._failed_s = clock()
            await asyncio.sleep(RETRY_S)
        else:
            self._failing.discard(job)
            if self._logged and not self._failing and clock() - self._failed_s > _CALM_S:
                log.info("Redis at %s works again.", self.place)
                self._logged.clear()
