"""Writes the llguidance grammar for a request, and proves that it compiles before a worker sees it.

A grammar is `start: think? (answer | calls)` in llguidance's Lark syntax. A marker that is a
special token of the model is named by its id, since no text in a grammar matches such a token.
"""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from llguidance import regex_to_lark
from tokenizers import Tokenizer

from warmfleet.router.backend import Refusal
from warmfleet.router.text.grammar_trial import GrammarTrial
from warmfleet.router.text.reasoning import Thinking
from warmfleet.router.text.schema import check_size, fit_schema
from warmfleet.router.text.tools import ToolFormat, Tools

MAX_GRAMMAR_CHARS = 512 * 1024
MAX_REGEX_CHARS = 16 * 1024
MAX_TRIALS = 8
MAX_WAITING = 1024
ANY_TEXT = "/(?s:.*)/"
BARE_CALL = r'/\s*\{\s*"name"/'


class Structure(NamedTuple):
    """The shape that an answer must have."""

    kind: Literal["json", "regex", "choice"]
    value: Any  # A JSON Schema, a pattern or a list of strings.
    param: str = "response_format"  # The field to blame in an error.


class GrammarWriter:
    def __init__(self, tokenizer: Tokenizer, form: ToolFormat | None) -> None:
        self._form = form
        self._special = {  # llguidance also counts an added token in angle brackets as special.
            token.content: token_id
            for token_id, token in tokenizer.get_added_tokens_decoder().items()
            if token.special or re.fullmatch("<.*>", token.content)
        }
        # Threads of its own, so that a slow schema never holds up a prompt's tokenizing.
        self._threads = ThreadPoolExecutor(MAX_TRIALS, "grammar")
        self._num_waiting = 0
        self._problem = lru_cache(maxsize=128)(GrammarTrial(tokenizer.to_str).problem)

    async def build(
        self, thinking: Thinking | None, tools: Tools | None, structure: Structure | None
    ) -> str | None:
        if structure is None and not (tools and _constrains(tools)):
            return None
        if self._num_waiting >= MAX_WAITING:
            raise Refusal(503, "Too many grammars are waiting to compile.", retry_after_s=1)
        self._num_waiting += 1
        try:
            job = self._threads.submit(self._build, thinking, tools, structure)
            return await asyncio.wrap_future(job)
        except OSError as error:
            raise Refusal(503, "The grammar could not be checked.", retry_after_s=1) from error
        finally:
            self._num_waiting -= 1

    def _build(
        self, thinking: Thinking | None, tools: Tools | None, structure: Structure | None
    ) -> str:
        if structure and tools:  # Alone first, so that an error names the right field.
            self._build(None, None, structure)
        param = structure.param if structure and not tools else "tools"
        try:
            rules = self._reply_rules(tools, structure) + self._start_rules(thinking)
            grammar = "\n".join(rules)
            if len(grammar) > MAX_GRAMMAR_CHARS:
                raise ValueError(f"it is longer than {MAX_GRAMMAR_CHARS} characters")
            if problem := self._problem(grammar):
                raise ValueError(problem)
        except ValueError as error:
            raise Refusal(400, f"`{param}` cannot be enforced: {error}", param=param) from None
        return grammar

    def _start_rules(self, thinking: Thinking | None) -> list[str]:
        if thinking is None:
            return ["start: reply"]
        opening, closing = thinking.tags
        think = "thought /\\n{1,2}/?"
        start = think if thinking.opened else f"({self._literal(opening)} {think})?"
        return [f"start: {start} reply", self._text_through("thought", closing)]

    def _reply_rules(self, tools: Tools | None, structure: Structure | None) -> list[str]:
        answer = [f"answer: {_structure_rule(structure)}"] if structure else []
        if tools is None or (structure and tools.choice == "none"):
            return ["reply: answer", *answer]
        form = self._form
        assert form is not None, "tools are refused when the model has no format"
        if tools.choice == "none":
            return ["reply: PLAIN", self._plain_rule(form)]
        calls = f"{self._literal(form.opener)} calls"
        if tools.choice == "required":
            rules = [f"reply: {calls}"]
        elif structure:
            rules = [f"reply: answer | {calls}", *answer]
        elif form.opener:
            lead = self._text_through("lead", form.opener)
            rules = ["reply: PLAIN | lead calls", self._plain_rule(form), lead]
        else:
            rules = ["reply: PLAIN | calls", self._plain_rule(form)]
        return rules + self._call_rules(form, tools)

    def _call_rules(self, form: ToolFormat, tools: Tools) -> list[str]:
        functions = tools.callable_functions
        forced = tools.choice == "required"
        schemas = [_parameters(f, forced or bool(f.get("strict"))) for f in functions]
        check_size(schemas)
        several = form.parallel and tools.parallel
        more = f"({self._literal(form.between)} call)*" if several else ""
        return [
            f"calls: {self._literal(form.before)} call {more} {self._literal(form.after)}",
            "call: " + " | ".join(f"call_{i}" for i in range(len(functions))),
            *(
                f'call_{i}: {_quote(form.call_start(function["name"]))} {_json_rule(schema)} "}}"'
                for i, (function, schema) in enumerate(zip(functions, schemas, strict=True))
            ),
        ]

    def _plain_rule(self, form: ToolFormat) -> str:
        """Any text that holds no call."""
        if form.opener in self._special:
            return f"PLAIN: {ANY_TEXT}"
        start = f"{ANY_TEXT} {_quote(form.opener)}" if form.opener else BARE_CALL
        return f"PLAIN: {ANY_TEXT} & ~({start} {ANY_TEXT})"

    def _text_through(self, rule: str, marker: str) -> str:
        """Any text, up to and including the first `marker`."""
        lazy = "" if marker in self._special else "[lazy]"
        return f"{rule}{lazy}: {ANY_TEXT} {self._literal(marker)}"

    def _literal(self, text: str) -> str:
        parts = filter(None, re.split(r"(<[^<>]+>|\[/?[A-Z_]+\])", text))
        return " ".join(
            f"<[{self._special[p]}]>" if p in self._special else _quote(p) for p in parts
        )


def _constrains(tools: Tools) -> bool:
    strict = any(function.get("strict") for function in tools.functions)
    return tools.choice != "auto" or tools.allowed is not None or strict


def _parameters(function: dict[str, Any], enforced: bool) -> dict[str, Any]:
    if not enforced:
        return {"type": "object"}
    schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
    if schema.get("properties") == {} and not schema.get("required"):
        schema.setdefault("additionalProperties", False)
    return schema


def _structure_rule(structure: Structure) -> str:
    value = structure.value
    check_size(value)
    if structure.kind == "json":
        if not isinstance(value, dict):
            raise ValueError("a JSON Schema must be an object")
        return _json_rule(value)
    if structure.kind == "choice":
        if not (isinstance(value, list) and value and all(isinstance(v, str) for v in value)):
            raise ValueError("a choice needs a list of one or more strings")
        return "CHOICE\nCHOICE: " + " | ".join(map(_quote, value))
    if not isinstance(value, str) or len(value) > MAX_REGEX_CHARS:
        raise ValueError(f"a pattern must be a string of at most {MAX_REGEX_CHARS} characters")
    if (len(value) - len(value.rstrip("\\"))) % 2:
        raise ValueError("the pattern ends in a lone backslash")
    return f"/{regex_to_lark(value)}/"


def _json_rule(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(fit_schema(schema), allow_nan=False)}"


def _quote(text: str) -> str:
    return json.dumps(text)
