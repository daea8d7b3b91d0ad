"""`make cluster-test`: from bare hosts to answers, through a smaller fleet, and down again."""

import httpx

from tests.harness import Server, wait_until
from tests.hosts.lab import Lab, enter_lab
from tests.live.traffic import ask, cached, later_turns_hit, run_chats, token_ids


class Endpoint:
    post, stats = Server.post, Server.stats

    def __init__(self, url):
        self.url = url


def hit_rate(endpoint, prompts):
    bodies = [ask(endpoint, "/v1/completions", prompt=prompt) for prompt in prompts]
    return sum(map(cached, bodies)) / sum(map(len, prompts))


def main():
    enter_lab("tests.hosts.ray_up")
    with Lab() as lab:
        endpoint = Endpoint(lab.url)
        stats = endpoint.stats()
        assert len(stats["routers"]) == len({worker["node"] for worker in stats["workers"]}) == 2
        question = [{"role": "user", "content": "What is the capital of France?"}]
        body = ask(endpoint, "/v1/chat/completions", messages=question, max_tokens=12)
        assert "Paris" in body["choices"][0]["message"]["content"], body
        chats = run_chats(endpoint, num_chats=10, num_turns=3, seed="hosts")
        assert later_turns_hit(chats) and len({chat[0]["worker"] for chat in chats}) == 2
        told = cached(body) + sum(cached(turn) for chat in chats for turn in chat)
        views = [endpoint.stats() for _ in range(8)]
        assert len({stats["router"] for stats in views}) == 2
        assert {(s["totals"]["cached_tokens"], s["ledger_stale"]) for s in views} == {(told, False)}
        print("Two routers and two workers answer, hit and count as one.", flush=True)

        def scale(workers):
            lab.deploy(num_workers=workers)
            wait_until(lambda: len(endpoint.stats()["workers"]) == workers, 300)

        scale(3)
        prompts = [token_ids(seed, 200) for seed in range(36)]
        hit_rate(endpoint, prompts)
        with_three = hit_rate(endpoint, prompts)
        scale(2)
        with_two = hit_rate(endpoint, prompts)
        print(f"Hit rate: {with_three:.1%} on three workers, {with_two:.1%} once one has left.")
        assert with_two >= 0.9 * with_three

    def is_down():
        try:
            httpx.get(f"{lab.url}/health")
        except httpx.TransportError:
            return True

    wait_until(is_down)


if __name__ == "__main__":
    main()
