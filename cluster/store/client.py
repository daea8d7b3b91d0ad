"""The connection to Redis, the names of its keys, and whether it answers."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
RETRY_S = 0.5
_TIMEOUT_S = 2.0


class Store:
    """With no URL, it behaves as a Redis that is always down."""

    def __init__(self, url: str | None, password: str | None, cluster_name: str) -> None:
        self.configured = url is not None
        self.up = self.configured
        self._place = urlsplit(url or "").netloc.rpartition("@")[2] or url
        self._prefix = f"warmfleet:v{FORMAT_VERSION}:{cluster_name}"
        self.redis = Redis.from_url(
            url or "redis://unused.invalid",
            password=password,
            socket_timeout=_TIMEOUT_S,
            socket_connect_timeout=_TIMEOUT_S,
            retry=Retry(NoBackoff(), 0),
        )

    def key(self, *parts: str) -> str:
        return ":".join((self._prefix, *parts))

    @asynccontextmanager
    async def attempt(self) -> AsyncIterator[None]:
        """Try some commands. A failure ends them, is logged once an outage, and pauses."""
        assert self.configured
        try:
            yield
        except (RedisError, OSError) as error:
            if self.up:
                log.warning(
                    "Redis at %s does not answer (%s). Requests are served; hit rates may fall.",
                    *(self._place, error),
                )
            self.up = False
            await asyncio.sleep(RETRY_S)
        else:
            if not self.up:
                log.info("Redis at %s answers again.", self._place)
            self.up = True
