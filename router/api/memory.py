"""The bound on the memory that requests hold in a router, shared among tenants by weight.

Alone, a tenant may use all of it. When it runs out, the tenant that holds the most for its weight
loses its newest request, so a tenant below its share is always served. Nothing ever waits for
memory, since requests that each hold a part of what they need could wait for one another for ever.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from sys import getsizeof

from warmfleet.router.api.tenants import Caller
from warmfleet.router.backend import Refusal


@dataclass
class _MemoryShare:
    weight: float
    num_bytes: int = 0
    leases: dict["MemoryLease", None] = field(default_factory=dict)  # The oldest is first.


class MemoryBudget:
    def __init__(self, max_bytes: int, fairness: bool = True) -> None:
        """Without `fairness`, the newest request of all is the one to go."""
        self.max_bytes = max_bytes
        self.num_bytes = 0
        self._fairness = fairness
        self._shares: dict[str, _MemoryShare] = {}

    def lease(self, caller: Caller, on_loss: Callable[[Refusal], None]) -> "MemoryLease":
        """`on_loss` must end the request: its memory has been given to another."""
        tenant = caller.tenant if self._fairness else ""
        share = self._shares.setdefault(tenant, _MemoryShare(caller.weight))
        lease = MemoryLease(self, share, on_loss)
        share.weight, share.leases[lease] = caller.weight, None
        return lease

    def make_room(self, asker: "MemoryLease") -> None:
        bound = f"a router's memory for requests, which is {self.max_bytes >> 20} MiB"
        if asker.num_bytes > self.max_bytes:
            asker.close()
            advice = "Send less at once, or stream the answer."
            raise Refusal(413, f"This request alone needs more than {bound}. {advice}")
        while self.num_bytes > self.max_bytes:
            share = max(self._shares.values(), key=lambda it: it.num_bytes / it.weight)
            newest = next(reversed(share.leases))
            newest.close()
            message = f"Your requests in flight hold more than their share of {bound}."
            refusal = Refusal(429, message, code="router_memory_full", retry_after_s=1)
            if newest is asker:
                raise refusal
            newest.on_loss(refusal)


class MemoryLease:
    """The bytes that one request holds. It must be closed."""

    def __init__(
        self, budget: MemoryBudget, share: _MemoryShare, on_loss: Callable[[Refusal], None]
    ) -> None:
        self.num_bytes = 0
        self.on_loss = on_loss
        self._budget = budget
        self._share: _MemoryShare | None = share

    def add(self, num_bytes: int) -> None:
        """Take more, or give some back. Raises a Refusal if this request is the one to go."""
        if (share := self._share) is None:
            return
        budget = self._budget
        self.num_bytes += num_bytes
        share.num_bytes += num_bytes
        budget.num_bytes += num_bytes
        if num_bytes > 0 and budget.num_bytes > budget.max_bytes:
            budget.make_room(self)

    def close(self) -> None:
        if self._share is not None:
            self.add(-self.num_bytes)
            del self._share.leases[self]
            self._share = None


def weigh(*values: object) -> int:
    """The bytes of some JSON, models or dataclasses. What two of them share counts twice."""
    num_bytes, unseen = 0, list(values)
    while unseen:
        value = unseen.pop()
        num_bytes += getsizeof(value)
        if value is None or type(value) is str:
            continue
        if isinstance(value, dict):
            num_bytes += sum(map(getsizeof, value))
            unseen += value.values()
        elif isinstance(value, list | tuple):
            if value and type(value[0]) is int and set(map(type, value)) == {int}:
                num_bytes += 32 * len(value)  # Token ids come by the million.
            else:
                unseen += value
        elif hasattr(value, "__dict__"):
            unseen += vars(value).values()
            num_bytes += getsizeof(vars(value))
    return num_bytes
