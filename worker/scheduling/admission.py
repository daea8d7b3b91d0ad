"""Whether a waiting sequence can start, and what it takes from the cache when it does.

Admission makes sure of the blocks for the whole prompt, and leaves room for everyone to grow: to
their very end under `reserve`, and by a few tokens under `optimistic`, which preempts when that
turns out too little.
"""

from typing import TYPE_CHECKING

from warmfleet.worker.cache.attachments import HIDDEN
from warmfleet.worker.cache.prefix import Match
from warmfleet.worker.protocol import DetailedHit
from warmfleet.worker.scheduling.sequence import Seq

if TYPE_CHECKING:
    from warmfleet.worker.scheduling.scheduler import Schedule, Scheduler


class Doorkeeper:
    """Moves sequences from its scheduler's queue to the running set."""

    def __init__(self, scheduler: "Scheduler") -> None:
        self._scheduler = scheduler
        config, self._cache, self._states = scheduler.config, scheduler.cache, scheduler.states
        self._waiting, self._policy = scheduler.waiting, scheduler.policy
        self._running, self._prefilling = scheduler.running, scheduler.prefilling
        self._retainer, self._tenancies = scheduler.retainer, scheduler.tenancies
        self._hidden, self._reserves = scheduler.hidden, scheduler.copies is not None
        self._size, self._growth_tokens = config.block_size, config.growth_tokens
        if config.admission == "reserve":
            self._growth_tokens = self._cache.pool.num_blocks * config.block_size
        # A lone tenant's sequence that found no room. It is not tried again until blocks are freed
        # or shared.
        self.stalled: Seq | None = None
        # The first to find no room for its hidden states. Other tenants' must then wait behind it.
        self.next_keeper: Seq | None = None

    def lookup(self, seq: Seq) -> Match:
        tokens = seq.tokens if seq.tokens.generated else seq.tokens.prompt
        return self._cache.lookup(seq.group.root, tokens, seq.group.needs)

    def expected_tokens(self, seq: Seq, match: Match) -> int:
        disk = self._scheduler.disk
        return disk.expected_tokens(seq, match) if disk else match.num_tokens

    def num_blocks(self, seq: Seq) -> int:
        return -(-len(seq.tokens) // self._size)

    def follow_leader(self, seq: Seq, match: Match, only_own: bool = False) -> bool:
        """Wait for whoever is computing or reading this sequence's next whole block, if anyone is.

        So a prefix that arrives in many requests at once is computed once. A leader of the same
        tenant takes on its follower's priority, or an urgent request could wait behind a patient
        one. `only_own` follows no other tenant's.
        """
        if (disk := self._scheduler.disk) and disk.follow_reader(seq, match):
            return True
        hashes, index = seq.group.request.hashes, len(match.path)
        if index >= len(hashes) or match.num_tokens == len(seq.tokens) - 1:
            return False
        for leader in self._prefilling:
            theirs, lease = leader.group.request.hashes, leader.lease
            if index >= len(theirs) or theirs[index] != hashes[index]:
                continue
            is_own = leader.group.tenancy is seq.group.tenancy
            if only_own and not is_own:
                continue
            assert lease is not None
            has_needs = lease.needs & seq.group.needs == seq.group.needs
            if lease.root != seq.group.root or not has_needs or lease.epoch != self._cache.epoch:
                continue
            position = 0
            if self._states:
                position = self._states.promise(leader, seq, match)
            elif lease.num_shared <= index:
                shared = max(seq.group.blocks_in_common(leader.group), index + 1)
                position = shared * self._size
            if position:
                self._waiting.follow(seq, leader, position, max(len(seq.tokens) - position, 1))
                if is_own:
                    leader.rank = (min(leader.rank[0], seq.rank[0]), leader.id)
                return True
        return False

    def _length_ahead(self, seq: Seq, length: int) -> int:
        """The length that admission makes sure a sequence of this length can reach."""
        return min(length + self._growth_tokens, seq.max_computed)

    def cost(self, seq: Seq, match: Match) -> int:
        """Count the blocks that starting a sequence takes from those available."""
        length = self._length_ahead(seq, len(seq.tokens))
        cost = self._cache.memory_cost(match, -(-length // self._size))
        if self._states:
            cost += self._states.admission_cost(match.num_tokens, length)
        return cost

    def has_hidden_room(self, seq: Seq) -> bool:
        hidden, first = self._hidden, self.next_keeper
        if not (seq.group.needs and hidden and hidden.keepers):
            return True
        if first and first.group.tenancy is not seq.group.tenancy:
            return False
        fits = hidden.fits(self.num_blocks(seq))
        if not fits and self._tenancies.are_several:
            self.next_keeper = seq
        return fits

    def has_room(self, schedule: "Schedule", seq: Seq, match: Match, num_aside: float = 0) -> bool:
        """Whether a sequence fits, with `num_aside` blocks left over."""
        if not self.has_hidden_room(seq):
            return False
        if disk := self._scheduler.disk:
            num_aside += disk.num_reserved
        spare = self._cache.pool.num_available - self.cost(seq, match) - num_aside
        most_owed = len(self._running) * (self._growth_tokens // self._size + 1)
        if spare >= most_owed and not self._states:
            return True  # There is room even if every running sequence grows by all that it may.
        if spare < 0:
            return False
        if schedule.promised is None:
            schedule.promised = self.num_promised()
        return spare >= schedule.promised

    def num_promised(self) -> int:
        return sum(map(self.num_owed, self._running))

    def num_owed(self, seq: Seq) -> int:
        """Count the blocks that a running sequence was promised, and has yet to take."""
        length = self._length_ahead(seq, max(seq.prefill_stop, seq.num_launched))
        assert seq.lease is not None
        owed = -(-length // self._size) - len(seq.block_ids) - seq.lease.num_reserved
        return owed + self._states.owed(seq, length) if self._states else owed

    def let_in(self, schedule: "Schedule", seq: Seq, match: Match) -> bool:
        """Start a sequence that has room. False if it first waits for the disk."""
        if (disk := self._scheduler.disk) and disk.start_read(seq, match):
            return False
        self.claim(schedule, seq, match)
        return True

    def claim(self, schedule: "Schedule", seq: Seq, match: Match) -> None:
        group, request = seq.group, seq.group.request
        hashes = request.hashes if request.cache_prompt else None
        hit = None
        if group.kind is None:
            schedule.admitted.append(hit := self._measure_hit(seq, match))
            group.kind = self._policy.classify(
                hashes or (), len(match.path), self._cache.pool.now_s
            )
        num_now = num_blocks = self.num_blocks(seq)
        if self._reserves:  # Each chunk takes its own blocks.
            num_now = -(-match.num_tokens // self._size)
        if self._states:
            lease = self._states.claim(seq, match, num_now, hashes)
        else:
            lease = self._cache.claim(match, num_now, group.root, hashes, group.needs)
        self._cache.reserve(lease, num_blocks)
        if self._hidden and group.needs:
            self._hidden.keepers.add(lease)
        self._waiting.admit(seq)
        self._tenancies.move(seq, "running")
        schedule.served.add(seq)
        seq.lease = lease
        seq.block_ids, seq.state_ids = lease.block_ids, lease.state_ids
        seq.prefill_stop, seq.keeps_hidden = len(seq.tokens), bool(lease.needs & HIDDEN)
        seq.num_launched = seq.num_computed = match.num_tokens
        seq.claimed_s, seq.is_just_claimed, seq.num_waits = self._cache.pool.now_s, True, 0
        seq.has_read = False
        self._running[seq] = self._prefilling[seq] = None
        if hit is not None and request.retain_s > 0 and request.cache_prompt:
            hit.num_retained = self._retainer.grant(seq)
        if schedule.promised is not None:
            schedule.promised += self.num_owed(seq)

    def sources(self, seq: Seq, match: Match) -> tuple[int, int, int]:
        """Split a match's prompt tokens into those on the device, on the host and imported."""
        request = seq.group.request
        if self._states:
            return self._cache.state_sources(match, seq.group.root, request.tokens, request.id)
        return self._cache.sources(match, len(request.tokens) - 1, request.id)

    def _measure_hit(self, seq: Seq, match: Match) -> DetailedHit:
        group, limit = seq.group, len(seq.group.request.tokens) - 1
        hit = DetailedHit(group.id, *self.sources(seq, match))
        if group.num_pulled is not None:
            hit.num_disk = max(hit.peer - group.num_pulled, 0)
        if self._states:
            hit.num_stateless = min(match.num_tokens + match.num_stateless, limit) - hit.cached
        return hit
