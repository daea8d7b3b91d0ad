"""A trained mixture of experts, through the `openai` client. `make mixture-test` runs this."""

import math
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from openai import OpenAI
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.harness import Server

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
NUM_TOKENS = 32
TOLERANCE = 1e-3  # Of a logprob
TIE = 1e-5  # Router logits this close are ordered by float32's rounding.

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


class Reference:
    """transformers, able to take the other expert where two are tied for the last place."""

    def __init__(self):
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        for name, module in self.model.named_modules():
            if name.endswith(".router"):
                module.register_forward_hook(self._break_ties)

    def answer(self, questions, swapped_tie=None):
        """Each question's number of prompt tokens, greedy text and logprobs."""
        self.num_ties, self.swapped_tie = 0, swapped_tie
        chats = [[{"role": "user", "content": text}] for text in questions]
        inputs = self.tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
        output = self.model.generate(**inputs, max_new_tokens=NUM_TOKENS, **options)
        tokens = output.sequences[:, inputs["input_ids"].shape[1] :]
        texts = [self.tokenizer.decode(row, skip_special_tokens=True) for row in tokens]
        logprobs = torch.stack(output.logits, 1).log_softmax(2).amax(2)
        return list(zip(inputs["attention_mask"].sum(1), texts, logprobs, strict=True))

    def other_answers(self, question):
        """The answers with no tie swapped, and then with each one in turn."""
        yield from self.answer([question])
        for tie in reversed(range(self.num_ties)):
            yield from self.answer([question], tie)

    def _break_ties(self, router, inputs, output):
        logits, _, chosen = output
        best = logits.topk(router.top_k + 1)
        for row in (best.values[:, -2] - best.values[:, -1] < TIE).nonzero()[:, 0]:
            if self.num_ties == self.swapped_tie:
                chosen[row, -1] = best.indices[row, -1]
            self.num_ties += 1


def difference(reply, answer):
    """The largest between two logprobs, or infinity if the texts differ."""
    [choice], (prompt_tokens, text, logprobs) = reply.choices, answer
    assert reply.usage.prompt_tokens == prompt_tokens
    if choice.message.content != text:
        return math.inf
    ours = torch.tensor([token.logprob for token in choice.logprobs.content])
    return (ours - logprobs[: len(ours)]).abs().max().item()


def test_it_answers_with_the_default_settings():
    question = "What is the capital of France? Answer in one word."
    with Server(model=MODEL, device="cpu") as server:
        cold, warm = (ask(server, question) for _ in range(2))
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
    reference, worst, tied = Reference(), 0.0, set()
    answers = [
        a for at in range(0, len(questions), 10) for a in reference.answer(questions[at : at + 10])
    ]
    for question, answer, *replies in zip(questions, answers, cold, warm, strict=True):
        others = reference.other_answers(question)
        candidates = [answer]
        for reply in replies:
            while (least := min(difference(reply, each) for each in candidates)) >= TOLERANCE:
                candidates.append(next(others, None))
                assert candidates[-1], f"{question}: {reply.choices[0].message.content}"
                tied.add(question)
            worst = max(worst, least)
    print(f"The worst logprob differs by {worst:.1e}; {len(tied)} prompts turned on a tie")
