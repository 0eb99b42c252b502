from budgets.ledger.store import store
from budgets.reports import past_requests
from tests.llmflow.console.test_reports import table_in
from tests.support.usage import record

AROUND_TWO = {"hours": 1, "before": "2020-03-01T14:30"}


def test_the_page_says_why_a_persons_job_was_slow_at_some_time(world, monkeypatch):
    monkeypatch.setattr(past_requests, "ROWS_PER_QUERY", 2)
    theirs = {"user_id": world.colleague.pk}
    job = [
        *(record("2020-03-01T14:00", queue_ms=ms, waited_for="others", **theirs) for ms in (2000, 9000)),
        record("2020-03-01T14:01", queue_ms=4000, waited_for="own", paused_ms=3000, **theirs),
        record("2020-03-01T14:02", outcome="refused", error_code="queue_full", count=40, **theirs),
    ]
    store([*job, record("2020-03-01T14:00", queue_ms=60_000), record("2020-03-01T14:31", **theirs)])
    lead, filters = world.visit("team_admin"), AROUND_TWO | {"user": "Colleague", "q": "nlp"}
    waits, pauses, errors = lead.get("requests", **filters).context["reasons"]
    assert waits.startswith("3 of these 4 waited for a slot, typically for 4 s and at most 9 s. Other org")
    assert pauses == "1 stood still in mid-answer, for at most 3 s."
    assert errors.startswith("40 ended with queue_full.")
    downloaded = [row["id"] for row in table_in(lead.get("requests.csv", **filters))]
    assert sorted(downloaded) == sorted(one.id for one in job)
    assert table_in(world.visit("member").get("requests.csv", **filters)) == []


def test_the_id_in_an_answers_body_leads_to_its_request_however_it_is_pasted(world):
    store([made := record(answer_id="chatcmpl-Xy7")])
    lead = world.visit("team_admin")
    for pasted in ("chatcmpl-Xy7", ' "id": "chatcmpl-Xy7", ', "'chatcmpl-Xy7'"):
        assert lead.get("requests", id=pasted)["Location"] == f"/console/requests/{made.id}"
    assert world.visit("member").get("requests", id="chatcmpl-Xy7").status_code == 404


def test_a_download_past_its_bound_says_so_on_the_page(world, monkeypatch):
    monkeypatch.setattr(past_requests, "MAX_DOWNLOADED", 0)
    page = world.visit().get("requests.csv")
    assert page.status_code == 400 and "Choose a shorter time" in page.text
