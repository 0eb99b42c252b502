"""A socket that is written to at once."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from twisted.internet import tcp

from llmflow.core.turns import Turns, bulk

# Of each read, so that a long prompt arrives in one round of the loop. A larger request takes turns.
READ_BYTES = 256 * 1024
# While others are taking turns, a new connection first shows by its head whether it has to.
FIRST_READ_BYTES = 8 * 1024

# A closing also ends its request. They outnumber the accepts of a round, so they cannot pile up.
closings = Turns(32)


class EagerTransport(tcp.Server):
    """Twisted buffers each write, asks to be told when the socket is writable, sends, and unregisters.

    That is two system calls and a turn of the loop for every token, to learn what is nearly always
    true. This tries the socket first, and leaves to Twisted only what did not fit.
    """

    # Called when `unsent_bytes` may have changed.
    on_buffering: Callable[[], None] | None = None
    _has_read = False

    @cached_property
    def _addresses(self) -> tuple[Any, Any]:
        """Twisted would ask the kernel again for every request."""
        return super().getPeer(), super().getHost()

    def getPeer(self) -> Any:
        return self._addresses[0]

    def getHost(self) -> Any:
        return self._addresses[1]

    def doRead(self) -> Any:
        self.bufferSize = READ_BYTES if self._has_read or not bulk.are_in_use else FIRST_READ_BYTES
        self._has_read = True
        return super().doRead()

    def write(self, data: bytes) -> None:
        if self.connected and not (self._writeDisconnected or self.dataBuffer or self._tempDataBuffer):
            try:  # noqa: SIM105 (`suppress` is three calls, for every token.)
                data = data[self.socket.send(data) :]
            except OSError:
                pass  # Twisted will meet the same error, and knows what to do about it.
        if data:
            super().write(data)
            self._report_buffering()

    def doWrite(self) -> Any:
        outcome = super().doWrite()
        self._report_buffering()
        return outcome

    def startReading(self) -> None:
        self._unless_reset(super().startReading)

    def startWriting(self) -> None:
        self._unless_reset(super().startWriting)

    def _unless_reset(self, start: Callable[[], None]) -> None:
        """After a reset, uvloop reads once and then watches no more. That read may find data, not the end."""
        try:
            start()
        except RuntimeError:
            self.abortConnection()

    def _report_buffering(self) -> None:
        if self.on_buffering:
            self.on_buffering()

    def connectionLost(self, reason: Any) -> None:
        """Clients that hang up together would otherwise stop every stream while they were cleared away."""
        if closings.take_if_free():
            self._clear_away(reason)
        else:
            self.stopReading()
            self.stopWriting()
            closings.ask(whose=()).add_done_callback(lambda turn: self._clear_away(reason))

    def _clear_away(self, reason: Any) -> None:
        self.on_buffering, self.dataBuffer, self._tempDataBuffer, self._tempDataLen = None, b"", [], 0
        super().connectionLost(reason)

    def writeSequence(self, iovec: Iterable[bytes]) -> None:
        self.write(b"".join(iovec))

    @property
    def unsent_bytes(self) -> int:
        return len(self.dataBuffer) + self._tempDataLen

    @property
    def has_unsent_data(self) -> bool:
        return bool(self.dataBuffer or self._tempDataBuffer)
