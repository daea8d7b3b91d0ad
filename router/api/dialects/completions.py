"""OpenAI's text completions."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, field_validator

from warmfleet.router.api import limits
from warmfleet.router.api.dialects.openai import (
    LOWEST_LOGPROB,
    OpenAIBody,
    OpenAIWriter,
    token_name,
    word_finish,
)
from warmfleet.router.api.events import Answer, Event, ScoredToken, join_events
from warmfleet.router.api.http import Call, Route
from warmfleet.router.api.query import Query, TokenId
from warmfleet.router.backend import Refusal


def _limit_ids(ids: Any) -> Any:
    """Being Python, this also lets other threads run between the lists of a batch."""
    if isinstance(ids, list) and len(ids) > limits.MAX_IDS:
        raise Refusal(400, f"A list may have at most {limits.MAX_IDS} token ids.")
    return ids


TokenIds = Annotated[list[TokenId], Field(fail_fast=True), BeforeValidator(_limit_ids)]
Prompts = Annotated[
    list[str | TokenIds], Field(min_length=1, max_length=limits.MAX_PROMPTS, fail_fast=True)
]


class CompletionBody(OpenAIBody):
    max_values: ClassVar[int] = limits.MAX_BODY_BYTES  # Token ids are many, and small.

    prompt: Prompts
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=limits.MAX_TOP_LOGPROBS)
    add_special_tokens: bool = Field(True, description="For text; token ids are taken as given.")

    @field_validator("prompt", mode="before", json_schema_input_type=str | TokenIds | Prompts)
    @classmethod
    def _list_prompt(cls, prompt: Any) -> Any:
        is_ids = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
        return [prompt] if is_ids or isinstance(prompt, str) else prompt

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_absent(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs


class CompletionWriter(OpenAIWriter):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    text_choice = b'{"index":%d,"text":%b,"logprobs":null,"finish_reason":null}'

    def word_answer(self, index: int, answer: Answer) -> dict[str, Any]:
        logprobs = self._logprobs(answer) if self.has_logprobs else None
        return {"index": index, "text": answer.text, "logprobs": logprobs, **word_finish(answer)}

    def word_delta(self, index: int, events: list[Event], is_first: bool) -> dict[str, Any]:
        return self.word_answer(index, join_events(events))

    def _logprobs(self, answer: Answer) -> dict[str, Any]:
        data = self.data
        return answer.columns(
            tokens=lambda tokens: [token_name(data[it.token]) for it in tokens],
            token_logprobs=lambda tokens: [
                it.score and max(it.score.logprob, LOWEST_LOGPROB) for it in tokens
            ],
            top_logprobs=lambda tokens: list(map(self._top, tokens)),
            text_offset=lambda tokens: [it.offset for it in tokens],
        )

    def _top(self, scored: ScoredToken) -> dict[str, float] | None:
        """The likeliest tokens and the one that came. Of two that read alike, the likelier."""
        if scored.score is None:
            return None
        top: dict[str, float] = {}
        for token, logprob in (*scored.score.top, (scored.token, scored.score.logprob)):
            top.setdefault(token_name(self.data[token]), max(logprob, LOWEST_LOGPROB))
        return top


async def complete(call: Call, body: CompletionBody) -> None:
    """Continue a text, a list of token ids, or each of a list of either."""
    query = Query(
        body.prompt,
        body,
        structure=await call.translate(body.structure),
        logprobs=body.logprobs,
        echo=body.echo,
        add_special_tokens=body.add_special_tokens,
    )
    await call.answer(query, CompletionWriter(call, body, body.logprobs is not None))


ROUTES = [Route("POST", "/v1/completions", complete, CompletionBody)]
