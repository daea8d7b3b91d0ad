"""A trained mixture of experts, through the `openai` client. `make mixture-test` runs this."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from openai import OpenAI
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.harness import Server

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
NUM_TOKENS = 32

pytestmark = [
    pytest.mark.skipif(
        not os.environ.get("WARMFLEET_LONG"),
        reason="it downloads 2.7 GB and needs 12 GB of memory: run `make mixture-test`",
    ),
    pytest.mark.timeout(1800),
]


def ask(server, question, **options):
    client = OpenAI(base_url=f"{server.url}/v1", api_key="none")
    messages = [{"role": "user", "content": question}]
    return client.chat.completions.create(
        model=MODEL, messages=messages, temperature=0, max_tokens=NUM_TOKENS, **options
    )


def test_it_answers_with_the_default_settings():
    with Server(model=MODEL, device="cpu") as server:
        cold, warm = (ask(server, "What is the capital of France?") for _ in range(2))
        assert "in bfloat16" in server.log
    assert "Paris" in cold.choices[0].message.content and cold.choices[0].finish_reason == "stop"
    assert warm.usage.prompt_tokens_details.cached_tokens == warm.usage.prompt_tokens - 1


def test_in_float32_it_equals_transformers_on_mt_bench(mt_bench):
    questions = [turns[0] for turns in mt_bench]
    with (
        Server(model=MODEL, device="cpu", dtype="float32", cache_tokens=16384) as server,
        ThreadPoolExecutor(16) as pool,
    ):
        cold, warm = (
            list(pool.map(lambda text: ask(server, text, logprobs=True), questions))
            for _ in range(2)
        )
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    reference = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer.padding_side, worst = "left", 0.0
    for start in range(0, len(questions), 10):
        chats = [[{"role": "user", "content": text}] for text in questions[start : start + 10]]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        theirs = reference.generate(**inputs, max_new_tokens=NUM_TOKENS, **options)
        logprobs = torch.stack(theirs.logits, 1).log_softmax(2).amax(2)
        for row, tokens in enumerate(theirs.sequences[:, inputs["input_ids"].shape[1] :]):
            for reply in cold[start + row], warm[start + row]:
                [choice] = reply.choices
                assert reply.usage.prompt_tokens == inputs["attention_mask"][row].sum()
                assert choice.message.content == tokenizer.decode(tokens, skip_special_tokens=True)
                ours = torch.tensor([token.logprob for token in choice.logprobs.content])
                worst = max(worst, (ours - logprobs[row, : len(ours)]).abs().max().item())
    print(f"The worst logprob differs by {worst:.1e}")
    assert worst < 1e-3
