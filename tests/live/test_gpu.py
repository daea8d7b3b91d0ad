"""Real weights through Ray and HTTP, in bfloat16 on a GPU, against transformers in float32."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.conftest import MODEL
from tests.harness import Server

# In logprob. bfloat16 rounds this model's best logits, which lie near 25, in steps of 0.125.
WORST_ERROR, MEAN_ERROR = 0.5, 0.06
NUM_TOKENS = 24
# Over 3,000 tokens, so that prefill is chunked, contexts are split and the prefix is read once.
SYSTEM = " ".join(f"Shelf {n} holds {n * 7 % 30} books." for n in range(280))
CHATS = [
    [{"role": "user", "content": "Describe a lighthouse."}],
    *(
        [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"Describe shelf {n}."}]
        for n in range(20)
    ),
]


def logprob_errors(server, model_folder, chats, device):
    """Ask everything at once, cold and then warm, and follow each answer with transformers."""
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    tokenizer, letters = AutoTokenizer.from_pretrained(model_folder), bytes_to_unicode()
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32).to(device)
    options = {"temperature": 0, "logprobs": True, "top_logprobs": 1}
    options |= {"max_tokens": NUM_TOKENS, "min_tokens": NUM_TOKENS}

    def ask(chat):
        response = server.post("/v1/chat/completions", messages=chat, **options)
        return response.raise_for_status().json()

    with ThreadPoolExecutor(len(chats)) as pool:
        cold, warm = list(pool.map(ask, chats)), list(pool.map(ask, chats))
    for usage in (answer["usage"] for answer in warm):
        assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1

    errors = []
    for chat, answer in zip(chats * 2, cold + warm, strict=True):
        steps = answer["choices"][0]["logprobs"]["content"]
        names = ["".join(letters[byte] for byte in step["bytes"]) for step in steps]
        drawn = tokenizer.convert_tokens_to_ids(names)
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        with torch.inference_mode():
            tokens = torch.tensor([prompt + drawn[:-1]], device=device)
            expected = model(tokens, logits_to_keep=NUM_TOKENS).logits[0].log_softmax(1).cpu()
        for row, token, step in zip(expected, drawn, steps, strict=True):
            errors += [row[token] - step["logprob"], row.max() - step["top_logprobs"][0]["logprob"]]
    return torch.stack(errors).abs()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_bfloat16_on_a_gpu_follows_transformers(model_folder):
    sizes = {"workers": 1, "cache_tokens": 16384, "host_cache_tokens": 16384}
    with Server(model=MODEL, device="cuda", dtype="bfloat16", **sizes) as server:
        errors = logprob_errors(server, model_folder, CHATS, "cuda")
    assert errors.max() < WORST_ERROR
    assert errors.mean() < MEAN_ERROR
