"""Anthropic's /v1/messages: the routes, and the wording of replies and errors."""

from typing import Any

import orjson
from pydantic_core import from_json

from warmfleet.router.api.dialects.anthropic_body import CountBody, MessagesBody
from warmfleet.router.api.dialects.blocks import Block, BlockWriter, written_tokens
from warmfleet.router.api.dialects.diagnosis import Fingerprint
from warmfleet.router.api.events import Usage, sse
from warmfleet.router.api.http import Call, Route
from warmfleet.router.api.prompts import Overlong
from warmfleet.router.api.query import Query
from warmfleet.router.backend import Refusal

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
SIGNATURE = "unsigned"  # Some clients send a thinking block back only if it has one.


def word_error(refusal: Refusal) -> dict[str, Any]:
    default = "invalid_request_error" if refusal.status < 500 else "api_error"
    message = refusal.message
    if isinstance(refusal, Overlong):  # Claude Code compacts at these words, by their difference.
        counts = f"{refusal.num_tokens} tokens > {refusal.limit} maximum"
        message = f"prompt is too long: {counts}. {message}"
    error = {"type": ERROR_TYPES.get(refusal.status, default), "message": message}
    return {"type": "error", "error": error}


def _event(kind: str, **fields: Any) -> bytes:
    return sse({"type": kind, **fields}, kind)


def _content(block: Block) -> dict[str, Any]:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {
            "type": "thinking",
            "thinking": block.text,
            "signature": SIGNATURE if block.text else "",
        }
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block)}


def _input(block: Block) -> dict[str, Any]:
    """A cut call keeps its finished members, as when the SDK joins a stream."""
    try:
        value = from_json(block.text, allow_partial=True, allow_inf_nan=False)
        orjson.dumps(value)  # It refuses integers beyond 64 bits.
    except (ValueError, TypeError):
        return {}
    return value if isinstance(value, dict) else {}


class MessageWriter(BlockWriter):
    def __init__(
        self,
        model: str,
        fingerprint: Fingerprint,
        earlier_id: str | None,
        retain_s: float,
        max_tokens: int | None = None,
    ) -> None:
        super().__init__()
        self._max_tokens = max_tokens
        self._model = model
        self._fingerprint = fingerprint
        self._earlier_id = earlier_id
        self._retain_s = retain_s

    def body(self, usage: Usage) -> dict[str, Any]:
        return {
            "id": self._fingerprint.reply_id("msg", usage),
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [_content(block) for block in self.blocks],
            **self._ending(usage),
            "usage": self._usage(usage),
            "diagnostics": self._diagnostics(usage),
        }

    def start(self, usage: Usage) -> bytes:
        return _event("message_start", message=self.body(usage))

    def open_block(self, block: Block) -> bytes:
        return _event("content_block_start", index=block.index, content_block=_content(block))

    def extend_block(self, block: Block, text: str) -> bytes:
        kind, key = DELTAS[block.kind]
        return _event("content_block_delta", index=block.index, delta={"type": kind, key: text})

    def close_block(self, block: Block) -> bytes:
        stop = _event("content_block_stop", index=block.index)
        if block.kind != "reasoning":
            return stop
        delta = {"type": "signature_delta", "signature": SIGNATURE}
        return _event("content_block_delta", index=block.index, delta=delta) + stop

    def idle(self, usage: Usage) -> bytes:
        return _event("ping")

    def end(self, usage: Usage) -> bytes:
        delta = _event("message_delta", delta=self._ending(usage), usage=self._usage(usage))
        return delta + _event("message_stop")

    def fail(self, refusal: Refusal) -> bytes:
        return sse(word_error(refusal), "error")

    def _ending(self, usage: Usage) -> dict[str, str | None]:
        if self.finish is None:
            return {"stop_reason": None, "stop_sequence": None}
        if self.finish.reason == "stop" and self.finish.stop is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": self.finish.stop}
        if self.finish.reason == "length" and usage.completion_tokens < (self._max_tokens or 0):
            return {"stop_reason": "model_context_window_exceeded", "stop_sequence": None}
        return {"stop_reason": STOP_REASONS[self.finish.reason], "stop_sequence": None}

    def _usage(self, usage: Usage) -> dict[str, Any]:
        """The three kinds of input token add up to the prompt."""
        read, written = usage.sources.cached, written_tokens(usage)
        long = self._retain_s > 300
        return {
            "input_tokens": usage.prompt_tokens - read - written,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written,
            "cache_creation": {
                "ephemeral_5m_input_tokens": 0 if long else written,
                "ephemeral_1h_input_tokens": written if long else 0,
            },
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }

    def _diagnostics(self, usage: Usage) -> dict[str, Any] | None:
        if self._earlier_id is None:
            return None
        cause, _, missed = self._fingerprint.compare(self._earlier_id, usage)
        if cause == "hit":
            return None
        reason: dict[str, Any] = {"type": "unavailable"}
        if cause == "unknown_id":
            reason = {"type": "previous_message_not_found"}
        elif cause in ("tools", "system", "messages"):
            reason = {"type": f"{cause}_changed", "cache_missed_input_tokens": missed}
        return {"cache_miss_reason": reason}


async def create_message(call: Call, body: MessagesBody) -> None:
    """Answer a conversation in Anthropic's dialect. `max_tokens: 0` only warms the cache."""
    await call.answer(*await call.compute(_read_message, call, body))


def _read_message(call: Call, body: MessagesBody) -> tuple[Query, MessageWriter]:
    query, chat = body.query()
    keys = (call.commons.secret, call.caller.namespace)
    fingerprint = Fingerprint(call.id, chat, body.cache_salt, *keys)
    earlier_id = body.diagnostics.previous_message_id
    retain_s = max(query.retain_s, body.retain_s)
    writer = MessageWriter(call.model.name, fingerprint, earlier_id, retain_s, body.max_tokens)
    return query, writer


async def count_tokens(call: Call, body: CountBody) -> dict[str, Any]:
    """Count the tokens of the prompt that /v1/messages would make of this body."""
    chat = await call.compute(lambda: body.chat(body.transcript()))
    return {"input_tokens": len(await call.tokenize(chat))}


ROUTES = [
    Route("POST", "/v1/messages", create_message, body=MessagesBody, word_error=word_error),
    Route("POST", "/v1/messages/count_tokens", count_tokens, body=CountBody, word_error=word_error),
]
