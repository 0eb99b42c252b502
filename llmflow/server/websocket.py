"""A WebSocket. Its `ClientConnection` stays between it and the socket, so the same deadlines apply."""

import math
import time
from typing import Any

from daphne.ws_protocol import WebSocketProtocol

# The console's pages only receive, so a client has no need to send more.
MAX_MESSAGE_BYTES = 64 * 1024
MAX_UNREAD_MESSAGES = 64


class WebSocket(WebSocketProtocol):
    def connectionMade(self) -> None:
        super().connectionMade()
        self._opened_at = self._pinged_at = time.monotonic()

    def duration(self) -> float:
        """Daphne times this and its pings on the wall clock, which can step."""
        return time.monotonic() - self._opened_at

    def check_timeouts(self) -> None:
        is_due = time.monotonic() - self._pinged_at > self.server.ping_interval
        self.last_ping = -math.inf if is_due else math.inf
        if is_due:
            self._pinged_at = time.monotonic()
        super().check_timeouts()

    def receive(self, data: bytes) -> None:
        # A client has to wait for the handshake's answer. Autobahn would begin a second handshake.
        if self.state == self.STATE_CONNECTING:
            self.dropConnection(abort=True)
        else:
            self.dataReceived(data)

    def onMessage(self, payload: bytes, isBinary: bool) -> None:
        if self.application_queue.qsize() < MAX_UNREAD_MESSAGES:
            super().onMessage(payload, isBinary)
        else:
            self.dropConnection(abort=True)

    def handle_reply(self, message: dict[str, Any]) -> None:
        # The application hears of a close only when it is complete, and may speak until then.
        if self.state in (self.STATE_CONNECTING, self.STATE_OPEN):
            super().handle_reply(message)

    def go_away(self) -> None:
        if self.state == self.STATE_OPEN:
            self.sendCloseFrame(code=self.CLOSE_STATUS_CODE_GOING_AWAY)

    def onClose(self, *details: Any) -> None:
        # Daphne assumes that it knows of the socket, which after a refused handshake it does not.
        if self in self.factory.server_class.connections:
            super().onClose(*details)
