"""How fast a worker should compute prompts, going by its model's size and its device.

Routers use this only until the worker has timed a prompt, so a factor of two is close enough.
"""

import math
import os
import re

from warmfleet.worker.config import EngineConfig
from warmfleet.worker.model.census import take_census
from warmfleet.worker.model.config import ModelConfig
from warmfleet.worker.runner.card import measure_card, peak_flops

_KEYS_READ = 1024  # By the average token of a prompt
_GPU_EFFICIENCY = 0.5  # The share of the peak that a whole step is assumed to reach
_GPU_FLOAT32_SLOWDOWN = 8  # It does without the tensor cores.
# Operations a second that one core of an AMD EPYC reaches in SmolLM2's prefill
_AVX512_FLOPS, _AVX2_FLOPS = 120e9, 75e9


def estimate_prefill(config: EngineConfig, shape: ModelConfig) -> float:
    """Tokens a second."""
    attention = 2 * shape.num_layers * shape.num_heads * shape.head_dim * _KEYS_READ
    return _flops(config) / (2 * (active_weights(shape) + attention))


def active_weights(shape: ModelConfig) -> int:
    """The weights that multiply a prompt's token: no table's, and only its own experts'."""
    top_k = shape.options.get("num_experts_per_tok") or shape.options.get("top_k_experts") or 0
    total = 0
    for name, sizes in take_census(shape, None).shapes.items():
        if len(sizes) < 2 or re.search("embed_tokens|lm_head", name):
            continue
        if ".experts." not in name:
            total += math.prod(sizes)
        elif ".experts.0." in name or len(sizes) == 3:  # The first of them, or all in one tensor
            total += top_k * math.prod(sizes[-2:])
    return total


def _flops(config: EngineConfig) -> float:
    if config.device == "cuda":
        num_cards = 1 if config.one_device else config.tensor_parallel_size
        flops = num_cards * _GPU_EFFICIENCY * peak_flops(measure_card())
        return flops / _GPU_FLOAT32_SLOWDOWN if config.dtype == "float32" else flops
    from warmfleet.kernels.cpu.simd.native import HAS_AVX512

    # A split model has one thread for each rank.
    is_split = config.tensor_parallel_size > 1
    cores = config.tensor_parallel_size if is_split else config.num_threads or os.cpu_count() or 1
    return cores * (_AVX512_FLOPS if HAS_AVX512 else _AVX2_FLOPS)
