"""Small clients for the tests that run against a live cluster."""

import asyncio
from itertools import pairwise
from random import Random

import aiohttp

WORDS = ["river", "stone", "cloud", "market", "winter", "engine", "garden", "letter", "window"]


def token_ids(seed, length):
    random = Random(seed)
    return [random.randrange(100, 40_000) for _ in range(length)]


def words(seed, count):
    return " ".join(Random(seed).choices(WORDS, k=count))


def cached(body):
    return body["usage"]["prompt_tokens_details"]["cached_tokens"]


def sources(body):
    return body["usage"]["prompt_tokens_details"]["sources"]


def ask(server, path, **fields):
    """Return the response's body, with the worker's id added."""
    response = server.post(path, **{"max_tokens": 1, "temperature": 0, **fields})
    assert response.is_success, response.text
    return {**response.json(), "worker": response.headers["x-warmfleet-worker"]}


def complete(server, prompt, **fields):
    return ask(server, "/v1/completions", prompt=prompt, **fields)


def complete_at_once(server, prompts, **fields):
    """Send all in the same instant, which threads cannot."""

    async def send(session, prompt):
        body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, **fields}
        async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
            return {**await response.json(), "worker": response.headers["x-warmfleet-worker"]}

    async def send_all():
        async with aiohttp.ClientSession(
            server.url, connector=aiohttp.TCPConnector(limit=0)
        ) as http:
            return await asyncio.gather(*(send(http, prompt) for prompt in prompts))

    return asyncio.run(send_all())


def is_idle(server):
    keys = ("num_running", "num_waiting", "held_blocks", "booked")
    return not any(worker[key] for worker in server.stats()["workers"] for key in keys)


def run_chats(server, num_chats, num_turns, seed):
    """Interleave chats that share a system prompt. Return each chat's responses."""
    system = {"role": "system", "content": words(seed, 400)}
    chats, bodies = [[system] for _ in range(num_chats)], [[] for _ in range(num_chats)]
    for turn in range(num_turns):
        for number, chat in enumerate(chats):
            chat.append({"role": "user", "content": words(f"{seed} {number} {turn}", 24)})
            body = ask(server, "/v1/chat/completions", messages=chat, max_tokens=2)
            chat.append({"role": "assistant", "content": body["choices"][0]["message"]["content"]})
            bodies[number].append(body)
    return bodies


def later_turns_hit(chats):
    return all(
        cached(later) >= earlier["usage"]["prompt_tokens"]
        for chat in chats
        for earlier, later in pairwise(chat)
    )
