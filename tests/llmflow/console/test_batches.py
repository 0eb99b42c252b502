from datetime import timedelta

import pytest
from django.utils import timezone

from accounts.actor import Actor
from accounts.identity import session_store
from accounts.models import AuditEntry
from accounts.services import tokens
from proxy.batches.models import Batch, File
from tests.support.accounts import api_client, make_key
from tests.support.batches import stored_batch
from tests.support.configuration import MASTER_KEY


def quarter_done(world, hours=1, **fields):
    began = timezone.now() - timedelta(hours=hours, seconds=5)
    progress = {"total": 400, "completed": 90, "failed": 10, "cost": 2 * 10**9, "in_progress_at": began}
    return stored_batch("batch_1", world.key, **progress | fields)


def shown(visitor, path="batches/batch_1"):
    return visitor.get(path).text.replace("\xa0", " ")


def test_time_and_cost_are_estimated_from_the_lines_so_far(world):
    quarter_done(world)
    page = shown(world.visit("member"))
    assert "About 3 hours" in page and "2 so far, and about 8 in all" in page
    assert "will expire" not in page
    listed = api_client(MASTER_KEY).get("/admin/batches?team=nlp&status=in_progress").json()["data"]
    assert [(each["gpu_hours"], each["estimated_gpu_hours"]) for each in listed] == [(2, 8)]


def test_a_batch_that_is_too_slow_to_finish_says_so(world):
    quarter_done(world, hours=9)
    assert "will expire before its last line" in shown(world.visit("member"))


def test_a_waiting_batch_says_why_and_promises_no_time(world):
    quarter_done(world, waits_for="insufficient_quota", why_waiting="The team's <budget> is spent.")
    page = shown(world.visit("member"))
    assert "&lt;budget&gt; is spent" in page and "Not known while it waits" in page
    assert api_client(MASTER_KEY).get("/admin/batches/batch_1").json()["estimated_end"] is None


@pytest.mark.parametrize("who", [None, "proxy_admin", "org_admin", "team_admin", "team_viewer"])
def test_an_admin_sees_progress_but_no_file_name_or_metadata(world, who):
    quarter_done(world)
    # A lead may charge a key that has no owner, and that gives no right to its files.
    stored_batch("batch_2", make_key()[0])
    visitor = world.visit(who)
    secret = (
        tokens.create_token(Actor.for_user(user), user)[1]
        if (user := who and getattr(world, who))
        else MASTER_KEY
    )
    for name in ("batch_1", "batch_2"):
        for path in ("batches", f"batches/{name}"):
            for text in (shown(visitor, path), api_client(secret).get(f"/admin/{path}").text):
                assert name in text and "private" not in text
        assert visitor.get(f"batches/{name}/input.jsonl").status_code == 404
    assert "private.jsonl" in shown(world.visit("member"), "batches")


@pytest.mark.parametrize("way", ["link", "token"])
def test_an_admin_who_signs_in_as_someone_cannot_read_their_files(world, way):
    quarter_done(world)
    admin, visitor = Actor.for_user(world.proxy_admin), world.visit("member")
    if way == "link":
        visitor.client.post(f"/console/link/{session_store.create_login_link(admin, world.member)}")
    else:
        visitor.client.post("/console/sign-in", {"secret": tokens.create_token(admin, world.member)[1]})
    page = shown(visitor)
    assert "an admin made its link or token" in page and "private" not in page + shown(visitor, "batches")
    assert visitor.get("batches/batch_1/input.jsonl").status_code == 404


def test_someone_who_has_left_the_team_cannot_read_what_they_stored_in_it(world):
    quarter_done(world)
    visitor = world.visit("member")
    world.member.bindings.update(team=world.vision)
    assert "no longer in its team" in shown(visitor)
    assert visitor.get("batches/batch_1/input.jsonl").status_code == 404


def test_cancelling_is_audited_and_refused_once_it_is_too_late(world):
    quarter_done(world)
    stored_batch("batch_2", world.key, status="completed")
    lead = world.visit("team_admin")
    assert lead.post("batches/batch_1/cancel").status_code == 303
    assert "since its status is completed" in lead.post("batches/batch_2/cancel").text
    assert api_client(MASTER_KEY).post("/admin/batches/batch_2/cancel").status_code == 409
    assert dict(Batch.objects.values_list("id", "status")) == {
        "batch_1": "cancelling",
        "batch_2": "completed",
    }
    entries = AuditEntry.objects.filter(action="batch.cancelled").values_list("actor", "target", "team")
    assert list(entries) == [("team_admin", "batch_1", "nlp")]


def test_only_its_owner_deletes_the_files_of_a_batch_that_has_ended(world):
    quarter_done(world, status="cancelled")
    assert world.visit("team_admin").post("batches/batch_1/delete-files").status_code == 404
    assert File.objects.available().exists()
    assert (member := world.visit("member")).post("batches/batch_1/delete-files").status_code == 303
    assert not File.objects.available().exists() and "Deleted, or expired" in shown(member)
