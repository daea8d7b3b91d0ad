"""Every message that a link carries, and its encoding in msgpack.

A message is a map that holds its type's name and its fields. The named tuples of `worker.protocol`
travel inside it as arrays. A receiver says which types it expects, and any other, or a field of the
wrong type, is a `BadMessage`.

A receiver skips the fields that it does not know. So a field may be added, with a default and at
the end of its class, and ends of different versions still link. Any other change needs a new
`PROTOCOL_VERSION`.
"""

from array import array
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Generic, NamedTuple, Protocol, TypeVar

from msgspec import DecodeError, Meta, Struct, ValidationError, convert, inspect, msgpack

from warmfleet.router.counting.ledger import Record
from warmfleet.router.counting.quotas import Spending, Use
from warmfleet.router.routing.rules import NO_ESTIMATE, RateEstimate
from warmfleet.worker.protocol import Capacity, DiskUse, Drafted, Load, Progress, Request

Address = tuple[str, int]
Count = Annotated[int, Meta(ge=0)]
Tokens = Sequence[Annotated[int, Meta(ge=0, lt=2**32)]]
Expected = TypeVar("Expected")


class LinkRefused(ConnectionError):
    """The ends do not belong together."""


class BadMessage(LinkRefused):
    """The other end sent what is not a message, or not one that fits here."""


class Process(NamedTuple):
    """One start of a router or a worker."""

    id: str
    pid: int
    node: str


# Both ends send these two first. They are bare arrays, as in every version of the protocol, so
# that ends which cannot link can still tell each other why.


class Challenge(NamedTuple):
    nonce: bytes


class Proof(NamedTuple):
    signature: bytes
    identity: str
    version: int


class LinkMessage(Struct, frozen=True, tag=True):
    """What follows the handshake."""


class Channel(Protocol):
    """Takes messages to the other end in order, until it closes."""

    def send(self, message: LinkMessage) -> None: ...

    def close(self) -> None: ...


# From a router to a worker.


class Hello(LinkMessage, frozen=True):
    router: Process


class Submit(LinkMessage, frozen=True):
    request: Request  # Its id is the router's own, in this and in all later messages.
    holder: Address | None = None  # The worker to pull a prefix from first.
    pull_blocks: Count = 0


class Abort(LinkMessage, frozen=True):
    request_id: int
    choice: int | None = None  # None is the whole request.


class Pause(LinkMessage, frozen=True):
    request_id: int
    paused: bool


class Beat(LinkMessage, frozen=True):
    """A router's heartbeat."""

    fleet_was_whole: bool = False
    last_reset: int = 0  # From the last `Status` that the router has acted on.


class Peers(LinkMessage, frozen=True):
    """Tells a leaving worker which workers stay."""

    addresses: Sequence[Address]


class Reset(LinkMessage, frozen=True):
    call_id: int


class SwapRecords(LinkMessage, frozen=True):
    call_id: int
    records: Mapping[str, Record]  # Those that have not yet crossed this link.


class Spent(LinkMessage, frozen=True):
    """For the worker that keeps the meters of limited keys."""

    spendings: Sequence[Spending]


class Charge(LinkMessage, frozen=True):
    """Asks that worker to charge a key for one more request, if its limits allow."""

    call_id: int
    spending: Spending
    num_tokens: Count


# From a worker to a router.


class Welcome(LinkMessage, frozen=True):
    worker: Process
    device: str
    capacity: Capacity
    state_blocks: Count = 0  # The size of its largest saved state. 0 if the model needs none.
    estimate: RateEstimate = NO_ESTIMATE
    block_bytes: Count = 0  # On all ranks together. 0 is unknown.


class StepNews(LinkMessage, frozen=True):
    """The worker's load after a step, and what the step did for this router's requests."""

    load: Load
    received: list[int]  # The requests that `load` includes for the first time.
    progress: Progress
    stateless: Mapping[int, Count] = {}  # `Admitted.stateless` by request, where it is not 0.
    retained: Mapping[int, Count] = {}  # Likewise `Admitted.retained`.
    drafts: Sequence[Drafted] = []  # `Progress.drafts`
    disk: Mapping[int, Count] = {}  # `Admitted.disk` by request, where it is not 0.


class Status(LinkMessage, frozen=True):
    """A worker's heartbeat."""

    draining: bool = False
    fleet_was_whole: bool = False  # Some router has seen every worker and router up.
    last_reset: int = 0  # Index batches up to this number are from before the cache's last reset.
    digest: int = 0
    routers: Sequence[Process] = ()
    load: Load | None = None  # In the middle of a step, which may be long. It is only to be shown.
    disk: DiskUse = DiskUse()


class Done(LinkMessage, frozen=True):
    """Answers the `Reset`, `SwapRecords` or `Charge` that has this `call_id`."""

    call_id: int
    records: Mapping[str, Record] = {}
    use: Use | None = None  # The key's, before the charge.


# Between workers.


class Pull(LinkMessage, frozen=True):
    """Names a prefix. Each `WantBlocks` or `WantState` that follows is answered with `Blocks`."""

    layout: str
    root: bytes
    tokens: Tokens
    moves: bool = False  # The prefix's request has gone to the taker, so the holder may give it up.


class WantBlocks(LinkMessage, frozen=True):
    first: Count
    count: Count


class WantState(LinkMessage, frozen=True):
    """Asks for some blocks of the deepest state within the prefix's first `num_tokens`."""

    num_tokens: Count
    first: Count
    count: Count


class Blocks(LinkMessage, frozen=True):
    count: Count
    data: bytes
    position: Count = 0  # Of the state that they are part of.
    checksum: int | None = None  # Of the other fields. A peer of an earlier version sends none.


class Adopt(LinkMessage, frozen=True):
    """A leaving worker asks a peer to pull a prefix from it."""

    holder: Address
    root: bytes
    tokens: Tokens


class Adopted(LinkMessage, frozen=True):
    """The peer has pulled as much of the prefix as it could."""


FromRouter = Submit | Abort | Pause | Beat | Peers | Reset | SwapRecords | Spent | Charge
FromWorker = StepNews | Status | Done
Opening = Hello | Pull | Adopt

encode = msgpack.Encoder(enc_hook=array.tolist).encode


class MessageReader(Generic[Expected]):
    """Decodes the messages of one type, or of a union of types."""

    def __init__(self, expected: Any) -> None:
        self._expected = expected
        self._decode = msgpack.Decoder(expected).decode
        self._shape = inspect.type_info(expected)

    def read(self, data: bytes) -> Expected:
        try:
            try:
                return self._decode(data)
            except ValidationError:  # msgspec skips a map's unknown fields, but not a tuple's.
                return convert(_known_fields(msgpack.decode(data), self._shape), self._expected)
        except (DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise BadMessage(f"the other end sent a bad message ({str(error)[:200]})") from None


def _known_fields(value: Any, shape: inspect.Type) -> Any:
    """Cut each named tuple in a decoded value down to the fields that this version has."""
    match shape, value:
        case inspect.UnionType(), _:
            for option in shape.types:
                value = _known_fields(value, option)
        case inspect.StructType(), dict() if value.get("type") == shape.tag:
            shapes = {field.name: field.type for field in shape.fields}
            return {k: _known_fields(v, shapes[k]) if k in shapes else v for k, v in value.items()}
        case inspect.NamedTupleType(), list():
            return [_known_fields(v, f.type) for v, f in zip(value, shape.fields, strict=False)]
        case inspect.ListType(), list():
            return [_known_fields(item, shape.item_type) for item in value]
        case inspect.DictType(), dict():
            return {key: _known_fields(item, shape.value_type) for key, item in value.items()}
    return value


CHALLENGE = MessageReader[Challenge](Challenge)
PROOF = MessageReader[Proof](Proof)
OPENING = MessageReader[Opening](Opening)
WELCOME = MessageReader[Welcome](Welcome)
FROM_ROUTER = MessageReader[FromRouter](FromRouter)
FROM_WORKER = MessageReader[FromWorker](FromWorker)
WANT_BLOCKS = MessageReader[WantBlocks | WantState](WantBlocks | WantState)
BLOCKS = MessageReader[Blocks](Blocks)
ADOPTED = MessageReader[Adopted](Adopted)
