"""The connection to Redis, the names of its keys, and whether it works."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from math import inf
from urllib.parse import urlsplit

from redis import exceptions as errors
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from warmfleet.cluster.store.tables import IndexTable, LedgerTable

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
RETRY_S = 0.5
TIMEOUT_S = 2.0
_LOG_LOSS_EVERY_S = 60.0
_CALM_S = 3.0  # An outage ends when nothing has failed for this long, so that it is logged once.

# What is wrong with Redis, by the class of its error or by words in it. The first match counts.
_CAUSES: tuple[tuple[str, tuple[type[Exception], ...], tuple[str, ...]], ...] = (
    (
        "refuses the password, or needs one (WARMFLEET_REDIS_PASSWORD)",
        (errors.AuthenticationError,),
        ("WRONGPASS",),
    ),
    (
        "is in Cluster mode, which warmfleet does not support",
        (errors.ClusterError, errors.ClusterCrossSlotError, errors.AskError),
        ("cluster mode",),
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
    return "refuses a command"


class Store:
    """Owns a replica's connection to Redis, and which of the jobs that use it are failing.

    With no URL, it behaves as a Redis that is always down.
    """

    def __init__(self, url: str | None, password: str | None, cluster_name: str) -> None:
        self.configured = url is not None
        self.place = urlsplit(url or "").netloc.rpartition("@")[2] or url
        self._prefix = f"warmfleet:v{FORMAT_VERSION}:{cluster_name}"
        self._failing: set[str] = set()
        self._logged: set[str] = set()  # The causes that this outage has had.
        self._failed_s = 0.0
        self._logged_loss_s = -inf
        self._open(url or "redis://unused.invalid", password)

    def _open(self, url: str, password: str | None) -> None:
        self.redis = Redis.from_url(
            url,
            password=password,
            socket_timeout=TIMEOUT_S,
            socket_connect_timeout=TIMEOUT_S,
            retry=Retry(NoBackoff(), 0),
        )
        self.index = IndexTable(self.redis, self.key)
        self.ledger = LedgerTable(self.redis, self.key)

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
        except (errors.RedisError, OSError) as error:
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
