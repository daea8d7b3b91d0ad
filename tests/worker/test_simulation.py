import os
from collections import Counter

import pytest

from tests.worker.contest import Contest
from tests.worker.simulation import Simulation
from tests.worker.toy import MODES
from warmfleet.worker.cache.attachments import HIDDEN, NOTHING
from warmfleet.worker.cache.evictor import Evictor
from warmfleet.worker.cache.hidden_budget import HiddenBudget
from warmfleet.worker.cache.pool import BlockPool
from warmfleet.worker.cache.prefix import PrefixCache
from warmfleet.worker.cache.states import StateCache
from warmfleet.worker.protocol import Admitted
from warmfleet.worker.scheduling import referee
from warmfleet.worker.scheduling.admission import Doorkeeper
from warmfleet.worker.scheduling.copy_planner import CopyPlanner
from warmfleet.worker.scheduling.draft_planner import DraftPlanner
from warmfleet.worker.scheduling.fair_clock import FairClock
from warmfleet.worker.scheduling.referee import Referee

NUM_SEEDS = int(os.environ.get("WARMFLEET_SEEDS", 100))


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    """A seed's answers are a few tokens long, so the referee's periods shrink to suit."""
    periods = {"CENSUS_STEPS": 2, "PATIENT_STEPS": 8, "OVERDUE_STEPS": 24, "PROTECTED_TOKENS": 8}
    for name, value in periods.items():
        monkeypatch.setattr(referee, name, value)


def run_seeds(num_seeds, mode="attention"):
    seen = Counter()
    for seed in range(num_seeds):
        try:
            seen += Simulation(seed, mode).run()
        except Exception as error:
            error.add_note(f"Simulation({seed}, {mode!r}).run() failed")
            raise
    return seen


@pytest.mark.timeout(600 + NUM_SEEDS)
@pytest.mark.parametrize("mode", MODES)
def test_no_traffic_breaks_an_invariant(mode):
    assert set(run_seeds(NUM_SEEDS, mode)) == {
        *("device", "host", "peer", "disk"),
        *("overlapped", "forked", "preempted", "recomputed", "finished"),
        *("waited", "caught_leaving", "ruined"),
        *("accepted", "rejected", "drafted_ahead", "remembered"),
        *(["stateless"] if mode != "attention" else []),
    }


def run_contests(num_seeds, mode="attention"):
    for seed in range(num_seeds):
        try:
            Contest(seed, mode).run()
        except Exception as error:
            error.add_note(f"Contest({seed}, {mode!r}).run() failed")
            raise


@pytest.mark.timeout(600 + NUM_SEEDS)
@pytest.mark.parametrize("mode", MODES)
def test_saturating_tenants_get_their_shares_and_nobody_starves(mode):
    run_contests(NUM_SEEDS // 16, mode)


def charge_without_the_weight(original, self, tenancy, work):
    original(self, tenancy, work * tenancy.weight)


def never_preempt(original, self, seq):
    return []


def never_find_anyone_overdue(original, self, in_turn):
    pass


@pytest.mark.parametrize(
    ("owner", "method", "fault", "symptom"),
    [
        (FairClock, "charge", charge_without_the_weight, "unfair shares"),
        (Referee, "_over_in_slots", never_preempt, "chat had to wait"),
        (Referee, "_watch_for_starving", never_find_anyone_overdue, "starved"),
    ],
)
def test_contest_finds_a_planted_fault(monkeypatch, owner, method, fault, symptom):
    plant(monkeypatch, owner, method, fault)
    with pytest.raises(AssertionError, match=symptom):
        run_contests(12)


def count_a_hit_at_every_check(original, self, plan, seq, match, *args):
    fits = original(self, plan, seq, match, *args)
    if not fits:
        plan.admitted.append(Admitted(seq.group.request.id, match.num_tokens, 0, 0))
    return fits


def erase_the_other_conversations_tail(original, self, match, *args):
    lease = original(self, match, *args)
    tails = list(self.pool.tree.children(match.path[-1])) if match.path else []
    for node in tails:
        tails += self.pool.tree.children(node)
    if not any(map(self.pool.is_held, tails)):
        for node in reversed(tails):
            self.pool.remove(node)
    return lease


def charge_unheld_blocks_as_work(original, self, plan, seq, match):
    unheld = sum(not self._cache.pool.is_held(node) for node in match.path)
    original(self, plan, seq, match)
    plan.budget = max(plan.budget - unheld * self._size, 1)


def credit_unheld_blocks_to_memory(original, self, match, num_blocks):
    return num_blocks - len(match.path)


def score_from_blocks_that_have_no_logits(original, self, root, tokens, needs):
    return original(self, root, tokens, NOTHING)


def trust_a_recycled_nodes_logits(original, self, block, parent, key, block_hash, attached):
    stale = self.attached[:]
    node = original(self, block, parent, key, block_hash, attached)
    self.attach(node, attached | stale[node])
    return node


def write_ahead_in_name_only(original, self, count, max_leaving):
    num_copies = len(self._pool.copies)
    original(self, count, max_leaving)
    del self._pool.copies[num_copies:]


def write_ahead_without_a_bound(original, self, count, max_leaving):
    original(self, count, self._pool.num_host_blocks)


def make_streams_wait_for_a_restore(original, self, seq, num_new):
    return False


def never_drop_hidden_states(original, self, spans):
    pass


def drop_hidden_states_and_keep_the_mark(original, self, num_spared, held):
    scored = list(self._pool.scored)
    places = original(self, num_spared, held)
    for node in scored:
        self._pool.attach(node, self._pool.attached[node] | HIDDEN)
    return places


def drop_hidden_states_that_are_being_copied(original, self, spans):
    copies = self._pool.take_copies()
    original(self, spans)
    self._pool.copies = copies


def keep_a_rejected_drafts_blocks(original, self, seq, num_rejected):
    seq.num_launched -= num_rejected


def remember_answers_past_a_reset(original, self):
    pass


def keep_what_gave_nan(original, self, root, tokens):
    pass


@pytest.mark.parametrize(
    ("owner", "method", "fault", "symptom"),
    [
        (Doorkeeper, "has_room", count_a_hit_at_every_check, "counted once|not true"),
        (PrefixCache, "claim", erase_the_other_conversations_tail, "although there was room"),
        (Doorkeeper, "claim", charge_unheld_blocks_as_work, "compute was left unspent"),
        (PrefixCache, "memory_cost", credit_unheld_blocks_to_memory, "for room|over-admitted"),
        (PrefixCache, "lookup", score_from_blocks_that_have_no_logits, "scores|hidden"),
        (BlockPool, "insert", trust_a_recycled_nodes_logits, "scores|hidden"),
        (Evictor, "write_ahead", write_ahead_in_name_only, "wrong |stale KV"),
        (Evictor, "write_ahead", write_ahead_without_a_bound, "too many duplicates"),
        (CopyPlanner, "must_wait", make_streams_wait_for_a_restore, "had to wait"),
        (HiddenBudget, "make_room", never_drop_hidden_states, "too many hidden"),
        (HiddenBudget, "_trim", drop_hidden_states_and_keep_the_mark, "scores|hidden"),
        (HiddenBudget, "make_room", drop_hidden_states_that_are_being_copied, "scores|hidden"),
        (PrefixCache, "forget", keep_what_gave_nan, "did not heal"),
        (DraftPlanner, "rewind", keep_a_rejected_drafts_blocks, "kept a draft's block"),
        (DraftPlanner, "reset", remember_answers_past_a_reset, "may not be shared"),
    ],
)
def test_simulation_finds_a_planted_fault(monkeypatch, owner, method, fault, symptom):
    plant(monkeypatch, owner, method, fault)
    with pytest.raises(AssertionError, match=symptom):
        run_seeds(100)


def plant(monkeypatch, owner, method, fault):
    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *args, **kw: fault(original, *args, *kw.values()))
    monkeypatch.setattr(Simulation, "_ask", lambda self: None)


def restore_a_stale_state(original, self, nodes, room):
    """The host tier keeps only a state's first block."""
    num_copies = len(self.copies)
    moved = original(self, nodes, room)
    firsts = {blocks[0] for blocks in moved if blocks}
    self.copies[num_copies:] = [c for c in self.copies[num_copies:] if c.target.block_id in firsts]
    return moved


def let_choices_share_a_state(original, self, match, *args):
    """Each goes on in the saved state's own blocks."""
    saved = self._pool.states.get(match.source)
    lease = original(self, match, *args)
    if (
        saved
        and self._pool.states.get(match.source) is saved
        and not self._pool.on_host[saved.node]
    ):
        theirs = saved.block_ids[bool(saved.position % self._size) :]
        self._pool.share(theirs)
        self._pool.release(lease.state_ids, 1)
        lease.state_ids[:] = theirs
    return lease


def restore_a_state_without_its_kv(original, self, path, node):
    """The state comes back from the host, and the blocks before it stay there."""
    num_copies = len(self.copies)
    blocks, state = original(self, path, node)
    self.copies[num_copies:] = [
        copy
        for copy in self.copies[num_copies:]
        if copy.source.tier == "device" or copy.target.block_id not in blocks
    ]
    return blocks, state


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize(
    ("owner", "method", "fault", "symptom"),
    [
        (BlockPool, "list_moves", restore_a_stale_state, "wrong |stale KV or state"),
        (StateCache, "claim", let_choices_share_a_state, "wrong |write to one|stale KV"),
        (BlockPool, "hold_state", restore_a_state_without_its_kv, "wrong |stale KV"),
    ],
)
def test_simulation_finds_a_fault_in_states(monkeypatch, mode, owner, method, fault, symptom):
    plant(monkeypatch, owner, method, fault)
    with pytest.raises(AssertionError, match=symptom):
        run_seeds(100, mode)


def keep_the_state_after_rejected_tokens(original, self, lease, position, saves):
    original(self, lease, position, [save._replace(position=-1) for save in saves])


def test_simulation_finds_a_state_that_took_in_rejected_tokens(monkeypatch):
    plant(monkeypatch, StateCache, "rewind", keep_the_state_after_rejected_tokens)
    with pytest.raises(AssertionError, match=r"wrong |stale KV or state"):
        run_seeds(100, "recurrent")


def test_simulation_finds_a_window_that_never_slides(monkeypatch):
    monkeypatch.setattr(StateCache, "slide", lambda *args: None)
    with pytest.raises(AssertionError, match="kept too long"):
        run_seeds(100, "windowed")
