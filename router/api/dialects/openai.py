"""What OpenAI's chat and text completions share: stream options, output formats and envelopes."""

import time
from collections.abc import Iterable
from typing import Any, Literal

import orjson
from pydantic import Field

from warmfleet.router.api.events import SSE_COMMENT, Answer, Event, Usage, sse
from warmfleet.router.api.http import Call, openai_error
from warmfleet.router.api.query import Fields, Options
from warmfleet.router.backend import Refusal
from warmfleet.router.text.grammar import Structure
from warmfleet.router.text.long_json import load_json
from warmfleet.router.text.pieces import Text

DONE = b"data: [DONE]\n\n"
LOWEST_LOGPROB = -9999.0  # JSON has no minus infinity.


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = Field(default=False, description="Usage in every chunk.")


class NamedSchema(Fields):
    json_schema: dict[str, Any] = Field(default={"type": "object"}, alias="schema")
    strict: bool = Field(default=False, description="Refuse what cannot be enforced.")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class OpenAIBody(Options):
    stream_options: StreamOptions = StreamOptions()
    best_of: int | None = Field(None, description="Only the value of `n`.")
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] = Field({}, description="`json`, `regex` or `choice`.")
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = Field(None, fail_fast=True)

    def structure(self) -> Structure | None:
        if self.best_of not in (None, self.n):
            raise Refusal(400, "`best_of` other than `n` is not supported.", param="best_of")
        guided = {
            "json": self.guided_json,
            "regex": self.guided_regex,
            "choice": self.guided_choice,
        }
        asked = [(kind, value, f"guided_{kind}") for kind, value in guided.items()]
        asked += [(*item, "structured_outputs") for item in self.structured_outputs.items()]
        if (form := self.response_format) and form.type != "text":
            if form.type == "json_schema" and form.json_schema is None:
                message = "`response_format.json_schema` is missing."
                raise Refusal(400, message, param="response_format")
            asked.append(
                ("json", (form.json_schema or NamedSchema()).json_schema, "response_format")
            )
        found = [_structure(*ask) for ask in asked if ask[1] is not None and ask[1] is not False]
        if len(found) > 1:
            message = f"Ask for one output format, not `{found[0].param}` and `{found[1].param}`."
            raise Refusal(400, message, param=found[1].param)
        strict = bool(form and form.json_schema and form.json_schema.strict)
        return found[0]._replace(strict=strict) if found else None


def _structure(kind: Any, value: Any, param: str) -> Structure:
    if kind == "json_object":
        return Structure("json", {"type": "object"}, param)
    if kind not in ("json", "regex", "choice"):
        raise Refusal(400, f"`{param}.{kind[:64]}` is not supported.", param=param)
    if kind == "json" and isinstance(value, str):
        try:
            value = load_json(value.encode())
        except ValueError as error:
            raise Refusal(400, f"`{param}` is not valid JSON: {error}.", param=param) from None
    return Structure(kind, value, param)


def word_usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {
            "cached_tokens": usage.sources.cached,
            "sources": usage.sources._asdict(),
            "first_uncached_message": usage.first_uncached_message,
        },
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


class OpenAIWriter:
    """The envelope around choices. A chunk of plain text is filled into preformatted bytes."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    text_choice: bytes  # A choice with holes for its index and its text.

    def __init__(self, call: Call, body: OpenAIBody, has_logprobs: bool) -> None:
        self.data = call.model.vocabulary.data
        self.has_logprobs = has_logprobs
        self._options = body.stream_options
        self._started: set[int] = set()
        self._envelope: dict[str, Any] = {
            "id": f"{self.id_prefix}-{call.id}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": call.model.name,
        }
        self._head = b'data: %b,"choices":[' % orjson.dumps(self._envelope)[:-1]
        self._tail = b'],"usage":null}\n\n' if self._options.include_usage else b"]}\n\n"

    def word_answer(self, index: int, answer: Answer) -> dict[str, Any]:
        raise NotImplementedError

    def word_delta(self, index: int, events: list[Event], is_first: bool) -> dict[str, Any]:
        raise NotImplementedError

    def whole(self, answers: Iterable[Answer], usage: Usage) -> dict[str, Any]:
        choices = ([self.word_answer(index, answer)] for index, answer in enumerate(answers))
        return {**self._envelope, "choices": choices, "usage": word_usage(usage)}

    def stream(self, choice: int, events: list[Event], usage: Usage) -> bytes:
        if len(events) == 1 and type(text := events[0]) is Text and choice in self._started:
            worded = self.text_choice % (choice, orjson.dumps(text.text))
        else:
            worded = orjson.dumps(self.word_delta(choice, events, choice not in self._started))
            self._started.add(choice)
        if self._options.continuous_usage_stats:
            return b'%b%b],"usage":%b}\n\n' % (self._head, worded, orjson.dumps(word_usage(usage)))
        return self._head + worded + self._tail

    def idle(self, usage: Usage) -> bytes:
        return SSE_COMMENT

    def end(self, usage: Usage) -> bytes:
        if not self._options.include_usage:
            return DONE
        return sse({**self._envelope, "choices": [], "usage": word_usage(usage)}) + DONE

    def fail(self, refusal: Refusal) -> bytes:
        return sse(openai_error(refusal)) + DONE


def token_name(data: bytes) -> str:
    """A token's text, or its escaped bytes if it is part of a character."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def word_finish(answer: Answer) -> dict[str, Any]:
    if answer.finish is None:
        return {"finish_reason": None}
    return {"finish_reason": answer.finish.reason, "stop_reason": answer.finish.stop}
