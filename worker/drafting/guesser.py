"""One sequence's guess at its next tokens, with the chance that each is right.

The guess is what followed the longest match of the sequence's end: in its own answer, its prompt or
an earlier answer. A match is followed for as long as it holds, and through the sequence's `edits`.

Every guess is scored against what the model then wrote, whether or not it was drafted. So the odds
are measured for this very sequence, and measuring them costs the model nothing.
"""

from bisect import bisect_right
from collections.abc import Container, Sequence
from typing import NamedTuple

from warmfleet.worker.drafting.corpus import BREAK, CONTEXT, Corpus, hash_ends
from warmfleet.worker.drafting.edits import MAX_WRITTEN, Detour, Edits

MAX_MATCH = 32  # A longer match is no better evidence.
MIN_COPY = 4  # After a shorter match, a miss is no detour.
MAX_SCORED = 128  # More new tokens than this came while nobody asked for guesses.
# Guesses are of one kind if their matches are about as long: from each of these lengths on.
LENGTHS = (1, 2, 3, 4, 6, 10, 16, MAX_MATCH)
# The other kinds: forced by the grammar; the first token of an edit, and its later ones; and the
# source's next token after a changed one.
FORCED, EDITED, IN_EDIT, RESUMED = range(len(LENGTHS), len(LENGTHS) + 4)
PRIOR_ODDS = (0.2, 0.4, 0.55, 0.7, 0.8, 0.85, 0.9, 0.95, 0.95, 0.75, 0.9, 0.3)  # By kind
PRIOR_WEIGHT, MAX_WEIGHT = 4, 40  # In guesses
MIN_CHANCE = 0.1  # Nothing less likely is offered.

_KINDS = [bisect_right(LENGTHS, length) - 1 for length in range(MAX_MATCH + 1)]


class Guess(NamedTuple):
    tokens: list[int]
    chances: list[float]  # That each is right, and all before it too


class Expected(NamedTuple):
    token: int
    kind: int
    at: int  # The position of the source that it stands for
    before: Sequence[int] = ()  # In an edit, that edit's earlier tokens


class Guesser:
    def __init__(self, tokens: Sequence[int], num_prompt: int, prompt: Corpus) -> None:
        """`tokens` is the whole sequence, and grows in place."""
        self._tokens, self._prompt = tokens, prompt
        self._own = Corpus(tokens[max(num_prompt - CONTEXT, 0) :])
        self._num_seen = len(tokens)
        self._edits, self._forced = Edits(), list[int]()
        self._detour: Detour | None = None
        self._odds, self._weights = list(PRIOR_ODDS), [PRIOR_WEIGHT] * len(PRIOR_ODDS)
        self._follow((), 0, 0)

    def guess(
        self, limit: int, stop_tokens: Container[int], past: Corpus | None, forced: Sequence[int]
    ) -> Guess:
        """Up to `limit` tokens that start with the `forced` ones, and end before any stop token."""
        self._catch_up()
        if self._length < MAX_MATCH:
            self._search([self._own, self._prompt, *([past] if past else [])])
        self._forced = list(forced[:limit])
        guess, chance, agrees = Guess([], []), 1.0, True
        for index in range(limit):
            expected = self._expect(index) if agrees else None
            if index < len(forced):
                token, kind = forced[index], FORCED
                agrees = expected is not None and expected.token == token
            elif expected:
                token, kind = expected.token, expected.kind
            else:
                break
            chance *= self._odds[kind]
            if chance < MIN_CHANCE or token == BREAK or token in stop_tokens:
                break
            guess.tokens.append(token)
            guess.chances.append(chance)
        return guess

    def _follow(self, source: Sequence[int], at: int, length: int, resumes: bool = False) -> None:
        """Copy from a position, before which so many tokens match."""
        self._source, self._length, self._resumes = source, length, resumes
        self._ahead: list[Expected] = []  # The next tokens, as far as they were asked for
        self._at = at  # What follows those

    def _expect(self, index: int) -> Expected | None:
        """The token that the source calls for, `index` places after the next."""
        source, ahead = self._source, self._ahead
        while len(ahead) <= index:
            at, resumes, self._resumes = self._at, self._resumes, False
            kind = RESUMED if resumes else _KINDS[min(max(self._length + len(ahead), 1), MAX_MATCH)]
            if at >= len(source):
                # A match that runs into the sequence's own end is a period, and goes on repeating.
                if source is not self._own.tokens or at - len(source) >= len(ahead):
                    return None
                ahead.append(Expected(ahead[at - len(source)].token, kind, at))
                self._at += 1
            elif (resumes or self._length + len(ahead) >= MIN_COPY) and (
                edit := self._edits.find(source, at, resumes)
            ):
                for place, token in enumerate(edit.new):
                    kind = IN_EDIT if place else EDITED
                    ahead.append(Expected(token, kind, at, edit.new[:place]))
                self._at += len(edit.old)
            else:
                ahead.append(Expected(source[at], kind, at))
                self._at += 1
        return ahead[index]

    def _catch_up(self) -> None:
        """Score the last guess against the new tokens."""
        new = self._tokens[self._num_seen :]
        self._num_seen += len(new)
        if len(new) > MAX_SCORED:
            self._own.extend(new)
            self._detour = None
            return self._follow((), 0, 0)
        for index, token in enumerate(new):
            if is_forced := index < len(self._forced):
                self._score(FORCED, token == self._forced[index])
                if token != self._forced[index]:
                    self._forced = []
            if expected := self._expect(0):
                if not is_forced:
                    self._score(expected.kind, token == expected.token)
                self._pass(expected, token)
            if self._detour:
                self._go_round(self._detour, token)
            self._own.extend([token])

    def _pass(self, expected: Expected, token: int) -> None:
        source, (_, kind, at, before) = self._source, expected
        if token == expected.token:
            del self._ahead[0]
            self._length = min(self._length + 1, MAX_MATCH)
        elif self._length < MIN_COPY or at >= len(source):
            self._follow((), 0, 0)
        else:
            if kind in (EDITED, IN_EDIT):
                self._edits.forget(source[at])
            self._detour = Detour(source, at, self._length, list(before))
            self._follow(source, at + 1, 1, resumes=True)  # Any real match will replace this.

    def _go_round(self, detour: Detour, token: int) -> None:
        """Take one more token of a detour."""
        if (stop := detour.rejoins(token)) is not None:
            self._edits.learn(detour, stop)
            if self._length <= (length := max(detour.length // 2, MIN_COPY)):
                self._follow(detour.source, stop + 1, length)
            self._detour = None
        elif len(detour.written) == MAX_WRITTEN:
            self._detour = None
        else:
            detour.written.append(token)

    def _score(self, kind: int, is_right: bool) -> None:
        weight = self._weights[kind] = min(self._weights[kind] + 1, MAX_WEIGHT)
        self._odds[kind] += (is_right - self._odds[kind]) / weight

    def _search(self, corpora: list[Corpus]) -> None:
        """Take the longest match, if it is longer than the one at hand."""
        end = self._tokens[-MAX_MATCH:]
        hashes = hash_ends(end)
        for corpus in corpora:
            source = corpus.tokens
            for at in corpus.candidates(hashes):
                length, most = 0, min(at, len(end))
                while length < most and source[at - 1 - length] == end[-1 - length]:
                    length += 1
                if length > self._length and source[at] != BREAK:
                    self._follow(source, at, length)
                if length:
                    break  # Its shorter n-grams lead to no longer match.
