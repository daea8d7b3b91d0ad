"""The one internal request, into which every dialect translates its body."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BaseModel, Field, field_validator, model_validator

from warmfleet.router.api import limits
from warmfleet.router.backend import Refusal
from warmfleet.router.text.grammar import Structure
from warmfleet.router.text.long_json import MAX_JSON_VALUES
from warmfleet.router.text.tools import Tools

StopString = Annotated[str, Field(max_length=limits.MAX_STOP_CHARS)]
TokenId = Annotated[int, Field(strict=True)]  # Its range is checked against the model later.

# These would change the answer, so ignoring them would mislead. Each maps to its harmless values.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "chat_template": (),
    "documents": ([],),
    "function_call": ("none",),
    "functions": ([],),
    "grammar": ("",),
    "guided_grammar": (),
    "json_schema": (),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "mirostat": (0,),
    "modalities": (["text"],),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "regex": (),
    "repeat_penalty": (1,),
    "structural_tag": (),
    "suffix": ("",),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
}
# Claude Code starts its system prompt with this line, which changes and would defeat the cache.
BILLING_LINE = re.compile(r"^x-anthropic-billing-header:[^\n]*\n*", re.MULTILINE)


class Fields(BaseModel):
    """A JSON object in which null means absent and unknown fields are ignored."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {name: value for name, value in data.items() if value is not None}
        return data


class Body(Fields):
    """A request's body."""

    max_values: ClassVar[int] = MAX_JSON_VALUES

    model: str = Field("", max_length=1024, description="The served model's name, or absent.")


class CacheOptions(Fields):
    ttl: str | None = Field(None, pattern=r"^[0-9]{1,6}[smh]$", examples=["30m"])


class TemplateFields(Body):
    """The fields that set a chat template's variables, in every dialect that has a chat."""

    chat_template_kwargs: dict[str, Any] = Field({}, description="The template's own variables.")
    enable_thinking: bool | None = None
    tool_stream: bool = Field(False, description="Send a call's arguments before it is whole.")

    def variables(self, effort: str | None, thinks: bool | None = None) -> dict[str, Any]:
        """`effort` and `thinks` are what the dialect's own fields ask for."""
        switches = (self.enable_thinking, thinks, effort != "none" if effort else None)
        thinks = next((switch for switch in switches if switch is not None), None)
        asked = {"reasoning_effort": effort or None, "enable_thinking": thinks}
        return {key: it for key, it in asked.items() if it is not None} | self.chat_template_kwargs


class Options(Body):
    """The fields that mean the same in every dialect. None takes the model's own default."""

    stream: bool = False
    n: int = Field(1, ge=1, le=limits.MAX_N)
    max_tokens: int | None = Field(None, ge=0, description="Absent: up to the context limit.")
    min_tokens: int = Field(0, ge=0)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, description="0 and -1 keep every token.")
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: list[StopString] = Field([], max_length=limits.MAX_STOP_STRINGS, fail_fast=True)
    stop_token_ids: list[TokenId] = Field([], max_length=limits.MAX_STOP_TOKENS, fail_fast=True)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    priority: int = Field(0, ge=-(2**31), lt=2**31, description="Lower goes first.")
    timeout: float | None = Field(None, gt=0, le=limits.MAX_TIMEOUT_S, description="In seconds.")
    cache_salt: str = Field("", max_length=limits.MAX_SALT_CHARS)
    cache_prompt: bool = Field(True, description="False neither reads the cache nor adds to it.")
    prompt_cache_options: CacheOptions | None = None
    prompt_cache_retention: Literal["in_memory", "in-memory", "24h"] | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        if isinstance(data, dict):
            for name in sorted(UNSUPPORTED.keys() & data.keys()):
                if data[name] is not None and data[name] not in UNSUPPORTED[name]:
                    raise Refusal(400, f"`{name}` is not supported.", param=name)
        return data

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stop(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _limit_biases(cls, biases: Any) -> Any:
        if isinstance(biases, dict) and len(biases) > limits.MAX_LOGIT_BIASES:
            raise ValueError(f"at most {limits.MAX_LOGIT_BIASES} tokens may have a bias")
        return biases

    @property
    def retain_s(self) -> float:
        """How long the prompt is to be kept ahead of others."""
        if self.prompt_cache_options and (ttl := self.prompt_cache_options.ttl):
            seconds = int(ttl[:-1]) * {"s": 1, "m": 60, "h": 3600}[ttl[-1]]
            return min(seconds, limits.MAX_RETENTION_S)
        return limits.MAX_RETENTION_S if self.prompt_cache_retention == "24h" else 0.0


@dataclass(frozen=True)
class Chat:
    """A conversation in the shape of OpenAI's chat completions, with each `content` a string."""

    messages: list[dict[str, Any]]
    tools: Tools | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # Overrides `add_generation_prompt`.
    ignored: Collection[str] = ()  # Names the parts of the request that were left out.

    def __post_init__(self) -> None:
        cleaned = [
            message | {"content": BILLING_LINE.sub("", message["content"])}
            if message["role"] == "system"
            and "x-anthropic-billing" in (message.get("content") or "")
            else message
            for message in self.messages
        ]
        object.__setattr__(self, "messages", cleaned)


class MarkedText(NamedTuple):
    """The end of a block that a client asked to have cached."""

    message: int
    text: str  # The block's own. With none, it stands for the message's end.


@dataclass(frozen=True)
class Query:
    prompt: Chat | Sequence[str | list[int]]  # One conversation, or one or more plain prompts.
    options: Options
    structure: Structure | None = None
    logprobs: int | None = None  # How many alternatives to list; None asks for no logprobs.
    echo: bool = False  # Begin each answer with its prompt, scored if there are logprobs.
    add_special_tokens: bool = True  # Whether a plain text prompt gets the tokenizer's BOS.
    retain_s: float = 0.0  # Beside `options.retain_s`; the longer one counts.
    retain_messages: int | None = None  # Retain only this many leading messages.
    fits_max_tokens: bool = False  # Lower `max_tokens` to the room left, in place of refusing.
    breakpoints: Sequence[MarkedText] = ()

    def forget_prompt(self) -> None:
        """Once there are tokens, free the texts that they came from, whoever else holds them."""
        texts = [
            getattr(self.options, it, None) for it in ("prompt", "messages", "system", "input")
        ]
        for held in (*texts, getattr(self.prompt, "messages", None), self.breakpoints):
            while isinstance(held, list) and held:  # One by one, to let go of the GIL in between.
                held.pop()
