"""Loads a model's tokenizer, however it was saved, without importing torch.

The router encodes text with it and the worker masks tokens with it, so both load it here.
"""

import json
from pathlib import Path
from typing import Any

import transformers
from sentencepiece import SentencePieceProcessor
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers.tokenization_utils_base import generate_merges
from transformers.tokenization_utils_tokenizers import TokenizersBackend

# How Mistral's Tekken tokenizers split text before BPE
TEKKEN_PATTERN = "|".join(
    [
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
        r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
# For these families, `AutoTokenizer` takes tokenizer.json as it is, whatever class is named.
PLAIN_FAMILIES = ("granite", "mistral", "ministral", "mixtral", "glm")


def read_settings(folder: Path, name: str) -> dict[str, Any]:
    """One of the folder's JSON files, or nothing. A wrapped model's text keys come to the top."""
    path = folder / name
    try:
        settings = json.loads(path.read_bytes()) if path.exists() else {}
        return {**(settings.get("text_config") or {}), **settings}
    except (ValueError, AttributeError) as error:
        raise ValueError(f"{path} does not hold a JSON object ({error})") from error


def load_tokenizer(folder: Path) -> Any:
    """Return transformers' tokenizer, with its chat template. A bad one raises ValueError."""
    files = ("tokenizer.json", "tekken.json", "tokenizer.model", "vocab.json")
    source = next((name for name in files if (folder / name).exists()), None)
    if source is None:
        raise ValueError(f"{folder} has no tokenizer: it needs one of {', '.join(files)}")
    try:
        if source == "tekken.json":
            from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

            tokenizer = convert_tekken_tokenizer(str(folder / source))
            tokenizer.add_bos_token = True
        else:
            tokenizer = _choose_class(folder, source).from_pretrained(folder)
        if source == "tokenizer.model":
            tokenizer.backend_tokenizer.model = _sentencepiece_bpe(folder / source)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise ValueError(f"cannot load the tokenizer from {folder / source}: {error}") from error
    if tokenizer.chat_template is None:  # A wrapped model keeps it with its image processor.
        tokenizer.chat_template = read_settings(folder, "chat_template.json").get("chat_template")
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    _repair_tekken(tokenizer.backend_tokenizer)
    return tokenizer


def end_tokens(folder: Path, tokenizer: Any, vocab_size: int) -> list[int]:
    """The tokens that end an answer. One that the model has no row for can never be sampled."""
    settings = read_settings(folder, "config.json") | read_settings(
        folder, "generation_config.json"
    )
    ends = settings.get("eos_token_id")
    ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
    return sorted({token for token in ends if token is not None and 0 <= token < vocab_size})


def describe_for_grammars(tokenizer: Tokenizer, vocab_size: int) -> str:
    """The tokenizer as JSON for llguidance, less any token that was added past the model's rows."""
    described = json.loads(tokenizer.to_str())
    described["added_tokens"] = [it for it in described["added_tokens"] if it["id"] < vocab_size]
    if max(tokenizer.get_vocab(with_added_tokens=False).values()) >= vocab_size:
        model = described["model"]
        model["vocab"] = {name: i for name, i in model["vocab"].items() if i < vocab_size}
        known = model["vocab"].keys()
        model["merges"] = [[a, b] for a, b in model["merges"] if {a, b, a + b} <= known]
    return json.dumps(described)


def _choose_class(folder: Path, source: str) -> Any:
    """Pick the class that `AutoTokenizer` would, since importing that imports torch."""
    if source == "tokenizer.model":
        return transformers.LlamaTokenizer
    family = read_settings(folder, "config.json").get("model_type") or ""
    name = read_settings(folder, "tokenizer_config.json").get("tokenizer_class") or ""
    name = name.removesuffix("Fast")
    if source == "vocab.json":
        is_qwen = name == "Qwen2Tokenizer" or family.startswith("qwen")
        return transformers.Qwen2Tokenizer if is_qwen else transformers.GPT2Tokenizer
    if name == "LlamaTokenizer" and family == "llama":
        is_own_class = "ByteLevel" not in str(read_settings(folder, source).get("decoder"))
    else:
        is_own_class = name in ("GPT2Tokenizer", "Qwen2Tokenizer")
    is_own_class &= not family.startswith(PLAIN_FAMILIES)
    return getattr(transformers, name) if is_own_class else TokenizersBackend


def _sentencepiece_bpe(path: Path) -> models.BPE:
    """SentencePiece merges by score. transformers goes by id, which cuts runs of spaces wrongly."""
    pieces = SentencePieceProcessor(model_file=str(path))
    ids = {pieces.id_to_piece(index): index for index in range(pieces.vocab_size())}
    merges = generate_merges(ids, {piece: pieces.get_score(index) for piece, index in ids.items()})
    return models.BPE(ids, merges, fuse_unk=True, byte_fallback=True)


def _repair_tekken(tokenizer: Tokenizer) -> None:
    """Many a Tekken tokenizer.json, Mistral's own too, was converted with Llama 3's pattern."""
    splitter = tokenizer.pre_tokenizer
    is_tekken = tokenizer.token_to_id("[INST]") == 3 and tokenizer.token_to_id("Ā") == 1000
    if is_tekken and b"(?i:'s|" in splitter.__getstate__():
        splitter[0] = pre_tokenizers.Split(Regex(TEKKEN_PATTERN), "isolated")
