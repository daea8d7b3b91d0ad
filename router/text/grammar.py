"""Writes the llguidance grammar for a request, and proves that it compiles before a worker sees it.

A grammar is `start: think? (answer | calls)`. What a schema asks and no grammar can enforce is
refused if the request is strict, and is otherwise left out and reported.
"""

import asyncio
import re
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

from tokenizers import Tokenizer

from warmfleet.router.backend import Refusal
from warmfleet.router.text.call_grammar import calls_rule, harmony_calls_rule, json_rule
from warmfleet.router.text.formats import ToolFormat
from warmfleet.router.text.grammar_trial import GrammarTrial
from warmfleet.router.text.lark import ANY_TEXT, Rules, quote, regex
from warmfleet.router.text.reasoning import CHANNELS, Thinking
from warmfleet.router.text.schema import check_size, fit_schema
from warmfleet.router.text.schema_view import Node
from warmfleet.router.text.tools import Tools
from warmfleet.router.threads import Compute, stop_if_abandoned

MAX_REGEX_CHARS = 16 * 1024
BARE_CALL = r'/((?s:.*)\n)?\s*\{\s*"name"/'


class Rigor(Enum):
    """How much is enforced of the schemas that are not strict."""

    ALL = auto()
    STURDY = auto()  # All but `schema.FRAGILE`.
    NAMES = auto()  # Of a tool, only its name.


class Structure(NamedTuple):
    """The shape that an answer must have."""

    kind: Literal["json", "regex", "choice"]
    value: Any  # A JSON Schema, a pattern or a list of strings.
    param: str = "response_format"  # The field to blame in an error.
    strict: bool = False  # Refuse a schema that cannot be enforced whole.


class GrammarWriter:
    def __init__(self, tokenizer: Tokenizer, form: ToolFormat | None) -> None:
        self._form = form
        self._special = {  # llguidance also counts an added token in angle brackets as special.
            token.content: token_id
            for token_id, token in tokenizer.get_added_tokens_decoder().items()
            if token.special or re.fullmatch("<.*>", token.content)
        }
        described = tokenizer.to_str()  # Now, since it holds the GIL for a tenth of a second.
        self._problem = GrammarTrial(lambda: described).problem

    async def build(
        self,
        thinking: Thinking | None,
        tools: Tools | None,
        structure: Structure | None,
        unenforced: set[str] | None = None,
        compute: Compute = asyncio.to_thread,
    ) -> str | None:
        """The keywords of schemas that the grammar does not enforce are added to `unenforced`."""
        if structure is None and not (tools and _constrains(tools)):
            return None
        try:
            grammar, keywords = await compute(self._build, thinking, tools, structure)
        except OSError as error:
            raise Refusal(503, "The grammar could not be checked.", retry_after_s=1) from error
        if unenforced is not None:
            unenforced |= keywords
        return grammar

    def _build(
        self, thinking: Thinking | None, tools: Tools | None, structure: Structure | None
    ) -> tuple[str, set[str]]:
        """Enforce as much as compiles. An error is that of the attempt to enforce everything."""
        if structure and tools:  # Alone first, so that an error names the right field.
            self._build(None, None, structure)
        problems: dict[str, str] = {}  # By grammar, since an attempt may change nothing.
        for rigor in Rigor:
            stop_if_abandoned()
            draft, grammar = _Draft(Rules(self._special), self._form, rigor), ""
            try:
                grammar = draft.write(thinking, tools, structure)
                if not (problem := problems.get(grammar) or self._problem(grammar)):
                    return grammar, draft.unenforced
            except ValueError as error:
                problem = str(error)
            problems.setdefault(grammar, problem)
        param = structure.param if structure and not tools else "tools"
        message = f"`{param}` cannot be enforced: {next(iter(problems.values()))}"
        raise Refusal(400, message, param=param)


class _Draft:
    """One attempt at a request's grammar."""

    def __init__(self, rules: Rules, form: ToolFormat | None, rigor: Rigor) -> None:
        self.unenforced: set[str] = set()
        self._rules = rules
        self._form = form
        self._rigor = rigor

    def write(
        self, thinking: Thinking | None, tools: Tools | None, structure: Structure | None
    ) -> str:
        rules, replies = self._rules, []
        in_channels = thinking is not None and thinking.tags == CHANNELS
        if tools is None or tools.choice != "required":
            answer = self._structure(structure) if structure else self._plain(in_channels)
            header = rules.literal(CHANNELS.around_answer[0]) if in_channels else ""
            replies.append(f"{header} {answer}")
        if tools and tools.choice != "none":
            after_text = tools.choice == "auto" and structure is None
            replies.append(self._calls(tools, after_text, in_channels))
        return rules.text(f"{self._thought(thinking)} {rules.rule(*replies)}")

    def _thought(self, thinking: Thinking | None) -> str:
        if thinking is None:
            return ""
        tags = thinking.tags
        gap = "/\\n{1,2}/?" if tags.newline else ""
        thought = f"{self._rules.text_through(tags.close)} {gap}"
        if thinking.opened:
            return thought
        return f"({self._rules.literal(tags.open)} {thought})?"

    def _plain(self, in_channels: bool) -> str:
        """Any text that holds no call."""
        form, rules = self._form, self._rules
        assert form is not None, "tools are refused when the model has no format"
        if in_channels:
            return rules.terminal(ANY_TEXT)
        text = rules.text_without(filter(None, (form.opener, *form.other_openers)))
        return rules.terminal(text if form.opener else f"{text} & ~({BARE_CALL} {ANY_TEXT})")

    def _calls(self, tools: Tools, after_text: bool, in_channels: bool) -> str:
        form, rules = self._form, self._rules
        assert form is not None, "tools are refused when the model has no format"
        functions, forced = tools.callable_functions, tools.choice == "required"
        enforced = [f for f in functions if f.get("strict") or forced]
        if self._rigor == Rigor.NAMES and not all(f.get("strict") for f in enforced):
            enforced = [f for f in enforced if f.get("strict")]
            self.unenforced.add("parameters")
        check_size([f.get("parameters") for f in enforced])
        schemas = {f["name"]: {"type": "object"} for f in functions}
        schemas |= {f["name"]: self._fit(_parameters(f), bool(f.get("strict"))) for f in enforced}
        several = form.parallel and tools.parallel
        if in_channels:
            return harmony_calls_rule(rules, form, schemas, after_text)
        keywords = {name: set[str]() for name in schemas}
        calls = calls_rule(rules, form, schemas, several, keywords)
        for function in enforced:
            self._leave_out(keywords[function["name"]], bool(function.get("strict")))
        if after_text and form.opener:
            text = rules.text_without(form.other_openers) if form.other_openers else ANY_TEXT
            return f"{rules.text_through(form.opener, text)} {calls}"
        return f"{rules.literal(form.opener)} {calls}"

    def _structure(self, structure: Structure) -> str:
        value = structure.value
        check_size(value)
        if structure.kind == "json":
            if not isinstance(value, dict):
                raise ValueError("a JSON Schema must be an object")
            return self._rules.rule(json_rule(self._fit(value, structure.strict)))
        if structure.kind == "choice":
            if not (isinstance(value, list) and value and all(isinstance(v, str) for v in value)):
                raise ValueError("a choice needs a list of one or more strings")
            return self._rules.terminal(" | ".join(map(quote, value)))
        if not isinstance(value, str) or len(value) > MAX_REGEX_CHARS:
            raise ValueError(f"a pattern must be a string of at most {MAX_REGEX_CHARS} characters")
        if (len(value) - len(value.rstrip("\\"))) % 2:
            raise ValueError("the pattern ends in a lone backslash")
        return self._rules.terminal(regex(value))

    def _fit(self, schema: Node, strict: bool) -> Node:
        keywords: set[str] = set()
        fitted = fit_schema(schema, keywords, loose=self._rigor != Rigor.ALL and not strict)
        self._leave_out(keywords, strict)
        return fitted

    def _leave_out(self, keywords: set[str], strict: bool) -> None:
        if strict and keywords:
            names = ", ".join(sorted(keywords))
            raise ValueError(f"it uses {names}. Without `strict`, the rest of it is enforced")
        self.unenforced |= keywords


def _constrains(tools: Tools) -> bool:
    strict = any(function.get("strict") for function in tools.functions)
    return tools.choice != "auto" or tools.allowed is not None or strict


def _parameters(function: dict[str, Any]) -> Node:
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    if schema.get("properties") == {} and not schema.get("required"):
        schema.setdefault("additionalProperties", False)
    return schema
