"""Lengthens a step's decodes with drafts, and takes back what the model then rejects.

Drafts get only what nobody else wants: a step with no prompt in it, and blocks that need no
preemption. Of all the sequences' guessed tokens, the likeliest go first, up to the number that
gives the most tokens for the step's time. That number is often 0.

A rejected token's KV is simply overwritten. A recurrent state cannot be taken back, so the span
saves one before each drafted token, and the sequence goes on from the last that holds.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, cast
from weakref import WeakValueDictionary

from warmfleet.worker.cache.order import AWAITED
from warmfleet.worker.cache.states import StateCache
from warmfleet.worker.drafting.corpus import CONTEXT, Corpus, PastAnswers
from warmfleet.worker.drafting.costs import StepCosts
from warmfleet.worker.drafting.guesser import Guess, Guesser
from warmfleet.worker.scheduling.sequence import Seq
from warmfleet.worker.step import MAX_DRAFTED_ROWS, STATELESS, DraftingRunner, Runner, Save, Span

if TYPE_CHECKING:
    from warmfleet.worker.scheduling.scheduler import Schedule, Scheduler

MAX_CROWD = 32  # With more sequences, guessing takes the host longer than it is likely to save.
MIN_GAIN = 1.03  # Less than this is within the error of the estimates.
MAX_SHARED_COST = 2.0  # In plain steps. One tenant's drafts slow another's streams no further.
MAX_INDEXED = 16_384  # A step starts no further guesser after this many tokens.
SAVES_SHARE = 16  # Recurrent states for drafts evict at most one block in this many.
MIN_REMEMBERED = 8  # A shorter answer is not worth its place.


class DraftPlanner:
    def __init__(self, scheduler: "Scheduler", runner: Runner, states: StateCache | None) -> None:
        self._scheduler, self._runner = scheduler, cast(DraftingRunner, runner)
        self._pool, self._size = scheduler.cache.pool, scheduler.config.block_size
        self._states, self._shape = states, states.shape if states else STATELESS
        self.costs, self.answers = StepCosts(), PastAnswers()
        self.guessers: dict[Seq, Guesser] = {}  # Only running sequences have one.
        self._prompts: WeakValueDictionary[int, Corpus] = WeakValueDictionary()  # By request
        self._num_indexed = 0  # The tokens that new guessers have read in this step

    def plan(self, schedule: "Schedule") -> None:
        seqs = schedule.decodes
        if not schedule.only_decodes or len(seqs) > MAX_CROWD or self.costs.needs_plain_step:
            return
        self._num_indexed = 0
        guesses = [self._guess(seq, span) for seq, span in zip(seqs, schedule.spans, strict=True)]
        num_for_saves = len(self._pool.free) + self._pool.num_blocks // SAVES_SHARE
        for index, count in self._choose(guesses, schedule.budget).items():
            seq, span = seqs[index], schedule.spans[index]
            if count := self._num_fitting(seq, count, num_for_saves):
                schedule.spans[index] = self._lengthen(seq, span, guesses[index].tokens[:count])
                schedule.num_drafted += count
                num_for_saves -= count * self._shape.recurrent_blocks
        schedule.budget -= schedule.num_drafted

    def rewind(self, seq: Seq, num_rejected: int) -> None:
        """Take the last positions off a sequence whose drafted span has landed."""
        lease, pool = seq.lease, self._pool
        assert lease is not None
        seq.num_launched -= num_rejected
        num_blocks = -(-seq.num_launched // self._size)
        pool.release(seq.block_ids[num_blocks:], AWAITED)
        del seq.block_ids[num_blocks:]
        if self._states:
            self._states.rewind(lease, seq.num_launched, seq.draft_saves)
            self._states.slide(lease, seq.num_launched)
            seq.draft_saves = ()

    def leave(self, seq: Seq) -> None:
        """A sequence gives up its blocks. Its answer is kept on the same terms as its KV."""
        self.guessers.pop(seq, None)
        group, tokens = seq.group, seq.tokens
        assert seq.lease is not None
        is_shared = group.request.cache_prompt and seq.lease.epoch == self._scheduler.cache.epoch
        if seq.state == "done" and is_shared and len(tokens.generated) >= MIN_REMEMBERED:
            self.answers.add(group.root, tokens[max(tokens.num_prompt - CONTEXT, 0) :])

    def reset(self) -> None:
        self.answers = PastAnswers()
        self.guessers.clear()  # They may be following one of those.

    def note_time(self, schedule: "Schedule", seconds: float) -> None:
        if schedule.only_decodes and len(seqs := schedule.decodes) <= MAX_CROWD:
            batch = tuple([seq.id for seq in seqs])
            self.costs.note(batch, len(seqs), schedule.num_drafted, seconds)

    def _guess(self, seq: Seq, span: Span) -> Guess:
        group, tokens = seq.group, seq.tokens
        if seq.num_computed < seq.prefill_stop:  # Its prompt's last chunk has yet to land.
            return Guess([], [])
        # Hidden states have a budget of their own, in which no further block is promised.
        end = len(seq.block_ids) * self._size if seq.keeps_hidden else seq.max_computed
        limit = min(self._scheduler.config.draft_tokens, min(end, seq.max_computed) - span.stop)
        forced = () if group.request.sampling.grammar is None else self._runner.forced(seq.id)
        if not limit or forced is None or not (guesser := self._guesser(seq)):
            return Guess([], [])
        unseen = span.stop - len(tokens)  # 1 if the step in flight is drawing the span's own token
        guess = guesser.guess(
            unseen + limit, group.stop_tokens, self.answers.of(group.root), forced
        )
        return Guess(guess.tokens[1:], guess.chances[1:]) if unseen else guess

    def _guesser(self, seq: Seq) -> Guesser | None:
        """A new one reads its whole sequence, so those of long prompts start in separate steps."""
        if seq not in self.guessers and self._num_indexed < MAX_INDEXED:
            request_id, tokens = seq.group.id, seq.tokens
            self._num_indexed += len(tokens)
            prompt = self._prompts.get(request_id) or Corpus(tokens.prompt)
            self._prompts[request_id] = prompt
            self.guessers[seq] = Guesser(tokens, tokens.num_prompt, prompt)
        return self.guessers.get(seq)

    def _choose(self, guesses: Sequence[Guess], budget: int) -> Counter[int]:
        """How many tokens of each guess to draft, by its index."""
        offers = [(-chance, index) for index, it in enumerate(guesses) for chance in it.chances]
        offers = sorted(offers)[: min(budget, MAX_DRAFTED_ROWS - len(guesses))]
        yields = accumulate([-chance for chance, _ in offers], initial=float(len(guesses)))
        costs = self.costs.curve(len(guesses), len(offers))
        best, best_rate = 0, len(guesses) * MIN_GAIN
        for count, (num_tokens, cost) in enumerate(zip(yields, costs, strict=True)):
            if cost > MAX_SHARED_COST and len(self._scheduler.tenancies.holders) > 1:
                break
            if num_tokens / cost > best_rate:
                best, best_rate = count, num_tokens / cost
        return Counter([index for _, index in offers[:best]])

    def _num_fitting(self, seq: Seq, count: int, num_for_saves: int) -> int:
        """The most drafted tokens, up to `count`, for which there are blocks."""
        while count:
            num_saved = count * self._shape.recurrent_blocks
            num_grown = self._num_lacking(seq, count) * (1 + self._shape.row_blocks)
            if num_saved <= num_for_saves and num_saved + num_grown <= self._pool.num_available:
                break
            count -= 1
        return count

    def _num_lacking(self, seq: Seq, count: int) -> int:
        return -(-(seq.num_launched + count) // self._size) - len(seq.block_ids)

    def _lengthen(self, seq: Seq, span: Span, draft: list[int]) -> Span:
        lease, stop = seq.lease, span.stop + len(draft)
        assert lease is not None
        num_lacking = self._num_lacking(seq, len(draft))
        if self._scheduler.copies:
            self._scheduler.copies.before_growth(num_lacking)
        seq.block_ids += self._pool.allocate_many(num_lacking)
        seq.num_launched = stop
        if self._states:
            self._states.slide(lease, span.start)
            self._states.extend(lease, stop)
        if size := self._shape.recurrent_blocks:
            positions = range(span.stop, stop)
            seq.draft_saves = [Save(at, self._pool.allocate_many(size)) for at in positions]
        return span._replace(stop=stop, saves=seq.draft_saves, draft=draft)
