"""The table of angles for rotary position embedding (RoPE).

A scaling stretches the context by dividing frequencies by a factor: `linear` divides them all, and
`llama3` and `yarn` only the low ones. `proportional` also stops the low ones altogether.
"""

import math

import torch
from torch import Tensor

from warmfleet.worker.model.config import ModelConfig, RotaryConfig


def rotary_table(config: ModelConfig) -> Tensor:  # [positions, 2, rotary_dim / 2]: cosines, sines
    rotary = config.rotary
    # In float32, as in training: at far positions, a frequency's rounding changes the angle.
    exponents = torch.arange(0, config.rotary_dim, 2, dtype=torch.float32) / config.rotary_dim
    frequencies = 1.0 / rotary.rope_theta**exponents
    amplitude = 1.0
    if rotary.rope_type == "linear":
        frequencies = frequencies / rotary.factor
    elif rotary.rope_type == "proportional":
        frequencies = frequencies / rotary.factor
        frequencies[int(rotary.partial_rotary_factor * config.head_dim // 2) :] = 0
    elif rotary.rope_type == "llama3":
        frequencies = _slow_down(frequencies, _llama3_share(rotary, frequencies), rotary.factor)
    elif rotary.rope_type == "yarn":
        frequencies = _slow_down(frequencies, _yarn_share(rotary, config.rotary_dim), rotary.factor)
        amplitude = _yarn_amplitude(rotary)
    angles = torch.outer(torch.arange(config.max_model_len, dtype=torch.float32), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=1).mul_(amplitude)


def _slow_down(frequencies: Tensor, share: Tensor, factor: float) -> Tensor:
    """Divide by `factor` where `share` is 1 or more, keep where it is 0 or less, blend between."""
    return torch.lerp(frequencies, frequencies / factor, share.clamp(0, 1))


def _llama3_share(rotary: RotaryConfig, frequencies: Tensor) -> Tensor:
    turns = rotary.original_max_position_embeddings * frequencies / math.tau
    width = max(rotary.high_freq_factor - rotary.low_freq_factor, 1e-9)
    return (rotary.high_freq_factor - turns) / width


def _yarn_share(rotary: RotaryConfig, rotary_dim: int) -> Tensor:
    def wave_that_turns(times: float) -> float:
        """The index of the frequency that makes so many turns over the original context."""
        period = rotary.original_max_position_embeddings / times
        return rotary_dim / 2 * math.log(period / math.tau, rotary.rope_theta)

    first, last = wave_that_turns(rotary.beta_fast), wave_that_turns(rotary.beta_slow)
    if rotary.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary_dim - 1)
    return (torch.arange(rotary_dim // 2, dtype=torch.float32) - first) / (last - first or 1e-3)


def _yarn_amplitude(rotary: RotaryConfig) -> float:
    if rotary.attention_factor is not None:
        return rotary.attention_factor
    growth = 0.1 * math.log(max(rotary.factor, 1))
    if rotary.mscale and rotary.mscale_all_dim:
        return (1 + growth * rotary.mscale) / (1 + growth * rotary.mscale_all_dim)
    return 1 + growth
