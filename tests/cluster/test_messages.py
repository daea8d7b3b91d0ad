import asyncio
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import convert, msgpack

from tests.cluster.rig import CREDENTIALS, prompt, until
from warmfleet.cluster.link import messages
from warmfleet.cluster.link.connection import connect
from warmfleet.cluster.link.messages import (
    FROM_ROUTER,
    FROM_WORKER,
    BadMessage,
    Done,
    Hello,
    Process,
    Status,
    StepNews,
    Submit,
    encode,
)
from warmfleet.router.counting.ledger import Record
from warmfleet.router.counting.stats import Stats
from warmfleet.worker.protocol import (
    Admitted,
    Choice,
    Load,
    Output,
    Progress,
    Request,
    Sampling,
    Score,
)

SAMPLING = Sampling(4, logit_bias=[(1, -2.0)], stop_token_ids=[2])
REQUEST = Request(1, b"r", [5, 6], [2**64 - 1], SAMPLING, [Choice(0, [7])], marks=[1])
SUBMIT = Submit(REQUEST, ("host", 1), 3)
OUTPUT = Output(1, 0, 9, "stop", Score(float("-inf"), [(9, -0.5)]))
NEWS = StepNews(Load(), [1], Progress([Admitted(1, 16, 0, 0)], [], [], [OUTPUT], []))
SAMPLES = [
    (FROM_ROUTER, SUBMIT),
    (FROM_WORKER, NEWS),
    (FROM_WORKER, Status(routers=[Process("r", 1, "node")])),
    (FROM_WORKER, Done(1, {"r": Record(2, b"{}")})),
]


def from_a_later_version(value):
    """The plain form of a message, with one more field in every class that it has."""
    if isinstance(value, messages.LinkMessage):
        fields = {name: getattr(value, name) for name in value.__struct_fields__}
        return {"type": type(value).__name__, **from_a_later_version(fields), "added": [1]}
    if isinstance(value, dict):
        return {key: from_a_later_version(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(from_a_later_version, value), *["added"] * hasattr(value, "_fields")]
    return value


@pytest.mark.parametrize(("reader", "message"), SAMPLES)
def test_message_arrives_whole_and_an_added_field_is_skipped(reader, message):
    assert reader.read(encode(message)) == message
    assert reader.read(msgpack.encode(from_a_later_version(message))) == message


def test_fields_that_an_older_end_lacks_take_their_defaults():
    fields = {"type": "StepNews", "load": [3, 1], "received": [], "progress": [[]] * 5}
    assert FROM_WORKER.read(msgpack.encode(fields)).load == Load(num_running=3, num_waiting=1)
    assert FROM_WORKER.read(msgpack.encode({"type": "Status"})) == Status()


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"type": "Sing"}, "Sing"),
        ({"type": "Status"}, "Status"),
        ({"type": "Abort"}, "request_id"),
        ({"type": "Abort", "request_id": "1"}, "request_id"),
        ({"type": "Submit", "request": [1, b"r"]}, "request"),
        (["abort", 1, None], "array"),
    ],
)
def test_unknown_misplaced_or_malformed_message_is_an_error(value, cause):
    with pytest.raises(BadMessage, match=cause):
        FROM_ROUTER.read(msgpack.encode(value))


@pytest.mark.parametrize("token", [-1, 2**32])
def test_token_that_no_hash_could_take_is_an_error(token):
    with pytest.raises(BadMessage, match="tokens"):
        messages.OPENING.read(encode(messages.Pull("layout", b"root", [5, token])))


@given(st.integers(0, len(encode(SUBMIT))), st.binary(max_size=4), st.integers(0, 4))
def test_damaged_message_is_a_message_or_that_one_error(at, noise, num_lost):
    data = encode(SUBMIT)
    try:
        message = FROM_ROUTER.read(data[:at] + noise + data[at + num_lost :])
    except BadMessage:
        return
    assert isinstance(message, get_args(messages.FromRouter))


async def test_bad_message_closes_its_own_link_alone_and_is_logged(rig, caplog):
    await rig.start()
    worker = rig.workers["w0"]
    link = await connect(worker.address, CREDENTIALS)
    link.send(Hello(Process("stranger", 0, "here")))
    await until(lambda: worker.num_routers == 2)
    link.send(Status())
    await until(lambda: worker.num_routers == 1)
    assert "bad message" in caplog.text
    worker.check_health()
    await rig.ask(prompt(0, 20))
    link.close()


async def test_released_end_can_read_the_handshake_and_so_name_the_version(rig):
    await rig.start()
    reader, writer = await asyncio.open_connection(*rig.workers["w0"].address)

    async def read():
        return msgpack.decode(await reader.readexactly(int.from_bytes(await reader.readexactly(4))))

    (challenge,) = await read()
    data = msgpack.encode([challenge])
    writer.write(len(data).to_bytes(4) + data)
    assert await read() == [CREDENTIALS.sign(b"worker", challenge), "toy", 3]
    writer.close()


@pytest.mark.parametrize("tenant", [None, "default"])
async def test_stats_has_exactly_the_fields_of_its_type(rig, tenant):
    fleet = await rig.start()
    await rig.ask(prompt(0, 20))
    stats = await fleet.stats(tenant)
    assert stats["tenants"] and (stats["workers"] or tenant)
    assert convert(stats, Stats) == stats  # It refuses a missing field, and drops an unknown one.
