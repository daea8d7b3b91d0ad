"""Pulls and hand-over of a model with states, over real links."""

import pytest

from tests.cluster.rig import prompt, until
from warmfleet.worker.engine import Engine
from warmfleet.worker.step import StateShape

SHAPES = [StateShape(recurrent_blocks=20), StateShape(window=100, row_blocks=2)]


@pytest.fixture(params=SHAPES, ids=["recurrent", "windowed"])
def shape(request):
    return request.param


async def test_a_pull_brings_the_kv_and_one_state_to_the_token(rig, shape):
    rig.state_shape, tokens = shape, prompt(0, 700)
    await rig.start(workers=2, routing="round-robin")
    await rig.ask(tokens, marks=[300, 613, 690])
    await until(rig.index_agrees)
    stream = await rig.ask(tokens[:650] + prompt(1, 30))
    assert (stream.sources.peer, stream.sources.cached) == (613, 613)


async def test_a_pull_whose_state_does_not_fit_leaves_no_kv_behind(rig, shape, monkeypatch):
    rig.state_shape, tokens = shape, prompt(0, 700)
    await rig.start(workers=2, routing="round-robin")
    await rig.ask(tokens)
    await until(rig.index_agrees)
    brought = []

    def refuse(engine, root, tokens, hashes, *_):
        brought.append(engine.cached_blocks(root, tokens, hashes))

    monkeypatch.setattr(Engine, "import_state", refuse)
    sources = (await rig.ask(tokens)).sources
    assert brought == [43] and (sources.cached, sources.stateless, sources.elsewhere) == (0, 0, 688)


async def test_a_leaving_worker_hands_on_its_states(rig, shape):
    rig.state_shape, tokens = shape, prompt(0, 333)
    await rig.start(workers=2)
    first = await rig.ask(tokens)
    await rig.drain_worker(first.worker_id, 1)
    assert (await rig.ask(tokens)).sources.device == 332
