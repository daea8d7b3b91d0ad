"""An agent's loop in each dialect, written as users of the real SDKs write it."""

import json
from typing import NamedTuple

import anthropic
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.router.tool_models import CLOCK, SPECS, WEATHER

SYSTEM, QUESTION = "Be brief.", "Plan my trip."


class Reply(NamedTuple):
    reasoning: str
    text: str
    calls: list  # (name, arguments as the dialect gives them)
    cut: bool
    prompt_tokens: int
    cached_tokens: int


class ChatAgent:
    def __init__(self, url, model):
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        self.model = model
        self.reset()

    def reset(self):
        self.history = [
            {"role": "system", "content": SYSTEM},
            {"role": "user", "content": QUESTION},
        ]

    def turn(self, stream, max_tokens=300, **options):
        options |= {"model": self.model, "messages": self.history, "tools": SPECS}
        options["max_completion_tokens"] = max_tokens
        if stream:
            # The helper's own final completion refuses a reply that was cut.
            state = ChatCompletionStreamState()
            usage = {"include_usage": True}
            for chunk in self.client.chat.completions.create(
                stream=True, stream_options=usage, **options
            ):
                state.handle_chunk(chunk)
            done = state.current_completion_snapshot
        else:
            done = self.client.chat.completions.create(**options)
        message, reason = done.choices[0].message, done.choices[0].finish_reason
        calls = message.tool_calls or []
        assert reason in ("length", "tool_calls" if calls else "stop")
        self.history.append(message)
        self.history += [{"role": "tool", "tool_call_id": c.id, "content": "Fine."} for c in calls]
        return Reply(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [(call.function.name, call.function.arguments) for call in calls],
            reason == "length",
            done.usage.prompt_tokens,
            done.usage.prompt_tokens_details.cached_tokens,
        )


class ResponsesAgent(ChatAgent):
    def reset(self):
        self.history = [{"role": "user", "content": QUESTION}]

    def turn(self, stream, max_tokens=300, **options):
        options |= {"model": self.model, "instructions": SYSTEM, "input": self.history}
        options["tools"] = [{"type": "function", **function} for function in (WEATHER, CLOCK)]
        if stream:
            with self.client.responses.stream(max_output_tokens=max_tokens, **options) as events:
                *earlier, last = events
            assert last.type == f"response.{last.response.status}"
            done = last.response
            deltas = "".join(event.delta for event in earlier if event.type.endswith(".delta"))
        else:
            done = self.client.responses.create(max_output_tokens=max_tokens, **options)
        calls = [item for item in done.output if item.type == "function_call"]
        reasoning = "".join(i.content[0].text for i in done.output if i.type == "reasoning")
        assert not stream or deltas == reasoning + done.output_text + "".join(
            c.arguments for c in calls
        )
        self.history += done.output
        self.history += [
            {"type": "function_call_output", "call_id": call.call_id, "output": "Fine."}
            for call in calls
        ]
        return Reply(
            reasoning,
            done.output_text,
            [(call.name, call.arguments) for call in calls],
            done.status == "incomplete",
            done.usage.input_tokens,
            done.usage.input_tokens_details.cached_tokens,
        )


class AnthropicAgent:
    def __init__(self, url, model):
        self.client = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)
        self.model = model
        self.reset()

    def reset(self):
        self.history = [{"role": "user", "content": QUESTION}]

    def turn(self, stream, max_tokens=300, **options):
        options |= {"model": self.model, "system": SYSTEM, "messages": self.history}
        options["tools"] = [
            {"input_schema" if key == "parameters" else key: value for key, value in f.items()}
            for f in (WEATHER, CLOCK)
        ]
        if stream:
            with self.client.messages.stream(max_tokens=max_tokens, **options) as events:
                done = events.get_final_message()
        else:
            done = self.client.messages.create(max_tokens=max_tokens, **options)
        calls = [block for block in done.content if block.type == "tool_use"]
        assert done.stop_reason in ("max_tokens", "tool_use" if calls else "end_turn")
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": "Fine."} for c in calls]
        self.history += [
            {"role": "assistant", "content": done.content},
            {"role": "user", "content": results},
        ]
        usage = done.usage
        return Reply(
            "".join(block.thinking for block in done.content if block.type == "thinking"),
            "".join(block.text for block in done.content if block.type == "text"),
            [(call.name, json.dumps(call.input, ensure_ascii=False)) for call in calls],
            done.stop_reason == "max_tokens",
            usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens,
            usage.cache_read_input_tokens,
        )


AGENTS = {"chat": ChatAgent, "responses": ResponsesAgent, "anthropic": AnthropicAgent}
