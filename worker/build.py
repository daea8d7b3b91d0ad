"""Build an engine: load the model, size its pools from the free memory and warm its kernels."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from importlib import import_module

import torch

from warmfleet.kernels.eager import EagerKernels
from warmfleet.kernels.interface import Kernels
from warmfleet.kernels.reference import ReferenceKernels
from warmfleet.kernels.sampling import SamplingKernels
from warmfleet.worker.config import EngineConfig
from warmfleet.worker.engine import Engine
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.split import Rank
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.model.weights import load_weights, random_weights
from warmfleet.worker.ranks.follower import Follower
from warmfleet.worker.ranks.leader import Followers
from warmfleet.worker.ranks.processes import RankError
from warmfleet.worker.runner.blueprint import Blueprint
from warmfleet.worker.runner.fit import check_fit, measure_room
from warmfleet.worker.runner.memory import free_host_bytes, grown_in_siblings, size_pools
from warmfleet.worker.runner.runner import MAX_SAMPLED_ROWS, ModelRunner
from warmfleet.worker.runner.selfcheck import check_logits
from warmfleet.worker.runner.sizing import PoolSizes, StepGauge
from warmfleet.worker.runner.warmup import BLOCKS, warm_up
from warmfleet.worker.sampling.sampler import Sampler

GPU_WARM_CONTEXT = 4096  # Long enough for attention to split contexts and to share prefixes.
CPU_CHECKED_CONTEXT = 1024  # A longer one would slow the start.


def build_engine(config: EngineConfig) -> Engine:
    """Serve the model in `config.folder`. Whatever a user can put right is a ValueError."""
    shape = config.model or ModelConfig.load(config.folder)
    _check(config, shape)
    blueprint = Blueprint(config, shape, _kernels(config), partial(load_weights, config.folder))
    with _loaded(blueprint) as (model, followers):
        # Between operations, torch's threads would spin on the kernels' cores.
        torch.set_num_threads(1)
        return assemble_engine(config, model, checks=True, followers=followers)


def random_engine(
    config: EngineConfig,
    model_config: ModelConfig,
    kernels: Kernels,
    **options: bool | None,
) -> Engine:
    """An engine with random weights, which reads no file. `options` are `assemble_engine`'s."""
    _check(config, model_config)
    blueprint = Blueprint(config, model_config, kernels, partial(random_weights, model_config))
    with _loaded(blueprint) as (model, followers):
        return assemble_engine(config, model, followers=followers, **options)


def assemble_engine(
    config: EngineConfig,
    model: Transformer,
    *,
    overlaps: bool | None = None,
    graphs: bool | None = None,
    checks: bool | None = None,  # Whether to run the self-check
    followers: Followers | None = None,  # They hold the rest of a split model.
) -> Engine:
    """Give a loaded model its pools and an engine. The options default to on for a GPU alone."""
    longest = model.config.limited_to(config.scheduler.max_model_len).max_model_len
    scheduler = replace(config.scheduler, max_model_len=longest)
    config, block_size = replace(config, scheduler=scheduler), scheduler.block_size
    on_gpu, num_ranks = config.device == "cuda", config.tensor_parallel_size
    if graphs is None:  # Ranks on one GPU add up on the host, which a graph cannot capture.
        graphs = on_gpu and not (config.enforce_eager or (followers and config.one_device))
    sampler = Sampler(config.folder, model.config.vocab_size, model.device, _sampling(config))
    new_runner = partial(_new_runner, model, sampler, followers)

    trial = new_runner(PoolSizes(block_size, len(BLOCKS), is_zeroed=True))
    free_gpu = _try_steps(config, trial, longest, followers)
    if checks := on_gpu if checks is None else checks:
        check_logits(trial, model.config, min(block_size, longest))
    num_blocks, num_host_blocks = size_pools(
        config, trial.block_bytes * num_ranks, free_host_bytes(), free_gpu, grown_in_siblings()
    )
    context = min(longest, num_blocks * block_size)
    sizes = PoolSizes(block_size, num_blocks, num_host_blocks)
    if graphs:
        limits = scheduler.max_running, context, scheduler.max_batch_tokens
        sizes = sizes._replace(graph_limits=limits)
    if checks:
        long = GPU_WARM_CONTEXT if on_gpu else CPU_CHECKED_CONTEXT
        sizes = sizes._replace(checked_context=min(context, long))
    runner = new_runner(sizes, overlaps=on_gpu if overlaps is None else overlaps)
    return Engine(scheduler, runner, _layout(config, model, runner), followers=followers)


def _check(config: EngineConfig, shape: ModelConfig) -> None:
    room = measure_room(config.device)
    check_fit(config, shape.limited_to(config.scheduler.max_model_len), room)
    if not config.ranks_share_memory and config.tensor_parallel_size > room.num_gpus:
        raise ValueError(
            f"--tensor-parallel-size {config.tensor_parallel_size} needs as many GPUs, "
            f"and this worker sees {room.num_gpus}"
        )


@contextmanager
def _loaded(blueprint: Blueprint) -> Iterator[tuple[Transformer, Followers | None]]:
    """Load the model on all its ranks, and end the other ranks if the start fails."""
    if blueprint.config.tensor_parallel_size == 1:
        yield blueprint.load(Rank()), None
        return
    if not isinstance(blueprint.kernels, EagerKernels):
        raise ValueError(f"{type(blueprint.kernels).__name__} cannot run a split model")
    followers = Followers(blueprint)
    try:
        yield followers.load(), followers
    except BaseException as error:
        followers.close()
        if isinstance(error, RankError):
            raise ValueError(str(error)) from error
        raise


def _kernels(config: EngineConfig) -> Kernels:
    if config.device == "cuda":
        from warmfleet.kernels.gpu.backend import TritonKernels

        return TritonKernels()
    if config.tensor_parallel_size > 1:  # The CPU's own back end has no stage for a sum over ranks.
        return ReferenceKernels()
    from warmfleet.kernels.cpu.backend import CpuKernels

    return CpuKernels(config.num_threads, deterministic=config.deterministic)


def _sampling(config: EngineConfig) -> SamplingKernels:
    back_end = "cpu" if config.device == "cpu" else "gpu"
    return import_module(f"warmfleet.kernels.{back_end}.sampling")


def _new_runner(
    model: Transformer,
    sampler: Sampler,
    followers: Followers | None,
    sizes: PoolSizes,
    overlaps: bool = False,
) -> ModelRunner:
    with followers.alongside(Follower.allocate, sizes) if followers else nullcontext():
        kv, graphs = sizes.allocate(model)
        return ModelRunner(
            model,
            kv,
            sizes.block_size,
            sampler,
            num_host_blocks=sizes.num_host_blocks,
            graphs=graphs,
            overlaps=overlaps,
            followers=followers,
        )


def _try_steps(
    config: EngineConfig, runner: ModelRunner, longest: int, followers: Followers | None
) -> int | None:
    """Warm the kernels. On GPUs, return the bytes that the largest step leaves for the cache."""
    limits, gauge = config.scheduler, StepGauge(config)
    if followers:
        followers.tell(Follower.start_gauge)
    context = min(longest, max(GPU_WARM_CONTEXT, limits.max_batch_tokens))
    largest = limits.max_batch_tokens, limits.max_running, context, MAX_SAMPLED_ROWS
    if config.device == "cpu":  # Its kernels serve every size, so the smallest steps will do.
        largest = 2, 2, min(2, longest), 1
    try:
        warm_up(runner, limits.block_size, *largest)
    except torch.OutOfMemoryError as error:
        raise ValueError(
            "one step does not fit in GPU memory: lower --max-batch-tokens or --max-running"
        ) from error
    others, own = followers.ask(Follower.read_gauge) if followers else [], gauge.read()
    return None if own is None else min([own, *others]) * config.tensor_parallel_size


def _layout(config: EngineConfig, model: Transformer, runner: ModelRunner) -> str:
    """Names what a block's bytes mean. Only engines that agree on it can trade blocks."""
    block_shape = model.layout(config.scheduler.block_size).block_shape
    shape = "x".join(map(str, [*block_shape, *filter(None, runner.state_shape)]))
    kv_dtype = config.dtype if config.kv_cache_dtype == "auto" else config.kv_cache_dtype
    parts = f" in {config.tensor_parallel_size} parts" if config.tensor_parallel_size > 1 else ""
    bits = " deterministic" if config.deterministic else ""  # Another's KV may round otherwise.
    return f"{kv_dtype} {shape} {model.kernels.layout}{parts}{bits}"
