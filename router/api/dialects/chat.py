"""OpenAI's chat completions."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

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
from warmfleet.router.api.query import Body, Chat, Fields, Query
from warmfleet.router.backend import Refusal
from warmfleet.router.text.pieces import CallArguments, CallStart
from warmfleet.router.text.tools import Tools

Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True)]

BREAKPOINT_S = 30 * 60  # OpenAI's default lifetime for a `prompt_cache_breakpoint`.


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Objects = ""
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: Objects | None = None
    tool_call_id: str | None = None

    def for_template(self, index: int) -> dict[str, Any]:
        message = {name: value for name, value in vars(self).items() if value is not None}
        if self.role == "developer":
            message["role"] = "system"
        if isinstance(self.content, list):
            message["content"] = "\n".join(_part_text(part, index) for part in self.content)
        return message

    @property
    def has_breakpoint(self) -> bool:
        parts = self.content if isinstance(self.content, list) else ()
        return any(p.get("prompt_cache_breakpoint") or p.get("cache_control") for p in parts)


def _part_text(part: dict[str, Any], index: int) -> str:
    kind = part.get("type", "text")
    text = part.get("refusal" if kind == "refusal" else "text")
    if kind in ("text", "input_text", "output_text", "refusal") and isinstance(text, str):
        return text
    param = f"messages[{index}].content"
    message = f"`{param}` has a part of type {str(kind)[:64]!r} with no text; only text is served."
    raise Refusal(400, message, param=param)


class Conversation(Body):
    """The fields that decide a chat's prompt."""

    messages: list[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    tools: Objects = Field([])
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field({})
    reasoning_effort: str | None = Field(None, description="Handed to the chat template.")
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def chat(self) -> Chat:
        kwargs = self.chat_template_kwargs
        if effort := self.reasoning_effort:
            kwargs = {"reasoning_effort": effort, "enable_thinking": effort != "none", **kwargs}
        return Chat(
            [message.for_template(index) for index, message in enumerate(self.messages)],
            tools=self._tools(),
            template_kwargs=kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )

    def _tools(self) -> Tools | None:
        parallel = self.parallel_tool_calls
        match self.tool_choice:
            case "auto" | "none" if not self.tools:
                return None
            case "auto" | "none" | "required" as choice:
                return Tools(self.tools, choice, parallel=parallel)
            case {"function": {"name": str(name)}}:
                return Tools(self.tools, "required", [name], parallel=False)
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
                return Tools(self.tools, mode, list(map(_tool_name, allowed)), parallel)
        message = "`tool_choice` is auto, none, required, a named function or allowed_tools."
        raise Refusal(400, message, param="tool_choice")


def _tool_name(tool: Any) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    raise Refusal(400, "`tool_choice` may allow only named functions.", param="tool_choice")


class ChatBody(Conversation, OpenAIBody):
    max_tokens: int | None = Field(
        None, ge=0, validation_alias=AliasChoices("max_completion_tokens", "max_tokens")
    )
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.MAX_TOP_LOGPROBS)
    echo: Literal[False] = Field(False, description="Only /v1/completions echoes.")
    add_special_tokens: Literal[False] = Field(False, description="The template adds them.")


class ChatWriter(OpenAIWriter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    text_choice = b'{"index":%d,"delta":{"content":%b},"logprobs":null,"finish_reason":null}'

    def word_answer(self, index: int, answer: Answer) -> dict[str, Any]:
        content = answer.text or (None if answer.calls else "")
        message = {"role": "assistant", "content": content, **_reasoning(answer)}
        if answer.calls:
            message["tool_calls"] = [_call(c.id, c.name, c.arguments) for c in answer.calls]
        logprobs = self._logprobs(answer.tokens) if self.has_logprobs else None
        return {"index": index, "message": message, "logprobs": logprobs, **word_finish(answer)}

    def word_delta(self, index: int, events: list[Event], is_first: bool) -> dict[str, Any]:
        answer = join_events(events)
        delta = _reasoning(answer)
        if is_first:
            delta["role"] = "assistant"
        if answer.text or (is_first and answer.finish and not answer.calls):
            delta["content"] = answer.text
        if calls := _call_deltas(events):
            delta["tool_calls"] = calls
        logprobs = self._logprobs(answer.tokens) if answer.tokens else None
        return {"index": index, "delta": delta, "logprobs": logprobs, **word_finish(answer)}

    def _logprobs(self, tokens: list[ScoredToken]) -> dict[str, Any]:
        """One entry for each token that the output shows, so that their bytes join to it."""
        content = [
            {
                **_entry(scored.data, scored.score.logprob),
                "top_logprobs": [_entry(self.data[t], logprob) for t, logprob in scored.score.top],
            }
            for scored in tokens
            if scored.data and scored.score
        ]
        return {"content": content, "refusal": None}


def _entry(data: bytes, logprob: float) -> dict[str, Any]:
    return {"token": token_name(data), "logprob": max(logprob, LOWEST_LOGPROB), "bytes": list(data)}


def _reasoning(answer: Answer) -> dict[str, Any]:
    """Clients are split between the two names."""
    return (
        dict.fromkeys(("reasoning_content", "reasoning"), answer.reasoning)
        if answer.reasoning
        else {}
    )


def _call(call_id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _call_deltas(events: list[Event]) -> list[dict[str, Any]]:
    deltas: dict[int, dict[str, Any]] = {}
    for event in events:
        if isinstance(event, CallStart):
            deltas[event.index] = _call(event.id, event.name, "")
        elif isinstance(event, CallArguments):
            delta = deltas.setdefault(event.index, {"function": {"arguments": ""}})
            delta["function"]["arguments"] += event.text
    return [{"index": index, **delta} for index, delta in deltas.items()]


async def complete_chat(call: Call, body: ChatBody) -> None:
    """Answer a conversation, through the model's chat template."""
    if body.top_logprobs and not body.logprobs:
        raise Refusal(400, "`top_logprobs` needs `logprobs: true`.", param="top_logprobs")
    marked = [count for count, message in enumerate(body.messages, 1) if message.has_breakpoint]
    query = Query(
        await call.translate(body.chat),
        body,
        structure=body.structure(),
        logprobs=body.top_logprobs if body.logprobs else None,
        retain_s=body.retain_s or (BREAKPOINT_S if marked else 0.0),
        retain_messages=max(marked, default=None),
    )
    await call.answer(query, ChatWriter(call, body, body.logprobs))


ROUTES = [Route("POST", "/v1/chat/completions", complete_chat, ChatBody)]
