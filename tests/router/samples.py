"""Real chat templates, which `make test` fetches, over tokenizers of bytes and their markers."""

import json
import re
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from warmfleet.router.api.choice import ChoiceDecoder
from warmfleet.router.api.events import join_events
from warmfleet.router.api.prompts import encode_chat
from warmfleet.router.api.query import Chat, Options
from warmfleet.router.text.model import ServedModel
from warmfleet.worker.protocol import Output

SAMPLES = Path(__file__).parents[2] / ".venv" / "samples"
needs_samples = pytest.mark.skipif(not SAMPLES.exists(), reason="needs scripts/install-samples")

# The templates of each format, as patterns of file names.
FAMILIES = {
    "hermes": r"qwen2(_5)?(_v2)?|qwen3(_v2|_instruct.*|_thinking.*)?|Qwen-Q.*"
    r"|gemma3?|smollm2|llama3(_1_v2)?|mistral(_v\d)?|ibm-granite-granite-4.*|google-gemma-2.*",
    "qwen-xml": r"qwen3_(\d|coder).*|Qwen3-Coder|Qwen3\.5.*",
    "glm": r"glm4.*|GLM-4.*",
    "gemma4": r"gemma4.*|google-gemma-4.*",
    "harmony": r"gptoss|openai-gpt-oss.*",
    "mistral": r"mistral_(medium|large).*|Mistral-Small.*|mistralai-.*|unsloth-mistral.*",
    "granite": r"ibm-granite-granite-3.*",
    "llama3": r"llama3_\d|meta-llama-.*",
}
FILES = {
    path.stem: path
    for folder in ("trl/chat_templates", "llama.cpp")
    for path in sorted((SAMPLES / folder).glob("*.jinja"))
    if not path.stem.endswith("_training")
}
FORMAT_OF = {
    name: form for name in FILES for form, names in FAMILIES.items() if re.fullmatch(names, name)
}
SPECIAL = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_turn>')
ADDED = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")


@cache
def load_template(template):
    """As in the real tokenizers, the tags of Qwen and GLM are tokens, but not special ones."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = ["<s>", "</s>", *SPECIAL.findall(template)]
    special += ["<|constrain|>"] * ("<|channel|>" in special)
    tokenizer.add_special_tokens(list(dict.fromkeys(special)))
    tokenizer.add_tokens([AddedToken(it, normalized=False) for it in ADDED.findall(template)])
    with TemporaryDirectory() as name:
        tokenizer.save(f"{name}/tokenizer.json")
        config = {"bos_token": "<s>", "eos_token": "</s>"}
        Path(name, "tokenizer_config.json").write_text(json.dumps(config))
        return ServedModel.load(Path(name), "m", template)


def load_sample(name):
    return load_template(FILES[name].read_text())


def prompt_of(model, messages, tools=None, **variables):
    return encode_chat(model, Chat(messages, tools, variables), 10**6, None)


def text_of(model, messages, tools=None, **variables):
    return model.vocabulary.decode(prompt_of(model, messages, tools, **variables).tokens)


def read_reply(model, tail, tools, tokens):
    """What a client gets when the model writes these tokens and then stops."""
    choice = ChoiceDecoder(model.vocabulary, Options(), model.markup.parser(tail, tools), False)
    outputs = [*(Output(0, 0, it) for it in tokens), Output(0, 0, model.end_tokens[0], "stop")]
    return join_events([event for output in outputs for event in choice.feed(output)])
