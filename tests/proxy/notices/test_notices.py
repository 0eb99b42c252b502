from datetime import timedelta

import pytest
from django.utils import timezone

from accounts.models import AuditEntry
from llmflow.core.db.queries import run_query
from proxy.models import Notice
from proxy.notices import services
from tests.support.clock import eventually
from tests.support.configuration import model, pool


def in_hours(hours):
    return (timezone.now() + timedelta(hours=hours)).isoformat()


@pytest.fixture
def parts(engine):
    """Both models are drained, so every call gets a 503."""
    return pool(), *(model(engine.url, name=name, upstream="drain = true") for name in ("chat", "coder"))


async def post(gateway, **fields):
    reply = await gateway.admin("POST", "notices", fields)
    known = gateway.gateway.notices.standing
    await eventually(lambda: reply.json()["id"] in [notice.pk for notice in known(timezone.now())])
    return reply.json()


async def test_a_models_503_has_its_notices_until_they_are_removed(start_gateway, parts):
    gateway = await start_gateway(*parts)
    own = await post(gateway, text="New\nweights.", ends_at=in_hours(2), model="chat")
    await post(gateway, text="New cables.", starts_at=in_hours(5), ends_at=in_hours(6))
    told, other = await gateway.chat(), await gateway.chat(model="coder")
    assert told.error["message"].endswith("UTC: New weights.") and "shortly" not in told.error["message"]
    assert 3600 < int(told.headers["retry-after"]) <= 7200
    assert (other.headers["retry-after"], b"Maintenance" in other.body) == ("5", False)
    listed = {entry["id"]: entry["notices"] for entry in (await gateway.get("/v1/models")).json()["data"]}
    assert {name: [notice["text"] for notice in notices] for name, notices in listed.items()} == {
        "chat": ["New weights.", "New cables."],
        "coder": ["New cables."],
    }

    assert (await gateway.admin("DELETE", f"notices/{own['id']}")).status == 204
    await eventually(lambda: len(gateway.gateway.notices.standing(timezone.now())) == 1)
    assert (await gateway.chat()).headers["retry-after"] == "5"
    entries = AuditEntry.objects.filter(action__startswith="notice.").order_by("number")
    actions = await run_query(lambda: list(entries.values_list("action", flat=True)))
    assert actions == ["notice.set", "notice.set", "notice.removed"]


async def test_a_notice_outlasts_a_restart_follows_a_rename_and_ends_by_itself(start_gateway, parts, engine):
    await post(await start_gateway(*parts), text="New weights.", ends_at=in_hours(2), model="chat")
    renamed = model(engine.url, name="llama", extra='aliases = ["chat"]', upstream="drain = true")
    gateway = await start_gateway(parts[0], parts[2], renamed)
    assert "New weights." in (await gateway.chat(model="llama")).error["message"]
    assert (await gateway.admin("GET", "notices")).json()["data"][0]["model"] == "llama"
    assert gateway.gateway.notices.standing(timezone.now() + timedelta(hours=3)) == []


async def test_a_notice_refuses_no_call_and_keeps_nobody_from_another_replica(gateway):
    await post(gateway, text="New cables.", ends_at=in_hours(2))
    assert (await gateway.chat()).status == 200
    gateway.gateway.stop_admitting()
    stopping = await gateway.chat()
    assert (stopping.error["code"], stopping.headers["retry-after"]) == ("shutting_down", "5")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"text": " "}, "text"),
        ({"text": "a" * 301}, "text"),
        ({"text": "\x1b[2J"}, "text"),
        ({"model": "chta"}, "model"),
        ({"ends_at": "2020-01-01"}, "ends_at"),
        ({"ends_at": "8000-01-01"}, "ends_at"),
        ({"starts_at": "8000-01-01"}, "ends_at"),
    ],
)
def test_a_bad_notice_is_refused_by_its_field(master, fields, param):
    reply = master.post("/admin/notices", {"text": "Work.", "ends_at": in_hours(1)} | fields, format="json")
    assert (reply.status_code, reply.json()["error"]["param"], Notice.objects.count()) == (400, param, 0)


def test_notices_are_bounded_and_those_that_have_ended_make_room(master, monkeypatch):
    monkeypatch.setattr(services, "MAX_NOTICES", 1)
    Notice.objects.create(text="Over.", starts_at=in_hours(-2), ends_at=in_hours(-1))
    notice = {"text": "Work.", "ends_at": in_hours(1)}
    assert [master.post("/admin/notices", notice, format="json").status_code for _ in range(2)] == [201, 400]
