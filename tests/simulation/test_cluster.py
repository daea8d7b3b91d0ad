"""The whole cluster under seeded faults. `make simulation` runs 10,000 seeds."""

from collections import Counter

import pytest

from tests.simulation.world import World
from warmfleet.cluster.router_side import books, dispatcher
from warmfleet.cluster.router_side.books import Books
from warmfleet.cluster.router_side.dispatcher import Dispatcher
from warmfleet.cluster.router_side.flight import Flight
from warmfleet.cluster.store.client import Store
from warmfleet.cluster.store.ledger_store import LedgerStore
from warmfleet.cluster.worker_side.engine_thread import EngineThread
from warmfleet.cluster.worker_side.rates import PullRate, Rate
from warmfleet.router.counting import records
from warmfleet.router.counting.ledger import Ledger
from warmfleet.router.routing.announcements import IndexFollower

RARE_RACES = (4546, 7586, 8014, 15989, 16081, 17052)


@pytest.mark.parametrize("seed", [*range(100), *RARE_RACES])
def test_no_faults_break_a_promise(seed):
    World(seed).run()


@pytest.mark.parametrize("mode", ["recurrent", "windowed"])
def test_no_faults_break_a_promise_of_a_model_with_states(mode):
    tally = sum((World(seed, mode).run().tally() for seed in range(40)), Counter())
    assert tally["pulled tokens"] and tally["stateless tokens"] and tally["failovers"]
    assert tally["parcels"] and tally["folds"] and tally["requests across midnight"]
    assert tally["accepted tokens"] and tally["disk tokens"]


def test_a_seed_runs_the_same_way_every_time():
    def story(world):
        return world.faults.strikes, [(c.tokens, c.ended_s) for c in world.clients], world.tally()

    assert story(World(1).run()) == story(World(1).run())


def infer_prefill_from_the_queue(patch):
    step, rates = EngineThread._step, {}

    def _step(thread, engine):
        queued, started_s = engine.load().queued_tokens, thread.clock()
        progress, load, *rest = step(thread, engine)
        computed = queued - load.queued_tokens - sum(a.cached for a in progress.admitted)
        rate = rates.setdefault(thread, Rate())
        if computed >= 64:
            rate.add(computed, thread.clock() - started_s)
        return progress, load._replace(prefill_tokens_per_s=rate.per_s), *rest

    patch(EngineThread, "_step", _step)


def rate_pulls_by_what_they_brought(patch):
    def per_s(rate, _):
        return (rate._wanted.tokens - rate._missed.tokens) / (rate._wanted.seconds or 1)

    patch(PullRate, "per_s", per_s)


def park_streams_until_the_next_beat(patch):
    fits = Dispatcher._fits
    patch(
        Dispatcher, "_fits", lambda self, f, w, _: fits(self, f, w, False) and not self._is_full(w)
    )
    patch(Dispatcher, "submit", lambda self, f: self._send(f) or self._park_or_refuse(f))


def queue_streams_behind_newcomers(patch):
    request = Flight.request
    patch(Flight, "request", lambda *given: request(*given)._replace(displaced=False))


def resume_without_the_last_token(patch):
    def request(*given, whole=Flight.request):
        choices = [c._replace(resumed=c.resumed[:-1]) for c in whole(*given).choices]
        return whole(*given)._replace(choices=choices)

    patch(Flight, "request", request)


def book_a_prompt_at_each_admission(patch):
    def admit(flight, leg, sources, retained, once=Flight.admit):
        if flight.is_admitted:
            flight._ledger.book_prompt(flight.job.tenant, sources, 0)
        once(flight, leg, sources, retained)

    patch(Flight, "admit", admit)


def keep_the_mirror_without_redis(patch):
    patch(IndexFollower, "lose_touch", lambda follower: None)


def wait_for_redis_to_bring_a_reset(patch):
    patch(IndexFollower, "take_reset", lambda *_: None)


def never_reload_a_set(patch):
    patch(IndexFollower, "take_set", lambda *_: True)


def never_write_a_record_back(patch):
    written = {}

    async def write(self, records, always=LedgerStore._write):
        once = written.setdefault(self, set())
        await always(self, {name: records[name] for name in records if name not in once})
        once.update(records)

    patch(LedgerStore, "_write", write)


def show_what_no_worker_was_given(patch):
    async def swap(self):
        self._shown.add(self._ledger.records())
        return True

    patch(Books, "_swap", swap)


def vouch_for_totals_while_cut_off(patch):
    patch(books, "_is_majority", lambda _: True)


def blame_a_request_for_any_loss(patch):
    patch(dispatcher, "_SUSPECT_AFTER_LOSSES", 0)


def count_a_folded_record_again(patch):
    patch(records.Chapter, "can_append", lambda _, posting: not posting.is_fold)


def keep_no_spares(patch):
    patch(records, "SPARE_BYTES", 0)


def never_fold(patch):
    patch(Ledger, "fold", lambda *_: None)


def book_everything_on_one_day(patch):
    patch(Ledger, "_wall_clock", property(lambda _: float, lambda *_: None), raising=False)


def log_every_failure_of_redis(patch):
    class Forgetful(set):
        def add(self, cause):
            pass

    patch(Store, "_logged", property(lambda _: Forgetful(), lambda *_: None), raising=False)


# Each fault, the words of the check that catches it, and the first seed at which it does.
PLANTED = [
    (infer_prefill_from_the_queue, "is measured as", 4),
    (rate_pulls_by_what_they_brought, "no back-off", 53),
    (park_streams_until_the_next_beat, "a newcomer passed", 143),
    (queue_streams_behind_newcomers, "a newcomer passed", 86),
    (resume_without_the_last_token, "a text changed", 2),
    (book_a_prompt_at_each_admission, "counted twice", 2),
    (keep_the_mirror_without_redis, "a frozen mirror", 20),
    (wait_for_redis_to_bring_a_reset, "after a reset", 0),
    (never_reload_a_set, "index is not true", 4),
    (never_write_a_record_back, "Redis lacks|dipped", 18),
    (count_a_folded_record_again, "counted twice", 0),
    (keep_no_spares, "lost|dipped|does not count|differ", 103),
    (never_fold, "never folded", 12),
    (book_everything_on_one_day, "wrong day", 0),
    (show_what_no_worker_was_given, "dipped", 3),
    (vouch_for_totals_while_cut_off, "dipped from one", 373),
    (blame_a_request_for_any_loss, "harmless request", 4),
    (log_every_failure_of_redis, "flood", 1),
]


@pytest.mark.parametrize(("plant", "words", "first_seed"), PLANTED)
def test_planted_fault_is_caught(plant, words, first_seed, monkeypatch):
    plant(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=words):
        for seed in range(first_seed, first_seed + 1000):
            World(seed).run()
