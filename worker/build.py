"""Build an engine: load the model, size its pools from the free memory and warm its kernels."""

from dataclasses import replace
from importlib import import_module

import torch

from warmfleet.kernels.interface import Kernels
from warmfleet.kernels.sampling import SamplingKernels
from warmfleet.worker.config import EngineConfig
from warmfleet.worker.engine import Engine
from warmfleet.worker.model.census import Form, take_census
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.model.families import find_family
from warmfleet.worker.model.transformer import Transformer
from warmfleet.worker.model.weights import Weights, load_weights, random_weights
from warmfleet.worker.runner.memory import (
    free_host_bytes,
    grown_in_siblings,
    note_size_without_pools,
    require,
    size_pools,
)
from warmfleet.worker.runner.runner import ModelRunner
from warmfleet.worker.runner.warmup import BLOCKS, warm_up
from warmfleet.worker.sampling.sampler import Sampler

GPU_WARM_CONTEXT = 4096  # Long enough for attention to split contexts and to share prefixes.


def build_engine(config: EngineConfig) -> Engine:
    """Serve the model in `config.folder`. Whatever a user can put right is a ValueError."""
    model_config = config.model or ModelConfig.load(config.folder)
    weights = load_weights(config.folder, getattr(torch, config.dtype), config.device)
    model = _load_model(config, model_config, weights, _kernels(config))
    # Between operations, torch's threads would spin on the kernels' cores.
    torch.set_num_threads(1)
    return assemble_engine(config, model)


def random_engine(
    config: EngineConfig,
    model_config: ModelConfig,
    kernels: Kernels,
    **options: bool | None,
) -> Engine:
    """An engine with random weights, which reads no file. `options` are `assemble_engine`'s."""
    weights = random_weights(model_config, getattr(torch, config.dtype), config.device)
    return assemble_engine(config, _load_model(config, model_config, weights, kernels), **options)


def assemble_engine(
    config: EngineConfig,
    model: Transformer,
    *,
    overlaps: bool | None = None,
    graphs: bool | None = None,
) -> Engine:
    """Give a loaded model its pools and an engine. Both options default to on for a GPU alone."""
    scheduler = replace(config.scheduler, max_model_len=_max_model_len(config, model.config))
    config, block_size = replace(config, scheduler=scheduler), scheduler.block_size
    on_gpu = config.device == "cuda"
    sampler = Sampler(config.folder, model.config.vocab_size, model.device, _sampling(config))
    trial = model.new_kv(len(BLOCKS), block_size).zero_()
    free_gpu = _try_steps(config, ModelRunner(model, trial, block_size, sampler), model.config)
    note_size_without_pools()
    num_blocks, num_host_blocks = size_pools(
        config, trial[0].nbytes, free_host_bytes(), free_gpu, grown_in_siblings()
    )
    kv = model.new_kv(num_blocks, block_size)
    decode_graphs = None
    if on_gpu if graphs is None else graphs:
        from warmfleet.worker.runner.graphs import DecodeGraphs

        longest = min(_max_model_len(config, model.config), num_blocks * block_size)
        decode_graphs = DecodeGraphs(model, kv, block_size, scheduler.max_running, longest)
    runner = ModelRunner(
        model,
        kv,
        block_size,
        sampler,
        num_host_blocks=num_host_blocks,
        graphs=decode_graphs,
        overlaps=on_gpu if overlaps is None else overlaps,
    )
    shape = "x".join(map(str, [*kv.shape[1:], *filter(None, runner.state_shape)]))
    kv_dtype = config.dtype if config.kv_cache_dtype == "auto" else config.kv_cache_dtype
    return Engine(scheduler, runner, f"{kv_dtype} {shape} {model.kernels.layout}")


def _kernels(config: EngineConfig) -> Kernels:
    if config.device == "cpu":
        from warmfleet.kernels.cpu.backend import CpuKernels

        return CpuKernels(config.num_threads)
    if not torch.cuda.is_available():
        raise ValueError(f"the device is cuda, but torch {torch.__version__} finds no GPU")
    from warmfleet.kernels.gpu.backend import TritonKernels

    return TritonKernels()


def _sampling(config: EngineConfig) -> SamplingKernels:
    back_end = "cpu" if config.device == "cpu" else "gpu"
    return import_module(f"warmfleet.kernels.{back_end}.sampling")


def _max_model_len(config: EngineConfig, model_config: ModelConfig) -> int:
    return model_config.limited_to(config.scheduler.max_model_len).max_model_len


def _load_model(
    config: EngineConfig, shape: ModelConfig, weights: Weights, kernels: Kernels
) -> Transformer:
    shape = shape.limited_to(config.scheduler.max_model_len)
    if config.dtype == "float16" and not find_family(shape.model_type).fits_float16:
        raise ValueError(f"{shape.model_type} overflows float16: choose --dtype bfloat16")
    census = take_census(shape, weights, Form(config.quantization, config.kv_cache_dtype))
    needed = census.num_bytes(getattr(torch, config.dtype))
    if config.device == "cpu":
        free, memory = free_host_bytes(), "memory"
    else:
        torch.cuda.empty_cache()
        free, memory = torch.cuda.mem_get_info()[0], "GPU memory"
    require(f"the model, in {config.dtype},", needed, free, memory, "choose a smaller one")
    return Transformer(shape, census, kernels)


def _try_steps(config: EngineConfig, runner: ModelRunner, shape: ModelConfig) -> int | None:
    """Warm the kernels. On a GPU, return the bytes that the largest step leaves for the cache."""
    limits, longest = config.scheduler, _max_model_len(config, shape)
    if config.device == "cpu":  # Its kernels serve every size, so the smallest steps will do.
        warm_up(runner, limits.block_size, 2, 2, min(2, longest))
        return None
    torch.cuda.empty_cache()
    idle = torch.cuda.memory_reserved()
    context = min(longest, max(GPU_WARM_CONTEXT, limits.max_batch_tokens))
    try:
        warm_up(runner, limits.block_size, limits.max_batch_tokens, limits.max_running, context)
    except torch.OutOfMemoryError as error:
        raise ValueError(
            "one step does not fit in GPU memory: lower --max-batch-tokens or --max-running"
        ) from error
    # The allocator keeps the peak, so `free` is net of it. Graphs need no more than that again.
    peak = torch.cuda.memory_reserved() - idle
    free, total = torch.cuda.mem_get_info()
    return free - peak - int(total * (1 - config.gpu_memory_utilization))
