"""The wording of replies in OpenAI's Responses dialect."""

import time
from itertools import count
from typing import Any

import orjson

from warmfleet.router.api.dialects.blocks import Block, BlockWriter, written_tokens
from warmfleet.router.api.dialects.diagnosis import Fingerprint
from warmfleet.router.api.dialects.responses_body import ResponsesBody
from warmfleet.router.api.dialects.responses_items import pack_reasoning
from warmfleet.router.api.dialects.toolbox import Toolbox, custom_input
from warmfleet.router.api.events import SSE_COMMENT, Usage, sse
from warmfleet.router.api.http import Call
from warmfleet.router.backend import Refusal
from warmfleet.router.text.tools import parse_or_keep

ID_PREFIXES = {
    "reasoning": "rs",
    "text": "msg",
    "call": "fc",
    "custom": "ctc",
    "tool_search": "tsc",
}
EVENT_NAMES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}
MISS_REASONS = {
    "salt": "prompt_cache_key_changed",
    "tools": "tools_changed",
    "system": "input_changed",
    "messages": "input_changed",
}
ECHOED = {"instructions", "metadata", "parallel_tool_calls", "reasoning", "temperature", "text"}
ECHOED |= {"previous_response_id", "top_p", "truncation"}


def _part(block: Block) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.sources.cached,
            "cache_write_tokens": written_tokens(usage),
        },
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


class ResponseWriter(BlockWriter):
    def __init__(
        self,
        call: Call,
        request: ResponsesBody,
        fingerprint: Fingerprint,
        toolbox: Toolbox | None = None,
    ) -> None:
        """The fingerprint's nonce goes into the ids of the response and of its items."""
        super().__init__()
        self.last_body: dict[str, Any] = {}
        self._toolbox = toolbox or Toolbox()
        self._fingerprint = fingerprint
        self._cache_options = request.prompt_cache_options
        self._numbers = count()
        self._started_as: dict[str, Any] = {}
        choice = request.tool_choice
        fixed = request.model_dump(include=ECHOED, by_alias=True, exclude_none=True) | {
            "object": "response",
            "created_at": int(time.time()),
            "model": call.model.name,
            "max_output_tokens": request.max_tokens,
            "tool_choice": choice
            if isinstance(choice, str)
            else choice.model_dump(exclude_unset=True),
            "tools": [tool.model_dump(exclude_unset=True) for tool in request.tools],
            "store": request.store and call.vault is not None,
        }
        # Several events repeat these, and instructions and tools can be long.
        texts = {name: orjson.dumps(value) for name, value in fixed.items()}
        self._fixed = {name: orjson.Fragment(text) for name, text in texts.items()}
        self.num_bytes = sum(map(len, texts.values()))

    @property
    def _status(self) -> str:
        if self.finish is None:
            return "in_progress"
        prewarm = self._cache_options and self._cache_options.prewarm
        return "incomplete" if self.finish.reason == "length" and not prewarm else "completed"

    def body(self, usage: Usage) -> dict[str, Any]:
        status = self._status
        self.last_body = {
            "id": self._fingerprint.reply_id("resp", usage),
            **self._fixed,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": _usage(usage) if self.finish else None,
            "prompt_cache_diagnostics": self._diagnostics(usage),
        }
        return self.last_body

    def start(self, usage: Usage) -> bytes:
        self._started_as = self.body(usage)
        created = self._event("created", response=self._started_as)
        return created + self._event("in_progress", response=self._started_as)

    def open_block(self, block: Block) -> bytes:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind == "call":
            return self._event("output_item.added", output_index=block.index, item=item)
        added = self._event(
            "output_item.added", output_index=block.index, item=item | {"content": []}
        )
        return added + self._event("content_part.added", **self._place(block), part=_part(block))

    def extend_block(self, block: Block, text: str) -> bytes:
        is_wrapped = self._kind(block) in ("custom", "tool_search")  # These are sent whole.
        return b"" if is_wrapped else self._text_event(block, "delta", delta=text)

    def close_block(self, block: Block) -> bytes:
        kind, item = self._kind(block), self._item(block)
        if kind == "call":
            data = self._text_event(block, "done", name=item["name"], arguments=block.text)
        elif kind == "custom":
            place, text = self._place(block), item["input"]
            data = self._event("custom_tool_call_input.delta", **place, delta=text)
            data += self._event("custom_tool_call_input.done", **place, input=text)
        elif kind == "tool_search":
            data = b""
        else:
            data = self._text_event(block, "done", text=block.text)
            data += self._event("content_part.done", **self._place(block), part=_part(block))
        return data + self._event("output_item.done", output_index=block.index, item=item)

    def idle(self, usage: Usage) -> bytes:
        """Codex's idle timer ignores comments. An event needs the prompt's length, for the id."""
        if not usage.prompt_tokens:
            return SSE_COMMENT
        return self.start_once(usage) or self._event("in_progress", response=self._started_as)

    def end(self, usage: Usage) -> bytes:
        return self._event(self._status, response=self.body(usage))

    def fail(self, refusal: Refusal) -> bytes:
        """Some clients watch for `response.failed`; OpenAI's SDK raises only at an `error` key."""
        code = "rate_limit_exceeded" if refusal.status == 429 else "server_error"
        error = {"code": code, "message": refusal.message}
        data = b""
        if self._started_as:
            failed = self._started_as | {"status": "failed", "error": error}
            data = self._event("failed", response=failed)
        event = {"type": "error", "sequence_number": next(self._numbers), **error, "error": error}
        return data + sse(event, "error")

    def _event(self, name: str, /, **fields: Any) -> bytes:
        kind = f"response.{name}"
        return sse({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)

    def _text_event(self, block: Block, step: str, **fields: Any) -> bytes:
        if block.kind == "text":
            fields["logprobs"] = []
        return self._event(f"{EVENT_NAMES[block.kind]}.{step}", **self._place(block), **fields)

    def _kind(self, block: Block) -> str:
        """The block's kind, or that of its tool if that is no plain function."""
        kind = self._toolbox.origin(block.name).kind if block.kind == "call" else "function"
        return block.kind if kind == "function" else kind

    def _item_id(self, block: Block) -> str:
        return f"{ID_PREFIXES[self._kind(block)]}_{self._fingerprint.nonce}{block.index}"

    def _place(self, block: Block) -> dict[str, Any]:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _item(self, block: Block) -> dict[str, Any]:
        cut = self._status == "incomplete" and block is self.blocks[-1]
        item = {"id": self._item_id(block), "status": "incomplete" if cut else "completed"}
        if block.kind == "reasoning":
            item["encrypted_content"] = pack_reasoning(block.text)
            return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}
        kind, name, namespace = self._toolbox.origin(block.name)
        item["call_id"] = block.call_id
        if kind == "tool_search":
            arguments = parse_or_keep(block.text or "{}")
            return {
                "type": "tool_search_call",
                **item,
                "execution": "client",
                "arguments": arguments,
            }
        item |= {"name": name, "namespace": namespace} if namespace else {"name": name}
        if kind == "custom":
            return {"type": "custom_tool_call", **item, "input": custom_input(block.text)}
        return {"type": "function_call", **item, "arguments": block.text}

    def _diagnostics(self, usage: Usage) -> dict[str, Any]:
        """`sources` is our own field. It tells an eviction, for which OpenAI has no word."""
        earlier_id = self._cache_options.comparison_response_id if self._cache_options else None
        verdict: dict[str, Any] = {"type": "unavailable"}
        if earlier_id is not None:
            cause, reusable, missed = self._fingerprint.compare(earlier_id, usage)
            if cause == "hit":
                verdict = {"type": "cache_hit"}
            elif cause == "unknown_id":
                verdict = {"type": "comparison_response_not_found"}
            elif cause in MISS_REASONS:
                verdict = {"type": "cache_miss", "reason": MISS_REASONS[cause]}
                verdict |= {"cache_missed_tokens": missed, "comparison_reusable_tokens": reusable}
        return verdict | {"sources": usage.sources._asdict()}
