"""Decides how much of a prompt is retained, and has the cache retain it."""

from warmfleet.worker.cache.prefix import PrefixCache
from warmfleet.worker.config import SchedulerConfig
from warmfleet.worker.scheduling.sequence import Seq, SeqGroup
from warmfleet.worker.scheduling.state_planner import StatePlanner


class Retainer:
    def __init__(
        self, config: SchedulerConfig, cache: PrefixCache, states: StatePlanner | None
    ) -> None:
        self._cache, self._states = cache, states

    def grant(self, seq: Seq) -> int:
        """At a request's first admission, say how many of its leading tokens will be retained."""
        request = seq.group.request
        asked = request.retain_tokens
        return len(request.tokens) if asked is None else min(len(request.tokens), asked)

    def keep(self, seq: Seq) -> None:
        """Retain what was granted, as a sequence is about to leave its blocks."""
        assert seq.lease is not None
        if seq.lease.epoch != self._cache.epoch:
            return
        if self._states:
            return self._states.retain(seq)
        request = seq.group.request
        self._cache.retain(request.root, request.tokens, self.grant(seq), request.retain_s)

    def end(self, group: SeqGroup) -> None:
        """A request is over, whether or not it was admitted."""
