"""What a router knows of one worker that it is linked to."""

from warmfleet.cluster.link.messages import Address, Channel, Status, Welcome
from warmfleet.router.counting.ledger import Record, RecordExchange
from warmfleet.worker.protocol import Load


class WorkerClient:
    def __init__(self, link: Channel, address: Address, welcome: Welcome) -> None:
        self.link = link
        self.address = address
        self.process = welcome.worker
        self.id = welcome.worker.id
        self.device = welcome.device
        self.capacity = welcome.capacity
        self.state_blocks = welcome.state_blocks
        self.estimate = welcome.estimate
        self.block_bytes = welcome.block_bytes
        self.load = Load()
        self.status = Status()
        self.exchange = RecordExchange()
        self.records: dict[str, Record] = {}  # Some that it holds, until the books take them.
        self.silent_beats = 0  # This router's heartbeats since the worker's last message.
