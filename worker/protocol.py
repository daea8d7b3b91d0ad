"""What routers and workers say to each other, and the block hash that both compute.

These are named tuples of plain values, so they are frozen and pack as msgpack arrays. They travel
inside the messages of `cluster/link/messages.py`, which says how a field may be added.
"""

from array import array
from collections.abc import Sequence
from hashlib import blake2b
from typing import Literal, NamedTuple

PROTOCOL_VERSION = 3

FinishReason = Literal["stop", "length"]

NEAR_TOKENS = 8  # Marks, breakpoints and states that lie this close stand for each other.
MAX_DRAFT_TOKENS = 63  # Of one sequence in one step


def root_hash(*fields: str) -> bytes:
    """Name a cache namespace: the model's identity, the tenant's namespace and the salt."""
    digest = blake2b(digest_size=32)
    for field in fields:
        data = field.encode("utf-8", "surrogatepass")
        digest.update(len(data).to_bytes(8, "little") + data)
    return digest.digest()


def hash_blocks(parent: bytes | int, tokens: Sequence[int], block_size: int) -> list[int]:
    """Hash each whole block of `tokens`, chained from a root or from the block before them.

    64 bits are enough, since a hash only finds a candidate: the worker compares root and tokens.
    """
    link = parent if isinstance(parent, bytes) else parent.to_bytes(8, "little")
    data = array("I", tokens).tobytes()
    stride = 4 * block_size
    hashes = array("Q")
    for start in range(0, len(data) - stride + 1, stride):
        link = blake2b(link + data[start : start + stride], digest_size=8).digest()
        hashes.frombytes(link)
    return hashes.tolist()


def state_hash(block_hash: int) -> int:
    """Name, for the index, any state whose last whole block has this hash."""
    return block_hash ^ 0x9E3779B97F4A7C15


def disk_hash(block_hash: int) -> int:
    """Name, for the index, the disk's copy of a block or a state."""
    return block_hash ^ 0xC2B2AE3D27D4EB4F


class Sampling(NamedTuple):
    """How to choose each token. The router has filled in every default and checked every range."""

    max_tokens: int  # For each choice, resumed tokens included. 0 only computes the prompt.
    temperature: float = 0.0  # 0 is greedy.
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token.
    min_p: float = 0.0
    seed: int = 0  # From 0 to 2**63 - 1. Noise is a function of (seed, choice, position).
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Sequence[tuple[int, float]] = ()
    min_tokens: int = 0  # Stop tokens cannot be drawn before this many.
    stop_token_ids: Sequence[int] = ()  # Holds the model's end tokens, unless they are ignored.
    logprobs: int | None = None  # How many alternatives to list; None asks for no logprobs.
    grammar: str | None = None  # An llguidance grammar that the output must follow.

    @property
    def needs_history(self) -> bool:
        """Whether a draw must wait until the host has seen every earlier token."""
        penalties = (self.presence_penalty, self.frequency_penalty, self.repetition_penalty)
        return self.grammar is not None or penalties != (0, 0, 1)


class Choice(NamedTuple):
    """One of a request's `n` answers."""

    number: int
    resumed: Sequence[int] = ()  # Tokens that another worker generated before it was lost.


class Request(NamedTuple):
    id: int  # Unique on this worker.
    root: bytes
    tokens: Sequence[int]
    hashes: Sequence[int]  # hash_blocks(root, tokens, block_size)
    sampling: Sampling
    choices: Sequence[Choice] = (Choice(0),)
    prompt_logprobs: int | None = None  # Score the prompt, with this many alternatives.
    priority: int = 0  # Lower goes first, among its tenant's requests.
    cache_prompt: bool = True  # False neither reads the cache nor adds to it.
    retain_s: float = 0.0  # Keep the prefix ahead of others for this long.
    retain_tokens: int | None = None  # How much of it to keep; None is the whole prompt.
    displaced: bool = False  # Another worker had begun it, so it goes before those that wait here.
    # Where later prompts are likely to resume, in tokens. A model with states saves one at each.
    marks: Sequence[int] = ()
    tenant: str = "default"  # Whose share of the worker it uses.
    weight: float = 1.0  # The size of that share, against other tenants' weights.


class Score(NamedTuple):
    """A token's logprob under the model's own distribution, and the likeliest alternatives."""

    logprob: float
    top: Sequence[tuple[int, float]] = ()


class Admitted(NamedTuple):
    """The hit that `claim` measured, in tokens. Sent once a request, before its other news."""

    request_id: int
    device: int
    host: int
    peer: int  # Imported for this request: from a peer or, as far as `disk` says, from the disk.

    @property
    def cached(self) -> int:
        return self.device + self.host + self.peer

    @property
    def stateless(self) -> int:
        """The tokens after the hit whose KV was here too, but with no state to resume them."""
        return getattr(self, "num_stateless", 0)

    @property
    def retained(self) -> int:
        """The leading tokens that the worker has agreed to retain."""
        return getattr(self, "num_retained", 0)

    @property
    def disk(self) -> int:
        """How many of `peer` came from the worker's own disk."""
        return getattr(self, "num_disk", 0)


class DetailedHit(Admitted):
    """Holds an `Admitted`'s properties. They are no fields, since programs unpack one."""

    num_stateless: int
    num_retained: int
    num_disk: int


class PromptScores(NamedTuple):
    """Scores of the prompt's tokens from position `start` on. All precede the first output."""

    request_id: int
    start: int  # At least 1: the first token has no score.
    scores: Sequence[Score]


class Output(NamedTuple):
    request_id: int
    choice: int
    token: int | None  # None only ends a choice that has no token to give.
    finish: FinishReason | None = None  # With "stop", `token` is the stop token.
    score: Score | None = None


# The message of a failure that is the model's fault, and not the request's.
NOT_FINITE = (
    "The model computed NaN or infinity for this request. "
    "If its --dtype is float16, which overflows easily, bfloat16 may help."
)


class Failure(NamedTuple):
    """The worker has dropped a request."""

    request_id: int
    kind: Literal["invalid", "overloaded", "draining"]
    message: str


class Load(NamedTuple):
    """A worker's state after a step, over all routers. `total_` fields only grow."""

    num_running: int = 0
    num_waiting: int = 0
    queued_tokens: int = 0  # Prompt tokens that running and waiting requests have yet to compute.
    context_tokens: int = 0  # The summed lengths of running sequences.
    held_blocks: int = 0  # Device blocks that running requests hold.
    cached_blocks: int = 0  # Device blocks with reusable content, held or not.
    host_blocks: int = 0
    total_preemptions: int = 0
    prefill_tokens_per_s: float = 0.0  # Measured; 0 until there is a measurement.
    pull_tokens_per_s: float = 0.0  # Likewise for pulls, with the time to compute what they missed.


class DiskUse(NamedTuple):
    """The state of a worker's disk tier. With none, all is 0."""

    used_bytes: int = 0
    max_bytes: int = 0
    read_tokens_per_s: float = 0.0  # Measured; 0 until there is a measurement.


class Recomputed(NamedTuple):
    """A preemption, or later a chunk of the tokens that it makes a request compute again."""

    request_id: int
    num_tokens: int = 0
    num_preemptions: int = 0


class Drafted(NamedTuple):
    """One draft that the model has checked. The accepted tokens are among the step's outputs."""

    request_id: int
    num_tokens: int
    num_accepted: int


class Progress(NamedTuple):
    """What one engine step did. A reader takes the fields in this order."""

    admitted: list[Admitted]
    recomputed: list[Recomputed]
    prompt_scores: list[PromptScores]
    outputs: list[Output]
    failures: list[Failure]

    @property
    def drafts(self) -> Sequence[Drafted]:
        return getattr(self, "checked", ())


class DetailedProgress(Progress):
    """Holds `drafts`, which is no field, since programs unpack a `Progress`."""

    checked: list[Drafted]


class CacheEvents(NamedTuple):
    """The net change in the hashes of the whole blocks and states that a worker holds."""

    stored: list[int]
    evicted: list[int]


class Capacity(NamedTuple):
    """What a worker can hold. It is fixed for the worker's life."""

    block_size: int
    num_blocks: int
    num_host_blocks: int
    max_model_len: int
    max_running: int
