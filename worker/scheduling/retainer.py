"""Decides how much of a prompt is retained, and keeps that promise.

A grant retains at once what is cached of the prefix, and reserves room for the rest, which is
retained as it is computed. Its time starts again whenever a sequence leaves its blocks.

With states, a prefix is one state and the KV before it. It is granted whole or not at all, and
retained once the state is saved. Until then, the grant pins what it took as retained already.
"""

from warmfleet.worker.cache.attachments import STATE
from warmfleet.worker.cache.prefix import PrefixCache
from warmfleet.worker.config import SchedulerConfig
from warmfleet.worker.protocol import Request
from warmfleet.worker.scheduling.sequence import Seq, SeqGroup
from warmfleet.worker.scheduling.state_planner import StatePlanner


class Retainer:
    def __init__(
        self, config: SchedulerConfig, cache: PrefixCache, states: StatePlanner | None
    ) -> None:
        self._cache, self._pool, self._states = cache, cache.pool, states
        self._is_fair, self._size = config.fairness, config.block_size
        self._grants: dict[int, int] = {}  # Tokens, by request

    def grant(self, seq: Seq) -> int:
        """At a request's first admission, say how many of its leading tokens will be retained."""
        request, retention = seq.group.request, self._pool.retention
        if not (stop := self._wanted(seq)):
            return 0
        sizes = self._cached(request, stop)
        cost = retention.cost(sizes) + self._num_missing(stop, sizes)
        self._reorder(retention.make_room(*self._payer(request), cost, sizes))
        if (lacking := cost - retention.room) > 0:
            stop = 0 if self._states else (-(-stop // self._size) - lacking) * self._size
        if stop:
            self._grants[request.id] = stop
            retention.reserve(*self._payer(request), request.id, min(cost, retention.room))
            if self._states:
                retention.pin(request.id, sizes)
            self.keep(seq)
        return stop

    def prefilled(self, seq: Seq) -> None:
        """Retain a chunk that has landed, so that requests which share it need no room for it."""
        if self._num_reserved(seq.group.request):
            self.keep(seq)

    def keep(self, seq: Seq) -> None:
        """Retain what is cached of a grant, from now on."""
        assert seq.lease is not None
        request, retention = seq.group.request, self._pool.retention
        if not (stop := self._grants.get(request.id)) or seq.lease.epoch != self._cache.epoch:
            return
        sizes = self._cached(request, stop)
        num_missing, num_reserved = self._num_missing(stop, sizes), self._num_reserved(request)
        if self._states and num_missing:
            return
        payer = self._payer(request)
        retention.reserve(*payer, request.id, min(num_missing, num_reserved))
        retention.keep_prefix(*payer, sizes, self._pool.now_s + request.retain_s)
        self._reorder([*retention.unpin(request.id), *reversed(sizes)])

    def end(self, group: SeqGroup) -> None:
        """A request is over, whether or not it was admitted."""
        if self._grants.pop(group.id, None):
            self._pool.retention.reserve(*self._payer(group.request), group.id, 0)
            self._reorder(self._pool.retention.unpin(group.id))

    def _reorder(self, nodes: list[int]) -> None:
        """Move nodes in the eviction order, once their retention has begun or ended."""
        for node in nodes:
            self._pool.touch(node)

    def _payer(self, request: Request) -> tuple[str, float]:
        """A tenant and its weight. With only one, room goes to whoever comes first."""
        return (request.tenant, request.weight) if self._is_fair else ("", 1.0)

    def _num_reserved(self, request: Request) -> int:
        return self._pool.retention.reserved(self._payer(request)[0], request.id)

    def _wanted(self, seq: Seq) -> int:
        request, marks = seq.group.request, seq.group.marks
        if marks is None:
            asked = request.retain_tokens
            return len(request.tokens) if asked is None else min(len(request.tokens), asked)
        if marks.retained > seq.num_computed:
            return marks.retained
        # It starts past that position, so it cannot save a state there.
        return self._cache.match(request.root, request.tokens, marks.retained, STATE).num_tokens

    def _cached(self, request: Request, stop: int) -> dict[int, int]:
        """The nodes that are cached of the first `stop` tokens, each with its size in blocks."""
        path = self._cache.path(request.root, request.tokens, stop)
        sizes = dict.fromkeys(path, 1)
        if len(path) == stop // self._size:
            last = self._cache.ending(request.root, request.tokens, path, stop)
            if last is not None:
                sizes[last] = len(self._pool.blocks(last))
        return sizes

    def _num_missing(self, stop: int, sizes: dict[int, int]) -> int:
        num_blocks = -(-stop // self._size)
        if self._states:
            num_blocks = stop // self._size + self._states.saved_blocks(stop)
        return num_blocks - sum(sizes.values())
