"""Grammars on a random model, which follows them only because it must."""

import json
import time
from itertools import count

import jsonschema
import pytest
import torch
from llguidance import LLMatcher
from tokenizers import Tokenizer

from tests.worker.real import engine_for, request, run
from warmfleet.kernels.reference import ReferenceKernels
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.model.weights import random_weights
from warmfleet.worker.protocol import Choice, Sampling
from warmfleet.worker.sampling import grammars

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
    return lambda **options: engine_for(model, model_folder, **options)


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


def test_a_resumed_choice_continues_inside_its_grammar(engine):
    [whole] = run(engine, [request([7], AS_JSON)])
    [rest] = run(engine, [request([7], AS_JSON, choices=[Choice(0, whole.tokens[:11])])])
    assert rest.tokens == whole.tokens[11:]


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
    assert len(answer.tokens) == 4 and "over 20 ms a token" in answer.failure.message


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
