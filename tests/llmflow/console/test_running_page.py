import pytest

from accounts.models import AuditEntry
from budgets.ledger.store import store
from llmflow.console.views.running import LISTED
from proxy import runtime
from proxy.redis.questions import Answers
from tests.support.accounts import make_key
from tests.support.open_requests import hold_open
from tests.support.usage import record


@pytest.mark.parametrize(
    ("who", "is_offered"), [("member", True), ("team_admin", True), ("team_viewer", False)]
)
def test_cancelling_and_suspending_are_offered_to_those_who_may(world, who, is_offered):
    hold_open("req_open", world.key)
    text = world.visit(who).get("running").text
    assert 'data-request="req_open"' in text
    assert ("running/req_open/cancel" in text) == (f"keys/{world.key.id}/suspend" in text) == is_offered


def test_a_long_list_says_how_much_it_leaves_out_and_names_stay_text(world):
    key, _ = make_key(name="<b>sweep</b>")
    for number in range(LISTED + 7):
        hold_open(f"req_{number}", key)
    lead = world.visit("team_admin")
    text = lead.get("running").text
    assert text.count("data-request=") == LISTED and f"These are {LISTED} of {LISTED + 7}" in text
    assert "<b>sweep" not in text and "&lt;b&gt;sweep" in text
    assert "Nothing matches" in lead.get("running", state="paused").text
    assert lead.get("running", state="done").status_code == 400


def test_a_missing_replica_is_not_taken_for_a_request_that_has_ended(world, master, monkeypatch):
    questions = runtime.gateway().questions
    for name in ("ask_all", "ask_whoever_knows"):

        async def with_one_missing(*question, ask=getattr(questions, name)):  # noqa: B008
            return Answers((await ask(*question)).given, 1)

        monkeypatch.setattr(questions, name, with_one_missing)
    lead, entries = world.visit("team_admin"), AuditEntry.objects.count()
    assert "1 replica did not answer, so its requests are missing" in lead.get("running").text
    refusal = lead.post("running/req_elsewhere/cancel")
    assert refusal.status_code == 503 and "a replica did not answer" in refusal.text
    assert master.delete("/admin/running/req_elsewhere").json()["error"]["code"] == "replica_missing"
    assert AuditEntry.objects.count() == entries


@pytest.mark.parametrize(
    ("code", "words"), [("request_cancelled", "an admin cancelled it"), ("invalid_api_key", "lost the right")]
)
def test_a_request_that_was_stopped_is_not_blamed_on_its_client(world, code, words):
    store([stopped := record(outcome="aborted", status=400, error_code=code)])
    text = world.visit("team_admin").get(f"requests/{stopped.id}").text
    assert words in text and "Client left" not in text and "closed the connection" not in text
