"""The WebSocket of a page that keeps itself current.

The page asks for each picture once it has drawn the last, so nothing piles up for a slow or hidden tab.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable
from typing import Any, ClassVar

from channels.db import database_sync_to_async
from channels.generic.websocket import AsyncWebsocketConsumer
from django.db import InterfaceError, OperationalError
from django.http import QueryDict
from django.template.loader import render_to_string

from accounts.actor import Actor
from accounts.identity import sessions
from llmflow.admin_work import gate, parties
from llmflow.admin_work.queue import Busy, Party
from llmflow.core import config
from llmflow.core.addresses import is_within
from proxy import runtime

INTERVAL_SECONDS = 1.0
MAX_WATCHERS = 200
MAX_SOCKETS_EACH = 4
# Close codes. The page reloads after the first, and tries again after the second.
SIGNED_OUT, TRY_LATER = 4401, 4503


class LiveSocket(AsyncWebsocketConsumer):
    # Each watcher's number of sockets.
    watchers: ClassVar[Counter[Party]] = Counter()
    _party: Party | None = None

    def __init__(self, template: str, context_for: Callable[[Actor, QueryDict], dict[str, Any]]) -> None:
        """`context_for` is given the page's own query, which holds its filters."""
        super().__init__()
        self._template, self._context_for = template, context_for

    async def __call__(self, *args: Any) -> None:
        try:
            await super().__call__(*args)
        finally:
            if self._party:
                LiveSocket.watchers -= Counter([self._party])

    async def connect(self) -> None:
        self._due = 0.0
        # A socket does not pass through the middleware that checks the network for pages.
        is_allowed = is_within(parties.address_of(self.scope), config.current().routes.admin.allow)
        with contextlib.suppress(Busy):
            if runtime.running and is_allowed and await self._join():
                await self.accept()
                return
        await self.close()

    async def _join(self) -> bool:
        party = await parties.party_of(self.scope)
        own = self.watchers[party]
        if party.is_stranger or own >= MAX_SOCKETS_EACH or (not own and len(self.watchers) >= MAX_WATCHERS):
            return False
        self._party = party
        self.watchers[party] += 1
        async with gate.running_as(party):
            return bool(await database_sync_to_async(sessions.of_socket)(self.scope))

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None) -> None:
        assert self._party
        loop = asyncio.get_running_loop()
        await asyncio.sleep(max(0, self._due - loop.time()))
        self._due = loop.time() + INTERVAL_SECONDS
        try:
            async with gate.running_as(self._party):
                picture = await database_sync_to_async(self._picture)()
        except (Busy, OperationalError, InterfaceError):
            await self.close(TRY_LATER)
        else:
            await (self.close(SIGNED_OUT) if picture is None else self.send(picture))

    def _picture(self) -> str | None:
        """The session is read each time, so that a lost role or a sign-out acts at once."""
        if not (who := sessions.of_socket(self.scope)):
            return None
        context = self._context_for(who.actor, QueryDict(self.scope["query_string"]))
        return render_to_string(f"console/parts/{self._template}.html", context)
