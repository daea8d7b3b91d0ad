"""The cache never changes an answer: in float32, every path agrees with transformers."""

from random import Random

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.tiny import save_tiny_model
from tests.worker.real import BLOCK_SIZE, GREEDY, ROOT, Subject, check_score, request, run
from warmfleet.worker.protocol import Choice, Sampling
from warmfleet.worker.runner import runner

QUESTIONS = [
    "Why does bread go stale faster in the fridge than on the counter? Answer in two lines.",
    "Write a Python function that counts the vowels in a string.",
    "Translate into French: the harbour was empty at dawn. 港は静かだった。",
]


def chat(tokenizer, text):
    messages = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


@pytest.fixture(scope="module")
def smollm(model_folder):
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    reference = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    return Subject(model_folder, reference, [chat(tokenizer, text) for text in QUESTIONS])


@pytest.fixture(scope="module", params=["llama", "mistral", "qwen2", "qwen3", "mixtral", "smollm"])
def subject(request, tmp_path_factory):
    if request.param == "smollm":
        return request.getfixturevalue("smollm")
    folder, random = tmp_path_factory.mktemp(request.param), Random(0)
    head = random.choices(range(256), k=21)
    prompts = [head + random.choices(range(256), k=length) for length in (36, 27, 44)]
    return Subject(folder, save_tiny_model(folder, request.param), prompts)


def test_mt_bench_answers_match_cold_warm_and_batched(smollm, mt_bench):
    tokenizer = AutoTokenizer.from_pretrained(smollm.folder)
    prompts = [chat(tokenizer, turns[0]) for turns in mt_bench[::20]]
    engine = smollm.engine()
    for prompt in prompts:
        smollm.answer(engine, [prompt])
    warm = smollm.answer(engine, prompts)
    assert [answer.admitted.cached for answer in warm] == [len(prompt) - 1 for prompt in prompts]
    smollm.answer(smollm.engine(), prompts)


def test_cold_and_warm(subject):
    engine, prompt = subject.engine(), subject.prompts[0]
    cold, warm = (subject.answer(engine, [prompt])[0] for _ in range(2))
    assert (cold.admitted.cached, warm.admitted.cached) == (0, len(prompt) - 1)


@pytest.mark.parametrize("overlaps", [False, True])
def test_batched_in_chunks(subject, overlaps):
    subject.answer(subject.engine(max_batch_tokens=37, overlaps=overlaps), subject.prompts)


def test_from_the_host_tier(subject):
    engine, prompt = subject.engine(cache_tokens=96, host_cache_tokens=512), subject.prompts[0]
    for tokens in (prompt, [5] * 90):
        run(engine, [request(tokens, Sampling(max_tokens=1))])
    [answer] = subject.answer(engine, [prompt])
    assert answer.admitted.host == len(prompt) - 1


@pytest.mark.parametrize(("overlaps", "host_cache_tokens"), [(False, 0), (True, 256)])
def test_after_preemption(subject, overlaps, host_cache_tokens):
    engine = subject.engine(
        cache_tokens=48, growth_tokens=1, host_cache_tokens=host_cache_tokens, overlaps=overlaps
    )
    prompts = [subject.prompts[0][-13:], subject.prompts[1][:14]]
    subject.answer(engine, prompts)
    assert engine.load().total_preemptions > 0


def test_from_a_peer(subject):
    holder, puller, prompt = subject.engine(), subject.engine(), subject.prompts[0]
    run(holder, [request(prompt, Sampling(max_tokens=1))])
    pulling = request(prompt, GREEDY)
    num_blocks, data = holder.export_blocks(ROOT, prompt, pulling.hashes, 0, 3)
    puller.import_blocks(ROOT, prompt, pulling.hashes, 0, num_blocks, data, pulling.id)
    [answer] = run(puller, [pulling])
    assert answer.admitted.peer == 3 * BLOCK_SIZE
    subject.check(prompt, answer)


def test_a_sampled_stream_resumes_unchanged_on_another_engine(subject):
    prompt = subject.prompts[0]
    sampling = Sampling(8, temperature=1.5, top_p=0.95, seed=11, frequency_penalty=0.7)
    both = request(prompt, sampling, choices=[Choice(0), Choice(1)])
    [whole] = run(subject.engine(overlaps=True), [both])
    first, second = ([o.token for o in whole.outputs if o.choice == n] for n in (0, 1))
    assert first != second
    [rest] = run(subject.engine(), [request(prompt, sampling, choices=[Choice(1, second[:3])])])
    assert rest.tokens == second[3:]


def test_choices_fork_from_a_full_hit(subject):
    engine, prompt = subject.engine(), subject.prompts[0]
    one_token = GREEDY._replace(max_tokens=1)
    [alone] = subject.answer(engine, [prompt], one_token)
    [forked] = run(engine, [request(prompt, one_token, choices=[Choice(n) for n in range(4)])])
    assert (forked.admitted.cached, forked.tokens) == (len(prompt) - 1, 4 * alone.tokens)


@pytest.mark.parametrize("tier", ["device", "host"])
def test_scoring_a_prompt_again_is_a_hit_with_equal_scores(subject, tier, monkeypatch):
    monkeypatch.setattr(runner, "MAX_SCORED_LOGITS", 23 * subject.model.config.vocab_size)
    engine = subject.engine(cache_tokens=96, host_cache_tokens=512, max_batch_tokens=37)
    prompt = subject.prompts[0]
    [first] = run(engine, [request(prompt, GREEDY, prompt_logprobs=2)])
    if tier == "host":
        run(engine, [request([5] * 90, Sampling(max_tokens=1))])
    [second] = run(engine, [request(prompt, GREEDY, prompt_logprobs=2)])
    assert (first.admitted.cached, getattr(second.admitted, tier)) == (0, len(prompt) - 1)
    for answer in (first, second):
        subject.check(prompt, answer)
        rows = subject.logprobs((*prompt, *answer.tokens))[: len(prompt) - 1]
        for row, token, score in zip(rows, prompt[1:], answer.prompt_scores, strict=True):
            check_score(row, token, score)


def test_scoring_after_a_shared_context_hits_to_the_token(subject):
    engine, context = subject.engine(), subject.prompts[0][:27]
    prompts = [[*context, 3, 4, 5], [*context, 6, 7, 8, 9, 10, 11, 12]]
    for prompt, cached in zip(prompts, (0, len(context)), strict=True):
        [answer] = run(engine, [request(prompt, Sampling(max_tokens=0), prompt_logprobs=2)])
        assert answer.admitted.cached == cached
        rows = subject.logprobs(tuple(prompt))[:-1]
        for row, token, score in zip(rows, prompt[1:], answer.prompt_scores, strict=True):
            check_score(row, token, score)
