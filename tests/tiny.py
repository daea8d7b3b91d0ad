"""A tiny random model, saved as transformers saves a real one."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SHAPE = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 256,
    "max_position_embeddings": 1024,
    "sliding_window": None,
    "bos_token_id": None,
    "eos_token_id": None,
}


def save_tiny_model(folder, architecture="llama", max_shard_size="1GB", **config):
    """Write a float32 model with no tokenizer, and return it as transformers runs it."""
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **SHAPE | config))
    generator = torch.Generator().manual_seed(0)
    # transformers starts biases at 0 and norms at 1, which would hide a mistake in either.
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        is_norm = name.endswith("norm.weight")
        parameter.data = 1 + 0.2 * noise if is_norm else 1.5 * noise / noise.shape[-1] ** 0.5
    model.save_pretrained(Path(folder), max_shard_size=max_shard_size)
    return model.eval()
