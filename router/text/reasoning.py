"""Keeps the think block at the start of a reply apart from the answer."""

from typing import Literal, NamedTuple


class ThinkTags(NamedTuple):
    open: str
    close: str


KNOWN_TAGS = (ThinkTags("<think>", "</think>"), ThinkTags("[THINK]", "[/THINK]"))


class Thinking(NamedTuple):
    """A reply may start with a think block, or the prompt has already `opened` one."""

    tags: ThinkTags
    opened: bool


def find_tags(template: str) -> ThinkTags | None:
    return next(
        (tags for tags in KNOWN_TAGS if tags.close in template or tags.open in template), None
    )


def thinking_after(prompt: str, tags: ThinkTags | None) -> Thinking | None:
    """None if the model does not think, or the template has closed the block to switch that off."""
    end = prompt.rstrip()
    if tags is None or end.endswith(tags.close):
        return None
    return Thinking(tags, opened=end.endswith(tags.open))


class ReasoningParser:
    """Templates put their own newlines around the tags, so those belong to neither part."""

    def __init__(self, thinking: Thinking) -> None:
        self._tags = thinking.tags
        self._state: Literal["start", "thinking", "closed", "answer"] = "start"
        self._opened = thinking.opened
        self._spaces: list[str] = []  # Dropped if a tag follows.
        self._partial = ""  # The start of a tag.
        self._has_thought = False

    def feed(self, text: str) -> tuple[str, str]:
        """Return the new reasoning and the new answer."""
        reasoning = ""
        if self._state == "start":
            text = self._read_start(text)
        if self._state == "thinking":
            reasoning, text = self._read_thought(text)
        if self._state == "closed" and (text := text.lstrip("\n")):
            self._state = "answer"
        return reasoning, text

    def finish(self, cut: bool) -> tuple[str, str]:
        """What is still held was no tag after all, unless the reply was cut short."""
        held = "" if cut else "".join(self._spaces) + self._partial
        return (held, "") if self._opened else ("", held)

    def _read_start(self, text: str) -> str:
        rest = self._partial + text if self._partial else text.lstrip()
        if not self._partial:
            self._spaces.append(text[: len(text) - len(rest)])
        tag = self._tags.open
        if len(rest) < len(tag) and tag.startswith(rest):
            self._partial = rest
            return ""
        self._opened |= rest.startswith(tag)
        self._state = "thinking" if self._opened else "answer"
        text = rest[len(tag) :] if rest.startswith(tag) else "".join(self._spaces) + rest
        self._spaces, self._partial = [], ""
        return text

    def _read_thought(self, text: str) -> tuple[str, str]:
        text, closed, answer = (self._partial + text).partition(self._tags.close)
        end = len(text) - (0 if closed else _overlap(text, self._tags.close))
        text, self._partial = text[:end], text[end:]
        if not self._has_thought:
            text = text.lstrip("\n")
        thought = text.rstrip("\n")
        newlines = text[len(thought) :]
        if thought:
            thought = "".join(self._spaces) + thought
            self._spaces, self._has_thought = [], True
        self._spaces.append(newlines)
        if closed:
            self._state, self._spaces = "closed", []
        return thought, answer


def _overlap(text: str, tag: str) -> int:
    """The length of the longest end of `text` that starts `tag`."""
    return next((size for size in range(len(tag) - 1, 0, -1) if text.endswith(tag[:size])), 0)
