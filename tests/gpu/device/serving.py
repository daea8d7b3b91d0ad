"""Serves a tiny checkpoint on the simulated device, and holds its answers to the reference's."""

import gc
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from tests.gpu.device import follower
from tests.gpu.device.gpu import SimulatedGpu
from tests.gpu.device.traffic import BLOCK_SIZE, GRAMMAR, MAX_MODEL_LEN, Answers, Traffic
from warmfleet.kernels import sampling
from warmfleet.kernels.gpu import backend
from warmfleet.kernels.gpu import sampling as gpu_sampling
from warmfleet.kernels.gpu.tuning import tuning_for
from warmfleet.kernels.reference import ReferenceKernels
from warmfleet.worker import build
from warmfleet.worker.config import EngineConfig, SchedulerConfig
from warmfleet.worker.engine import Engine
from warmfleet.worker.model.census import Form, take_census
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.model.weights import load_weights
from warmfleet.worker.protocol import Output, Sampling
from warmfleet.worker.ranks import processes
from warmfleet.worker.runner import hidden, runner, shelves
from warmfleet.worker.sampling.sampler import Sampler

LIMITS = SchedulerConfig(
    BLOCK_SIZE, MAX_MODEL_LEN, max_batch_tokens=16, max_running=4, growth_tokens=0
)
# For a step's results, for the tokens that a penalty or a grammar needs, and for a parcel
EVENT_WAITS = {"runner.collect", "runner._row", "runner._catch_up", "parcels.rows"}


def _toy_tuning(capability, num_processors):
    """Even a toy batch splits its contexts and shares its prefixes."""
    tuning = tuning_for(capability, num_processors)
    wide, narrow = (tile._replace(min_part_keys=1) for tile in (tuning.wide, tuning.narrow))
    return tuning._replace(
        wide=wide, narrow=narrow, min_sharers=2, min_shared_keys=1, min_saved_bytes=0
    )


def _toy_sizes():
    """Make toy traffic cross the bounds that only heavy traffic would."""
    return [
        patch.object(backend, "tuning_for", _toy_tuning),
        patch.object(runner, "MAX_SAMPLED_ROWS", 3),
        patch.object(build, "MAX_SAMPLED_ROWS", 3),
        patch.object(gpu_sampling, "TILE", 256),
        patch.object(shelves, "CHUNK_BYTES", 1),
        patch.multiple(hidden, SLAB_BYTES=2**12, BUDGET_BYTES=2**15),
        patch.object(processes, "__package__", follower.__name__),
    ]


def serve(folder, seed=0, num_steps=25, has_peer=True, gpu=None, kind=Traffic, **options):
    """Return the device's counts. `gpu` has `SimulatedGpu`'s options, and the rest a config's."""
    config = EngineConfig(folder, "cuda", "float32", scheduler=LIMITS)
    config = replace(config, model=ModelConfig.load(folder), **options)
    model = _reference_model(config)
    layout = model.layout(BLOCK_SIZE)
    # There is room for about three sequences of the usual length, and four may run.
    num_tokens = (18 + 4 * layout.recurrent_blocks + 14 * layout.row_blocks) * BLOCK_SIZE
    config = replace(config, cache_tokens=num_tokens, host_cache_tokens=3 * num_tokens)
    configs = [config, replace(config, enforce_eager=True)][: 1 + has_peer]
    gpu = SimulatedGpu(seed, num_devices=config.tensor_parallel_size, **gpu or {})
    with ExitStack() as stack:
        for context in [*_toy_sizes(), gpu]:
            stack.enter_context(context)
        gc.freeze()  # The product collects before it captures, and a test run's heap is large.
        stack.callback(gc.unfreeze)
        engines = [stack.enter_context(closing(_start(each))) for each in configs]
        traffic = kind(gpu, engines, config.model.vocab_size, seed)
        gpu.counts.clear()
        gpu.event_waits.clear()
        with gpu.serving():
            traffic.run(num_steps)
        assert set(gpu.event_waits) <= EVENT_WAITS
    is_exact = config.dtype == "float32" and config.kv_cache_dtype == "auto"
    _compare(traffic, _answer(model, folder, traffic.requests), is_exact)
    return gpu.counts


def _start(config):
    engine = build.build_engine(config)
    if engine._followers:
        engine._followers.ask(follower.start_serving)
    while not engine.runner.ready(Sampling(1, grammar=GRAMMAR)):  # So that a seed is one run
        time.sleep(0.001)
    return engine


def _reference_model(config):
    shape = config.model.limited_to(MAX_MODEL_LEN)
    weights = load_weights(config.folder, torch.float32, "cpu")
    form = Form(config.quantization, config.kv_cache_dtype)
    return Transformer(shape, take_census(shape, weights, form), ReferenceKernels())


def _answer(model, folder, requests):
    """The reference has no cache, no graphs, no overlap, no drafts and room for everything."""
    sampler = Sampler(folder, model.config.vocab_size, model.device, sampling)
    plain = runner.ModelRunner(model, model.new_kv(2**14, BLOCK_SIZE), BLOCK_SIZE, sampler)
    limits = SchedulerConfig(BLOCK_SIZE, MAX_MODEL_LEN, draft_tokens=0)
    engine, answers = Engine(limits, plain), Answers()
    for request in requests:
        engine.submit(request._replace(root=b"%d" % request.id, cache_prompt=False, marks=()))
    while engine.busy:
        answers.take(engine.step(0.0))
    return answers


def _compare(traffic, expected, is_exact):
    """In 16 or 8 bits a close draw or choice of experts may go the other way, in a few answers."""
    found, tolerance = traffic.answers, 1e-3 if is_exact else 0.1
    pairs = [(key[0], found.outputs[key], theirs) for key, theirs in expected.outputs.items()]
    pairs += [(key, found.prompt_scores[key], it) for key, it in expected.prompt_scores.items()]
    strayed = []
    for number, ours, theirs in pairs:
        if number in traffic.aborted:
            theirs = theirs[: len(ours)]
        if _numbers(ours) != pytest.approx(_numbers(theirs), abs=tolerance):
            strayed.append((ours, theirs))
    assert len(strayed) <= (0 if is_exact else len(pairs) / 5), f"wrong numbers: {strayed[0]}"


def _numbers(items):
    """Outputs or scores, flattened."""
    numbers = []
    for item in items:
        if isinstance(item, Output):
            numbers += [item.token, item.finish]
        if score := item.score if isinstance(item, Output) else item:
            numbers += [score.logprob, *(logprob for _, logprob in score.top)]
    return numbers
