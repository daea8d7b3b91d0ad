"""Structured output: which tokens each sequence's llguidance grammar allows next.

A grammar is compiled once for each tenant, on a thread, and each sequence follows its own copy.
That copy is a function of the sequence's output, so a resumed sequence simply replays its tokens.

The copies share one lexer, which grows with use, fails for good at its limit, and has a lock. That
is why tenants share no grammar, and why a step never touches one that a thread is working on.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Lock
from time import thread_time
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from warmfleet.worker.protocol import Request
from warmfleet.worker.sampling.turns import TurnThreads
from warmfleet.worker.tokenizer import describe_for_grammars, end_tokens, load_tokenizer

MAX_COMPILED = 64  # Grammars that are kept although no request needs them
MAX_COMPILING = 32  # A tenant's grammars that are compiled, or being so, and have yet to be used
# llguidance's default budgets bound the work of each mask, and fail a grammar that passes them.
LIMITS = LLParserLimits(verbose_errors=False)
# An ambiguous grammar can stay within those and still keep a thread busy. So a sequence earns
# processor time with each mask, hundreds of times what JSON takes, and can save up a little.
MASK_S, MAX_SAVED_S = 0.02, 0.5
DEFAULT_TENANT = Request._field_defaults["tenant"]


class TokenMask(NamedTuple):
    bits: bytes  # One for each token that may come next
    ends: Sequence[int] | None  # If the text may end here, the tokenizer's tokens for that

    def write(self, mask: NDArray[np.uint8], stop_ids: Sequence[int]) -> None:
        """Copy it out, with a request's own stop tokens in place of the tokenizer's."""
        out = mask.data
        out[:] = self.bits[: len(out)]  # llguidance may add a word for a token of its own.
        if stop_ids and self.ends is not None:
            for token in self.ends:
                out[token >> 3] &= 0xFF ^ (1 << (token & 7))
            for token in stop_ids:
                out[token >> 3] |= 1 << (token & 7)


class Constraint:
    """One sequence's place in its grammar."""

    def __init__(self, matcher: LLMatcher, start: int, end_tokens: Sequence[int]) -> None:
        self._matcher = matcher
        self.position = start
        self._end_tokens = end_tokens
        self._saved_s = MAX_SAVED_S

    def copy(self, start: int) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), start, self._end_tokens)

    def extend(self, output: Sequence[int]) -> None:
        for token in output:
            if not self._matcher.is_stopped():  # With `ignore_eos`, end tokens follow the text.
                self._matcher.consume_token(token)
        self.position += len(output)

    def next_mask(self) -> TokenMask:
        """Raises ValueError if the grammar has failed. It does not hold the GIL."""
        matcher, start_s = self._matcher, thread_time()
        bits = matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        self._saved_s = min(self._saved_s + MASK_S - (thread_time() - start_s), MAX_SAVED_S)
        if self._saved_s < 0:
            raise ValueError(f"it is too complex, and takes over {1000 * MASK_S:.0f} ms a token")
        return TokenMask(bits, self._end_tokens if matcher.is_accepting() else None)

    def forced(self) -> list[int]:
        """The next tokens, as far as the grammar leaves no choice."""
        return [] if self._matcher.is_stopped() else self._matcher.compute_ff_tokens()

    def fill(self, mask: NDArray[np.uint8], stop_ids: Sequence[int]) -> None:
        """Set a bit for each token that may come next, or raise ValueError."""
        self.next_mask().write(mask, stop_ids)


class Opening(NamedTuple):
    """What every sequence of a grammar starts from."""

    constraint: Constraint
    mask: TokenMask


@dataclass(slots=True, eq=False)
class TenantGrammar:
    tenant: str
    text: str
    opening: Future[Opening] | None = None  # None until it has a place among those being compiled

    @property
    def is_compiled(self) -> bool:
        """Or has failed to, in which case `result` raises ValueError."""
        return self.opening is not None and self.opening.done()

    def result(self) -> Opening:
        assert self.opening is not None
        return self.opening.result()


class GrammarCache:
    """Owns the grammars that requests hold, and the last few that they have let go."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._folder = folder
        self._vocab_size = vocab_size
        self.threads = TurnThreads()
        self._held: dict[tuple[str, str], TenantGrammar] = {}
        self._idle: dict[tuple[str, str], TenantGrammar] = {}  # The oldest first
        # By tenant, the held ones that await their compile, each with its request's priority.
        self._queued: defaultdict[str, dict[TenantGrammar, int]] = defaultdict(dict)
        self._unused: set[TenantGrammar] = set()
        self._num_unused: Counter[str] = Counter()
        self._loading = Lock()
        self._tokenizer: LLTokenizer | None = None

    def hold(self, tenant: str, text: str, priority: int) -> TenantGrammar:
        """Have a grammar compiled in its turn, and keep it until `let_go`."""
        key = tenant, text
        if key not in self._held:
            self._held[key] = self._idle.pop(key, TenantGrammar(tenant, text))
        grammar = self._held[key]
        if grammar.opening is None:
            queued = self._queued[tenant]
            queued[grammar] = min(priority, queued.get(grammar, priority))
            self._compile_next(tenant)
        return grammar

    def note_use(self, grammar: TenantGrammar) -> None:
        """Its request has left the queue, so its tenant's next grammar may be compiled."""
        if grammar in self._unused:
            self._unused.remove(grammar)
            self._num_unused[grammar.tenant] -= 1
            self._compile_next(grammar.tenant)

    def let_go(self, grammar: TenantGrammar, is_worth_keeping: bool) -> None:
        del self._held[grammar.tenant, grammar.text]
        self._queued[grammar.tenant].pop(grammar, None)
        if grammar.opening and not grammar.opening.cancel() and is_worth_keeping:
            self._keep(grammar)
        self.note_use(grammar)

    def ready(self, grammar: str) -> bool:
        """Whether `start` would return at once. If not, work towards that in the background."""
        if (DEFAULT_TENANT, grammar) not in self._held | self._idle:
            compiling = sum(not each.is_compiled for each in self._idle.values())
            if compiling >= MAX_COMPILING:
                return False
        return self._find(grammar).is_compiled

    def start(self, grammar: str, position: int) -> Constraint:
        """Constrain a sequence from `position` on, waiting for the compile if need be."""
        return self._find(grammar).result().constraint.copy(position)

    def _find(self, text: str) -> TenantGrammar:
        """For a caller that holds nothing."""
        key = DEFAULT_TENANT, text
        grammar = self._held.get(key) or self._keep(self._idle.pop(key, TenantGrammar(*key)))
        if grammar.opening is None:
            self._begin(grammar)
        return grammar

    def _keep(self, grammar: TenantGrammar) -> TenantGrammar:
        self._idle[grammar.tenant, grammar.text] = grammar
        if len(self._idle) > MAX_COMPILED:
            del self._idle[next(iter(self._idle))]
        return grammar

    def _compile_next(self, tenant: str) -> None:
        if (queued := self._queued[tenant]) and self._num_unused[tenant] < MAX_COMPILING:
            grammar = min(queued, key=queued.__getitem__)
            self._unused.add(grammar)
            self._num_unused[tenant] += 1
            self._begin(grammar)

    def _begin(self, grammar: TenantGrammar) -> None:
        self._queued[grammar.tenant].pop(grammar, None)
        job = partial(self._open, grammar.text)
        grammar.opening = self.threads.submit(grammar.tenant, "compiles", job)

    def _open(self, grammar: str) -> Opening:
        constraint = Constraint(self._compile(grammar), 0, self._load_tokenizer().eos_tokens)
        return Opening(constraint, constraint.copy(0).next_mask())

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._load_tokenizer(), grammar, log_level=0, limits=LIMITS)

    def _load_tokenizer(self) -> LLTokenizer:
        """As wide as the model's logits, which are often padded past the tokenizer's last id."""
        with self._loading:
            if self._tokenizer is None:
                tokenizer, size = load_tokenizer(self._folder), self._vocab_size
                ends = end_tokens(self._folder, tokenizer, size)
                described = describe_for_grammars(tokenizer.backend_tokenizer, size)
                self._tokenizer = LLTokenizer(described, n_vocab=size, eos_token=ends or None)
            return self._tokenizer
