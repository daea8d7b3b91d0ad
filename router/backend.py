"""What the HTTP layer asks of the fleet: one kind of job, and one stream of news about it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from warmfleet.router.api.tenants import Caller
from warmfleet.router.counting.stats import Stats, UsageReport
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
        headers: Mapping[str, str] = {},
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.code = code
        self.retry_after_s = retry_after_s
        self.kind = kind
        self.headers = headers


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
    disk: int = 0

    @property
    def cached(self) -> int:
        return self.device + self.host + self.disk + self.peer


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
    weight: float = 1.0
    block_hashes: Sequence[int] | None = None  # Only `Backend.prepare` sets them.


class Stream(Protocol):
    """A job in flight. It outlives the loss of a worker, and must be closed."""

    @property
    def worker_id(self) -> str:
        """This and `sources` are as first admitted, and are set once `read` has returned."""

    @property
    def sources(self) -> Sources: ...

    @property
    def retained_tokens(self) -> int:
        """The leading tokens that the worker agreed to retain. A stream may lack this."""

    @property
    def queue_s(self) -> float:
        """How long it waited to be admitted, or has waited so far. A stream may lack this."""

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

    def prepare(self, job: Job) -> Job:
        """Do the part of `submit` that grows with the prompt, on any thread. It may be lacking."""

    def submit(self, job: Job) -> Stream:
        """Route a job and send it, or raise a Refusal."""

    async def reset_cache(self) -> None: ...

    async def metrics(self) -> bytes:
        """The whole cluster's figures, in Prometheus's text format."""

    async def stats(self, tenant: str | None) -> Stats:
        """The body of /stats, with one tenant's totals, or with everyone's for None."""


class Permit(Protocol):
    """One request's place within its key's limits. It must be closed."""

    @property
    def headers(self) -> Mapping[str, str]:
        """OpenAI's rate-limit headers, for the response."""

    def spend(self, num_tokens: int) -> None:
        """Charge output tokens, as they are made."""

    def close(self, unused_tokens: int = 0) -> None:
        """End the request, and give back the tokens of any prompts that no worker admitted."""


class Accounts(Protocol):
    """What the fleet keeps about its callers."""

    async def admit(self, caller: Caller, num_tokens: int) -> Permit:
        """Charge a request and its prompts' tokens to the caller's key, or raise a 429."""

    def count_refusal(self, tenant: str | None, status: int) -> None:
        """Book a response with an error's status. None is a caller with no valid key."""

    async def usage(self, tenant: str | None, first: str | None, last: str | None) -> UsageReport:
        """One tenant's rows, or everyone's for None, between two days given as YYYY-MM-DD."""


class Vault(Protocol):
    """Holds opaque records for a while, for every router. It may lose any of them."""

    async def put(self, owner: str, name: str, parts: dict[str, bytes]) -> None:
        """Never refuses. If room is short, the owner who holds the most gives some up."""

    async def get(self, names: Sequence[str], parts: Sequence[str]) -> list[dict[str, bytes]]:
        """These parts of each record, or {} for one that is missing. May refuse."""

    async def delete(self, owner: str, name: str) -> None: ...
