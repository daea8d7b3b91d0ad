import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from tests.tiny import save_tiny_model
from tests.worker import small_host
from tests.worker.real import request, run
from warmfleet.kernels.reference import ReferenceKernels
from warmfleet.worker import build
from warmfleet.worker.build import build_engine, random_engine
from warmfleet.worker.config import EngineConfig, SchedulerConfig
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.protocol import Choice, Sampling
from warmfleet.worker.runner.memory import GIB, free_host_bytes, size_pools
from warmfleet.worker.runner.runner import MAX_SAMPLED_ROWS
from warmfleet.worker.runner.warmup import warm_up
from warmfleet.worker.sampling.sampler import Sampler

MIB = 2**20


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny_model(folder)
    return EngineConfig(folder, dtype="float32", cache_tokens=2048)


def test_the_model_and_the_cache_each_cap_the_length(config):
    assert build_engine(config).capacity.max_model_len == 1024
    assert build_engine(replace(config, cache_tokens=160)).capacity.max_model_len == 160
    with pytest.raises(ValueError, match=r"--max-model-len 1025 .* 1024"):
        build_engine(replace(config, scheduler=SchedulerConfig(max_model_len=1025)))


def test_the_layout_tells_apart_pools_that_cannot_trade_blocks(config):
    others = [
        {},
        {"dtype": "bfloat16"},
        {"deterministic": True},
        {"scheduler": SchedulerConfig(block_size=32)},
    ]
    layouts = [build_engine(replace(config, **other)).layout for other in others]
    assert len(set(layouts)) == 4
    assert build_engine(replace(config, cache_tokens=16)).layout == layouts[0]


def test_a_default_pool_is_large_and_takes_no_memory_until_it_is_used(config):
    build_engine(config)
    before = psutil.Process().memory_info().rss
    shape = ModelConfig(30, 16, 16, 3, 3, 64, 32, 64)
    engine = random_engine(replace(config, cache_tokens=None), shape, ReferenceKernels())
    [answer] = run(engine, [request([1, 2, 3], Sampling(4))])
    assert len(answer.tokens) == 4
    pool_bytes = engine.capacity.num_blocks * 30 * 2 * 3 * 16 * 64 * 4
    assert psutil.Process().memory_info().rss - before < 64 * MIB < pool_bytes / 4


def test_an_fp8_pool_holds_twice_as_much_and_trades_no_blocks_with_another(config, monkeypatch):
    monkeypatch.setattr(build, "free_host_bytes", lambda: 64 * MIB)
    config = replace(config, dtype="bfloat16", cache_tokens=None)
    shape = ModelConfig(2, 16, 16, 2, 2, 16, 32, 64)
    plain, small = (
        random_engine(replace(config, kv_cache_dtype=it), shape, ReferenceKernels())
        for it in ("auto", "fp8")
    )
    assert small.capacity.num_blocks == 2 * plain.capacity.num_blocks
    assert small.layout != plain.layout == "bfloat16 2x2x2x16x16 token-major"


@pytest.mark.parametrize(("num_running", "context"), [(7, 70), (1, 40), (64, 1024)])
def test_warming_up_reaches_the_largest_step_in_a_pool_of_one_block(config, num_running, context):
    runner, steps = build_engine(replace(config, cache_tokens=16)).runner, []
    launch = runner.launch
    runner.launch = lambda step: (steps.append(step), launch(step))
    warm_up(runner, 16, 40, num_running, context)
    sizes = {(sum(s.stop - s.start for s in step.spans), len(step.spans)) for step in steps}
    assert max(sizes) == (40, min(num_running, 40))


def test_choices_are_sampled_in_bounded_slices_and_as_they_would_be_alone(config, monkeypatch):
    sizes, draw = [], Sampler.draw
    monkeypatch.setattr(Sampler, "draw", lambda *given: sizes.append(len(given[1])) or draw(*given))
    engine = build_engine(
        replace(config, cache_tokens=16384, scheduler=SchedulerConfig(max_running=600))
    )
    engine.runner.overlaps = True  # A penalty then looks for its last token among the slices.
    sampling = Sampling(3, temperature=1.0, presence_penalty=1.0, logprobs=1)
    choices = list(map(Choice, range(100)))

    def by_choice(answer):
        outputs = sorted(answer.outputs, key=lambda output: output.choice)
        return [it.token for it in outputs], [it.score.logprob for it in outputs]

    prompts = [[1, 2, 3 + index] for index in range(6)]
    answers = run(engine, [request(prompt, sampling, choices=choices) for prompt in prompts])
    assert [256, 256, 88] in [sizes[at : at + 3] for at in range(len(sizes))]
    assert max(sizes) == MAX_SAMPLED_ROWS
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens, logprobs = by_choice(*run(engine, [request(prompt, sampling, choices=choices)]))
        assert by_choice(answer) == (tokens, pytest.approx(logprobs, abs=1e-4))


def test_a_model_or_a_cache_too_large_for_memory_is_refused_with_its_size(config):
    with pytest.raises(ValueError, match=r"KV cache needs 524288\.00 GiB .* --cache-tokens"):
        build_engine(replace(config, cache_tokens=2**40))
    huge = ModelConfig(100, 81920, 81920, 640, 640, 128, 32, 64)
    with pytest.raises(ValueError, match=r"model, in float32, needs 17500\.02 GiB"):
        random_engine(config, huge, ReferenceKernels())


@pytest.mark.parametrize(
    ("settings", "free_gpu", "blocks"),
    [
        ({}, None, (4096, 0)),
        ({"workers_on_host": 4}, None, (1024, 0)),
        ({"host_cache_tokens": 1600}, None, (3996, 100)),
        ({"cache_tokens": 170, "host_cache_tokens": 32}, None, (10, 2)),
        ({}, 100 * MIB, (100, 400)),
        ({"workers_on_host": 2}, 60 * GIB, (61440, 2048)),
        ({"host_cache_tokens": 0}, 100 * MIB, (100, 0)),
    ],
)
def test_pools_take_this_workers_share(settings, free_gpu, blocks):
    assert size_pools(EngineConfig(Path(), **settings), MIB, 8 * GIB, free_gpu) == blocks


def test_a_worker_that_restarts_beside_a_full_one_gets_its_old_share():
    one_parent = multiprocessing.get_context("forkserver")
    one_parent.set_forkserver_preload([small_host.__name__])

    def restart(cache_tokens=None):
        with ProcessPoolExecutor(1, one_parent) as worker:
            return worker.submit(small_host.start_worker, cache_tokens).result()

    with ProcessPoolExecutor(1, one_parent) as other:
        large = small_host.tokens_in(0.4 * small_host.HOST_BYTES)
        other.submit(small_host.start_worker, large).result()
        old_share = restart()
        other.submit(small_host.fill_cache).result()
        assert restart() == pytest.approx(old_share, rel=0.02)
        assert restart(large) == large
        with pytest.raises(ValueError, match="KV cache needs"):
            restart(small_host.tokens_in(0.55 * small_host.HOST_BYTES))


def test_a_share_is_never_more_than_is_free_however_the_others_have_grown():
    config = EngineConfig(Path(), workers_on_host=2, cache_tokens=16 * 4096)
    assert size_pools(config, MIB, 6 * GIB, None, 4 * GIB) == (4096, 0)
    with pytest.raises(ValueError, match=r"needs 4\.00 GiB .* has 3\.00 GiB"):
        size_pools(config, MIB, 3 * GIB, None, 7 * GIB)


@pytest.mark.parametrize(
    ("settings", "free_host", "free_gpu", "message"),
    [
        ({}, 10 * MIB, None, "KV cache needs 0.02 GiB of memory"),
        ({}, GIB, -GIB, "0.00 GiB free .* --gpu-memory-utilization"),
        ({"host_cache_tokens": 2**20}, GIB, GIB, "host tier needs 64.00 GiB"),
        ({"cache_tokens": 15}, GIB, None, "at least one block"),
    ],
)
def test_too_little_memory_is_one_clear_error(settings, free_host, free_gpu, message):
    with pytest.raises(ValueError, match=message):
        size_pools(EngineConfig(Path(), **settings), MIB, free_host, free_gpu)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/box\n",
            "sys/fs/cgroup/pod/box/memory.max": "max\n",
            "sys/fs/cgroup/pod/box/memory.current": "10\n",
            "sys/fs/cgroup/pod/box/memory.stat": "inactive_file 0\n",
            "sys/fs/cgroup/pod/memory.max": "1000\n",
            "sys/fs/cgroup/pod/memory.current": "700\n",
            "sys/fs/cgroup/pod/memory.stat": "anon 500\ninactive_file 200\n",
        },
        {
            "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/hidden\n0::/\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
            "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 200\n",
        },
    ],
)
def test_free_memory_is_what_the_tightest_control_group_leaves(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_host_bytes(tmp_path) == 500


def test_a_worker_that_is_given_the_config_loads_neither_llguidance_nor_transformers(config):
    config = replace(config, model=ModelConfig.load(config.folder))
    script = f"""
import pickle, sys
from tests.worker.real import Sampling, request, run
from warmfleet.worker.build import build_engine

engine = build_engine(pickle.loads({pickle.dumps(config)!r}))
run(engine, [request([1], Sampling(2, temperature=1.0))])
print(sorted({{"llguidance", "tokenizers", "transformers"}} & set(sys.modules)))
"""
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True) == "[]\n"
