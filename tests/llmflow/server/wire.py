"""Our connection and transport in this process, over a socket whose other end is the test."""

import asyncio
import errno
from types import SimpleNamespace

from twisted.internet.address import IPv4Address
from twisted.python.failure import Failure

from llmflow.server.connection import ClientConnection
from llmflow.server.open_connections import OpenConnections
from llmflow.server.transport import EagerTransport


class Server:
    """Also stands in for the reactor and the port."""

    _realPortNumber = 80

    def __init__(self, application):
        self.application, self.connections, self.wires = application, OpenConnections(), []
        self.server, self.readers, self.writers = self, set(), set()
        self.addReader, self.removeReader = self.readers.add, self.readers.discard
        self.addWriter, self.removeWriter = self.writers.add, self.writers.discard

    def callLater(self, delay, call, *arguments):
        asyncio.get_running_loop().call_soon(call, *arguments)

    def _addressType(self, *parts):
        return IPv4Address(*parts)

    def connect(self, data=b"", address="127.0.0.1", room=None):
        self.wires.append(wire := Wire(self, address, room))
        wire.send_all(data)
        return wire

    async def settle(self):
        """Moves bytes until none has moved for a few turns of the loop."""
        quiet = 0
        while quiet < 6:
            moved = [wire.move() for wire in self.wires]
            quiet = 0 if any(moved) else quiet + 1
            await asyncio.sleep(0)

    async def until(self, condition):
        async with asyncio.timeout(20):
            while not (await self.settle() or condition()):
                await asyncio.sleep(0.002)

    async def close(self):
        for wire in self.wires:
            wire.hang_up()
        await self.settle()
        await asyncio.gather(*self.connections.tasks)
        self.wires.clear()


class Wire:
    def __init__(self, server, address, room):
        self._server, self.unsent, self.received = server, bytearray(), bytearray()
        # How many more bytes the client will take. None for any number.
        self.room, self._seen = room, 0
        self.has_ended = self.was_reset = False
        self.connection = ClientConnection(server, server.connections)
        nothing = lambda *arguments: None  # noqa: E731
        socket = SimpleNamespace(
            recv=self._recv,
            send=self._send,
            shutdown=self._shutdown,
            close=self._close,
            setsockopt=nothing,
            setblocking=nothing,
            fileno=lambda: 3,
            getsockname=lambda: ("127.0.0.1", 80),
        )
        self.transport = EagerTransport(socket, self.connection, (address, 50000), server, 0, server)
        self.connection.makeConnection(self.transport)

    def send_all(self, data):
        self.unsent += data

    def hang_up(self):
        self.transport.connectionLost(Failure(ConnectionError()))

    @property
    def statuses(self):
        return [int(part[:3]) for part in self.received.split(b"HTTP/1.1 ")[1:] if part[:3].isdigit()]

    def move(self):
        transport, seen, self._seen = self.transport, self._seen, len(self.received)
        moved = self.connection._waits_for_turn or seen != self._seen
        if self.unsent and transport in self._server.readers:
            moved = not transport.doRead()
        if self.room != 0 and transport in self._server.writers:
            moved = True
            if why := transport.doWrite():
                transport.connectionLost(Failure(why))
        return moved

    def _recv(self, size):
        data = bytes(self.unsent[:size])
        del self.unsent[:size]
        return data

    def _send(self, data):
        if self.room == 0:
            raise BlockingIOError(errno.EWOULDBLOCK, "full")
        taken = data[: self.room]
        self.received += taken
        self.room = self.room and self.room - len(taken)
        return len(taken)

    def _shutdown(self, how):
        self.has_ended = True

    def _close(self):
        self.was_reset = not self.has_ended
