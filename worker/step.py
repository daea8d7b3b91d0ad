"""One step's work, as the scheduler hands it to a runner. Plain data, with no tensors.

A runner behaves as if it did everything in order: earlier steps, then this step's copies one by
one, then its spans, then its scorings. It may overlap whatever does not depend on each other.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

from warmfleet.worker.protocol import Request, Sampling, Score

Tier = Literal["device", "host"]
Bytes = bytes | memoryview


class Place(NamedTuple):
    tier: Tier
    block_id: int


class StateShape(NamedTuple):
    """What recurrent and window layers keep of a sequence, in blocks.

    A state is the recurrent blocks, followed by the window's rows in order. Row r has the window
    layers' KV for the same positions as a sequence's block r has the full layers'.
    """

    recurrent_blocks: int = 0
    window: int = 0  # The positions that a token sees, its own included.
    row_blocks: int = 0

    def first_row(self, position: int, block_size: int) -> int:
        """The first row that the token at `position` sees."""
        return max(position - self.window + 1, 0) // block_size

    def num_blocks(self, position: int, block_size: int) -> int:
        """The size of the state from which the token at `position` is computed."""
        num_rows = -(-position // block_size) - self.first_row(position, block_size)
        return self.recurrent_blocks + num_rows * self.row_blocks


STATELESS = StateShape()


class Copy(NamedTuple):
    """Copy a whole block, for all layers."""

    source: Place
    target: Place
    hidden: bool = False  # Its final hidden states go with it.


class Draw(NamedTuple):
    """Sample the token at a span's `stop`, for one sequence."""

    sequence_id: int
    choice: int
    num_prompt_tokens: int
    sampling: Sampling


class Save(NamedTuple):
    """Write the recurrent state, as it is after `position` tokens, to blocks of its own."""

    position: int
    block_ids: Sequence[int]


class Span(NamedTuple):
    """Compute positions [start, stop) of one sequence."""

    sequence_id: int
    # The sequence from position 0, up to the draft. It is one short when its last token is being
    # drawn by the step in flight: the runner takes it from there. It may grow after `launch`.
    tokens: Sequence[int]
    start: int
    stop: int
    block_ids: Sequence[int]  # Device blocks from position 0, covering at least `stop`.
    draws: Sequence[Draw] = ()  # Several when choices fork from one prompt.
    keep_hidden: bool = False  # Store the final hidden states with the blocks.
    # Its state, read only during `launch`. The last row is that of `stop - 1`, and the first is no
    # later than what `start` sees. At position 0 the recurrent blocks hold anything.
    state_ids: Sequence[int] = ()
    saves: Sequence[Save] = ()  # In order, after `start` and no later than `stop`.
    draft: Sequence[int] = ()  # Guessed tokens for its last positions, as in `DraftingRunner`


class Scoring(NamedTuple):
    """Score tokens[start:stop] from stored hidden states: token i from position i - 1."""

    tokens: Sequence[int]
    start: int
    stop: int
    block_ids: Sequence[int]
    num_top: int


class Step(NamedTuple):
    copies: list[Copy]
    spans: list[Span]
    scorings: list[Scoring]


# An error that fails nothing: the step could not wait for this draw. The sequence queues again.
LATE = "late"


class Drawn(NamedTuple):
    token: int
    score: Score | None = None
    error: str | None = None  # Its grammar failed, or its logits had NaN. The token means nothing.


class StepResult(NamedTuple):
    drawn: list[Drawn]  # One for each draw, in the order of the spans.
    scores: list[list[Score]]  # One list for each scoring.


class Runner(Protocol):
    """Holds the tensors and does the arithmetic.

    It may also have `is_copying(block_ids)`, which says whether those device blocks are still being
    copied, and a `hidden_store`, as in `cache/hidden_budget.py`. Without the first, a prompt waits
    one step for its copies. Without the second, hidden states have no bound.
    """

    num_blocks: int
    num_host_blocks: int
    overlaps: bool  # Whether it pays to launch a step before collecting the one before.
    state_shape: StateShape  # A runner that lacks this has no states.

    def ready(self, sampling: Sampling) -> bool:
        """Whether a request with a grammar can start without stalling a step."""

    def launch(self, step: Step) -> None:
        """Start a step. At most one earlier step may still be uncollected."""

    def collect(self) -> StepResult:
        """Wait for the oldest step in flight."""

    def release(self, sequence_id: int) -> None:
        """Forget a sequence's sampling state, which its tokens can always rebuild."""

    def read_blocks(self, places: Sequence[Place]) -> bytes:
        """Return these blocks' contents, for a peer."""

    def write_blocks(self, block_ids: Sequence[int], data: bytes) -> None:
        """Fill device blocks from a peer's `read_blocks`. A wrong size is a ValueError."""


class PacingRunner(Runner, Protocol):
    """A runner that keeps costly grammars out of its steps. It may lack any of these methods."""

    def expect(self, request: Request, histories: Mapping[int, Sequence[int]]) -> None:
        """Learn of a new request whose sampling needs history, with its sequences' tokens by id.

        The tokens grow in place. What a sequence needs is held until its `release`.
        """

    def can_draw(self, sequence_id: int) -> bool:
        """Stands in for `ready`, for a waiting sequence with a grammar that was expected."""

    def unready(self) -> Collection[int]:
        """The sequences that cannot draw in the next step. Those that are running sit it out.

        It is called once before each step is planned, even with nothing running, and starts the
        work that they wait for.
        """


MAX_DRAFTED_ROWS = 256  # The most positions in a step that has drafts


class DraftingRunner(Runner, Protocol):
    """A runner that checks drafts. One that lacks `forced` is never given any.

    In a step with drafts, each span is one token and its draft, and has one draw. That is made
    after the token and after each drafted one, so the result has `len(draft) + 1` entries for the
    span. Those after the first that differs from the draft mean nothing. The step is collected
    before the next is launched.
    """

    def forced(self, sequence_id: int) -> Sequence[int] | None:
        """The tokens with which a sequence's grammar must go on. None forbids a draft for now."""


class Parcel(Protocol):
    """A buffer for blocks on their way to or from a peer. It has one user at a time.

    Its methods wait until the device is done with it, so they are for another thread than the
    engine's.
    """

    max_blocks: int
    block_bytes: int

    def fill(self, num_blocks: int, data: Bytes) -> None:
        """Put in what a peer has sent. A wrong size is a ValueError."""

    def take(self, num_blocks: int) -> Bytes:
        """Return a copy of the blocks that were packed."""


class ParcelRunner(Runner, Protocol):
    """A runner through which a pull waits for nothing. One that lacks `parcels` is not.

    These methods only queue work, in order with the steps, and may be called with one in flight.
    """

    parcels: Sequence[Parcel]

    def copy_blocks(self, copies: Sequence[Copy], overwritten: Sequence[int]) -> None:
        """Make copies outside a step. `overwritten` are the device blocks that are written next."""

    def pack(self, places: Sequence[Place], parcel: Parcel) -> None:
        """Copy blocks to the start of a parcel."""

    def unpack(self, block_ids: Sequence[int], parcel: Parcel, first: int) -> None:
        """Fill device blocks from a parcel, starting at its block `first`."""
