"""What the router knows of the model: its tokenizer, chat template, end tokens and defaults."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from inspect import signature
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers.tokenization_utils_tokenizers import TokenizersBackend

from warmfleet.router.backend import Refusal
from warmfleet.router.text.decoder import Vocabulary
from warmfleet.router.text.encoder import Encoder
from warmfleet.router.text.markup import Markup
from warmfleet.worker.tokenizer import end_tokens, load_tokenizer, read_settings

SAMPLING_DEFAULTS = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}

# `apply_chat_template` would take these for itself, and not hand them to the template.
RESERVED_KWARGS = {
    *signature(TokenizersBackend.apply_chat_template).parameters,
    "conversations",
    "messages",
}


@dataclass(frozen=True)
class ServedModel:
    """All that a router needs to turn requests into tokens and back. It holds no weights."""

    name: str
    tokenizer: Any  # That of `transformers`.
    vocab_size: int  # The rows of the model's embedding.
    end_tokens: tuple[int, ...]
    defaults: dict[str, Any]  # The keys of SAMPLING_DEFAULTS.
    encoder: Encoder
    vocabulary: Vocabulary
    markup: Markup
    aliases: tuple[str, ...] = ()  # Other names that clients may use.
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # A request's own go first.

    @classmethod
    def load(
        cls,
        folder: Path,
        name: str,
        chat_template: str | None = None,
        tool_format: str | None = None,
        vocab_size: int | None = None,  # None takes it from config.json.
        *,
        aliases: Sequence[str] = (),
        template_kwargs: Mapping[str, Any] | None = None,
        allow_special_tokens: bool = False,
    ) -> "ServedModel":
        """`chat_template` is a template or the path of one. Bad settings raise ValueError."""
        generation = read_settings(folder, "generation_config.json")
        tokenizer = load_tokenizer(folder)
        if chat_template is not None:
            tokenizer.chat_template = _read_template(chat_template)
            _check_syntax(tokenizer)
        if vocab_size is None:
            vocab_size = read_settings(folder, "config.json").get("vocab_size", len(tokenizer))
        vocabulary = Vocabulary(tokenizer.backend_tokenizer, vocab_size)
        template = f"{tokenizer.chat_template}{tokenizer.bos_token}{tokenizer.eos_token}"
        markers = [marker for marker in vocabulary.special if marker in template]

        if reserved := RESERVED_KWARGS & (template_kwargs or {}).keys():
            raise ValueError(f"The chat template's default variables may not set {min(reserved)}.")

        def render(messages: list[dict[str, Any]], tools: Any, **variables: Any) -> str:
            return tokenizer.apply_chat_template(messages, tools, tokenize=False, **variables)

        backend = tokenizer.backend_tokenizer
        return cls(
            name=name,
            tokenizer=tokenizer,
            vocab_size=vocab_size,
            end_tokens=tuple(end_tokens(folder, tokenizer, vocab_size)),
            defaults={
                key: default if generation.get(key) is None else generation[key]
                for key, default in SAMPLING_DEFAULTS.items()
            },
            encoder=Encoder(backend, markers),
            vocabulary=vocabulary,
            markup=Markup(backend, render, template, tool_format, allow_special_tokens),
            aliases=tuple(aliases),
            template_kwargs=dict(template_kwargs or {}),
        )

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys((self.name, *self.aliases)))

    def render(self, messages: list[dict[str, Any]], **arguments: Any) -> str:
        """Apply the chat template, which may refuse the messages."""
        if self.tokenizer.chat_template is None:
            raise Refusal(
                400,
                "This model has no chat template. Use /v1/completions, "
                "or start the server with --chat-template.",
                param="messages",
            )
        try:
            text = self.tokenizer.apply_chat_template(messages, tokenize=False, **arguments)
            text.encode()  # JSON within a call's arguments can spell a lone surrogate.
            return text
        except Exception as error:  # A template is a program, and can fail in any way.
            cause = self.markup.shield.uncover(str(error))[:300]
            message = f"The chat template cannot render this request: {cause}"
            raise Refusal(400, message, param="messages") from None


def _read_template(source: str) -> str:
    if "{{" in source or "{%" in source:
        return source.removeprefix("\ufeff")
    try:
        return Path(source).read_text("utf-8-sig")
    except OSError as error:
        raise ValueError(f"The chat template {source!r} cannot be read: {error.strerror}") from None


def _check_syntax(tokenizer: Any) -> None:
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise ValueError(f"The chat template is invalid at line {error.lineno}: {error}") from None
    except Exception:  # It compiles, and may well render other chats than this one.
        return
