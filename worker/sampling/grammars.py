"""Structured output: which tokens each sequence's llguidance grammar allows next.

A grammar is compiled once, on a thread, and each sequence follows its own copy. That copy is a
function of the sequence's output, so a preempted or resumed sequence simply replays its tokens.
"""

from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from time import thread_time

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from warmfleet.worker.tokenizer import describe_for_grammars, end_tokens, load_tokenizer

MAX_COMPILED = 64
MAX_COMPILING = 8
# llguidance's default budgets bound the work of each mask, and fail a grammar that passes them.
LIMITS = LLParserLimits(verbose_errors=False)
# An ambiguous grammar can stay within those and still hold up every step. So a sequence earns
# processor time with each mask, hundreds of times what JSON takes, and can save up a little.
MASK_S, MAX_SAVED_S = 0.02, 0.5


class Constraint:
    """One sequence's place in its grammar."""

    def __init__(self, matcher: LLMatcher, start: int, end_tokens: Sequence[int]) -> None:
        self._matcher = matcher
        self.position = start
        self._end_tokens = end_tokens
        self._saved_s = MAX_SAVED_S

    def extend(self, output: Sequence[int]) -> None:
        for token in output:
            if not self._matcher.is_stopped():  # With `ignore_eos`, end tokens follow the text.
                self._matcher.consume_token(token)
        self.position += len(output)

    def fill(self, mask: NDArray[np.uint8], stop_ids: Sequence[int]) -> None:
        """Set a bit for each token that may come next, or raise ValueError."""
        matcher, start_s = self._matcher, thread_time()
        matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        self._saved_s = min(self._saved_s + MASK_S - (thread_time() - start_s), MAX_SAVED_S)
        if self._saved_s < 0:
            raise ValueError(f"it is too complex, and takes over {1000 * MASK_S:.0f} ms a token")
        if stop_ids and matcher.is_accepting():
            for token in self._end_tokens:
                mask[token >> 3] &= 0xFF ^ (1 << (token & 7))
            for token in stop_ids:
                mask[token >> 3] |= 1 << (token & 7)


class GrammarCache:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._folder = folder
        self._vocab_size = vocab_size
        self._compiled: OrderedDict[str, Future[LLMatcher]] = OrderedDict()
        self._compiler = ThreadPoolExecutor(1, "grammar")

    def ready(self, grammar: str) -> bool:
        """Whether `start` would return at once. If not, work towards that in the background."""
        if grammar not in self._compiled:
            compiling = sum(not future.done() for future in self._compiled.values())
            if compiling >= MAX_COMPILING:
                return False
        return self._find(grammar).done()

    def start(self, grammar: str, position: int) -> Constraint:
        """Constrain a sequence from `position` on. A bad grammar fails at its first mask."""
        matcher = self._find(grammar).result()
        return Constraint(matcher.deep_copy(), position, self._tokenizer.eos_tokens)

    def _find(self, grammar: str) -> Future[LLMatcher]:
        if grammar not in self._compiled:
            self._compiled[grammar] = self._compiler.submit(self._compile, grammar)
            if len(self._compiled) > MAX_COMPILED:
                self._compiled.popitem(last=False)
        self._compiled.move_to_end(grammar)
        return self._compiled[grammar]

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        """As wide as the model's logits, which are often padded past the tokenizer's last id."""
        tokenizer, size = load_tokenizer(self._folder), self._vocab_size
        ends = end_tokens(self._folder, tokenizer, size)
        described = describe_for_grammars(tokenizer.backend_tokenizer, size)
        return LLTokenizer(described, n_vocab=size, eos_token=ends or None)
