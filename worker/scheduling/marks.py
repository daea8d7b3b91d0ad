"""Where one request saves states, and which older states those replace.

A state costs as much memory as thousands of tokens of KV, so none is saved on a grid. A *mark* is a
position at which a later prompt is likely to resume:

- The router sends those that it knows from the chat template. The last is where the next turn
  resumes, if the answer is not sent back as it was generated.
- A fork, where cached KV went on but had no state, or where a waiting prompt parts from this
  one, has been asked for twice already.
- The prompt's last token but one serves a repeat, and its end serves further choices.

A mark that adds little to the one before it is *spare*. It is saved only in memory that nothing
else wants, and is the first to leave unless somebody resumes there.
"""

from typing import Literal

from warmfleet.worker.cache.attachments import SavedState, TurnStates
from warmfleet.worker.cache.order import AWAITED, SPENT
from warmfleet.worker.cache.pool import BlockPool
from warmfleet.worker.protocol import NEAR_TOKENS, Request

MIN_FORK_TOKENS = 64  # A fork that gains fewer is spare.
MAX_MARKS = 16  # A request that has so many takes no further fork.

Purpose = Literal["turn", "fork", "spare"]


class Marks:
    """One request's marks, and the saved states that it has a say in."""

    def __init__(self, request: Request, pool: BlockPool, num_cached: int) -> None:
        self._pool, self.num_cached = pool, num_cached
        self._replaced: TurnStates | None = None
        last = len(request.tokens) - 1
        sent = sorted({mark for mark in request.marks if 0 < mark <= last + 1})
        self.turn = TurnStates(sent[-1] if sent else last)
        self.retained = self.turn.end  # The state that retention keeps, if there is any.
        if (asked := request.retain_tokens) is not None and asked < self.retained:
            self.retained = next((at for at in sent if asked <= at <= asked + NEAR_TOKENS), asked)
        self._promised = self.retained if request.retain_s else None
        self.purposes: dict[int, Purpose] = {}
        if request.cache_prompt:
            self.purposes[last] = "spare" if sent else "turn"
            for mark in sent:
                is_near = num_cached and 0 < mark - num_cached <= NEAR_TOKENS and mark != sent[-1]
                self.purposes[num_cached if is_near else mark] = "turn"
            if request.retain_s:
                self.purposes[self.retained] = "turn"
        if len(request.choices) > 1:
            self.purposes[last + 1] = "turn"

    def add_fork(self, position: int, num_resumable: int) -> None:
        """Another prompt shares `position` tokens, and could resume only `num_resumable`."""
        if len(self.purposes) >= MAX_MARKS:
            return
        before = [at for at, why in self.purposes.items() if at < position and why != "spare"]
        if position - max([num_resumable, *before]) >= MIN_FORK_TOKENS:
            self.purposes[position] = "fork"
        else:
            self.purposes.setdefault(position, "spare")

    def within(self, start: int, stop: int) -> list[int]:
        """The marks that a span reaches, those that matter most first."""
        reached = [at for at in self.purposes if start < at <= stop]
        spare = {at for at in reached if self.purposes[at] == "spare"}
        return sorted(reached, key=lambda at: (at in spare, at != self._promised, -at))

    def resume(self, state: SavedState) -> None:
        """Learn from the state that the request was admitted at whose next turn it is, if any."""
        earlier = state.turn
        if earlier is None:
            return
        if earlier.end <= state.position < self.turn.end and not earlier.is_continued:
            earlier.is_continued, self._replaced = True, earlier
        else:
            state.turn = None

    def adopt(self, state: SavedState) -> None:
        """Take on a state that lies at a mark already, so that it outlasts the turn before."""
        if state.turn is not None:
            state.turn = self.turn
        self.turn.states.append(state)
        self._pool.touch(state.node, AWAITED)

    def saved(self, state: SavedState, purpose: Purpose) -> None:
        """A state starts as this turn's and as spent, unless another request saved it first."""
        if purpose == "fork":
            state.turn = None
        if purpose != "spare":
            self.adopt(state)

    def unpark(self, state: SavedState) -> None:
        """A sequence goes on from where it was preempted or paused, where nobody else will."""
        if state in self._still_owned(self.turn) and state.position not in self.purposes:
            self.turn.states = [it for it in self.turn.states if it is not state]
            self._pool.touch(state.node, SPENT)

    def replace_last_turn(self) -> None:
        """Once a newer state is saved, put the last turn's states first in line to leave."""
        if self._replaced and any(it.position > self.num_cached for it in self.turn.states):
            for state in self._still_owned(self._replaced):
                self._pool.touch(state.node, SPENT)
            self._replaced = None

    def release(self, kind: int) -> None:
        """Give this turn's states the place in the eviction order that its KV is about to get."""
        for state in self._still_owned(self.turn):
            self._pool.touch(state.node, kind)

    def _still_owned(self, turn: TurnStates) -> list[SavedState]:
        held = self._pool.states
        return [it for it in turn.states if it.turn is turn and held.get(it.node) is it]
