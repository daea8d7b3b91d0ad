"""A modelled network. As with TCP, what a partition holds up arrives late and in order.

Each process has a host of its own, named after it.
"""

import asyncio
from collections import deque
from types import SimpleNamespace

from tests.simulation.loop import OWNER

LATENCY_S = 0.0005


class Network:
    def __init__(self, loop, random):
        self.loop, self.random = loop, random
        self.listeners = {}
        self.sockets = {}  # The open ones.
        self._cuts, self._delays, self._held = [], [], []

    def cut(self, is_cut):
        """Part every two hosts for which `is_cut` holds. Return the function that heals them."""

        def heal():
            self._cuts.remove(is_cut)
            held, self._held = self._held, []
            for pipe in held:
                pipe.flush()

        self._cuts.append(is_cut)
        return heal

    def delay(self, host, most_s):
        self._delays.append((host, most_s))
        return lambda: self._delays.remove((host, most_s))

    def is_cut(self, a, b):
        return any(is_cut(a, b) or is_cut(b, a) for is_cut in self._cuts)

    def latency_s(self, a, b):
        most_s = max([s for host, s in self._delays if host in (a, b)] or [LATENCY_S])
        return most_s * self.random.random()

    def listen(self, protocol_factory, address):
        process = OWNER.get()
        self.listeners[address] = process, protocol_factory

        def close():
            self.listeners.pop(address, None)

        process.on_death[close] = None
        socket = SimpleNamespace(getsockname=lambda: address)
        return SimpleNamespace(
            sockets=[socket], close=close, is_serving=lambda: address in self.listeners
        )

    async def connect(self, protocol_factory, address):
        process = OWNER.get()
        for ends in ((process.name, address[0]), (address[0], process.name)):
            arrived = asyncio.Event()
            Pipe(self, *ends).send(arrived.set, context=process.context)
            await arrived.wait()
        if address not in self.listeners:
            raise ConnectionRefusedError(address)
        server, accept = self.listeners[address]
        near, far = Socket(self, process, server), Socket(self, server, process)
        near.peer, far.peer = far, near
        near.attach(protocol_factory)
        self.loop.call_soon(far.attach, accept, context=server.context)
        return near, near.protocol


class Pipe:
    """One direction of a connection."""

    def __init__(self, network, source, target):
        self.network, self.ends = network, (source, target)
        self.unsent = deque()
        self._last_s = 0.0

    def send(self, callback, *arguments, context):
        self.unsent.append((callback, arguments, context))
        if len(self.unsent) == 1:
            self.flush()

    def flush(self):
        network, loop = self.network, self.network.loop
        if network._cuts and network.is_cut(*self.ends):
            network._held.append(self)
            return
        while self.unsent:
            callback, arguments, context = self.unsent.popleft()
            self._last_s = max(self._last_s, loop.now_s + network.latency_s(*self.ends))
            loop.call_at(self._last_s, callback, *arguments, context=context)


class Socket(asyncio.Transport):
    def __init__(self, network, process, other):
        super().__init__()
        self.network, self.process = network, process
        self.peer = self.protocol = None
        self._pipe = Pipe(network, process.name, other.name)
        self._drops_data = False  # Its peer reset the connection, which loses what is on the way.
        network.sockets[self] = process.on_death[self.abort] = None

    def attach(self, protocol_factory):
        self.protocol = protocol_factory()
        self.protocol.connection_made(self)

    def write(self, data):
        self._pipe.send(self.peer._receive, data, context=self.peer.process.context)

    def abort(self):
        if self._close(None):
            self.peer._drops_data = self.network.random.random() < 0.5
            self._pipe.send(
                self.peer._close, ConnectionResetError(), context=self.peer.process.context
            )

    close = abort

    def is_closing(self):
        return self not in self.network.sockets

    def get_write_buffer_size(self):
        return 0

    def _receive(self, data):
        if not (self._drops_data or self.is_closing()):
            self.protocol.data_received(data)

    def _close(self, error):
        if self.is_closing():
            return False
        del self.network.sockets[self], self.process.on_death[self.abort]
        self.network.loop.call_soon(
            lambda: self.protocol.connection_lost(error), context=self.process.context
        )
        return True
