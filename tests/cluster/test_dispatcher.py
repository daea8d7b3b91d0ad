"""The dispatcher alone, with no socket and a clock that stands still."""

import pytest

from tests.cluster.rig import job
from warmfleet.cluster.link.messages import Process, Status, StepNews, Submit, Welcome
from warmfleet.cluster.router_side.dispatcher import Dispatcher
from warmfleet.cluster.router_side.flight import Flight
from warmfleet.cluster.router_side.worker_client import WorkerClient
from warmfleet.router.backend import Refusal
from warmfleet.router.counting.ledger import Ledger
from warmfleet.router.routing.placement import Placer
from warmfleet.worker.protocol import Admitted, Capacity, Load, Progress


class Recording:
    def __init__(self):
        self.prompts, self.is_closed = [], False

    def send(self, message):
        if isinstance(message, Submit):
            self.prompts.append(message.request.tokens)

    def close(self):
        self.is_closed = True


def add_worker(dispatcher, name):
    welcome = Welcome(Process(name, 0, ""), "cpu", Capacity(16, 100, 0, 1600, 8))
    worker = WorkerClient(Recording(), (name, 1), welcome)
    dispatcher.add_worker(worker)
    dispatcher.hear(worker, Status())
    return worker


def submit(dispatcher, tokens, **fields):
    flight = Flight(job(tokens, **fields), b"root", [], dispatcher)
    dispatcher.submit(flight)
    return flight


def new_dispatcher(fairness=True):
    return Dispatcher(Placer(16), Ledger("router"), 10, lambda: 0.0, fairness)


def test_router_that_is_cut_off_blames_no_request_for_its_dead_links():
    dispatcher = new_dispatcher()
    workers = [add_worker(dispatcher, name) for name in "abcd"]
    flight = submit(dispatcher, [1])
    while not workers[0].link.is_closed:
        dispatcher.beat()
    while flight.leg:
        dispatcher.lose_worker(flight.leg.worker)
    assert flight.take_news() is None
    back = add_worker(dispatcher, "e")
    dispatcher.beat()
    assert back.link.prompts == [[1]]


def test_newcomer_goes_after_those_that_waited_for_a_worker():
    dispatcher = new_dispatcher()
    for token in (1, 2):
        submit(dispatcher, [token])
    worker = add_worker(dispatcher, "a")
    submit(dispatcher, [3])
    assert worker.link.prompts == [[1], [2], [3]]


def test_last_words_on_links_that_were_given_up_get_no_request_blamed():
    dispatcher = new_dispatcher()
    workers = [add_worker(dispatcher, name) for name in "abcd"]
    flight = submit(dispatcher, [1])
    while not workers[0].link.is_closed:
        dispatcher.beat()
    for worker in workers:
        dispatcher.hear(worker, Status())
    dispatcher.lose_worker(flight.leg.worker)
    assert flight.leg is None and flight.take_news() is None


def test_request_that_loses_its_worker_goes_after_an_answer_that_waited():
    dispatcher = new_dispatcher()
    first = add_worker(dispatcher, "a")
    admitted = Admitted(submit(dispatcher, [1]).leg.id, 0, 0, 0)
    dispatcher.hear(first, StepNews(Load(), [], Progress([admitted], [], [], [], [])))
    second = add_worker(dispatcher, "b")
    dispatcher.hear(first, Status(draining=True))
    submit(dispatcher, [2])
    dispatcher.hear(second, Status(draining=True))
    dispatcher.lose_worker(first)
    third = add_worker(dispatcher, "c")
    dispatcher.lose_worker(second)
    assert third.link.prompts == [[1], [2]]


def refusal_of(flight):
    try:
        flight.take_news()
    except Refusal as refusal:
        return refusal.status


@pytest.mark.parametrize("fairness", [True, False])
def test_flood_that_waits_for_a_worker_makes_room_for_another_tenant(fairness):
    dispatcher = new_dispatcher(fairness)
    flood = [submit(dispatcher, [1], tenant="heavy", n=2) for _ in range(6)]
    light = [submit(dispatcher, [2], tenant="light") for _ in range(7)]
    served = [[not refusal_of(it) for it in flights].count(True) for flights in (flood, light)]
    assert served == ([2, 6] if fairness else [5, 0])


@pytest.mark.parametrize("fairness", [True, False])
def test_full_worker_is_still_sent_a_tenant_below_its_share(fairness):
    dispatcher = new_dispatcher(fairness)
    worker = add_worker(dispatcher, "a")
    for _ in range(30):
        submit(dispatcher, [1], tenant="heavy")
    for _ in range(30):
        submit(dispatcher, [2], tenant="light", weight=4)
    assert worker.link.prompts == [[1]] * 18 + [[2]] * (8 if fairness else 0)
