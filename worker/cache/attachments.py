"""What a node of the prefix tree may carry beside its tokens' KV.

A lookup names the attachments that it needs, and matches only nodes that have them. They move with
their node between tiers, and leave with it.

- `HIDDEN`: the final hidden states of the node's tokens, from which a prompt is scored. Every node
  of a hit must have them.
- `STATE`: what recurrent and window layers need to go on from the node's last token. The last node
  of a hit must have it. Such a node is always a leaf, and its key is the tokens since the last
  whole block, which may be none. So a state can lie at any token, and has its own turn to leave.
"""

from array import array
from dataclasses import dataclass, field
from typing import TypeAlias

Attachments = int  # A set of these bits.
NOTHING, HIDDEN, STATE = 0, 1, 2

BlockIds: TypeAlias = "array[int]"


@dataclass(slots=True, eq=False)
class TurnStates:
    """The states that one request saved or used. Its conversation's next turn replaces them."""

    end: int  # A prompt that resumes here or later, and goes further, is that next turn.
    states: list["SavedState"] = field(default_factory=list)
    is_continued: bool = False


@dataclass(slots=True, eq=False)
class SavedState:
    position: int  # The number of tokens that it follows.
    # In its node's tier: the KV of a last partial block, if there is one, and then the state's own
    # blocks in the order of `StateShape`. On the device, window rows may have other owners too.
    block_ids: BlockIds
    turn: TurnStates | None  # None at a fork, which belongs to no one conversation.
    node: int = -1
