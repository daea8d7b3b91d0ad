"""Real tensors give the same answers with drafts, and on a CPU the same bits by every path."""

from contextlib import closing
from dataclasses import replace
from random import Random

import pytest

from tests.stateful import STATEFUL
from tests.tiny import save_tiny_model
from tests.worker.real import BLOCK_SIZE, ROOT, request, run
from tests.worker.test_families import MODELS
from warmfleet.worker.build import build_engine
from warmfleet.worker.config import EngineConfig, SchedulerConfig
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.protocol import Choice, Sampling, hash_blocks
from warmfleet.worker.runner.fit import Room, check_fit

SEEDED = Sampling(40, temperature=1.0, seed=5, logprobs=2)
SETTINGS = [
    Sampling(40, logprobs=2),
    SEEDED._replace(top_p=0.9, top_k=30, min_p=0.01),
    SEEDED._replace(repetition_penalty=1.3, presence_penalty=0.5, frequency_penalty=0.3),
    SEEDED._replace(logit_bias=[(3, 4.0)], min_tokens=25, stop_token_ids=[3]),
]


def text(seed, length):
    return Random(seed).choices(range(20, 250), k=length)


def config_for(folder, name, model_keys=(), **options):
    architecture, keys = (MODELS | STATEFUL)[name]
    save_tiny_model(folder, architecture, **keys | dict(model_keys))
    return EngineConfig(folder, cache_tokens=2**15, num_threads=2, **options)


def without_drafts(config, **limits):
    return replace(config, scheduler=SchedulerConfig(draft_tokens=0, **limits))


def outputs_of(answer):
    return [output[1:] for output in sorted(answer.outputs, key=lambda it: it.choice)]


def run_drafted(engine, requests, expected):
    """Serve with copies of the expected answers at hand, in which every ninth token is wrong."""
    for each, answer in zip(requests, expected, strict=True):
        for choice in each.choices:
            own = [it.token for it in answer.outputs if it.choice == choice.number]
            copy = [(token + (at % 9 == 8)) % 250 for at, token in enumerate(own)]
            engine.scheduler.drafts.answers.add(ROOT, [*each.tokens, *copy])
    answers = run(engine, requests)
    assert all(sum(it.num_accepted for it in answer.drafts) > 5 for answer in answers)
    assert any(it.num_accepted < it.num_tokens for answer in answers for it in answer.drafts)
    return answers


@pytest.mark.parametrize(
    ("name", "overlaps", "num_ranks"),
    [
        *[(name, on, 1) for name in ("llama", "qwen3_5", "gemma3") for on in (False, True)],
        ("qwen3_next", True, 2),
    ],
)
def test_drafts_change_no_token_under_any_setting(tmp_path, name, overlaps, num_ranks):
    config = config_for(tmp_path, name, dtype="float32")
    requests = [request(text(seed, 21), it) for seed, it in enumerate(SETTINGS)]
    requests.append(request(text(9, 21), SETTINGS[2], choices=[Choice(0), Choice(1)]))
    expected = run(build_engine(without_drafts(config)), requests)
    with closing(build_engine(replace(config, tensor_parallel_size=num_ranks))) as engine:
        engine.runner.overlaps = overlaps
        answers = run_drafted(engine, requests, expected)
        # The next turn resumes from what the drafted steps left in the cache.
        turn = request([*requests[1].tokens, *answers[1].tokens, 7], SETTINGS[0])
        answers += run(engine, [turn])
    assert answers[-1].admitted.cached == len(turn.tokens) - 2
    expected += run(build_engine(without_drafts(config)), [turn])
    for ours, theirs in zip(map(outputs_of, answers), map(outputs_of, expected), strict=True):
        assert [it[:3] for it in ours] == [it[:3] for it in theirs]
        logprobs = [[it[3].logprob for it in each] for each in (ours, theirs)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("granitemoe", {}),
        ("gemma3", {"sliding_window": 300}),
        ("gpt_oss", {}),
        ("gemma4-shared", {}),
    ],
)
def test_deterministic_logprobs_have_the_same_bits_by_every_path(tmp_path, name, keys):
    config = config_for(tmp_path, name, keys, deterministic=True)
    prompts = [text(0, 530) + text(seed, 40 * seed) for seed in range(1, 7)]

    def requests(**fields):
        return [request(prompt, SEEDED, **fields) for prompt in prompts]

    def check(answers):
        assert list(map(outputs_of, answers)) == list(map(outputs_of, cold))
        return answers[0].admitted

    holder = build_engine(replace(without_drafts(config), num_threads=1))
    cold = [run(holder, [each])[0] for each in requests(cache_prompt=False)]
    check(run(holder, requests()))
    assert check(run(holder, requests())).device == len(prompts[0]) - 1
    check(run_drafted(build_engine(replace(config, num_threads=5)), requests(), cold))

    small = replace(without_drafts(config, max_batch_tokens=37), host_cache_tokens=2**15)
    small = build_engine(replace(small, cache_tokens=2000 + 3 * BLOCK_SIZE * holder.state_blocks))
    check(run(small, requests()))
    for seed in range(10, 16):
        run(small, [request(text(seed, 900), Sampling(1))])
    assert check(run(small, requests())).host

    taker, [asked, *_] = build_engine(config), requests()
    tokens = prompts[0][:-1]
    prefix = ROOT, tokens, hash_blocks(ROOT, tokens, BLOCK_SIZE)
    taker.import_blocks(*prefix, 0, *holder.export_blocks(*prefix, 0, 99), asked.id)
    if holder.state_blocks:
        assert taker.import_state(*prefix, holder.export_state(ROOT, tokens, 0, 999)[1], asked.id)
    [resumed] = run(taker, [asked._replace(choices=[Choice(0, cold[0].tokens[:17])])])
    assert resumed.admitted.peer and outputs_of(resumed) == outputs_of(cold[0])[17:]


@pytest.mark.parametrize(
    ("name", "options", "named"),
    [
        ("llama", {"device": "cuda"}, "on a GPU"),
        ("llama", {"tensor_parallel_size": 2}, "--tensor-parallel-size"),
        ("qwen3_5", {}, "recurrent layers"),
        ("gemma3", {"scheduler": SchedulerConfig(block_size=8)}, "--block-size"),
    ],
)
def test_deterministic_is_refused_by_name_where_it_cannot_hold(tmp_path, name, options, named):
    config, room = config_for(tmp_path, name, **options), Room(2**34, 2**34, 2)
    check_fit(config, ModelConfig.load(tmp_path), room)
    with pytest.raises(ValueError, match=f"--deterministic cannot hold.*{named}"):
        check_fit(replace(config, deterministic=True), ModelConfig.load(tmp_path), room)
