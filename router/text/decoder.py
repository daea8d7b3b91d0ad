"""Tokens to text, one token at a time: each token is some bytes, and the text is their UTF-8."""

import json
import re
from codecs import utf_8_decode
from collections.abc import Sequence

from tokenizers import Tokenizer

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary:
    """The bytes of each token, for byte-level BPE and for SentencePiece's conventions."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        """`size` is the model's, which may have rows that the tokenizer has no token for."""
        decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
        steps = {step.get("type"): step for step in decoder.get("decoders", [decoder])}
        if not steps.keys() & {"ByteLevel", "ByteFallback", "Metaspace"}:
            raise ValueError("the tokenizer is neither byte-level BPE nor SentencePiece")
        added = tokenizer.get_added_tokens_decoder()
        names = tokenizer.get_vocab(with_added_tokens=False)
        to_bytes = _byte_level_bytes if "ByteLevel" in steps else _sentencepiece_bytes
        self.data = [b""] * max(size, max([*names.values(), *added]) + 1)
        for name, token in names.items():
            self.data[token] = to_bytes(name)
        for token, entry in added.items():
            if not BYTE_TOKEN.fullmatch(entry.content):
                self.data[token] = entry.content.encode()
        self.special = {entry.content: token for token, entry in added.items() if entry.special}
        self.special_ids = frozenset(self.special.values())
        # SentencePiece puts a space before a text's first word, and decoding takes it off again.
        scheme = steps.get("Metaspace", {}).get("prepend_scheme", "never")
        self.pads_start = "Strip" in steps or scheme != "never"

    def decode(self, tokens: Sequence[int]) -> str:
        text = b"".join([self.data[token] for token in tokens]).decode(errors="replace")
        return text.removeprefix(" ") if self.pads_start else text


class Utf8Stream:
    """Holds a character's first bytes until its last arrives."""

    def __init__(self) -> None:
        self.pending = b""

    def feed(self, data: bytes) -> str:
        data = self.pending + data
        text, used = utf_8_decode(data, "replace", False)
        self.pending = data[used:]
        return text


class StopMatcher:
    """Holds back text that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self.held = ""

    def feed(self, text: str) -> tuple[str, str | None]:
        """Return the text that is safe to show, and the stop string that follows it, if any.

        After a stop, `held` is that string and whatever came with it.
        """
        if not self.held and self._initials.isdisjoint(text):
            return text, None
        text = self.held + text
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.held = text[start:]
            return text[:start], text[start:end]
        start = next((at for at in range(len(text)) if self._may_begin(text[at:])), len(text))
        self.held = text[start:]
        return text[:start], None

    def _may_begin(self, tail: str) -> bool:
        return tail[0] in self._initials and any(stop.startswith(tail) for stop in self._stops)


def _byte_alphabet() -> dict[int, int]:
    """Byte-level BPE spells a visible byte as itself, and the others from U+0100 on."""
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return {0x100 + index: byte for index, byte in enumerate(hidden)}


ALPHABET = _byte_alphabet()


def _byte_level_bytes(name: str) -> bytes:
    try:
        return name.translate(ALPHABET).encode("latin-1")
    except UnicodeEncodeError:  # An added token, which is spelled as plain text.
        return name.encode()


def _sentencepiece_bytes(name: str) -> bytes:
    byte = BYTE_TOKEN.fullmatch(name)
    return bytes.fromhex(byte[1]) if byte else name.replace("▁", " ").encode()
