"""Grammars on a random model, which follows them only because it must."""

import json
import threading
import time
from collections import defaultdict
from itertools import count
from random import Random

import jsonschema
import numpy as np
import pytest
import torch
from llguidance import LLMatcher
from tokenizers import Tokenizer

from tests.worker import invariants
from tests.worker.real import engine_for, request, run
from tests.worker.toy import MODES, Client, random_shape
from warmfleet.kernels.reference import ReferenceKernels
from warmfleet.worker.engine import Engine
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.model.weights import random_weights
from warmfleet.worker.protocol import Choice, Sampling
from warmfleet.worker.sampling import grammars, pacing
from warmfleet.worker.step import LATE, Drawn

VOCAB_SIZE = 49_152 + 99  # Padded past the tokenizer's, and no multiple of 32.
END, OTHER_END = 2, 0
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 8, "maxLength": 40},
        "sizes": {"type": "array", "items": {"enum": [1, 22, 333]}, "minItems": 6, "maxItems": 8},
    },
    "required": ["name", "sizes"],
    "additionalProperties": False,
}
GRAMMAR = LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False})
AS_JSON = Sampling(90, temperature=1.0, stop_token_ids=[END], grammar=GRAMMAR)
YES = Sampling(9, stop_token_ids=[END], grammar=LLMatcher.grammar_from_regex("yes"))


@pytest.fixture(scope="module")
def new_engine(model_folder):
    config = ModelConfig(1, 16, 16, 1, 1, 16, VOCAB_SIZE, 256)
    model = Transformer(config, random_weights(config, torch.float32, "cpu"), ReferenceKernels())
    with pytest.MonkeyPatch.context() as patch:  # All engines share a tokenizer, to save time.
        load, loaded = grammars.GrammarCache._load_tokenizer, {}

        def load_once(cache):
            size = cache._vocab_size
            return loaded.get(size) or loaded.setdefault(size, load(cache))

        patch.setattr(grammars.GrammarCache, "_load_tokenizer", load_once)
        yield lambda **options: engine_for(model, model_folder, **options)


@pytest.fixture(scope="module")
def engine(new_engine):
    return new_engine()


@pytest.fixture(scope="module")
def decode(model_folder):
    return Tokenizer.from_file(str(model_folder / "tokenizer.json")).decode


def json_requests():
    return [request([10 + seed] * 5, AS_JSON._replace(seed=seed)) for seed in range(6)]


@pytest.mark.parametrize("overlaps", [False, True])
def test_output_fits_the_schema_and_is_the_same_after_preemption(
    engine, new_engine, decode, overlaps
):
    roomy = run(engine, json_requests())
    for answer in roomy:
        assert answer.outputs[-1].finish == "stop"
        jsonschema.validate(json.loads(decode(answer.tokens)), SCHEMA)
    tight = new_engine(cache_tokens=128, growth_tokens=1, overlaps=overlaps)
    assert [a.tokens for a in run(tight, json_requests())] == [a.tokens for a in roomy]
    assert tight.load().total_preemptions > 0


@pytest.mark.parametrize("end", [END, OTHER_END])
def test_any_stop_token_ends_a_finished_text_and_no_other(engine, decode, end):
    sampling = YES._replace(stop_token_ids=[END, OTHER_END], logit_bias=[(end, 100.0)])
    [answer] = run(engine, [request([7], sampling)])
    assert (decode(answer.tokens), answer.tokens[-1]) == ("yes", end)


def test_a_finished_grammar_wins_over_min_tokens_and_ignore_eos(engine, decode):
    settings = [YES._replace(min_tokens=8, temperature=1.0), YES._replace(stop_token_ids=())]
    early, endless = run(engine, [request([7], sampling) for sampling in settings])
    assert (decode(early.tokens), early.outputs[-1].finish) == ("yes", "stop")
    assert (decode(endless.tokens), endless.outputs[-1].finish) == ("yes", "length")


def test_failing_grammars_harm_no_other_request(engine, decode):
    ambiguous = 'start: x\nx: x x x | x x | /[a-z]/ | " "'  # Its parser outgrows the step budget.
    unparsable, heavy, strayed, good = run(
        engine,
        [
            request([7], YES._replace(grammar="start: (")),
            request([7], Sampling(200, 1.0, grammar=ambiguous)),
            request([7], YES, choices=[Choice(0, [500])]),
            request([7], YES),
        ],
    )
    for answer in (unparsable, heavy, strayed):
        assert answer.failure.kind == "invalid" and "grammar" in answer.failure.message
    assert decode(good.tokens) == "yes"


def test_a_grammar_that_is_slow_at_every_token_is_dropped(engine, monkeypatch):
    ticks = count(step=0.13)
    monkeypatch.setattr(grammars, "thread_time", lambda: next(ticks))
    [answer] = run(engine, [request([7], AS_JSON)])
    assert len(answer.tokens) == 5 and "over 20 ms a token" in answer.failure.message


def test_grammars_compile_in_the_background_once_and_few_are_kept(model_folder, monkeypatch):
    monkeypatch.setattr(grammars, "MAX_COMPILED", 2)
    compiled, compile_grammar = [], grammars.Grammars._compile

    def note(self, grammar):
        compiled.append(grammar)
        return compile_grammar(self, grammar)

    monkeypatch.setattr(grammars.Grammars, "_compile", note)
    store = grammars.Grammars(model_folder, VOCAB_SIZE)
    a, b, c = (f'start: "{letter}"' for letter in "abc")
    for grammar in (a, b, a, c, a, b):
        while not store.ready(grammar):
            time.sleep(0.001)
        store.start(grammar, 0)
    assert compiled == [a, b, c, b]


def test_a_mask_fits_a_vocabulary_that_fills_its_last_word(model_folder, decode):
    mask = np.zeros(49_152 // 8, np.uint8)
    grammars.GrammarCache(model_folder, 49_152).start('start: "a"', 0).fill(mask, [END])
    assert decode(np.flatnonzero(np.unpackbits(mask, bitorder="little")).tolist()) == "a"


class Meter:
    """Notes where llguidance works, and sets what each grammar's masks cost. No time passes."""

    def __init__(self, monkeypatch):
        self.compiled, self.in_step, self.on_threads = [], [], []
        self.gate = threading.Event()  # While it is closed, the word "stuck" holds up a compile.
        self.gate.set()
        self.cost_s = {}  # By grammar
        compile_grammar, advance = grammars.GrammarCache._compile, pacing.GrammarWalk.advance

        def note_compile(cache, grammar):
            assert threading.current_thread() is not threading.main_thread()
            self.compiled.append(grammar)
            assert "stuck" not in grammar or self.gate.wait(30)
            return compile_grammar(cache, grammar)

        def note_advance(walk, output):
            is_in_step = threading.current_thread() is threading.main_thread()
            (self.in_step if is_in_step else self.on_threads).append((walk, len(output)))
            cost_s = self.cost_s.get(walk.party.grammar.text, 0)
            return advance(walk, output)._replace(cost_s=cost_s)

        monkeypatch.setattr(grammars.GrammarCache, "_compile", note_compile)
        monkeypatch.setattr(pacing.GrammarWalk, "advance", note_advance)
        monkeypatch.setattr(pacing, "monotonic", lambda: 0.0)


@pytest.fixture
def meter(monkeypatch):
    meter = Meter(monkeypatch)
    yield meter
    meter.gate.set()


def word(text):
    return Sampling(4, stop_token_ids=[END], grammar=f'start: "{text}"')


def letters(name, max_tokens=12):
    return Sampling(max_tokens, 1.0, grammar=f'start: /[a-z ]+/ "{name}!"')


def choices(count):
    return [Choice(number) for number in range(count)]


def by_choice(answer):
    return [output[1:] for output in sorted(answer.outputs, key=lambda output: output.choice)]


def step_until(engine, is_done):
    deadline = time.monotonic() + 30
    while not is_done():
        assert time.monotonic() < deadline
        engine.step(0.0)


@pytest.mark.parametrize("overlaps", [False, True])
def test_costly_masks_leave_the_step_and_answers_stay_the_same(new_engine, meter, overlaps):
    def requests():
        costly = request([7], letters("costly"), choices=choices(8))
        return [costly, request([8], AS_JSON, tenant="other")]

    usual = run(new_engine(overlaps=overlaps), requests())
    assert not meter.on_threads  # Cheap grammars never sit a step out.
    meter.in_step.clear()
    meter.cost_s[letters("costly").grammar] = 0.025
    paced = run(new_engine(overlaps=overlaps), requests())
    assert list(map(by_choice, paced)) == list(map(by_choice, usual))
    # Three masks overdraw the tenant's allowance. The other five draws of that step were late.
    assert sum(walk.party.grammar.tenant == "default" for walk, _ in meter.in_step) == 3
    assert {walk.party.grammar.tenant for walk, _ in meter.on_threads} == {"default"}


def test_a_costly_grammar_leaves_its_tenants_cheap_ones_in_the_step(new_engine, meter, monkeypatch):
    monkeypatch.setattr(pacing, "monotonic", count(step=0.1).__next__)
    meter.cost_s[letters("costly").grammar] = 0.008
    run(new_engine(), [request([7], letters("costly")), request([8], AS_JSON)])
    assert {walk.party.grammar.text for walk, _ in meter.on_threads} == {letters("costly").grammar}


def test_many_grammars_get_no_more_of_the_steps_than_one(new_engine, meter):
    samplings = [letters(number, max_tokens=3) for number in range(20)]
    meter.cost_s = {sampling.grammar: 0.025 for sampling in samplings}
    answers = run(new_engine(), [request([7], sampling) for sampling in samplings])
    assert [len(answer.tokens) for answer in answers] == [3] * 20 and len(meter.in_step) <= 3


def test_a_resumed_choice_replays_its_tokens_on_a_thread(new_engine, meter):
    engine = new_engine()
    [whole] = run(engine, [request([7], AS_JSON)])
    [rest] = run(engine, [request([7], AS_JSON, choices=[Choice(0, whole.tokens[:11])])])
    assert rest.tokens == whole.tokens[11:]
    assert [count for _, count in meter.on_threads] == [11]
    assert max(count for _, count in meter.in_step) == 1


def test_a_long_queue_of_grammars_is_compiled_once_and_a_few_at_a_time(new_engine, meter, decode):
    engine = new_engine(max_running=1)
    queued = [request([7], word(number)) for number in range(100)]
    for each in queued:
        engine.submit(each)
    ahead, texts = [], defaultdict(list)
    while engine.busy:
        for output in engine.step(0.0).outputs:
            texts[output.request_id].append(output.token)
        ahead.append(len(meter.compiled) - len(texts))
    assert [decode(texts[each.id]) for each in queued] == list(map(str, range(100)))
    assert len(meter.compiled) == 100 and max(ahead) <= grammars.MAX_COMPILING


def test_a_tenants_compiles_delay_no_others_and_end_with_their_requests(new_engine, meter):
    engine = new_engine()
    meter.gate.clear()
    stuck = [request([7], word(f"stuck {number}"), tenant="heavy") for number in range(50)]
    light = request([7], YES, tenant="light")
    for each in (*stuck, light):
        engine.submit(each)
    step_until(engine, lambda: light.id not in engine.groups and len(meter.compiled) == 2)
    for each in stuck:
        engine.abort(each.id)
    meter.gate.set()
    run(engine, [request([7], word("last"), tenant="heavy")])
    assert len(meter.compiled) == 3


def test_a_runner_that_is_told_of_no_request_still_follows_its_grammar(new_engine, decode):
    engine = new_engine()
    del engine.runner.expect, engine.runner.can_draw
    engine = Engine(engine.scheduler.config, engine.runner)
    [answer] = run(engine, [request([7], YES)])
    assert decode(answer.tokens) == "yes"


@pytest.mark.parametrize("seed", range(12))
def test_late_draws_change_no_answer_and_spoil_no_state(seed):
    random = Random(seed)
    shape = random_shape(random, MODES[seed % 3])
    client = Client(60, overlaps=seed % 2 == 1, block_size=4, state_shape=shape)
    runner, draw_in_time = client.runner, client.runner._draw

    def draw(each, position, entry):
        if position == each.num_prompt_tokens or random.random() < 0.7:
            return draw_in_time(each, position, entry)
        runner.masking.add(each.sequence_id)
        return Drawn(0, error=LATE)

    runner._draw, runner.on_launch = draw, lambda _: runner.masking.clear()
    sampling = {"temperature": 1.0, "grammar": "any"}
    answers = [client.submit(range(length), 12, n=2, sampling=sampling) for length in (1, 4, 9)]
    for _ in range(500):
        client.step()
        invariants.check_blocks(client.engine)
        if not runner.in_flight:
            runner.masking.clear()
        if not client.engine.busy:
            break
    invariants.check_contents(client.engine)
    for answer in answers:
        client.check(answer)


@pytest.mark.parametrize("overlaps", [False, True])
def test_what_a_grammar_forces_is_drafted(new_engine, decode, overlaps):
    text = "The quick brown fox jumps over the lazy dog, and then it runs far away into the woods"
    sampling = AS_JSON._replace(grammar=LLMatcher.grammar_from_regex(f"[a-z]{{3}} {text} [0-9]"))
    engines = [new_engine(draft_tokens=count, overlaps=overlaps) for count in (15, 0)]
    [drafted], [plain] = (run(engine, [request([7], sampling)]) for engine in engines)
    assert drafted.tokens == plain.tokens and text in decode(drafted.tokens)
    assert sum(it.num_accepted for it in drafted.drafts) >= 14
