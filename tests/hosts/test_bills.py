"""The check that `make chaos` makes of /usage must fail for each way that a bill can be wrong."""

import pytest

from tests.hosts import bills
from tests.hosts.client import Reply, completion

USAGE = {"prompt_tokens": 4, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 1}}
# The day is the whole part of a time, so the second of these spans a midnight.
REPLIES = [
    Reply(completion("abcd", 2), [], sent_s, sent_s + 0.2, usage=USAGE, tenant=tenant)
    for tenant, sent_s in [("a", 1.1), ("a", 1.9), ("a", 2.1), ("b", 2.1)]
]
RIGHT = {(0, "a"): 5, (1, "a"): 2, (2, "a"): 1, (2, "b"): 1}


def check(requests):
    def bill(requests):
        counts = REPLIES[0].counts.items()
        return {place: {name: n * each for name, each in counts} for place, n in requests.items()}

    bills.check_growth(bill({(0, "a"): 5}), bill(requests), REPLIES, lambda _: False, int)


def test_a_reply_that_spans_midnight_may_be_on_either_day():
    check(RIGHT)
    check(RIGHT | {(1, "a"): 1, (2, "a"): 2})


@pytest.mark.parametrize(
    "wrong",
    [
        {(2, "a"): 2},
        {(1, "a"): 1},
        {(1, "a"): 3, (2, "a"): 0},
        {(2, "a"): 2, (2, "b"): 0},
        {(0, "a"): 4},
    ],
    ids=["on both days", "on neither", "on the wrong day", "to another tenant", "the past changes"],
)
def test_a_wrong_bill_is_found(wrong):
    with pytest.raises(AssertionError, match="grew by"):
        check(RIGHT | wrong)
