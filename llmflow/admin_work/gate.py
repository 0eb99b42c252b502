"""Stands before Django. A request gets a thread and a database connection only when the queue runs it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import connections
from django.http import HttpResponse

from accounts.identity.sessions import SAFE_METHODS
from accounts.scim import errors as scim_errors
from llmflow.admin_work import parties
from llmflow.admin_work.queue import WAIT_SECONDS, Busy, Party, Work, WorkQueue
from llmflow.core.db.readers import Reader, ReaderLeft
from llmflow.core.http import error_response
from llmflow.core.request_ids import new_request_id
from llmflow.core.stepping_aside import step_aside
from llmflow.middleware import MONITORING_PATHS, SCIM_PREFIX
from proxy.http import refusal_pace, whole_body
from proxy.http.request import Message, Receive, Scope, Send, arrival_of
from proxy.limits.memory import Allotment, Stage

Application = Callable[[Scope, Receive, Send], Awaitable[None]]

RETRY_AFTER_SECONDS = 2

queue = WorkQueue()
# /healthz and /metrics wait for nothing but each other.
monitoring_queue = WorkQueue()


async def serve(django: Application, scope: Scope, receive: Receive, send: Send) -> None:
    """The body arrives before the request joins the queue, or a slow upload would keep others waiting."""
    party = None
    try:
        if scope["path"] in MONITORING_PATHS:
            purpose = scope["path"] if scope["method"] in SAFE_METHODS else ""
            chosen, party = monitoring_queue, parties.strangers_at(parties.address_of(scope), purpose)
        else:
            chosen, party = queue, await parties.party_of(scope)
        run = partial(_run_in_turn, django, chosen, party)
        await whole_body.serve(run, scope, receive, send, is_stranger=party.is_stranger)
    except Busy as error:
        await refusal_pace.pace.wait(
            party or parties.strangers_at(parties.address_of(scope)), arrival_of(scope)
        )
        await _refuse(scope, send, str(error))


async def _run_in_turn(
    django: Application,
    chosen: WorkQueue,
    party: Party,
    scope: Scope,
    receive: Receive,
    send: Send,
    allotment: Allotment,
) -> None:
    with chosen.open(party) as work, contextlib.suppress(ReaderLeft):
        await _Exchange(scope, receive, send, work, await receive(), allotment).run(django)


@contextlib.asynccontextmanager
async def running_as(party: Party) -> AsyncIterator[None]:
    """For admin work that is no HTTP request. It raises `Busy`, or gives `sync_to_async` a thread."""
    with queue.open(party) as work:
        await work.wait_to_run()
        token = step_aside.set(partial(_stepping_aside, work, asyncio.get_running_loop()))
        try:
            async with ThreadSensitiveContext():
                yield
        finally:
            step_aside.reset(token)


@contextlib.contextmanager
def _stepping_aside(work: Work, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Runs on the view's thread. The request keeps that, and gives up its place and its connection."""
    connections.close_all()
    loop.call_soon_threadsafe(work.step_aside)
    try:
        yield
    finally:
        # It is first in its party's line. The bound is for a loop that has stopped meanwhile.
        with contextlib.suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(work.come_back(), loop).result(WAIT_SECONDS)


class _Exchange:
    """One request's messages, between the server and Django."""

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, work: Work, body: Message, allotment: Allotment
    ) -> None:
        self._scope, self._send, self._work = scope, send, work
        self._allotment, self._give_way = allotment, allotment.give_way
        self._unread = [body]
        self._disconnect = asyncio.ensure_future(receive())
        # A change is finished even if nobody waits for its answer.
        self._reader = Reader(stops_work=scope["method"] in SAFE_METHODS)
        self._is_event_stream = False

    async def run(self, django: Application) -> None:
        waiting = asyncio.create_task(self._work.wait_to_run())
        try:
            await asyncio.wait([waiting, self._disconnect], return_when=asyncio.FIRST_COMPLETED)
            if not waiting.done():
                return
            waiting.result()
            # Until it answers: a change that is being made must not be reported as refused.
            self._allotment.give_way = None
            step_aside.set(partial(_stepping_aside, self._work, asyncio.get_running_loop()))
            async with ThreadSensitiveContext():
                try:
                    await sync_to_async(self._reader.attach)()
                    await django(self._scope, self._receive_for_django, self._send_for_django)
                except BaseException:
                    # This waits for the view too, which must count as running for as long as it does.
                    self._reader.leave()
                    await sync_to_async(connections.close_all)()
                    raise
        finally:
            waiting.cancel()
            self._disconnect.cancel()

    async def _receive_for_django(self) -> Message:
        if self._unread:
            return self._unread.pop()
        message = await self._disconnect
        self._reader.leave()
        return message

    async def _send_for_django(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._is_event_stream = any(v.startswith(b"text/event-stream") for _, v in message["headers"])
            self._allotment.give_way, self._allotment.stage = self._give_way, Stage.ANSWERED
            # Django would keep the connection until the answer has been read.
            await sync_to_async(connections.close_all)()
        self._work.pause()
        await self._send(message)
        # A download's next piece takes queries. The playground's comes from the inference path.
        if message.get("more_body") and not self._is_event_stream:
            await self._work.wait_to_run()


async def _refuse(scope: Scope, send: Send, message: str) -> None:
    if f"{scope['path']}/".startswith(SCIM_PREFIX):
        response = scim_errors.error_response(429, message)
    elif any(name == b"accept" and value.startswith(b"text/html") for name, value in scope["headers"]):
        response = HttpResponse(message, status=429, content_type="text/plain; charset=utf-8")
    else:
        response = error_response(429, message, code="admin_busy")
    response["X-Request-Id"] = new_request_id()
    response["Retry-After"] = RETRY_AFTER_SECONDS
    headers = [(name.encode(), value.encode()) for name, value in response.items()]
    await send({"type": "http.response.start", "status": 429, "headers": headers})
    await send({"type": "http.response.body", "body": response.content})
