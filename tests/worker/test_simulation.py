import os
from collections import Counter

import pytest

from tests.worker.simulation import Simulation
from warmfleet.worker.cache.pool import BlockPool
from warmfleet.worker.cache.prefix import PrefixCache
from warmfleet.worker.protocol import Admitted
from warmfleet.worker.scheduling.scheduler import Scheduler

NUM_SEEDS = int(os.environ.get("WARMFLEET_SEEDS", 100))


def run_seeds(num_seeds):
    seen = Counter()
    for seed in range(num_seeds):
        try:
            seen += Simulation(seed).run()
        except Exception as error:
            error.add_note(f"Simulation({seed}).run() failed")
            raise
    return seen


@pytest.mark.timeout(600 + NUM_SEEDS)
def test_no_traffic_breaks_an_invariant():
    seen = run_seeds(NUM_SEEDS)
    assert set(seen) == {
        *("device", "host", "peer"),
        *("overlapped", "forked", "preempted", "recomputed", "finished"),
    }


def count_a_hit_at_every_check(original, self, plan, seq, match):
    fits = original(self, plan, seq, match)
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
    unheld = sum(not self.cache.pool.is_held(node) for node in match.path)
    original(self, plan, seq, match)
    plan.budget = max(plan.budget - unheld * self.config.block_size, 1)


def credit_unheld_blocks_to_memory(original, self, match, num_blocks):
    return num_blocks - len(match.path)


def score_from_blocks_that_have_no_logits(original, self, root, tokens, scored):
    return original(self, root, tokens, False)


def trust_a_recycled_nodes_logits(original, self, block, parent, key, block_hash, scored):
    stale = self.scored[:]
    node = original(self, block, parent, key, block_hash, scored)
    self.scored[node] |= stale[node]
    return node


@pytest.mark.parametrize(
    ("owner", "method", "fault", "symptom"),
    [
        (Scheduler, "_has_room", count_a_hit_at_every_check, "counted once|not true"),
        (PrefixCache, "claim", erase_the_other_conversations_tail, "although there was room"),
        (Scheduler, "_claim", charge_unheld_blocks_as_work, "compute was left unspent"),
        (PrefixCache, "memory_cost", credit_unheld_blocks_to_memory, "for room|over-admitted"),
        (PrefixCache, "lookup", score_from_blocks_that_have_no_logits, "scores|hidden"),
        (BlockPool, "insert", trust_a_recycled_nodes_logits, "scores|hidden"),
    ],
)
def test_simulation_finds_a_planted_fault(monkeypatch, owner, method, fault, symptom):
    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *args, **kw: fault(original, *args, *kw.values()))
    monkeypatch.setattr(Simulation, "_ask", lambda self: None)
    with pytest.raises(AssertionError, match=symptom):
        run_seeds(100)
