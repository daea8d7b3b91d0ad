"""A request's state inside the engine: one `SeqGroup`, and one `Seq` for each of its choices."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Literal, overload

from warmfleet.worker.cache.attachments import HIDDEN, NOTHING, Attachments, BlockIds
from warmfleet.worker.cache.prefix import Lease
from warmfleet.worker.cache.states import PendingSave
from warmfleet.worker.protocol import Choice, Request, root_hash
from warmfleet.worker.scheduling.marks import Marks
from warmfleet.worker.scheduling.tenancy import Tenancy
from warmfleet.worker.step import Draw, Save

# An "attached" choice leaves the prompt to a sibling, and joins the queue once that is computed.
State = Literal["attached", "waiting", "running", "paused", "done"]


def count_common(ours: Sequence[int], theirs: Sequence[int]) -> int:
    """Count the leading blocks that two prompts share, by their chained hashes."""
    blocks = range(min(len(ours), len(theirs)))
    return bisect_left(blocks, True, key=lambda index: ours[index] != theirs[index])


class History(Sequence[int]):
    """A prompt and what follows it, as one sequence. The prompt is shared, never copied."""

    __slots__ = ("generated", "num_prompt", "prompt")

    def __init__(self, prompt: Sequence[int], generated: Sequence[int]) -> None:
        self.prompt = prompt
        self.num_prompt = len(prompt)
        self.generated = list(generated)

    def __len__(self) -> int:
        return self.num_prompt + len(self.generated)

    def __iter__(self) -> Iterator[int]:
        return chain(self.prompt, self.generated)

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[int]: ...
    def __getitem__(self, index: int | slice) -> int | Sequence[int]:
        split = self.num_prompt
        if not isinstance(index, slice):
            index = range(split + len(self.generated))[index]
            return self.prompt[index] if index < split else self.generated[index - split]
        start, stop, stride = index.indices(split + len(self.generated))
        assert stride == 1, "slices of a history are contiguous"
        if stop <= split:
            return self.prompt[start:stop]
        if start >= split:
            return self.generated[start - split : stop - split]
        return [*self.prompt[start:], *self.generated[: stop - split]]


class SeqGroup:
    """One request: the choices that share its prompt, and what they have in common."""

    def __init__(self, request: Request, tenancy: Tenancy | None = None) -> None:
        self.id = request.id
        self.request = request
        self.tenancy = tenancy or Tenancy(request.tenant, request.weight)
        # A request that opts out of the cache has a namespace of its own, which ends with it. Its
        # choices thus share the prompt, and it survives a preemption, like any other.
        self.root = request.root if request.cache_prompt else root_hash("private", str(request.id))
        self.stop_tokens = frozenset(request.sampling.stop_token_ids)
        self.seqs: dict[int, Seq] = {}  # By choice, until each is done and has left its blocks.
        # The eviction policy's class for this prompt, set at its first admission.
        self.kind: int | None = None
        self.marks: Marks | None = None  # Likewise, for a model with states.
        self.packed_prompt: bytes | None = None  # Its key in a `PromptOrder`, once it has waited.
        self.next_score = 1  # The first prompt position whose score no step has been asked for.
        self.paused = False
        self.num_pulled: int | None = None  # Its hit from a peer, when it turned to the disk
        self.has_nan = False  # Whether its logits had NaN, so that its KV may have too

    @property
    def lacks_scores(self) -> bool:
        request = self.request
        return request.prompt_logprobs is not None and self.next_score < len(request.tokens)

    def blocks_in_common(self, other: "SeqGroup") -> int:
        return count_common(self.request.hashes, other.request.hashes)

    @property
    def needs(self) -> Attachments:
        return HIDDEN if self.lacks_scores else NOTHING


class Seq:
    """One choice's tokens, and how far they are computed."""

    def __init__(
        self, sequence_id: int, group: SeqGroup, choice: Choice, max_model_len: int
    ) -> None:
        request = group.request
        self.id = sequence_id  # Ids grow with the time of arrival.
        self.group = group
        self.choice = choice.number
        self.tokens = History(request.tokens, choice.resumed)
        self.max_length = min(len(request.tokens) + request.sampling.max_tokens, max_model_len)
        draw = Draw(sequence_id, choice.number, len(request.tokens), request.sampling)
        self.draws: tuple[Draw, ...] = (draw,) if len(self.tokens) < self.max_length else ()
        # An answer's last token is sampled but never fed to the model, so it has no KV.
        self.max_computed = self.max_length - 1 if self.draws else len(self.tokens)
        self.state: State = "attached"
        self.rank: tuple[float, int] = (request.priority, sequence_id)  # Lower goes first.
        self.num_overtaken = 0
        self.num_steps_next = 0  # The steps for which it has been next in turn among the tenants
        # The blocks that it is charged for while it runs, and is expected to need while it waits
        self.footprint = 0.0
        self.attached: list[Seq] = []
        self.lease: Lease | None = None
        self.block_ids: BlockIds = array("i")  # The lease's own array.
        self.state_ids: Sequence[int] = ()  # Likewise.
        self.saves: list[PendingSave] = []  # In order of position.
        self.draft_saves: Sequence[Save] = ()  # Its recurrent state before each token in a draft
        self.keeps_hidden = False  # Whether the lease needs HIDDEN, which every step asks.
        self.claimed_s = 0.0  # When it was last admitted.
        self.has_read = False  # Whether it has waited for the disk since then.
        self.is_just_claimed = False  # Whether no span has been planned since its admission.
        self.num_waits = 0  # The steps that its next chunk has sat out,
        self.awaited: BlockIds = array("i")  # while these blocks were being copied.
        self.prefill_stop = 0  # Its length when it was last admitted.
        self.num_launched = 0  # Positions that are cached, computed or being computed.
        self.num_computed = 0  # Those of them that are not in flight.
        self.num_seen = 0  # Positions that it had before it last gave up its blocks.

    @property
    def num_left(self) -> int:
        """How many positions of a running prompt are still to be computed, or to be scored."""
        group, num_left = self.group, self.prefill_stop - self.num_launched
        if group.lacks_scores:
            return max(num_left, self.tokens.num_prompt - group.next_score)
        return num_left
