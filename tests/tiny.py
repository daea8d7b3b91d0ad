"""A tiny random model, saved as transformers saves a real one."""

import json
import re
from copy import deepcopy
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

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
_TOWER = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
}
_QWEN_TOWER = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1}
# The wrapper of each architecture, and the smallest vision tower that it takes
WRAPPERS = {
    "mistral": ("mistral3", _TOWER | {"head_dim": 8}),
    "ministral3": ("mistral3", _TOWER | {"head_dim": 8}),
    "gemma3_text": ("gemma3", _TOWER),
    "gemma4_text": ("gemma4", _TOWER | {"head_dim": 8, "num_key_value_heads": 1}),
    "gemma4_unified_text": ("gemma4_unified", None),
    "qwen3_5_text": ("qwen3_5", _QWEN_TOWER),
    "qwen3_5_moe_text": ("qwen3_5_moe", _QWEN_TOWER),
}


def save_tiny_model(
    folder, architecture="llama", max_shard_size="1GB", fused=False, wrapper=None, **config
):
    """Write a float32 model with no tokenizer, and return it as transformers runs it.

    `fused` saves transformers' own tensors, and not those of the model's publisher. `wrapper` is
    the keys of a model with a vision tower to put around it.
    """
    config = AutoConfig.for_model(architecture, **deepcopy(SHAPE | config))
    if wrapper is None:
        model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    else:
        model_type, tower = WRAPPERS[architecture]
        whole = AutoConfig.for_model(model_type, text_config=config, vision_config=tower, **wrapper)
        model = AutoModelForImageTextToText.from_config(whole, experts_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    # transformers starts biases at 0 and norms at 1, which would hide a mistake in either.
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if re.search(r"norm(_\d)?\.weight$|scale$|scalar$", name):
            tensor.copy_(tensor + 0.2 * noise)
        elif name.endswith("A_log"):  # Slow fades, so that a state remembers a whole prompt
            tensor.copy_(noise - 4)
        else:
            tensor.copy_(1.5 * noise / noise.shape[-1] ** 0.5)
    model.save_pretrained(
        Path(folder), max_shard_size=max_shard_size, save_original_format=not fused
    )
    return model.eval()


def save_character_tokenizer(folder, characters):
    """Write and return a tokenizer with one token for each of these ASCII characters."""
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    names = [splitter.pre_tokenize_str(character)[0][0] for character in characters]
    tokenizer = Tokenizer(models.BPE({name: token for token, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, edit):
    """`edit` changes the dict of tensors in place."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    path.unlink()  # A model that is loaded may have mapped it.
    save_file(tensors, path, {"format": "pt"})
