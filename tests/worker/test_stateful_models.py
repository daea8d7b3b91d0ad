"""Every family with states gives transformers' answers by every path through the cache."""

from random import Random

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.stateful import GPT_OSS, STATEFUL
from tests.tiny import edit_config, edit_weights, save_tiny_model
from tests.worker.real import BLOCK_SIZE, GREEDY, ROOT, Answer, Subject, check_score, request, run
from warmfleet.worker.protocol import Choice, hash_blocks


def text(seed, length):
    return Random(seed).choices(range(20, 256), k=length)


@pytest.fixture(scope="module", params=STATEFUL)
def subject(request, tmp_path_factory):
    folder, (architecture, config) = tmp_path_factory.mktemp("model"), STATEFUL[request.param]
    return Subject(folder, save_tiny_model(folder, architecture, **config), [])


def small_engine(subject, **options):
    """Room for two states and about 20 more blocks."""
    state_blocks = subject.engine(cache_tokens=2**15, max_batch_tokens=32).state_blocks
    num_tokens = (3 * state_blocks + 20) * BLOCK_SIZE
    return subject.engine(cache_tokens=num_tokens, max_batch_tokens=32, eviction="lru", **options)


@pytest.mark.parametrize("overlaps", [False, True])
def test_from_the_host_tier(subject, overlaps):
    engine, prompt = small_engine(subject, host_cache_tokens=2**15, overlaps=overlaps), text(0, 53)
    for each in [prompt, *(text(seed, 90) for seed in range(1, 9))]:
        subject.answer(engine, [each])
    [answer] = subject.answer(engine, [prompt])
    assert answer.admitted.host == 52


@pytest.mark.parametrize("overlaps", [False, True])
def test_preempted(subject, overlaps):
    engine = small_engine(subject, growth_tokens=0, overlaps=overlaps)
    subject.answer(engine, [text(seed, 9) for seed in range(4)], GREEDY._replace(max_tokens=230))
    assert engine.load().total_preemptions


def test_pulled(subject):
    holder, taker = (subject.engine(cache_tokens=2**14) for _ in range(2))
    subject.answer(holder, [prompt := text(0, 54)])
    tokens = prompt[: holder.resumable_tokens(ROOT, prompt[:-1])]
    prefix = ROOT, tokens, hash_blocks(ROOT, tokens, BLOCK_SIZE)
    asked = request(prompt, GREEDY)
    taker.import_blocks(*prefix, 0, *holder.export_blocks(*prefix, 0, 99), asked.id)
    assert taker.import_state(*prefix, holder.export_state(ROOT, tokens, 0, 999)[1], asked.id)
    [answer] = run(taker, [asked])
    subject.check(prompt, answer)
    assert answer.admitted.peer == 53


def test_from_the_end_of_an_answer_and_with_several_choices(subject):
    engine, prompt = subject.engine(cache_tokens=2**14), text(0, 45)
    [first] = subject.answer(engine, [prompt])
    prompt += first.tokens + text(1, 5)
    [both] = run(engine, [request(prompt, GREEDY, choices=[Choice(0), Choice(1)])])
    assert both.admitted.cached == 45 + 7
    for choice in range(2):
        subject.check(prompt, Answer(outputs=[it for it in both.outputs if it.choice == choice]))


def test_scored_twice(subject):
    engine, prompt = subject.engine(cache_tokens=2**14, max_batch_tokens=32), text(0, 45)
    for cached in (0, 44):
        [answer] = run(engine, [request(prompt, GREEDY, prompt_logprobs=2)])
        assert answer.admitted.cached == cached
        rows = subject.logprobs(tuple(prompt))[:-1]
        for row, token, score in zip(rows, prompt[1:], answer.prompt_scores, strict=True):
            check_score(row, token, score)


def test_gpt_oss_loads_from_mxfp4_as_transformers_decodes_it(tmp_path):
    reference, noise = save_tiny_model(tmp_path, "gpt_oss", **GPT_OSS), torch.Generator()

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            count, inputs, outputs = tensors.pop(name).shape
            groups = (count, outputs, inputs // 32)
            blocks = torch.randint(256, (*groups, 16), generator=noise, dtype=torch.uint8)
            scales = torch.randint(120, 125, groups, generator=noise, dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            reference.state_dict()[name].copy_(convert_moe_packed_tensors(blocks, scales))

    edit_weights(tmp_path, quantise)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert any(name.endswith("_blocks") for name in load_file(tmp_path / "model.safetensors"))
    subject = Subject(tmp_path, reference, [])
    subject.answer(subject.engine(), [text(0, 40)])
