import asyncio
import contextlib

import pytest
from channels.testing import WebsocketCommunicator
from django.db import close_old_connections

from accounts.models import User
from llmflow.admin_work import gate
from llmflow.asgi import application
from llmflow.console import live
from llmflow.core.db.queries import run_query
from tests.llmflow.console.conftest import Visitor
from tests.support.accounts import make_cast, make_key
from tests.support.clock import eventually
from tests.support.engine import never


@pytest.fixture(autouse=True)
def _connections_go_back(monkeypatch):
    """The communicator stops Channels from closing them, and each socket's threads would keep theirs."""
    monkeypatch.setattr("channels.testing.application.no_op", close_old_connections)


@contextlib.asynccontextmanager
async def watching(cookie, origin="http://gateway.example", client="127.0.0.1", path="fair-share/live"):
    """Gives the socket, or None if it is refused."""
    headers = [(b"host", b"gateway.example"), (b"origin", origin.encode()), (b"cookie", cookie.encode())]
    socket = WebsocketCommunicator(application, f"/console/{path}", headers)
    socket.scope["client"] = [client, 50000]
    accepted, _ = await socket.connect(20)
    yield socket if accepted else None
    await socket.disconnect(timeout=20)


async def picture_from(socket):
    await socket.send_to("next")
    return await socket.receive_from(20)


@pytest.fixture
async def member(gateway, monkeypatch):
    monkeypatch.setattr(live, "INTERVAL_SECONDS", 0)
    return await run_query(lambda: Visitor(make_cast().member))


async def test_a_member_sees_their_own_organisation_move(gateway, engine, member):
    engine.reply = never()
    async with watching(member.cookie) as socket:
        assert "0 held" in await picture_from(socket)
        for _ in range(4):
            gateway.chat()
        await eventually(lambda: engine.running == 4)
        picture = await picture_from(socket)
    assert "4 held" in picture and "1 borrowed" in picture
    assert "south" not in picture and "gpu1" not in picture


async def test_the_slots_of_a_team_that_is_out_of_sight_are_counted_without_its_name(gateway, engine, member):
    engine.reply = never()
    _, secret = await run_query(make_key, "vision")
    gateway.chat(key=secret)
    await eventually(lambda: engine.running == 1)
    async with watching(member.cookie) as socket:
        picture = await picture_from(socket)
    assert "other teams 1" in picture and "vision" not in picture and "Idle" not in picture


async def test_the_running_page_keeps_its_filters_and_its_readers_role(gateway, engine, member):
    engine.reply = never()
    gateway.chat(key=await gateway.new_key(owner=await run_query(lambda: User.objects.get(name="member"))))
    gateway.chat()
    await eventually(lambda: engine.running == 2)
    for query, listed in (("", 1), ("?state=waiting", 0)):
        async with watching(member.cookie, path=f"running/live{query}") as socket:
            assert (await picture_from(socket)).count("data-request=") == listed


async def test_waiting_for_replicas_keeps_no_other_admin_work_from_running(gateway, member):
    answerers, asked, may_answer = gateway.gateway.questions.answerers, [], asyncio.Event()
    answer = answerers["list"]

    async def slowly(*question):
        asked.append(question)
        await may_answer.wait()
        return await answer(*question)

    answerers["list"] = slowly
    async with watching(member.cookie, path="running/live") as socket:
        await socket.send_to("next")
        listing = gateway.admin("GET", "running")
        await eventually(lambda: len(asked) == 2)
        assert gate.queue.total.running == 0
        may_answer.set()
        assert "Open requests" in await socket.receive_from(20)
    assert (await listing).status == 200


async def test_a_socket_needs_a_session_our_own_origin_and_its_path(member):
    for wrong in ({"cookie": ""}, {"origin": "http://elsewhere.example"}, {"origin": ""}):
        async with watching(**{"cookie": member.cookie} | wrong) as socket:
            assert socket is None, wrong
    elsewhere = WebsocketCommunicator(application, "/console/other")
    assert not (await elsewhere.connect(20))[0]


async def test_a_socket_obeys_the_admin_networks(member, configure):
    configure('routes {\nadmin {\nallow = ["127.0.0.0/8"]\n}\n}')
    async with watching(member.cookie, client="192.0.2.1") as outside, watching(member.cookie) as inside:
        assert inside and not outside


async def test_signing_out_closes_the_socket(member):
    async with watching(member.cookie) as socket:
        await run_query(member.post, "sign-out")
        await socket.send_to("next")
        assert await socket.receive_output(20) == {"type": "websocket.close", "code": live.SIGNED_OUT}


async def test_a_person_has_a_few_sockets_over_all_their_sessions_and_others_still_get_in(member):
    again, admin = await run_query(
        lambda: [Visitor(User.objects.get(name=name)) for name in ("member", "proxy_admin")]
    )
    async with contextlib.AsyncExitStack() as sockets:
        for _ in range(live.MAX_SOCKETS_EACH):
            assert await sockets.enter_async_context(watching(member.cookie))
        assert not await sockets.enter_async_context(watching(again.cookie))
        assert await sockets.enter_async_context(watching(admin.cookie))


async def test_watchers_are_bounded(member, monkeypatch):
    monkeypatch.setattr(live, "MAX_WATCHERS", 1)
    operator = await run_query(Visitor)
    async with watching(operator.cookie) as first, watching(member.cookie) as second:
        assert first and not second
    async with watching(member.cookie) as third:
        assert third
