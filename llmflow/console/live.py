"""The fair-share page's WebSocket.

The page asks for each picture once it has drawn the last, so nothing piles up for a slow or hidden tab.
"""

import asyncio
from typing import Any

from channels.db import database_sync_to_async
from channels.generic.websocket import AsyncWebsocketConsumer
from django.db import InterfaceError, OperationalError
from django.template.loader import render_to_string

from accounts.identity import sessions
from llmflow.console.views.fairshare import pools_for_display
from llmflow.core import config
from llmflow.core.addresses import client_address, is_within, proxy_headers
from proxy import runtime

INTERVAL_SECONDS = 1.0
MAX_WATCHERS = 100
# Close codes. The page reloads after the first, and tries again after the second.
SIGNED_OUT, TRY_LATER = 4401, 4503


class FairShareSocket(AsyncWebsocketConsumer):
    watchers = 0

    async def __call__(self, *args: Any) -> None:
        FairShareSocket.watchers += 1
        try:
            await super().__call__(*args)
        finally:
            FairShareSocket.watchers -= 1

    async def connect(self) -> None:
        self._due = 0.0
        has_room = runtime.running and self.watchers <= MAX_WATCHERS
        if (
            has_room
            and self._network_is_allowed()
            and await database_sync_to_async(sessions.of_socket)(self.scope)
        ):
            await self.accept()
        else:
            await self.close()

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None) -> None:
        loop = asyncio.get_running_loop()
        await asyncio.sleep(max(0, self._due - loop.time()))
        self._due = loop.time() + INTERVAL_SECONDS
        try:
            picture = await database_sync_to_async(self._picture, thread_sensitive=False)()
        except (OperationalError, InterfaceError):
            await self.close(TRY_LATER)
        else:
            await (self.close(SIGNED_OUT) if picture is None else self.send(picture))

    def _picture(self) -> str | None:
        """The session is read each time, so that a lost role or a sign-out acts at once."""
        if not (who := sessions.of_socket(self.scope)):
            return None
        return render_to_string("console/parts/pools.html", {"pools": pools_for_display(who.actor)})

    def _network_is_allowed(self) -> bool:
        """A socket does not pass through the middleware that checks this for pages."""
        active, peer = config.current(), (self.scope.get("client") or [""])[0]
        client = client_address(peer, proxy_headers(self.scope["headers"]), active.trusted_proxies)
        return is_within(client, active.routes.admin.allow)
