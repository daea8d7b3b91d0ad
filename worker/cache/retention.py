"""Which blocks tenants have asked to keep ahead of others, until when, and who has room for more.

A tenant has a *claim* on each node that it retains. A node takes room once, however many tenants
claim it, and counts toward the share of each. Room can also be reserved, for blocks that a request
has yet to compute.

A prefix is always claimed whole, so no claim outlasts that on its parent. Claims therefore sort
into the order in which they may end: the soonest to expire first, and each prefix from its tail.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from heapq import heapify, heappop, heappush
from itertools import takewhile
from math import inf

# When it expires, the number of the `keep_prefix` that made it, minus its depth, and its node.
Claim = tuple[float, int, int, int]
# A node's claims by tenant, each after the tenant's weight
Dropped = dict[str, tuple[float, Claim]]


class Holding:
    """One tenant's claims and reservations."""

    def __init__(self, weight: float) -> None:
        self.weight = weight
        self.claims: dict[int, Claim] = {}  # By node
        self.reserved: dict[int, int] = {}  # Blocks, by request
        self.num_blocks = 0  # Of both
        self._order: list[Claim] = []  # A heap. Some entries are early, and some have ended.

    def add(self, claim: Claim) -> None:
        self.claims[claim[-1]] = claim
        heappush(self._order, claim)
        if len(self._order) > 2 * len(self.claims) + 16:
            self._order = sorted(self.claims.values())

    def first(self) -> Claim | None:
        while self._order and (claim := self.claims.get(self._order[0][-1])) != self._order[0]:
            heappop(self._order)
            if claim:
                heappush(self._order, claim)
        return self._order[0] if self._order else None


class Retention:
    """Retained and reserved blocks together never pass `max_blocks`."""

    def __init__(self, max_blocks: int, has_states: bool = False) -> None:
        self._max_blocks = max_blocks
        self._is_whole = has_states  # A prefix is then of no use without its end.
        self.until_s: dict[int, float] = {}  # By node.
        self.num_blocks = self.num_reserved = 0
        self.holdings: dict[str, Holding] = {}  # By tenant
        self._sizes: dict[int, int] = {}  # By node, in blocks.
        self._tenants: dict[int, tuple[str, ...]] = {}  # By node, those that claim it
        self._num_prefixes = 0
        self._next_s = inf  # No claim expires sooner.

    @property
    def room(self) -> int:
        return self._max_blocks - self.num_blocks - self.num_reserved

    def cost(self, sizes: Mapping[int, int]) -> int:
        return sum(size for node, size in sizes.items() if node not in self.until_s)

    def reserved(self, tenant: str, request_id: int) -> int:
        holding = self.holdings.get(tenant)
        return holding.reserved.get(request_id, 0) if holding else 0

    def reserve(self, tenant: str, weight: float, request_id: int, count: int) -> None:
        """Set how many blocks a request has reserved."""
        holding = self._holding(tenant, weight)
        change = count - holding.reserved.pop(request_id, 0)
        assert change <= self.room, "the caller checks for room"
        holding.num_blocks += change
        self.num_reserved += change
        if count:
            holding.reserved[request_id] = count
        self._close_if_empty(tenant)

    def keep(self, node: int, until_s: float, size: int = 1) -> None:
        """Retain one node for no tenant in particular, unless the cap is reached."""
        self.keep_prefix("", 1.0, {node: size}, until_s)

    def keep_prefix(
        self, tenant: str, weight: float, sizes: Mapping[int, int], until_s: float
    ) -> None:
        """Claim a path's nodes, given from the root on with their sizes, while there is room."""
        if self._is_whole and self.cost(sizes) > self.room:
            return
        self._holding(tenant, weight)
        self._num_prefixes += 1
        for depth, (node, size) in enumerate(sizes.items()):
            if node not in self.until_s and size > self.room:
                break
            self._claim(tenant, (until_s, self._num_prefixes, -depth, node), size)
        self._close_if_empty(tenant)

    def pin(self, request_id: int, path: Iterable[int]) -> None:
        """Keep what is retained of a path so until `unpin`, in the name of no tenant."""
        nodes = takewhile(self.until_s.__contains__, path)
        self.keep_prefix(_pinner(request_id), 0, {node: self._sizes[node] for node in nodes}, inf)

    def unpin(self, request_id: int) -> list[int]:
        """Returns the nodes that are no longer retained."""
        name = _pinner(request_id)
        nodes = list(self.holdings[name].claims) if name in self.holdings else []
        return [node for node in reversed(nodes) if self._end(name, node)]

    def make_room(self, tenant: str, weight: float, count: int, path: Collection[int]) -> list[int]:
        """Free up to `count` blocks for a tenant below its share, to add to `path`.

        Those furthest above their shares give way. Returns the nodes that are no longer retained.
        """
        if count <= self.room:
            return []
        weights = {name: it.weight for name, it in self.holdings.items()} | {tenant: weight}
        per_weight = self._max_blocks / sum(weights.values())
        used = self.holdings[tenant].num_blocks if tenant in self.holdings else 0
        allowed = min(count, int(per_weight * weight + 1e-9) - used)
        if self._is_whole and allowed < count:
            return []
        cuts, num_freed = self._choose_cuts(tenant, per_weight, allowed - self.room, path)
        if self._is_whole and self.room + num_freed < count:
            return []
        return [node for name, node in cuts if self._end(name, node)]

    def drop(self, node: int) -> Dropped:
        dropped = {}
        for tenant in self._tenants.get(node, ()):
            dropped[tenant] = self.holdings[tenant].weight, self.holdings[tenant].claims[node]
            self._end(tenant, node)
        return dropped

    def inherit(self, node: int, dropped: Dropped, size: int) -> None:
        """Move claims that were just dropped to the node that has taken their node's place."""
        for tenant, (weight, claim) in dropped.items():
            self._holding(tenant, weight)
            self._claim(tenant, (*claim[:-1], node), size)

    def expire(self, now_s: float) -> Iterator[int]:
        if now_s < self._next_s:
            return
        self._next_s = inf
        for tenant, holding in list(self.holdings.items()):
            while (claim := holding.first()) and claim[0] <= now_s:
                if self._end(tenant, claim[-1]):
                    yield claim[-1]
            self._next_s = min(self._next_s, claim[0] if claim else inf)

    def _choose_cuts(
        self, tenant: str, per_weight: float, count: int, spared: Collection[int]
    ) -> tuple[list[tuple[str, int]], int]:
        """Return claims to end, as tenants and nodes, and the blocks that this would free."""
        others = (item for item in self.holdings.items() if item[0] != tenant and item[1].weight)
        slacks = [(per_weight * it.weight - it.num_blocks, name) for name, it in others]
        heapify(slacks)
        lifted: list[tuple[str, Claim]] = []
        num_cuts: Counter[int] = Counter()
        num_freed = 0
        while num_freed < count and slacks and slacks[0][0] < -1e-9:
            slack, name = heappop(slacks)
            claims = self._lift_tail(self.holdings[name])
            lifted += [(name, claim) for claim in claims]
            for node in (claim[-1] for claim in claims if claim[-1] not in spared):
                num_cuts[node] += 1
                slack += self._sizes[node]
                num_freed += self._sizes[node] * (num_cuts[node] == len(self._tenants[node]))
            if claims:
                heappush(slacks, (slack, name))
        for name, claim in lifted:
            self.holdings[name].add(claim)
        return [(name, it[-1]) for name, it in lifted if it[-1] not in spared], num_freed

    def _lift_tail(self, holding: Holding) -> list[Claim]:
        """Take out the first claim for a moment. With a state goes the KV that only it needs."""
        claims: list[Claim] = []
        while (claim := holding.first()) and (
            not claims or (self._is_whole and claim[:2] == claims[0][:2])
        ):
            claims.append(holding.claims.pop(claim[-1]))
        return claims

    def _holding(self, tenant: str, weight: float) -> Holding:
        holding = self.holdings.setdefault(tenant, Holding(weight))
        holding.weight = weight
        return holding

    def _close_if_empty(self, tenant: str) -> None:
        if not (self.holdings[tenant].claims or self.holdings[tenant].reserved):
            del self.holdings[tenant]

    def _claim(self, tenant: str, claim: Claim, size: int) -> None:
        holding, node = self.holdings[tenant], claim[-1]
        self.until_s[node] = max(self.until_s.get(node, -inf), claim[0])
        if node in holding.claims:
            holding.claims[node] = max(holding.claims[node], claim)
            return
        if node not in self._sizes:
            self._sizes[node] = size
            self.num_blocks += size
        self._tenants[node] = (*self._tenants.get(node, ()), tenant)
        holding.num_blocks += size
        holding.add(claim)
        self._next_s = min(self._next_s, claim[0])

    def _end(self, tenant: str, node: int) -> bool:
        """End one claim, and return whether it was the node's last."""
        holding = self.holdings[tenant]
        del holding.claims[node]
        holding.num_blocks -= self._sizes[node]
        self._close_if_empty(tenant)
        if others := tuple(name for name in self._tenants.pop(node) if name != tenant):
            self._tenants[node] = others
            self.until_s[node] = max(self.holdings[name].claims[node][0] for name in others)
        else:
            del self.until_s[node]
            self.num_blocks -= self._sizes.pop(node)
        return not others


def _pinner(request_id: int) -> str:
    return f"\0{request_id}"  # No tenant has such a name.
