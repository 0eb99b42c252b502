import csv
import io

import pytest
from django.db import connection

from accounts.models.names import Rename
from budgets.ledger.store import store
from budgets.reports import past_requests
from tests.accounts.test_api import client_of
from tests.support.usage import at, record

AFTERNOON = "from=2020-03-01T14:00:00Z&to=2020-03-01T15:00:00Z"


def listed(client, query):
    ids, link = [], f"/admin/requests?{query}"
    while link:
        page = client.get(link).json()
        ids, link = ids + [row["id"] for row in page["data"]], page["next"]
    return ids


def downloaded(client, query):
    text = client.get(f"/admin/requests?format=csv&{query}").getvalue().decode()
    return list(csv.DictReader(io.StringIO(text)))


def test_requests_are_listed_by_time_person_key_and_outcome(cast, master):
    early, late = record("2020-03-01T13:59"), record("2020-03-01T15:00")
    own = record("2020-03-01T14:00", user_id=cast.member.pk)
    refused = record("2020-03-01T14:30", key="key-2", outcome="refused")
    store([early, late, own, refused, recent := record()])
    for query, found in {
        "": [recent],
        AFTERNOON: [refused, own],
        "from=2020-03-01&to=2020-03-02": [late, refused, own, early],
        "from=2020-03-01T15:00:00Z": [recent, late],
        f"{AFTERNOON}&user=MEMBER": [own],
        f"{AFTERNOON}&user=nobody": [],
        f"{AFTERNOON}&key=key-2": [refused],
        f"{AFTERNOON}&outcome=completed&team=nlp": [own],
    }.items():
        ids = [one.id for one in found]
        assert listed(master, query) == [row["id"] for row in downloaded(master, query)] == ids, query


@pytest.mark.parametrize("query", ["to=2020-03-01", "from=yesterday", "outcome=slow", "person=member"])
def test_a_filter_that_cannot_be_read_is_refused(master, query):
    assert master.get(f"/admin/requests?{query}").status_code == 400


def test_each_reader_finds_only_the_requests_that_they_may_see(cast):
    own, teams = record(user_id=cast.member.pk, answer_id="cmpl-A"), record(answer_id="cmpl-B")
    store([own, teams])
    for person, visible in {cast.member: [own], cast.team_admin: [own, teams], cast.other_member: []}.items():
        client, ids = client_of(person), {one.id for one in visible}
        assert set(listed(client, "")) == {row["id"] for row in downloaded(client, "")} == ids
        by_answer = (client.get(f"/admin/requests/{id}") for id in ("cmpl-A", "cmpl-B"))
        assert {answer.json()["id"] for answer in by_answer if answer.status_code == 200} == ids


def test_requests_that_ended_at_one_moment_are_each_listed_once(master, monkeypatch):
    monkeypatch.setattr(past_requests, "ROWS_PER_QUERY", 3)
    store(made := [record(f"2020-03-01T14:0{n // 4}") for n in range(10)])
    ids = sorted(one.id for one in made)
    assert sorted(listed(master, f"{AFTERNOON}&limit=3")) == ids
    assert sorted(row["id"] for row in downloaded(master, AFTERNOON)) == ids


def test_a_download_has_times_and_costs_and_no_formula(cast, master):
    store([record("2020-03-01T14:00", user_id=cast.member.pk, model="=1+1", cost=1_500_000, queue_ms=70)])
    (row,) = downloaded(master, AFTERNOON)
    expected = {"user": "member", "model": "'=1+1", "queue_ms": "70", "streamed": "false"}
    assert row.items() >= (expected | {"finished_at": "2020-03-01T14:00:00.000+00:00"}).items()
    assert float(row["gpu_hours"]) == 0.0015


def test_a_download_past_its_bound_is_refused_and_not_cut(master, monkeypatch):
    monkeypatch.setattr(past_requests, "MAX_DOWNLOADED", 2)
    store([record(), record()])
    assert len(downloaded(master, "")) == 2
    store([record()])
    assert "Choose a shorter time" in master.get("/admin/requests?format=csv").text


def steps_of(work):
    """Those of SQLite's own machine, in tens, which no load changes."""
    steps = []
    connection.connection.set_progress_handler(lambda: steps.append(1), 10)
    try:
        work()
    finally:
        connection.connection.set_progress_handler(None, 0)
    return len(steps)


def store_at_seconds(numbers, **fields):
    store([record(finished_at=at("2020-03-01T14:00") + number, **fields) for number in numbers])


@pytest.mark.sqlite
@pytest.mark.parametrize(
    ("reader", "query"),
    [("member", ""), ("team_admin", ""), ("proxy_admin", "user=member"), ("proxy_admin", "team=nlp")],
)
def test_a_download_twice_as_long_is_twice_the_work(cast, monkeypatch, reader, query):
    monkeypatch.setattr(past_requests, "ROWS_PER_QUERY", 10)
    monkeypatch.setattr(past_requests, "MAX_SORTED", 50)
    Rename.objects.create(kind="team", former="language", current="nlp")
    store([record("2020-03-01T14:59", team="chem", org="south")])
    client, rows = client_of(getattr(cast, reader)), []

    def download():
        rows.append(len(downloaded(client, f"{AFTERNOON}&{query}")))

    store_at_seconds(range(200), user_id=cast.member.pk)
    short = steps_of(download)
    store_at_seconds(range(200, 400), user_id=cast.member.pk, team="language")
    assert steps_of(download) < 2.3 * short
    assert rows == [200, 400]


@pytest.mark.sqlite
def test_a_member_finds_an_answer_without_a_search_of_all_their_requests(cast):
    client = client_of(cast.member)
    store([record(user_id=cast.member.pk, answer_id="cmpl-A")])
    few = steps_of(lambda: client.get("/admin/requests/cmpl-A"))
    store_at_seconds(range(400), user_id=cast.member.pk)
    assert steps_of(lambda: client.get("/admin/requests/cmpl-A")) < 1.5 * few
