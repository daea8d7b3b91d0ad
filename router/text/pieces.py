"""The parts of a reply, as the parsers hand them out while it streams."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    index: int  # Counts the reply's calls from 0.
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class CallArguments:
    """More of the latest call's arguments. Joined, they are JSON unless the reply was cut."""

    index: int
    text: str


Piece = Text | Reasoning | CallStart | CallArguments
