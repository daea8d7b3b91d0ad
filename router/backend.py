"""What the HTTP layer asks of the fleet: one kind of job, and one stream of news about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from warmfleet.router.counting.stats import Stats
from warmfleet.worker.protocol import Output, PromptScores, Sampling


class Refusal(Exception):
    """A request cannot be served. Each dialect words this in its own error format."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        retry_after_s: int | None = None,
        kind: str | None = None,  # OpenAI's `type`, where the status does not decide it.
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.code = code
        self.retry_after_s = retry_after_s
        self.kind = kind


class Sources(NamedTuple):
    """Where a prompt's tokens came from. The fields add up to its length."""

    device: int = 0
    host: int = 0
    peer: int = 0
    new: int = 0
    evicted: int = 0
    elsewhere: int = 0
    required: int = 0
    stateless: int = 0

    @property
    def cached(self) -> int:
        return self.device + self.host + self.peer


@dataclass(frozen=True)
class Job:
    """One prompt. The fields that `protocol.Request` shares mean the same here."""

    request_id: str  # For the log.
    tokens: Sequence[int]
    sampling: Sampling
    tenant: str = "default"  # Whose totals it goes to.
    namespace: str = ""  # Whose cache it reads.
    cache_salt: str = ""
    n: int = 1
    prompt_logprobs: int | None = None
    priority: int = 0
    cache_prompt: bool = True
    retain_s: float = 0.0
    retain_tokens: int | None = None
    timeout_s: float | None = None  # None is the server's own deadline.
    marks: Sequence[int] = ()


class Stream(Protocol):
    """A job in flight. It outlives the loss of a worker, and must be closed."""

    @property
    def worker_id(self) -> str:
        """This and `sources` are as first admitted, and are set once `read` has returned."""

    @property
    def sources(self) -> Sources: ...

    async def read(self) -> list[PromptScores | Output]:
        """Wait for news and return all there is; [] once every choice has ended. May refuse."""

    def count(self, num_tokens: int) -> None:
        """Book output tokens that the client's usage includes."""

    def stop(self, choice: int) -> None:
        """End one choice early, as at a stop string. Later reads have nothing more of it."""

    async def close(self) -> None:
        """Abort what still runs, and wait at most 50 ms for the booking to be stored.

        Call it before the response's last bytes. Calling it again does nothing.
        """


class Backend(Protocol):
    @property
    def max_model_len(self) -> int:
        """The most tokens, prompt and output together, that the workers take."""

    @property
    def healthy(self) -> bool: ...

    def submit(self, job: Job) -> Stream:
        """Route a job and send it, or raise a Refusal."""

    async def reset_cache(self) -> None: ...

    async def metrics(self) -> bytes:
        """The whole cluster's figures, in Prometheus's text format."""

    async def stats(self, tenant: str | None) -> Stats:
        """The body of /stats, with one tenant's totals, or with everyone's for None."""


class Vault(Protocol):
    """Holds opaque records for a while, for every router. It may lose any of them."""

    async def put(self, owner: str, name: str, parts: dict[str, bytes]) -> None:
        """Never refuses. If room is short, the owner who holds the most gives some up."""

    async def get(self, names: Sequence[str], parts: Sequence[str]) -> list[dict[str, bytes]]:
        """These parts of each record, or {} for one that is missing. May refuse."""

    async def delete(self, owner: str, name: str) -> None: ...
