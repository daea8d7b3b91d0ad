"""The ways in which models set their reasoning apart from the answer, as rows of data."""

from typing import NamedTuple


class ThinkTags(NamedTuple):
    open: str
    close: str
    newline: str = "\n"  # Templates put their own around the tags, which belong to neither part.
    around_answer: tuple[str, str] = ("", "")
    gap: str = ""  # Between the block and the answer.

    def write(self, reasoning: str) -> str:
        """A think block, as the model would write it."""
        return f"{self.open}{self.newline}{reasoning}{self.newline}{self.close}{self.gap}"


# In Harmony a reply is a row of messages, and the header of each names its channel.
CHANNELS = ThinkTags(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    newline="",
    around_answer=("<|channel|>final<|message|>", ""),
)
PREAMBLE = "<|channel|>commentary<|message|>"  # Opens the words that come before a call.
HEADER_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")

KNOWN_TAGS = (
    ThinkTags("<think>", "</think>", gap="\n\n"),
    ThinkTags("[THINK]", "[/THINK]", newline=""),
    ThinkTags("<|channel>thought", "<channel|>"),
    CHANNELS,
)
GRANITE_TAGS = ThinkTags("<think>", "</think>", "", ("<response>", "</response>"))


class Thinking(NamedTuple):
    """A reply may start with a think block, or the prompt has already `opened` one."""

    tags: ThinkTags
    opened: bool


def find_tags(template: str) -> ThinkTags | None:
    if GRANITE_TAGS.open in template and GRANITE_TAGS.around_answer[0] in template:
        return GRANITE_TAGS
    return next(
        (tags for tags in KNOWN_TAGS if tags.close in template or tags.open in template), None
    )


def thinking_after(prompt: str, tags: ThinkTags | None) -> Thinking | None:
    """None if the model does not think, or the template has closed the block to switch that off."""
    end = prompt.rstrip()
    if tags == CHANNELS:  # Unless the prompt has begun the answer, a header comes first.
        return Thinking(tags, opened=False) if end.endswith("<|start|>assistant") else None
    if tags is None or end.endswith(tags.close):
        return None
    return Thinking(tags, opened=end.endswith(tags.open))
