"""Fits a conversation to a chat template, for every route.

A chat that the template renders whole passes unchanged. Any other is reshaped until all of it
reaches the prompt. A message is shaped only by those before it and by its own results, so that the
prompt of a longer conversation still starts with the prompt of a shorter one.
"""

import json
from collections.abc import Sequence
from secrets import token_hex
from typing import Any

from warmfleet.router.text.formats import ToolFormat
from warmfleet.router.text.reasoning import CHANNELS, PREAMBLE, ThinkTags
from warmfleet.router.text.schema import MAX_DEPTH
from warmfleet.router.text.schema_view import SchemaView, listed, mapped
from warmfleet.router.text.template import Traits
from warmfleet.router.text.tools import Message

# For templates that insist on a turn which the client did not send.
FILLERS = {"user": "Begin.", "assistant": "OK."}
MAX_COPIED_CHARS = 2**18  # References let small schemas stand for huge ones.
BREAK = "\n\n"
EXAMPLE_CALL = ("function_name", {"parameter_name": "value"})


class Fitting:
    """One conversation, as `messages` and `tools` for the template. `complete` its rendering."""

    def __init__(
        self,
        traits: Traits,
        form: ToolFormat | None,
        tags: ThinkTags | None,
        messages: Sequence[Message],
        tools: Sequence[dict[str, Any]],
    ) -> None:
        """The messages have been through `prepare_history`, and are changed in place."""
        self._traits = traits
        self._form = form
        self._tags = tags
        self._leads: dict[str, str] = {}  # Texts that `complete` puts before calls, by tag.
        self._tag = f"q{token_hex(10)}"
        self._room = MAX_COPIED_CHARS
        self.tools = [self._fit_tool(spec) for spec in tools] if traits.tools else []
        chat = list(messages)
        if tools and not traits.tools:
            chat = self._describe_tools(chat, tools)
        chat = self._place_system(self._pair_results(chat))
        if not traits.calls:  # They become text, which can be joined like any other.
            chat = list(map(self._fit_reply, chat))
        self.messages = [self._fit_reply(_merged(message)) for message in self._take_turns(chat)]

    def complete(self, text: str) -> str:
        """Put in the words before calls, for a template that drops them or moves them behind."""
        if not self._leads:
            return text
        assert self._form is not None
        start = self._form.before_name
        first, *rest = text.split(self._tag)
        parts = [first]
        for part in rest:
            number, _, after = part.partition("_")
            if parts[-1].endswith(start) and number in self._leads:
                parts[-1] = parts[-1].removesuffix(start) + self._leads.pop(number) + start
            parts.append(after)
        return "".join(parts)

    def _fit_tool(self, spec: dict[str, Any]) -> dict[str, Any]:
        function = dict(spec["function"])
        if not self._traits.bare_tools:
            function["description"] = function.get("description") or ""
            function["parameters"] = function.get("parameters") or {"type": "object"}
            function["parameters"] = {"properties": {}} | function["parameters"]
        if not self._traits.references and function.get("parameters"):
            function["parameters"] = self._simplify(function["parameters"])
        return spec | {"function": function}

    def _simplify(self, schema: dict[str, Any]) -> Any:
        """For a template that describes a schema in its own words, and knows only plain ones.

        It follows no `$ref`, takes no boolean for a schema, and pastes an enum's default as text.
        """
        view = SchemaView(schema)

        def copy(value: Any, path: tuple[str, ...], depth: int) -> Any:
            if isinstance(value, list):
                return [copy(item, path, depth + 1) for item in value]
            if not isinstance(value, dict):
                return value
            reference = value.get("$ref")
            target = view.target(reference) if self._room > 0 and depth < MAX_DEPTH else None
            if isinstance(target, dict) and reference not in path:
                self._room -= len(str(target))
                own = {key: item for key, item in value.items() if key != "$ref"}
                return copy(target | own, (*path, str(reference)), depth + 1)
            node = {key: copy(item, path, depth + 1) for key, item in value.items()}
            if members := mapped(node.get("properties")):
                allowed = ((name, it) for name, it in members.items() if it is not False)
                node["properties"] = {name: {} if it is True else it for name, it in allowed}
            has_choices = listed(node.get("enum") or node.get("oneOf"))
            if has_choices and not isinstance(node.get("default", ""), str):
                node["default"] = json.dumps(node["default"])
            return node

        root = {key: it for key, it in schema.items() if key not in ("$defs", "definitions")}
        return copy(root, ("#",), 0)

    def _describe_tools(
        self, chat: list[Message], tools: Sequence[dict[str, Any]]
    ) -> list[Message]:
        assert self._form is not None
        listing = "\n".join(json.dumps(spec["function"], ensure_ascii=False) for spec in tools)
        text = (
            f"These functions are available to you:\n<tools>\n{listing}\n</tools>\n"
            f"To use one, write its name and its arguments like this:\n"
            f"{self._form.write([EXAMPLE_CALL]).lstrip()}"
        )
        if chat and chat[0]["role"] == "system":
            return [_joined(chat[0], {"content": text}), *chat[1:]]
        return [{"role": "system", "content": text}, *chat]

    def _pair_results(self, chat: list[Message]) -> list[Message]:
        """Put results straight after their calls and in their order, since many carry no id."""
        turns: list[tuple[Message, list[Message]]] = []
        waiting: dict[Any, tuple[list[Message], int, str]] = {}  # By the call's id.
        for message in chat:
            call_id = str(message.get("tool_call_id"))
            if message["role"] == "tool" and call_id in waiting:
                results, place, name = waiting.pop(call_id)
                results[place] = {"name": name} | message
            elif message["role"] == "tool" and turns and {} in turns[-1][1]:  # The ids differ.
                turn, results = turns[-1]
                call = turn["tool_calls"][place := results.index({})]
                waiting.pop(str(call["id"]), None)
                results[place] = message | {"tool_call_id": call["id"]}
            else:
                calls = message.get("tool_calls", ())
                turns.append((message, [{} for _ in calls]))
                waiting = {} if message["role"] == "assistant" else waiting
                for place, call in enumerate(calls):
                    waiting[str(call["id"])] = (turns[-1][1], place, call["function"]["name"])
        return [message for turn in turns for message in self._write_turn(*turn)]

    def _write_turn(self, message: Message, results: list[Message]) -> list[Message]:
        traits, calls = self._traits, message.get("tool_calls", [])
        if message["role"] == "tool" and not (traits.results and traits.stray_results):
            return [_as_user(message)]
        if message["role"] == "user" and message.get("name") and not traits.names:
            return [message | {"content": f"{message['name']}: {message['content']}"}]
        if not traits.results:
            results = [result and _as_user(result) for result in results]
        if len(calls) < 2 or not traits.calls or self._form is None or self._form.parallel:
            return [message, *filter(None, results)]
        chat: list[Message] = []
        for call, result in zip(calls, results, strict=True):
            chat += filter(None, (message | {"tool_calls": [call]}, result))
            message = {"role": "assistant", "content": ""}
        return chat

    def _place_system(self, chat: list[Message]) -> list[Message]:
        """A later system message joins the message before it, and so stays where it was sent.

        A user message in its place would end the run of tool calls, whose reasoning templates keep.
        """
        if self._traits.later_system:
            return chat
        placed: list[Message] = []
        for message in chat:
            if message["role"] != "system" or not placed:
                placed.append(message)
            elif placed[-1]["role"] != "assistant":
                placed[-1] = _joined(placed[-1], message)
            else:
                placed.append(message | {"role": "user"})
        if placed and placed[0]["role"] == "system" and not self._traits.system:
            first = placed.pop(0) | {"role": "user"}
            is_followed = placed and placed[0]["role"] == "user"
            placed.insert(0, _joined(first, placed.pop(0)) if is_followed else first)
        return placed

    def _take_turns(self, chat: list[Message]) -> list[Message]:
        """Join, add and leave out turns, for a template that insists on their order."""
        traits, turns = self._traits, list[Message]()
        has_user = False
        for message in chat:
            role, last = message["role"], turns[-1] if turns else {"role": None}
            is_empty = not any(map(message.get, ("content", "tool_calls", "reasoning_content")))
            if role == "assistant" and is_empty and not traits.empty_reply:
                continue
            ends_in_calls = last["role"] == "tool" or "tool_calls" in last
            is_repeat = role == last["role"] and role in FILLERS and "tool_calls" not in last
            if is_repeat and (not traits.repeats or "is_result" in message.keys() & last.keys()):
                turns[-1] = _joined(last, message)
                continue
            if role == "user" and ends_in_calls and not traits.user_after_calls:
                turns.append(_filler("assistant"))
            if role == "assistant" and not has_user and not traits.assistant_first:
                turns.append(_filler("user"))
                has_user = True
            has_user |= role == "user"
            turns.append(message)
        if not has_user and not traits.no_user:
            turns.insert(bool(turns) and turns[0]["role"] == "system", _filler("user"))
        return turns

    def _fit_reply(self, message: Message) -> Message:
        """Write what the template would drop of an assistant's turn as the model wrote it."""
        if message["role"] != "assistant":
            return message
        traits, form, tags = self._traits, self._form, self._tags
        reasoning, text = message.pop("reasoning_content", ""), message.get("content") or ""
        calls = [call["function"] for call in message.get("tool_calls", ())]
        for call in calls:
            if not isinstance(call["arguments"], dict):  # Templates loop over them.
                call["arguments"] = {"input": call["arguments"]}
        gap = form.gap if form and calls and text else ""
        if traits.reasoning_key and (reasoning or (tags and tags.close in text)):
            # Without this key, a template takes all of the text up to that tag for reasoning.
            message[traits.reasoning_key] = reasoning
        elif reasoning and tags and tags != CHANNELS:
            text = tags.write(reasoning) + text
        if calls and not traits.calls and form:
            del message["tool_calls"]
            text += gap + form.write([(call["name"], call["arguments"]) for call in calls])
        elif calls and text and not traits.text_before_calls and form:
            number = str(len(self._leads))
            self._leads[number] = PREAMBLE + text + tags.close if tags == CHANNELS else text + gap
            calls[0]["name"], text = f"{self._tag}{number}_{calls[0]['name']}", ""
        return message | {"content": text}


def _joined(first: Message, second: Message) -> Message:
    """One message of two. `_merged` joins the texts later, so that a long run costs little."""
    parts = first.get("parts") or [first]
    parts += second.get("parts") or [second]
    return second | first | {"parts": parts}


def _merged(message: Message) -> Message:
    parts = message.pop("parts", ())
    for key in message.keys() & {"content", "reasoning_content"} if parts else ():
        message[key] = BREAK.join(filter(None, (part.get(key) for part in parts)))
    return message


def _filler(role: str) -> Message:
    return {"role": role, "content": FILLERS[role]}


def _as_user(result: Message) -> Message:
    text = f"<tool_response>\n{result['content']}\n</tool_response>"
    return {"role": "user", "content": text, "is_result": True}
