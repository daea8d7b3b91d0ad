"""What is guessed, from whose text, and how much of it is drafted. The model is the toy."""

from random import Random

import pytest

from tests.worker.toy import ROOT, Client
from warmfleet.worker.drafting import corpus
from warmfleet.worker.drafting.corpus import Corpus, PastAnswers, hash_ends
from warmfleet.worker.drafting.guesser import Guesser

TEXT = list(range(100, 400))


def guess_after(prompt, answer, limit=8, forced=(), stop_tokens=()):
    """The guess of one who has seen the answer grow token by token."""
    tokens = list(prompt)
    guesser = Guesser(tokens, len(prompt), Corpus(prompt))
    for token in answer:
        guesser.guess(limit, stop_tokens, None, ())
        tokens.append(token)
    return guesser.guess(limit, stop_tokens, None, forced).tokens


def test_the_longest_match_wins_over_a_newer_one():
    prompt = [*TEXT[:40], 7, *TEXT[17:20], 8, 9]
    assert guess_after(prompt, TEXT[8:20], 3) == TEXT[20:23]


def test_of_equal_matches_the_newest_wins():
    assert guess_after([*TEXT[:12], 1, 1, 5, *TEXT[:12], 2, 2, 6], TEXT[4:12], 2) == [2, 2]


def test_a_period_goes_on_repeating():
    assert guess_after([9], [1, 2, 3] * 12, 7) == [1, 2, 3, 1, 2, 3, 1]


def test_a_guess_ends_before_a_stop_token():
    assert guess_after(TEXT, TEXT[:40], stop_tokens={TEXT[43]}) == TEXT[40:43]


def test_forced_tokens_come_first_and_a_match_that_agrees_goes_on():
    assert guess_after(TEXT, TEXT[:40], 4, forced=TEXT[40:42]) == TEXT[40:44]
    assert guess_after(TEXT, TEXT[:40], 4, forced=[1, 2]) == [1, 2]


@pytest.mark.parametrize(("old", "new"), [([1], [2]), ([1, 2], [3]), ([1], [2, 3, 4]), ([1], [])])
def test_an_edit_is_made_again_where_the_same_text_recurs(old, new):
    def text(word):
        return [*TEXT[:40], *word, 50, *TEXT[40:80], *word, 50, *TEXT[80:]]

    stop = 40 + len(new) + 1 + 38
    assert guess_after(text(old), text(new)[:stop]) == text(new)[stop : stop + 8]


def test_an_escape_that_merges_with_a_new_token_is_still_foreseen():
    line_break, escaped = 1, [2, 3]
    prompt = [*TEXT[:40], 10, line_break, *TEXT[40:80], 20, line_break, *TEXT[80:]]
    answer = [*TEXT[:40], 11, *escaped, *TEXT[40:80], 21]
    assert guess_after(prompt, answer)[:2] == escaped


@pytest.mark.parametrize("seed", range(20))
def test_any_text_gives_a_sound_guess(seed, monkeypatch):
    """Copies with changes, in a few tokens, while the corpora keep outgrowing their limit."""
    monkeypatch.setattr(corpus, "MAX_TOKENS", 64)
    random = Random(seed)
    vocabulary = range(random.choice([2, 5, 50]))
    tokens, past = random.choices(vocabulary, k=random.choice([1, 9, 200])), PastAnswers()
    guesser = Guesser(tokens, len(tokens), Corpus(tokens))
    for _ in range(300):
        forced = random.choices(vocabulary, k=random.choice([0, 0, 0, 3]))
        guess, chances = guesser.guess(15, {0}, past.of(ROOT), forced)
        assert len(guess) == len(chances) <= 15 and set(guess) <= set(vocabulary[1:])
        assert chances == sorted(chances, reverse=True) and all(0 < it <= 1 for it in chances)
        tokens += guess[: random.randint(0, 15)]
        tokens += random.choices(vocabulary, k=random.choices([0, 1, 3, 200], [1, 30, 9, 1])[0])
        if random.random() < 0.1:
            past.add(ROOT, tokens[-30:])


def test_bulk_and_single_tokens_are_indexed_alike():
    whole, single = Corpus(TEXT), Corpus(TEXT[:257])
    for token in TEXT[257:]:
        list(single.candidates([]))  # A lookup indexes what is new.
        single.extend([token])
    for stop in range(250, 300):
        found = [set(it.candidates(hash_ends(TEXT[:stop]))) for it in (whole, single)]
        assert all(stop in each for each in found)


class Counted(list):
    """Tokens that count how many of them are read."""

    num_read = 0

    def __getitem__(self, index):
        found = super().__getitem__(index)
        self.num_read += len(found) if isinstance(index, slice) else 1
        return found


def test_a_guess_reads_no_more_of_a_longer_prompt():
    def num_read(length):
        prompt = Corpus(text := Random(0).choices(range(50), k=length))
        list(prompt.candidates([]))  # Its index is built once.
        tokens, prompt.tokens = Counted(text), Counted(prompt.tokens)
        guesser = Guesser(tokens, length, prompt)
        for token in Random(1).choices(range(50), k=200):
            guesser.guess(15, (), None, ())
            tokens.append(token)
        return tokens.num_read + prompt.tokens.num_read

    assert num_read(100_000) < 1.5 * num_read(1_000)


def test_memory_is_bounded_in_tokens_and_in_namespaces():
    assert len(Corpus(range(3 * corpus.MAX_TOKENS)).tokens) == corpus.MAX_TOKENS
    answers = PastAnswers()
    for number in range(30):
        answers.add(b"%d" % (number % 5), range(40_000))
        held = [it for root in range(5) if (it := answers.of(b"%d" % root))]
        assert answers.num_tokens == sum(len(it.tokens) for it in held) <= corpus.MAX_ANSWER_TOKENS
    for number in range(corpus.MAX_NAMESPACES + 1):
        answers.add(b"salt %d" % number, TEXT[:9])
    assert not answers.of(b"salt 0") and answers.of(b"salt 1")


def num_accepted(answer):
    return sum(it.num_accepted for it in answer.drafts)


@pytest.mark.parametrize(
    ("first", "second", "resets", "is_shared"),
    [
        ({}, {}, False, True),
        ({}, {"root": b"another salt"}, False, False),
        ({"cache_prompt": False}, {}, False, False),
        ({}, {"cache_prompt": False}, False, False),
        ({}, {}, True, False),
    ],
)
def test_an_earlier_answer_is_drafted_from_only_if_its_cache_is_shared(
    first, second, resets, is_shared
):
    client = Client(draft_tokens=15, vocab_size=10**6)
    client.serve(TEXT[:20], 60, **first)
    if resets:
        client.engine.reset_cache()
    answer = client.serve(TEXT[:20], 60, **second)
    assert num_accepted(answer) > 45 if is_shared else not answer.drafts


def test_an_answer_that_began_before_a_reset_is_not_kept():
    client = Client(draft_tokens=15, vocab_size=10**6)
    client.submit(TEXT[:20], 60)
    client.step()
    client.engine.reset_cache()
    client.drain()
    assert not client.serve(TEXT[:20], 60).drafts


class Machine(Client):
    """Its clock moves by what a step costs: `cost(sequences, drafted tokens)`, with some noise."""

    def __init__(self, cost, **options):
        super().__init__(4096, vocab_size=10**6, **options)
        self._cost, self._random = cost, Random(0)

    def step(self):
        progress, spans = super().step(), self.runner.steps[-1].spans
        seconds = self._cost(len(spans), sum(len(span.draft) for span in spans))
        self.now_s += seconds * self._random.uniform(0.9, 1.1) - 0.01
        return progress

    def time(self, num_requests, accuracy, **fields):
        """Serve answers of which the worker holds copies, with this share of their tokens right."""
        answers = [self.submit([seed] * 9, 400, **fields) for seed in range(num_requests)]
        for answer in answers if self.engine.scheduler.drafts else ():
            text, _ = self.expected(answer.request, answer.request.choices[0])
            copy = [it if self._random.random() < accuracy else 10**6 + it for it in text]
            self.engine.scheduler.drafts.answers.add(ROOT, [*answer.request.tokens, *copy])
        start_s = self.now_s
        self.drain()
        return self.now_s - start_s, answers


COSTS = {
    "bound by memory": lambda seqs, drafted: max(8, seqs + drafted),
    "bound by compute": lambda seqs, drafted: 1 + seqs + drafted,
    "a mixture": lambda seqs, drafted: 4 - 4 * 0.75 ** (seqs + drafted) + (seqs + drafted) / 20,
    "drafts are dear": lambda seqs, drafted: seqs + 3 * drafted + 2 * bool(drafted),
}


@pytest.mark.parametrize("machine", COSTS)
@pytest.mark.parametrize(("num_requests", "accuracy"), [(1, 0.5), (1, 0.95), (16, 0.5), (16, 1)])
def test_drafts_lose_little_on_any_machine_once_it_is_measured(machine, num_requests, accuracy):
    drafting, plain = (Machine(COSTS[machine], draft_tokens=count) for count in (15, 0))
    for _ in range(3):
        drafting.engine.reset_cache()
        seconds, _ = drafting.time(num_requests, accuracy)
    assert seconds < 1.03 * plain.time(num_requests, accuracy)[0]


def test_a_lone_request_gains_much_and_a_full_batch_drafts_less():
    def run(num_requests, draft_tokens):
        machine = Machine(COSTS["bound by memory"], draft_tokens=draft_tokens)
        seconds, answers = machine.time(num_requests, 0.9)
        return seconds, sum(it.num_tokens for it in answers[0].drafts)

    (seconds, alone), (_, in_a_batch) = run(1, 15), run(16, 15)
    assert 3 * seconds < run(1, 0)[0] and 3 * in_a_batch < alone


def test_a_request_that_keeps_missing_soon_drafts_nothing():
    machine = Machine(lambda seqs, drafted: 1, draft_tokens=15)
    answer = machine.submit([0] * 9, 400)
    text, _ = machine.expected(answer.request, answer.request.choices[0])
    decoys = [it for token in text for it in (token, 10**6)]  # Each token matches, and misleads.
    machine.engine.scheduler.drafts.answers.add(ROOT, decoys)
    machine.drain()
    assert 0 < len(answer.drafts) < 5


def test_one_tenants_drafts_at_most_double_anothers_steps():
    def slowest_step(tenant):
        cost = lambda seqs, drafted: 10 + drafted  # noqa: E731
        machine = Machine(cost, draft_tokens=31)
        machine.submit(TEXT[:9], 3000, tenant=tenant)
        for _ in range(4):
            first = len(machine.runner.steps)
            answer = machine.submit([0] * 9, 300)
            while not answer.done:
                machine.step()
        steps = machine.runner.steps[first:]
        return max(cost(2, sum(len(span.draft) for span in step.spans)) for step in steps)

    assert slowest_step("another") <= 22 < slowest_step("default")
