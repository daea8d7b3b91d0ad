"""The rule by which a round of faults tells the cuts that a router's death explains."""

import pytest

from tests.hosts.chaos import Death, check_cuts
from tests.hosts.client import Reply

DEATH = Death(after_s=10, gone_s=10.05, before_s=11, unsaved_s=0)


def cut(*spans):
    return [Reply({}, [], sent_s, ended_s, cut_by=EOFError()) for sent_s, ended_s in spans]


def test_a_client_may_be_cut_again_while_the_router_dies_and_once_after():
    spans = [(9.3, 10.04), (10.04, 10.045), (10.045, 10.051), (10.051, 10.052)]
    check_cuts(cut(*spans), [DEATH], num_clients=1)
    with pytest.raises(AssertionError, match="2 sent to a dead router"):
        check_cuts(cut(*spans, (10.052, 10.053)), [DEATH], num_clients=1)


@pytest.mark.parametrize(
    ("span", "deaths"), [((9, 9.9), [DEATH]), ((11.1, 11.2), [DEATH]), ((9.3, 10.04), [])]
)
def test_a_cut_away_from_any_death_fails(span, deaths):
    with pytest.raises(AssertionError, match="cut while no router died"):
        check_cuts(cut(span), deaths, num_clients=6)
