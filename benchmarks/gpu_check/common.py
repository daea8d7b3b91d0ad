"""The device, the models' shapes and the made-up batches that the checks share."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from warmfleet.kernels.gpu.tuning import Tuning, tuning_for
from warmfleet.kernels.interface import Batch, Heads
from warmfleet.worker.model.config import FULL, RECURRENT, SLIDING, ModelConfig, RotaryConfig

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
# Triton's interpreter gets toy sizes, and no bfloat16, in which its products are wrong.
FULL_SIZE = ON_GPU and os.environ.get("TRITON_INTERPRET") != "1"
HALF = torch.bfloat16 if FULL_SIZE else torch.float16
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if FULL_SIZE else [])]
GIB = 2**30
# Of a row's norm. Rounding the output alone costs up to a quarter of the 16-bit ones.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}

LLAMA_8B = ModelConfig(
    num_layers=32,
    hidden_size=4096,
    intermediate_size=14336,
    num_heads=32,
    num_kv_heads=8,
    head_dim=128,
    vocab_size=128256,
    max_model_len=131072,
    rotary=RotaryConfig("llama3", 500_000.0, 8.0, 8192),
)
QWEN3_06B = ModelConfig(
    num_layers=28,
    hidden_size=1024,
    intermediate_size=3072,
    num_heads=16,
    num_kv_heads=8,
    head_dim=128,
    vocab_size=151936,
    max_model_len=40960,
    rotary=RotaryConfig(rope_theta=1e6),
    tied_embeddings=True,
    head_norms=True,
)
TOY = replace(
    QWEN3_06B,
    num_layers=2,
    hidden_size=48,
    intermediate_size=80,
    num_heads=3,
    num_kv_heads=1,
    head_dim=16,
    vocab_size=200,
    max_model_len=256,
)
MIXTURE = replace(
    QWEN3_06B if FULL_SIZE else TOY,
    intermediate_size=512 if FULL_SIZE else 8,
    model_type="mixtral",
    options={
        "num_local_experts": 32 if FULL_SIZE else 3,
        "num_experts_per_tok": 8 if FULL_SIZE else 2,
    },
)
QWEN3_30B_A3B = ModelConfig(
    *(48, 2048, 6144, 32, 4, 128, 151936, 40960),
    rotary=RotaryConfig(rope_theta=1e6),
    head_norms=True,
    model_type="qwen3_moe",
    options={"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
)
# Every token takes all four experts, so that rounding to 16 bits cannot choose another one.
GPT_OSS = ModelConfig(
    *(3, 2880, 2880, 64, 8, 64, 201088, 131072),
    rotary=RotaryConfig("yarn", 150_000.0, 32.0, 4096, truncate=False),
    qkv_bias=True,
    output_bias=True,
    model_type="gpt_oss",
    window=128,
    layer_types=(SLIDING, FULL, SLIDING),
    options={"num_local_experts": 4, "num_experts_per_tok": 4, "swiglu_limit": 7.0},
)
# The first layers of two models with states, and toys that are built like them
QWEN35_27B = ModelConfig(
    *(3, 5120, 17408, 24, 4, 256, 248320, 65536),
    rotary=RotaryConfig(rope_theta=1e7, partial_rotary_factor=0.25),
    head_norms=True,
    model_type="qwen3_5_text",
    layer_types=(RECURRENT, FULL, RECURRENT),
    options={"linear_num_key_heads": 16, "linear_num_value_heads": 48, "linear_conv_kernel_dim": 4}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
)
GEMMA4_31B = ModelConfig(
    *(3, 5376, 21504, 32, 4, 512, 262144, 65536),
    rotary=RotaryConfig("proportional", 1e6, partial_rotary_factor=0.25),
    tied_embeddings=True,
    head_norms=True,
    model_type="gemma4_text",
    window=1024,
    layer_types=(SLIDING, SLIDING, FULL),
    window_rotary=RotaryConfig(),
    window_heads=(16, 256),
    options={"final_logit_softcapping": 30.0, "attention_k_eq_v": True}
    | {"num_kv_shared_layers": 0, "use_double_wide_mlp": False},
)
_TOY_SIZES: dict[str, Any] = {"hidden_size": 48, "intermediate_size": 80, "vocab_size": 200}
_TOY_SIZES |= {"num_heads": 2, "num_kv_heads": 1, "head_dim": 16, "max_model_len": 256}
_TOY_DELTA = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
_TOY_DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
TOY_RECURRENT = replace(QWEN35_27B, **_TOY_SIZES, options={**QWEN35_27B.options, **_TOY_DELTA})
TOY_WINDOWED = replace(GEMMA4_31B, **_TOY_SIZES, window=21, window_heads=(2, 8))
MODELS = {"Llama-3.1-8B": LLAMA_8B, "Qwen3-0.6B": QWEN3_06B} if FULL_SIZE else {"toy": TOY}


class Figure(NamedTuple):
    name: str
    value: float | None
    unit: str
    at_least: float | None = None
    under: float | None = None


class Share(NamedTuple):
    """These requests hold the first one's blocks for so many tokens."""

    requests: Sequence[int]
    num_tokens: int


def heads_of(config: ModelConfig) -> Heads:
    return Heads(config.num_heads, config.num_kv_heads, config.head_dim)


def eager_tuning(num_processors: int = 132 if FULL_SIZE else 1) -> Tuning:
    """This device's tiles, with thresholds so low that toy batches split and share."""
    tuning = tuning_for(torch.cuda.get_device_capability() if ON_GPU else (9, 0), num_processors)
    return tuning._replace(
        wide=tuning.wide._replace(min_part_keys=1), min_shared_keys=1, min_saved_bytes=0
    )


def make_batch(
    spans: Sequence[tuple[int, int]], block_size: int, shares: Sequence[Share] = ()
) -> Batch:
    """Give each request shuffled blocks. Block 0 is nobody's."""
    counts = [-(-stop // block_size) for _, stop in spans]
    free = np.random.default_rng(0).permutation(sum(counts)) + 1
    block_ids = np.zeros((len(spans), max(counts)), np.int32)
    for row, ids in zip(block_ids, np.split(free, np.cumsum(counts)), strict=False):
        row[: len(ids)] = ids
    for requests, num_tokens in shares:
        width = num_tokens // block_size
        block_ids[list(requests), :width] = block_ids[requests[0], :width]
    return Batch(np.array(spans, np.int32), block_ids)


def noise(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def require_close(found: Tensor, expected: Tensor) -> float:
    """Return the worst relative error of any row, or raise if the type does not explain it."""
    difference = (found.double() - expected.double()).norm(dim=-1)
    error = (difference / expected.double().norm(dim=-1)).max().item()
    return require_within(error, TOLERANCES[found.dtype])


def require_within(error: float, tolerance: float) -> float:
    # NaN fails too.
    require(error <= tolerance, f"the error is {error:.3g}, and {tolerance:g} is allowed")
    return error


def require(condition: object, failure: str) -> None:
    """For whatever depends on the values that the device computes."""
    if not condition:
        raise AssertionError(failure)


@contextmanager
def poisoned_outputs() -> Iterator[None]:
    """In this mode PyTorch fills every `empty` tensor with NaN, so an unwritten element shows."""
    before = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True)  # The public call also imports the compiler.
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before)
