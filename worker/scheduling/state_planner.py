"""What the scheduler decides besides, for a model with recurrent or window layers.

A running sequence has a state of its own. Its window takes rows as it reaches them, and lets go of
those behind it. A span also saves the states at the marks that it passes, in blocks that are held
only until its step has landed. So a save can delay others by a step, and never preempts them.
"""

from bisect import bisect_right
from collections.abc import Sequence

from warmfleet.worker.cache.prefix import Lease, Match, PrefixCache
from warmfleet.worker.cache.states import StateCache
from warmfleet.worker.config import SchedulerConfig
from warmfleet.worker.scheduling.marks import Marks
from warmfleet.worker.scheduling.prompt_order import PromptOrder
from warmfleet.worker.scheduling.sequence import Seq
from warmfleet.worker.step import Save


class StatePlanner:
    def __init__(self, config: SchedulerConfig, cache: PrefixCache, states: StateCache) -> None:
        self._config, self._cache, self._pool, self._states = config, cache, cache.pool, states
        self.waiting = PromptOrder(cache.codec, config.block_size)

    # Memory.

    def admission_cost(self, num_cached: int, length: int) -> int:
        """Count a sequence's own state at its largest, and one more that it resumes or saves."""
        states, config = self._states, self._config
        rows = states.window_blocks(
            num_cached // config.block_size, length, config.max_batch_tokens
        )
        return states.shape.recurrent_blocks + rows + states.most_blocks(length)

    def owed(self, seq: Seq, length: int) -> int:
        """Rows that it lets go of are not counted against this: others may hold them too."""
        step_tokens = self._config.max_batch_tokens if seq.num_launched < seq.prefill_stop else 1
        return self._states.window_blocks(_lease(seq).num_rows, length, step_tokens)

    def longest_sequence(self, limit: int) -> int:
        """The most tokens, up to `limit`, with which a lone sequence can always be admitted."""
        size = self._config.block_size

        def cost(length: int) -> int:
            return -(-length // size) + self.admission_cost(0, length)

        longest = bisect_right(range(1, limit + 1), self._pool.num_blocks, key=cost)
        if not longest:
            raise ValueError(
                "the cache has no room for a request's state and a saved one: "
                f"--cache-tokens must be at least {cost(1) * size}"
            )
        return longest

    def saved_blocks(self, position: int) -> int:
        return self._states.num_blocks(position)

    def slide(self, seq: Seq) -> None:
        self._states.slide(_lease(seq), seq.num_launched)

    def reachable(self, seq: Seq, stop: int) -> int:
        """How far towards `stop` there is room for a sequence's window to go in one step."""
        if not (row_blocks := self._states.shape.row_blocks):
            return stop
        num_rows = _lease(seq).num_rows + self._pool.num_available // row_blocks
        return min(stop, num_rows * self._config.block_size)

    def chunk_cost(self, seq: Seq, stop: int) -> int:
        """Count the blocks that a span up to `stop` would take for its rows and its saves."""
        marks, states = _marks(seq), self._states
        num_rows = -(-stop // self._config.block_size) - _lease(seq).num_rows
        saved = [at for at in marks.within(seq.num_launched, stop) if marks.purposes[at] != "spare"]
        cost = num_rows * states.shape.row_blocks + sum(map(states.save_cost, saved))
        return min(cost, self._pool.num_available)

    def extend(self, seq: Seq, stop: int) -> None:
        self._states.extend(_lease(seq), stop)

    # Saved states.

    def claim(self, seq: Seq, match: Match, num_blocks: int, hashes: Sequence[int] | None) -> Lease:
        group, pool = seq.group, self._pool
        resumed = None if match.source is None else pool.states[match.source]
        was_parked = group.marks is not None and match.num_tokens == seq.num_seen
        if group.marks is None:
            group.marks = self._mark(seq, match)
        lease = self._states.claim(match, num_blocks, group.root, hashes, group.needs)
        if resumed and was_parked:
            group.marks.unpark(resumed)
        return lease

    def plan_saves(self, seq: Seq, stop: int) -> list[Save]:
        """Save what there is room for, of the marks in the span that is being planned."""
        marks, pool, pending = _marks(seq), self._pool, []
        for position in marks.within(seq.num_launched, stop):
            is_spare = marks.purposes[position] == "spare"
            room = len(pool.free) - pool.num_reserved if is_spare else pool.num_available
            if room >= max(self._states.save_cost(position), 1):
                pending.append(self._states.begin_save(_lease(seq), position))
        pending.sort()
        seq.saves += pending
        return [each.save for each in pending]

    def finish_saves(self, seq: Seq) -> None:
        """Offer the states that have landed. The sequence's KV has just been published."""
        marks = _marks(seq)
        while seq.saves and (position := seq.saves[0].save.position) <= seq.num_computed:
            pending = seq.saves.pop(0)
            if state := self._states.finish_save(_lease(seq), seq.tokens, pending, marks.turn):
                marks.saved(state, marks.purposes[position])

    def prefilled(self, seq: Seq) -> None:
        self.slide(seq)
        if seq.num_computed == seq.prefill_stop:
            _marks(seq).replace_last_turn()

    def leave(self, seq: Seq, kind: int) -> None:
        """Save the state that a sequence ends with, or stops at when it is preempted or paused."""
        marks, tokens, position = _marks(seq), seq.tokens, seq.num_computed
        # A failed grammar can leave a position computed for a token that was never accepted.
        is_sound = position <= (len(tokens) if self._config.cache_outputs else tokens.num_prompt)
        if (
            position
            and is_sound
            and (state := self._states.leave(_lease(seq), tokens, position, marks.turn))
        ):
            has_no_answer = position == tokens.num_prompt and not seq.group.seqs
            marks.saved(state, "spare" if has_no_answer else "turn")
        marks.release(kind)

    def foresee(self, seq: Seq) -> None:
        """Mark where waiting prompts part from this one, before its next span passes there."""
        marks, others = _marks(seq), self.waiting.parting_from(seq, seq.num_launched)
        forks = {self._num_shared(seq, other) for other in others if other.group is not seq.group}
        for position in sorted(forks):
            if position > seq.num_launched:
                marks.add_fork(position, marks.num_cached)

    def promise(self, leader: Seq, seq: Seq, match: Match) -> int:
        """Have a leader save a state for a sequence that shares its prompt's start.

        Return where that state will be, or 0 if the leader has nothing more to offer.
        """
        marks, shared = _marks(leader), self._num_shared(leader, seq)
        if shared > max(leader.num_launched, match.num_tokens):
            marks.add_fork(shared, match.num_tokens)
        coming = [it.save.position for it in leader.saves] + marks.within(
            leader.num_launched, shared
        )
        return max((at for at in coming if match.num_tokens < at <= shared), default=0)

    def _num_shared(self, leader: Seq, seq: Seq) -> int:
        """Count the tokens of a leader's prompt that another sequence could hit."""
        return min(self.waiting.num_shared(seq.group, leader.group), len(seq.tokens) - 1)

    def _mark(self, seq: Seq, match: Match) -> Marks:
        """Work out a request's marks at its first admission."""
        group, pool = seq.group, self._pool
        marks = Marks(group.request, pool, match.num_tokens)
        if match.num_stateless and match.num_tokens < seq.tokens.num_prompt:
            fork = min(match.num_tokens + match.num_stateless, seq.tokens.num_prompt)
            marks.add_fork(fork, match.num_tokens)
        if match.source is not None:
            marks.resume(pool.states[match.source])
        for node in self._cache.states_along(group.root, seq.tokens, match.path, match.num_tokens):
            if marks.purposes.get(pool.states[node].position, "spare") != "spare":
                marks.adopt(pool.states[node])
        return marks


def _lease(seq: Seq) -> Lease:
    assert seq.lease is not None
    return seq.lease


def _marks(seq: Seq) -> Marks:
    assert seq.group.marks is not None
    return seq.group.marks
