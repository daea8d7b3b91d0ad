"""Keeps special tokens that a client's text spells from becoming those tokens.

A template pastes clients' text between its own markers, and the result is tokenized as one string.
So before rendering, a secret word is put inside each special token that the text spells. The
tokenizer then finds no such token, drops the word, and encodes the rest as ordinary text.
"""

import re
from collections.abc import Collection, Iterable
from itertools import groupby
from secrets import token_hex
from typing import Any

from tokenizers import Tokenizer, normalizers, pre_tokenizers


class Shield:
    def __init__(self, tokenizer: Tokenizer, tokens: Collection[str]) -> None:
        """Guard some of the tokenizer's added tokens. This teaches it to drop the secret words."""
        added = [
            token
            for token in tokenizer.get_added_tokens_decoder().values()
            if token.content in tokens and len(token.content) > 1
        ]
        # Most tokens are matched before normalizing. The others need a word that outlasts it.
        self._words: list[tuple[re.Pattern[str], str]] = []
        if early := [token.content for token in added if not token.normalized]:
            drop = normalizers.Replace(self._new_word(early), "")
            steps = filter(_is_given, (drop, tokenizer.normalizer))
            tokenizer.normalizer = normalizers.Sequence(list(steps))
        if late := [token.content for token in added if token.normalized]:
            split = pre_tokenizers.Split(self._new_word(late), "removed")
            splits = filter(_is_given, (split, tokenizer.pre_tokenizer))
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence(list(splits))

    def cover(self, value: Any) -> Any:
        """A copy of some JSON, none of whose strings holds a guarded token."""
        if isinstance(value, str):
            for starts, word in self._words:
                value = starts.sub(rf"\g<0>{word}", value) if starts.search(value) else value
        elif isinstance(value, dict):
            return {self.cover(key): self.cover(item) for key, item in value.items()}
        elif isinstance(value, list):
            return [self.cover(item) for item in value]
        return value

    def uncover(self, text: str) -> str:
        for _, word in self._words:
            text = text.replace(word, "")
        return text

    def _new_word(self, tokens: list[str]) -> str:
        """Letters and digits pass through a template's JSON and its other filters unchanged."""
        starts = (
            f"{re.escape(first)}(?={_any_of(token[1:] for token in group)})"
            for first, group in groupby(sorted(tokens), lambda token: token[0])
        )
        self._words.append((re.compile("|".join(starts)), f"q{token_hex(10)}"))
        return self._words[-1][1]


def _is_given(step: object) -> bool:
    return step is not None


def _any_of(texts: Iterable[str]) -> str:
    """A pattern in the shape of a trie, whose time does not grow with the number of texts."""
    texts = sorted(texts)
    if not texts[0]:
        return ""
    branches = [
        re.escape(first) + _any_of(text[1:] for text in group)
        for first, group in groupby(texts, lambda text: text[0])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
