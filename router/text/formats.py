"""The ways in which models write a tool call, as rows of data.

One parser (`tools_parser`) and one grammar builder (`call_grammar`) read these rows. A new family
needs a new row, and no code, if its arguments are JSON, tags, or JSON with other quotes.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple


class Tags(NamedTuple):
    """An argument is `before_key KEY before_value VALUE after_value`. Strings have no quotes."""

    before_key: str
    before_value: str
    after_value: str


@dataclass(frozen=True)
class ToolFormat:
    """Calls are written as `opener + before + CALL (between CALL)* + after`.

    A CALL is a JSON object with the function's name and its arguments. Where `around_name` is set,
    it is the name between those two strings, the arguments, and `after_arguments`. Every string
    is spaced as the template spaces it. The parser also takes any other spacing.
    """

    name: str
    opener: str  # Empty where a call is told from text only by its shape.
    before: str
    between: str
    after: str
    markers: tuple[str, ...]  # Markup that may be a special token.
    arguments_key: str = "arguments"
    short_ids: bool = False  # The template insists on call ids of nine letters and digits.
    parallel: bool = True  # The template takes back a turn with several calls.
    around_name: tuple[str, str] | None = None
    after_arguments: str = "}"
    tags: Tags | None = None  # None where the arguments are an object.
    quote: str | None = None  # Stands around unescaped strings, in an object with bare keys.
    id_marker: str = ""  # The model may write this and an id after the name.
    other_openers: tuple[str, ...] = ()  # What models also write in place of `opener`.
    gap: str = ""  # What the template puts between a reply's text and its first call.

    @property
    def openers(self) -> tuple[str, ...]:
        """Each text at which a call may begin."""
        return (self.opener or "{", *self.other_openers)

    @property
    def before_name(self) -> str:
        """All that precedes the first call's name."""
        return self.opener + self.before + self.call_start("\x7f").partition("\x7f")[0]

    def call_start(self, name: str) -> str:
        """A call's text up to its arguments."""
        if self.around_name:
            return name.join(self.around_name)
        return f'{{"name": {_json(name)}, "{self.arguments_key}": '

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        """What the model would write for some pairs of a name and arguments."""
        texts = [
            self.call_start(name) + self._write_arguments(arguments) + self.after_arguments
            for name, arguments in calls
        ]
        return self.opener + self.before + self.between.join(texts) + self.after

    def write_value(self, value: Any) -> str:
        if self.tags and isinstance(value, str):
            return value
        if self.quote and isinstance(value, str):
            return self.quote + value + self.quote
        if self.quote and isinstance(value, list):
            return f"[{','.join(map(self.write_value, value))}]"
        if self.quote and isinstance(value, dict):
            members = (f"{key}:{self.write_value(value[key])}" for key in self.order(value))
            return f"{{{','.join(members)}}}"
        return _json(value)

    def order(self, members: dict[str, Any]) -> list[str]:
        """The keys, in the order in which the template writes them."""
        return sorted(members, key=str.lower) if self.quote else list(members)

    def _write_arguments(self, arguments: dict[str, Any]) -> str:
        if self.tags is None:
            return self.write_value(arguments)
        before_key, before_value, after_value = self.tags
        return "".join(
            before_key + key + before_value + self.write_value(value) + after_value
            for key, value in arguments.items()
        )


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


HERMES = ToolFormat(
    "hermes",
    opener="<tool_call>",
    before="\n",
    between="\n</tool_call>\n<tool_call>\n",
    after="\n</tool_call>",
    markers=("<tool_call>", "</tool_call>"),
    gap="\n",
)
QWEN_XML = replace(
    HERMES,
    name="qwen-xml",
    around_name=("<function=", ">\n"),
    tags=Tags("<parameter=", ">\n", "\n</parameter>\n"),
    after_arguments="</function>",
    other_openers=("<function=",),
    gap="\n\n",
)
GLM_SPACED = ToolFormat(
    "glm",
    opener="<tool_call>",
    before="",
    between="</tool_call>\n<tool_call>",
    after="</tool_call>",
    markers=(*HERMES.markers, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    around_name=("", "\n"),
    tags=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
    after_arguments="",
    gap="\n",
)
GLM = replace(
    GLM_SPACED,
    between="</tool_call><tool_call>",
    around_name=("", ""),
    tags=Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
    gap="",
)
LLAMA3 = ToolFormat(
    "llama3",
    opener="",
    before="",
    between="; ",
    after="",
    markers=("<|python_tag|>",),
    arguments_key="parameters",
    other_openers=("<|python_tag|>",),
    gap="\n\n",
)
MISTRAL = ToolFormat(
    "mistral",
    opener="[TOOL_CALLS]",
    before=" [",
    between=", ",
    after="]",
    markers=("[TOOL_CALLS]",),
    short_ids=True,
)
MISTRAL_ARGS = ToolFormat(
    "mistral",
    opener="[TOOL_CALLS]",
    before="",
    between="[TOOL_CALLS]",
    after="",
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    short_ids=True,
    around_name=("", "[ARGS]"),
    after_arguments="",
    id_marker="[CALL_ID]",
)
GRANITE = ToolFormat(
    "granite",
    opener="<|tool_call|>",
    before="[",
    between=", ",
    after="]",
    markers=("<|tool_call|>",),
    other_openers=("<tool_call>",),
)
GEMMA4 = ToolFormat(
    "gemma4",
    opener="<|tool_call>",
    before="",
    between="<tool_call|><|tool_call>",
    after="<tool_call|>",
    markers=("<|tool_call>", "<tool_call|>", '<|"|>'),
    around_name=("call:", ""),
    after_arguments="",
    quote='<|"|>',
)
# A call is a message to the function, and ends the turn. `reply` reads the messages' headers.
HARMONY = ToolFormat(
    "harmony",
    opener=" to=functions.",
    before="",
    between="<|call|><|start|>assistant to=functions.",
    after="",
    markers=(),
    parallel=False,
    around_name=("", "<|channel|>commentary json<|message|>"),
    after_arguments="",
)

# Of the rows that share a name, the first stands for it when the template does not decide.
FORMATS = (
    *(HERMES, QWEN_XML, GLM, GLM_SPACED, GRANITE, GEMMA4, HARMONY),
    *(MISTRAL, replace(MISTRAL, before="["), MISTRAL_ARGS, LLAMA3),
)
FORMAT_NAMES = tuple(dict.fromkeys(form.name for form in FORMATS))
