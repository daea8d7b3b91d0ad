"""With a runner that overlaps, a full cache sends blocks to the host before it needs their room."""

from random import Random

import pytest

from tests.worker.test_founding_cases import hit_rate, text
from tests.worker.toy import Client

BLOCK_SIZE = 16


def written(step):
    return {
        block
        for span in step.spans
        for block in span.block_ids[span.start // BLOCK_SIZE : -(-span.stop // BLOCK_SIZE)]
    }


def full_client(overlaps):
    client = Client(2048, 8192, overlaps, copy_steps=2, max_batch_tokens=512)
    for seed in range(70):
        client.submit(text(seed, 500))
    client.drain()
    return client


@pytest.mark.parametrize(("overlaps", "stalls"), [(True, False), (False, True)])
def test_no_step_of_a_long_prompt_overwrites_a_block_that_it_copies_out(overlaps, stalls):
    client = full_client(overlaps)
    stream = client.submit(text(100, 5), 60)
    client.step()
    first = len(client.runner.steps)
    client.submit(text(101, 4000))
    client.drain()
    client.check(stream)
    steps = client.runner.steps[first:]
    leaving = [
        {it.source.block_id for it in step.copies if it.target.tier == "host"} for step in steps
    ]
    assert sum(map(len, leaving)) > 240
    assert any(out & written(step) for out, step in zip(leaving, steps, strict=True)) == stalls
    assert stalls or max(map(len, leaving)) <= 2 * (512 // BLOCK_SIZE + 1)


def test_a_stream_gets_a_token_in_every_step_while_a_prompt_comes_back_from_the_host():
    client = full_client(overlaps=True)
    stream = client.submit(text(100, 5), 20)
    client.step()
    first = len(client.runner.steps)
    again = client.submit(text(0, 500))
    client.drain()
    client.check(again)
    assert again.admitted.host == 499 and stream.done
    assert [len(step.spans) for step in client.runner.steps[first : first + 4]] == [1, 1, 1, 2]


def test_a_hit_on_a_block_that_was_written_ahead_is_on_the_device():
    client = full_client(overlaps=True)
    pool = client.engine.pool
    prompt = next(
        tokens
        for tokens in (text(seed, 500) for seed in range(70))
        if client.engine.cache.path(b"root", tokens, 500)[-1] in pool.evictor.leaving
    )
    assert client.serve(prompt).admitted.device == 499


def test_writing_ahead_costs_under_two_points_of_hit_rate():
    rates = []
    for overlaps in False, True:
        client = Client(128, 512, overlaps, max_batch_tokens=64, eviction="lru")
        random = Random(0)
        prompts = (text(random.randrange(200), 65) for _ in range(1000))
        rates.append(hit_rate([client.serve(prompt) for prompt in prompts]))
    assert 50 < rates[0] < 90 and rates[0] - rates[1] < 2
