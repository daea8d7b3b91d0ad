"""The tasks that a replica runs beside its requests."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

log = logging.getLogger(__name__)


class Background:
    """Owns a replica's tasks. If one dies the replica is unhealthy, and Serve replaces it."""

    def __init__(self) -> None:
        self._tasks: dict[asyncio.Task[None], None] = {}
        self._failure: BaseException | None = None

    def start(self, job: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(job)
        self._tasks[task] = None
        task.add_done_callback(self._finish)
        return task

    def check_health(self) -> None:
        if self._failure:
            raise RuntimeError("a background task has died") from self._failure

    def cancel(self) -> list[asyncio.Task[None]]:
        """Cancel every task, and return them for a caller that wants to wait."""
        for task in self._tasks:
            task.cancel()
        return list(self._tasks)

    def _finish(self, task: asyncio.Task[None]) -> None:
        del self._tasks[task]
        if not task.cancelled() and (error := task.exception()):
            log.error("A background task has died", exc_info=error)
            self._failure = self._failure or error
