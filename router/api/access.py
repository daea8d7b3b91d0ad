"""The access log: one line for each request. It never holds a prompt, a key or an error's text."""

import logging
import time
from dataclasses import dataclass, field

from warmfleet.router.api.tenants import Caller
from warmfleet.router.backend import Accounts, Sources

logger = logging.getLogger("warmfleet.access")

CLIENT_LEFT = 499
METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})
PROBES = frozenset({"/health", "/ping"})
POLLS = PROBES | {"/metrics", "/stats", "/", "/dashboard/{file}"}


@dataclass(slots=True)
class AccessEntry:
    """What became of one request. None is a stage that it did not reach."""

    id: str
    method: str
    route: str = "unknown"  # A pattern, since a path may hold the secret id of a stored response.
    caller: Caller | None = None
    status: int = CLIENT_LEFT  # Until a status is sent.
    error: int | None = None  # The status of what ended a response that had already begun.
    code: str | None = None
    prompt_tokens: int | None = None
    sources: Sources | None = None
    output_tokens: int | None = None
    worker: str | None = None
    thread_wait_s: float = 0.0
    queue_s: float | None = None
    first_token_s: float | None = None
    arrived_s: float = field(default_factory=time.monotonic)

    def end(self, accounts: Accounts | None) -> None:
        """Count the request if it was refused, and log it."""
        is_news_of_health = self.status == 503 and self.route in PROBES
        if accounts and self.status >= 400 and self.status != CLIENT_LEFT and not is_news_of_health:
            accounts.count_refusal(self.caller.tenant if self.caller else None, self.status)
        level = logging.DEBUG if self.status < 400 and self.route in POLLS else logging.INFO
        if logger.isEnabledFor(level):
            fields = self._fields()
            line = " ".join([f"{name}={value}" for name, value in fields.items()])
            logger.log(level, line, extra={"fields": fields})

    def _fields(self) -> dict[str, object]:
        caller = self.caller
        fields = {
            "id": self.id,
            "tenant": caller and caller.tenant,
            "key_id": (caller and caller.key_id) or None,
            "method": self.method if self.method in METHODS else "other",
            "route": self.route,
            "status": self.status,
            "error": self.error,
            "code": self.code,
            "prompt_tokens": self.prompt_tokens,
            **(self.sources._asdict() if self.sources else {}),
            "output_tokens": self.output_tokens,
            "thread_wait_ms": _in_ms(self.thread_wait_s or None),
            "queue_ms": _in_ms(self.queue_s),
            "first_token_ms": _in_ms(self.first_token_s),
            "total_ms": _in_ms(time.monotonic() - self.arrived_s),
            "worker": self.worker,
        }
        return {name: value for name, value in fields.items() if value is not None}


def _in_ms(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1000)
