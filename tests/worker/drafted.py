"""Drafts in the seeded simulation: guesses that are often right, and what must hold of them."""

from collections import Counter
from itertools import groupby

from warmfleet.worker.drafting.corpus import BREAK
from warmfleet.worker.drafting.guesser import Guess


def peek(planner, expected, random, wrong_token):
    """The toy model seldom repeats itself, so guess from its true text, with some mistakes."""
    guess, limit = planner._guess, planner._scheduler.config.draft_tokens

    def peeking(seq, span):
        real, request = guess(seq, span), seq.group.request
        if seq.keeps_hidden or seq.num_computed < seq.prefill_stop or random.random() < 0.2:
            return real
        choice = next(it for it in request.choices if it.number == seq.choice)
        text = [*request.tokens, *choice.resumed, *expected(request, choice)[0]]
        tokens = [it if random.random() < 0.85 else wrong_token() for it in text[span.stop : -1]]
        return Guess(tokens[:limit], [0.9] * len(tokens[:limit]))

    planner._guess = peeking


class DraftWatch:
    def __init__(self, simulation):
        self._simulation, random = simulation, simulation.random
        self._planner = simulation.engine.scheduler.drafts
        self._first_shareable = 0  # Requests before this one had ended by the last reset.
        if self._planner and random.random() < 0.6:
            peek(self._planner, simulation.expected, random, lambda: random.randint(1, 4))
        if random.random() < 0.3:
            simulation.runner.is_late = lambda: random.random() < 0.1

    def note_reset(self):
        self._first_shareable = min(self._simulation.engine.groups, default=len(self._answers))

    def check(self, progress):
        if not self._planner:
            assert not progress.drafts
            return
        simulation, running = self._simulation, self._simulation.engine.scheduler.running
        assert self._planner.guessers.keys() <= {
            seq for group in simulation.engine.groups.values() for seq in group.seqs.values()
        }, "a guesser outlived its sequence"
        for seq in running:
            if seq.num_launched > seq.prefill_stop:
                needed = -(-seq.num_launched // simulation.config.block_size)
                assert len(seq.block_ids) <= needed, "it kept a draft's block"
        outputs = Counter(output.request_id for output in progress.outputs)
        for request_id, num_tokens, num_accepted in progress.drafts:
            outputs[request_id] -= num_accepted
            assert outputs[request_id] >= 0, "an accepted token was not delivered"
            simulation.seen.update(accepted=num_accepted, rejected=num_tokens - num_accepted)
        spans = simulation.runner.steps[-1].spans if simulation.runner.steps else ()
        simulation.seen.update(
            drafted_ahead=any(span.draft for span in spans) and simulation.runner.overlaps
        )
        self._check_memory()

    @property
    def _answers(self):
        return self._simulation.answers

    def _check_memory(self):
        """Each remembered text is the end of an answer that its namespace may share."""
        for root, corpus in self._planner.answers._corpora.items():
            shareable = [
                bytes(
                    [*answer.request.tokens, *choice.resumed, *answer.tokens.get(choice.number, ())]
                )
                for answer in self._answers.values()
                if answer.request.root == root and answer.request.cache_prompt
                if answer.request.id >= self._first_shareable
                for choice in answer.request.choices
            ]
            for is_break, tokens in groupby(corpus.tokens, lambda token: token == BREAK):
                text = b"" if is_break else bytes(tokens)
                assert any(it.endswith(text) for it in shareable), "an answer may not be shared"
                self._simulation.seen.update(remembered=1)
