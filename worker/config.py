"""The settings of one engine."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from warmfleet.worker.model.config import KvCacheDtype, ModelConfig, Quantization

Admission = Literal["reserve", "optimistic"]
Eviction = Literal["conversation", "lru"]
Dtype = Literal["float32", "bfloat16", "float16"]


@dataclass(frozen=True)
class SchedulerConfig:
    block_size: int = 16
    max_model_len: int | None = None  # None is the model's own. The cache's size caps either.
    max_batch_tokens: int = 2048
    max_running: int = 256
    max_waiting: int = 1024
    admission: Admission = "optimistic"
    growth_tokens: int = 32  # `optimistic` admits only while every sequence can grow by this many.
    eviction: Eviction = "conversation"
    retained_share: float = 0.5  # The most of the cache that retention may keep ahead of others.
    cache_outputs: bool = True  # A replay turns this off, since a trace has no generated tokens.
    fairness: bool = True  # False orders all requests by priority and arrival, whoever sent them.
    draft_tokens: int = 15  # The most that one sequence drafts in a step. 0 turns drafts off.


@dataclass(frozen=True)
class EngineConfig:
    folder: Path  # Holds config.json, the safetensors files and the tokenizer.
    device: Literal["cpu", "cuda"] = "cpu"
    dtype: Dtype = "bfloat16"
    num_threads: int | None = None  # On a CPU; None is every core that the process may use.
    cache_tokens: int | None = None  # None is this worker's share of the free memory.
    host_cache_tokens: int | None = None  # None is 0 on a CPU and a share of memory on a GPU.
    gpu_memory_utilization: float = 0.9
    workers_on_host: int = 1  # How many workers divide this machine's memory.
    scheduler: SchedulerConfig = SchedulerConfig()
    model: ModelConfig | None = None  # None reads the folder's, which imports transformers.
    quantization: Quantization | None = None  # Of a 16-bit checkpoint, as it is loaded
    kv_cache_dtype: KvCacheDtype = "auto"  # auto is `dtype`.
    tensor_parallel_size: int = 1  # Rank i takes GPU i of those that the process sees.
    one_device: bool = False  # All ranks take the first GPU. It is slow, and only for checks.
    enforce_eager: bool = False  # On a GPU, launch every kernel by itself, with no graphs.
    deterministic: bool = False  # Require the same bits in any batch, or else refuse to start.

    @property
    def ranks_share_memory(self) -> bool:
        return self.device == "cpu" or self.one_device
