"""Which blocks requests have asked to keep ahead of others, and until when."""

from collections.abc import Iterator, Mapping
from heapq import heappop, heappush


class Retention:
    def __init__(self, max_blocks: int) -> None:
        self._max_blocks = max_blocks
        self.until_s: dict[int, float] = {}  # By node.
        self.num_blocks = 0
        self._sizes: dict[int, int] = {}  # By node, in blocks.
        self._reminders: list[tuple[float, int]] = []  # A heap; some are early or out of date.

    def has_room(self, sizes: Mapping[int, int]) -> bool:
        added = sum(size for node, size in sizes.items() if node not in self.until_s)
        return self.num_blocks + added <= self._max_blocks

    def keep(self, node: int, until_s: float, size: int = 1) -> None:
        """Retain a node, unless the cap is reached. Earlier promises stand."""
        if node in self.until_s:
            self.until_s[node] = max(self.until_s[node], until_s)
        elif self.num_blocks + size <= self._max_blocks:
            self.until_s[node], self._sizes[node] = until_s, size
            self.num_blocks += size
            heappush(self._reminders, (until_s, node))
            if len(self._reminders) > 2 * self._max_blocks:
                self._reminders = sorted((time_s, kept) for kept, time_s in self.until_s.items())

    def drop(self, node: int) -> None:
        if self.until_s.pop(node, None) is not None:
            self.num_blocks -= self._sizes.pop(node)

    def expire(self, now_s: float) -> Iterator[int]:
        while self._reminders and self._reminders[0][0] <= now_s:
            _, node = heappop(self._reminders)
            until_s = self.until_s.get(node)
            if until_s is not None and until_s > now_s:
                heappush(self._reminders, (until_s, node))
            elif until_s is not None:
                self.drop(node)
                yield node
