"""OpenAI's chat completions."""

from functools import partial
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
from warmfleet.router.api.dialects.toolbox import (
    CUSTOM_KEY,
    custom_input,
    custom_tool,
    refuse_hosted,
)
from warmfleet.router.api.events import Answer, Event, ScoredToken, ToolCall, join_events
from warmfleet.router.api.http import Call, Route
from warmfleet.router.api.omissions import Omissions
from warmfleet.router.api.query import Chat, Fields, MarkedText, Query, TemplateFields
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

    def for_template(self, index: int, omissions: Omissions | None = None) -> dict[str, Any]:
        message = {name: value for name, value in vars(self).items() if value is not None}
        if self.role == "developer":
            message["role"] = "system"
        if self.tool_calls:
            message["tool_calls"] = list(map(_as_function_call, self.tool_calls))
        if isinstance(self.content, list):
            texts, thoughts = list[str](), [self.reasoning_content]
            for part in self.content:
                match part:
                    case {"text": str(text)} | {"refusal": str(text)}:
                        (thoughts if part.get("type") == "reasoning" else texts).append(text)
                    case {"thinking": str(text)} | {"reasoning": str(text)}:
                        thoughts.append(text)
                    case _:
                        texts.append(self._note(part, index, omissions or Omissions()))
            message["content"] = "\n".join(texts)
            if any(thoughts):
                message["reasoning_content"] = "\n".join(dict.fromkeys(filter(None, thoughts)))
        return message

    def _note(self, part: dict[str, Any], index: int, omissions: Omissions) -> str:
        kind, param = part.get("type", "text"), f"messages[{index}].content"
        if kind == "text":
            raise Refusal(400, f"`{param}` has a part of type 'text' with no text.", param=param)
        return omissions.attachment(kind, self.role, param)

    @property
    def marked_texts(self) -> list[str]:
        """The text of each part that has a breakpoint."""
        parts = self.content if isinstance(self.content, list) else ()
        marked = (p for p in parts if p.get("prompt_cache_breakpoint") or p.get("cache_control"))
        return [text if isinstance(text := part.get("text"), str) else "" for part in marked]


def _as_function_call(call: dict[str, Any]) -> dict[str, Any]:
    match call:
        case {"custom": {"name": name, "input": text}}:
            return {
                "id": call.get("id"),
                "function": {"name": name, "arguments": {CUSTOM_KEY: text}},
            }
    return call


class Conversation(TemplateFields):
    """The fields that decide a chat's prompt."""

    messages: list[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    tools: Objects = Field([])
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = Field(None, description="Handed to the chat template.")
    reasoning: Any = Field(None, description="`effort` and `enabled`, as gateways write them.")
    thinking: Any = Field(None, description='`{"type": "disabled"}` switches thinking off.')
    web_search_options: Any = Field(None, description="Ignored, like any hosted tool.")
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @property
    def custom_names(self) -> set[str]:
        customs = (tool.get("custom") for tool in self.tools if tool.get("type") == "custom")
        return {str(custom.get("name")) for custom in customs if isinstance(custom, dict)}

    def chat(self) -> Chat:
        omissions = Omissions()
        messages = [it.for_template(index, omissions) for index, it in enumerate(self.messages)]
        omissions.check(bool(self.tools))
        if self.web_search_options is not None:
            omissions.add("web_search_options")
        return Chat(
            messages,
            tools=self._tools(omissions),
            template_kwargs=self._variables(),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            ignored=omissions.names,
        )

    def _variables(self) -> dict[str, Any]:
        effort, thinks = self.reasoning_effort, None
        match self.reasoning:
            case {"effort": str(asked)}:
                effort = effort or asked
        match self.thinking or self.reasoning:
            case {"type": str(kind)}:
                thinks = kind != "disabled"
            case {"enabled": bool(enabled)}:
                thinks = enabled
        return self.variables(effort, thinks)

    def _tools(self, omissions: Omissions) -> Tools | None:
        specs = []
        for tool in self.tools:
            match tool:
                case {"type": "custom", "custom": {"name": str(name)} as custom}:
                    specs.append(custom_tool(name, custom.get("description"), custom.get("format")))
                case {"type": str(kind)} if kind not in ("function", "custom"):
                    omissions.add(f"tools.{kind}")
                case _:
                    specs.append(tool)
        streamed = self.tool_stream and not self.custom_names  # A custom input is unwrapped whole.
        offer = partial(Tools, specs, parallel=self.parallel_tool_calls, streamed=streamed)
        match self.tool_choice:
            case "auto" | "none" if not specs:
                return None
            case "auto" | "none" | "required" as choice:
                return offer(choice)
            case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
                return offer("required", [name], parallel=False)
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
                return offer(mode, list(map(_tool_name, allowed)))
            case {"type": kind} if f"tools.{kind}" in omissions.names:
                raise refuse_hosted(kind)
        message = "`tool_choice` is auto, none, required, a named function or allowed_tools."
        raise Refusal(400, message, param="tool_choice")


def _tool_name(tool: Any) -> str:
    match tool:
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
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

    def __init__(self, call: Call, body: OpenAIBody, has_logprobs: bool) -> None:
        super().__init__(call, body, has_logprobs)
        self._custom_names = body.custom_names if isinstance(body, Conversation) else set()

    def word_answer(self, index: int, answer: Answer) -> dict[str, Any]:
        content = answer.text or (None if answer.calls else "")
        message = {"role": "assistant", "content": content, **_reasoning(answer)}
        if answer.calls:
            message["tool_calls"] = list(map(self._call, answer.calls))
        logprobs = self._logprobs(answer) if self.has_logprobs else None
        return {"index": index, "message": message, "logprobs": logprobs, **word_finish(answer)}

    def word_delta(self, index: int, events: list[Event], is_first: bool) -> dict[str, Any]:
        answer = join_events(events)
        delta = _reasoning(answer)
        if is_first:
            delta["role"] = "assistant"
        if answer.text or (is_first and answer.finish and not answer.calls):
            delta["content"] = answer.text
        if calls := self._call_deltas(events, answer):
            delta["tool_calls"] = calls
        logprobs = self._logprobs(answer) if answer.tokens else None
        return {"index": index, "delta": delta, "logprobs": logprobs, **word_finish(answer)}

    def _call(self, call: ToolCall) -> dict[str, Any]:
        if call.name in self._custom_names:
            custom = {"name": call.name, "input": custom_input(call.arguments)}
            return {"id": call.id, "type": "custom", "custom": custom}
        function = {"name": call.name, "arguments": call.arguments}
        return {"id": call.id, "type": "function", "function": function}

    def _call_deltas(self, events: list[Event], answer: Answer) -> list[dict[str, Any]]:
        """The calls that start in these events, after any more of one that started earlier."""
        started = [event.index for event in events if isinstance(event, CallStart)]
        more = [it for it in events if isinstance(it, CallArguments) and it.index not in started]
        deltas = [
            {"index": index, **self._call(call)}
            for index, call in zip(started, answer.calls, strict=True)
        ]
        if more:
            arguments = "".join(event.text for event in more)
            deltas.insert(0, {"index": more[0].index, "function": {"arguments": arguments}})
        return deltas

    def _logprobs(self, answer: Answer) -> dict[str, Any]:
        return answer.columns(content=self._entries) | {"refusal": None}

    def _entries(self, tokens: list[ScoredToken]) -> list[dict[str, Any]]:
        """One entry for each token that the output shows, so that their bytes join to it."""
        return [
            {
                **_entry(scored.data, scored.score.logprob),
                "top_logprobs": [_entry(self.data[t], logprob) for t, logprob in scored.score.top],
            }
            for scored in tokens
            if scored.data and scored.score
        ]


def _entry(data: bytes, logprob: float) -> dict[str, Any]:
    return {"token": token_name(data), "logprob": max(logprob, LOWEST_LOGPROB), "bytes": list(data)}


def _reasoning(answer: Answer) -> dict[str, Any]:
    """Clients are split between the two names."""
    return (
        dict.fromkeys(("reasoning_content", "reasoning"), answer.reasoning)
        if answer.reasoning
        else {}
    )


async def complete_chat(call: Call, body: ChatBody) -> None:
    """Answer a conversation, through the model's chat template."""
    await call.answer(*await call.translate(_read_chat, call, body))


def _read_chat(call: Call, body: ChatBody) -> tuple[Query, ChatWriter]:
    if body.top_logprobs and not body.logprobs:
        raise Refusal(400, "`top_logprobs` needs `logprobs: true`.", param="top_logprobs")
    marked = [MarkedText(i, text) for i, it in enumerate(body.messages) for text in it.marked_texts]
    query = Query(
        body.chat(),
        body,
        structure=body.structure(),
        logprobs=body.top_logprobs if body.logprobs else None,
        retain_s=body.retain_s or (BREAKPOINT_S if marked else 0.0),
        retain_messages=marked[-1].message + 1 if marked else None,
        breakpoints=marked,
    )
    return query, ChatWriter(call, body, body.logprobs)


ROUTES = [Route("POST", "/v1/chat/completions", complete_chat, ChatBody)]
