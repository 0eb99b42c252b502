"""Usage, single requests and the fair-share statement."""

import csv
import io
import random
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from budgets.ledger.store import store
from budgets.money import NANO, nano
from budgets.reports import download, formats, local_days
from llmflow.console.ui.charts import MAX_SERIES
from llmflow.console.ui.pages import PER_PAGE
from llmflow.console.views import usage
from proxy.models import ShareHour
from tests.llmflow.console.conftest import SETTINGS
from tests.support.billing import billed, billing
from tests.support.usage import record

MARCH = {"first": "2020-03-01", "last": "2020-03-31"}


def table_in(response):
    assert response["Content-Disposition"].startswith("attachment")
    content = response.getvalue()
    assert content.startswith(b"\xef\xbb\xbf")
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"))))


def test_a_download_opens_correctly_in_a_spreadsheet(world):
    store(record("2020-03-01T00:00", model=name, cost=1) for name in ("Équipe Génie", "=1+1"))
    rows = table_in(world.visit().get("usage.csv", **MARCH, group="model"))
    assert [(row["model"], row["gpu_hours"]) for row in rows] == [
        ("'=1+1", "0.000000001"),
        ("Équipe Génie", "0.000000001"),
    ]


def test_a_download_holds_the_whole_view_and_not_its_page(world):
    store(record("2020-03-31T23:59", key=f"key-{number}") for number in range(6 * PER_PAGE))
    store(
        [record("2020-04-01T00:00", key="too-late"), record("2020-03-05T00:00", team="vision", key="other")]
    )
    operator = world.visit()
    shown = operator.get("usage", **MARCH, group="key", team="nlp", page=2)
    assert len(shown.context["rows"]) == PER_PAGE
    assert len(table_in(operator.get("usage.csv", **shown.wsgi_request.GET.dict()))) == 6 * PER_PAGE


def test_a_download_that_fails_part_way_says_so(world, monkeypatch):
    def batches_of(*arguments):
        for days in local_days.batches_of(*arguments):
            if days[0].start.day == 20:
                raise ConnectionError
            yield days

    store(record(f"2020-03-{day:02}T00:00") for day in range(1, 32))
    pieces = []
    monkeypatch.setattr("budgets.reports.sums.batches_of", batches_of)
    monkeypatch.setattr(local_days, "BATCH_ROLLUPS", 1)
    monkeypatch.setattr(download, "ROWS_PER_PIECE", 5)
    with pytest.raises(ConnectionError):
        pieces.extend(world.visit().get("usage.csv", **MARCH, then="day"))
    assert pieces[-1].decode() == formats.FAILURE_LINE


@pytest.mark.parametrize("group", ["org", "team", "project", "user", "key", "model", "pool"])
def test_the_chart_adds_up_to_the_usage_in_any_grouping(world, group):
    for number in range(1, 10):
        names = dict.fromkeys(("org", "team", "project", "key", "model", "pool"), f"name-{number}")
        store(
            [
                record(
                    f"2020-03-0{number}T08:00",
                    **names,
                    user_id=world.member.pk * (number % 2),
                    cost=number * NANO,
                )
            ]
        )
    series = world.visit().get("usage", **MARCH, group=group).context["chart"]["series"]
    assert len(series) == (2 if group == "user" else MAX_SERIES + 1)
    assert list(map(sum, zip(*(one["values"] for one in series), strict=True))) == [*range(1, 10), *[0] * 22]


def test_a_request_is_charted_under_each_of_its_tags_and_a_short_period_by_the_hour(world):
    store([record("2020-03-01T02:30", tags="grant,pilot"), record("2020-03-01T02:40", tags="grant")])
    view = {"first": "2020-03-01", "last": "2020-03-01", "group": "tag", "measure": "requests"}
    series = world.visit().get("usage", **view).context["chart"]["series"]
    assert {one["name"]: one["values"][2] for one in series} == {"grant": 2, "pilot": 1}


@pytest.mark.parametrize("who", ["proxy_viewer", "team_viewer"])
def test_the_table_holds_the_largest_rows_of_its_download(world, monkeypatch, who):
    """The team's viewer also sees their own calls in another team, which come from another table."""
    monkeypatch.setattr(usage, "MAX_ROWS", 4)
    dice, view = random.Random(1), {"first": "2020-02-28", "last": "2020-04-01"}
    choices = {
        "when": [f"2020-{day}T12:00" for day in ("02-27", "02-28", "03-01", "03-31", "04-01", "04-02")],
        "team": ["nlp", "vision"],
        "user_id": [0, world.team_viewer.pk, world.member.pk],
        "model": ["chat", "coder"],
        "tags": ["", "grant", "grant,pilot"],
    }
    store(
        record(cost=dice.randrange(NANO), **{name: dice.choice(among) for name, among in choices.items()})
        for _ in range(100)
    )
    visitor = world.visit(who)
    for group, then in [("model", "day"), ("tag", "team"), ("user", "day"), ("user", "model")]:
        whole = table_in(visitor.get("usage.csv", **view, group=group, then=then))
        expected = sorted(
            ((nano(Decimal(row["gpu_hours"])), row[group], row[then]) for row in whole), reverse=True
        )
        listing = visitor.get("usage", **view, group=group, then=then).context["listing"]
        assert [(row.amount, *row.names.values()) for row in listing] == expected[:4]


def test_a_later_page_has_every_figure_of_its_rows_whichever_ranks_them(world):
    store(
        record("2020-03-02T08:00", key=f"key-{n}", prompt_tokens=n, completion_tokens=100 - n, cost=7 * n)
        for n in range(1, PER_PAGE + 3)
    )
    shown = world.visit().get("usage", **MARCH, group="key", measure="prompt_tokens", page=2).context
    figures = [(row["cells"][0].label, row["completion_tokens"], row["cost"]) for row in shown["rows"]]
    assert figures == [("key-2", 98, 14), ("key-1", 99, 7)]
    assert shown["totals"]["requests"] == PER_PAGE + 2


def test_a_chart_has_every_hour_that_a_day_touches_and_a_limit_on_its_days(world, configure):
    configure(*SETTINGS, billing(zone="Asia/Kolkata"))
    store([billed("2020-03-01T08:00")])
    operator = world.visit()
    labels = operator.get("usage", first="2020-03-01", last="2020-03-01").context["chart"]["labels"]
    assert (len(labels), labels[0], labels[-1]) == (25, "29 Feb 23:30", "1 Mar 23:30")
    assert b"4000 days at most" in operator.get("usage", first="2020-03-01", last="2031-03-01").content


def test_projects_of_the_same_name_in_two_teams_are_kept_apart(world):
    spends = [("nlp", "pilot", 3), ("vision", "pilot", 2), ("nlp", "", 1)]
    store(record("2020-03-01T08:00", team=team, project=name, cost=n * NANO) for team, name, n in spends)
    operator = world.visit()
    shown = operator.get("usage", **MARCH, group="project").context
    series = {one["name"]: one["values"][0] for one in shown["chart"]["series"]}
    assert series == {"nlp/pilot": 3, "vision/pilot": 2, "nlp/(none)": 1}
    assert operator.client.get(shown["rows"][0]["cells"][0].url).context["totals"]["cost"] == 3 * NANO
    assert len(table_in(operator.get("usage.csv", **MARCH, group="project"))) == 3


def test_a_member_cannot_narrow_usage_to_someone_else(world):
    store([record(user_id=world.colleague.pk, cost=NANO)])
    assert world.visit("member").get("usage", user="colleague").context["totals"]["cost"] == 0
    assert world.visit("team_admin").get("usage", user="colleague").context["totals"]["cost"] == NANO


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"total_ms": 300}, "Nothing held it up"),
        ({"queue_ms": 4200, "total_ms": 4500, "waited_for": "team"}, "other requests of team nlp"),
        ({"streamed": True, "first_token_ms": 9000, "total_ms": 9500}, "spent 9 s before the first token"),
        ({"reclaims": 1, "attempts": 2}, "had to start again"),
        ({"reclaims": 2, "pauses": 2, "attempts": 3}, "paused 2 times for another request"),
        ({"moves": 1, "attempts": 2, "paused_ms": 4000}, "0 pauses and 1 move, 4 s in all"),
        ({"attempts": 3}, "took 3 attempts"),
        ({"outcome": "refused", "status": 429, "error_code": "insufficient_quota"}, "A budget was used up"),
        ({"outcome": "partial", "status": 503, "error_code": "reclaimed"}, "took the slot back"),
        ({"outcome": "aborted", "total_ms": 60_000}, "closed the connection after 60 s"),
    ],
)
def test_a_pasted_request_id_leads_to_an_explanation(world, fields, words):
    store([made := record(**fields)])
    page = world.visit("team_viewer").client.get(
        f"/console/requests?id=X-Request-Id: {made.id} ", follow=True
    )
    assert words in page.text


def test_requests_are_found_by_their_person_and_by_their_keys_name(world):
    store([other := record(user_id=world.colleague.pk)])
    lead = world.visit("team_admin")
    for words, found in {"COLLEAGUE": [other.id], "notebook nlp": [world.request.id], "nobody": []}.items():
        assert [row.id for row in lead.get("requests", q=words).context["listing"]] == found


def test_a_request_id_that_leads_nowhere_stays_in_its_field(world):
    response = world.visit("other_member").get("requests", id=world.request.id)
    assert (response.status_code, list(response.context["lookup"].errors)) == (404, ["id"])
    assert f'value="{world.request.id}"' in response.text


def test_borrowing_does_not_hide_a_withheld_share_in_the_statement(world):
    hours = [("north", 1, 8, 4, 0), ("north", 2, 2, 9, 7), ("south", 1, 0, 3, 3)]
    for org, day, *amounts in hours:
        seconds = dict(zip(("entitled", "received", "borrowed"), (3600 * n for n in amounts), strict=True))
        start = datetime(2020, 3, day, tzinfo=UTC)
        ShareHour.objects.create(start=start, day=start.date(), pool="main", org=org, lent=0, **seconds)
    north, south = table_in(world.visit().get("fair-share.csv", **MARCH))
    assert [float(north[f"{name}_slot_hours"]) for name in ("entitled", "honoured", "received")] == [
        10,
        6,
        13,
    ]
    assert (north["first_day"], north["last_day"]) == tuple(MARCH.values())
    assert (north["honoured_percent"], south["honoured_percent"]) == ("60.00", "")
    assert table_in(world.visit("other_member").get("fair-share.csv", **MARCH)) == [south]
    assert "60.00%" in world.visit("member").get("fair-share", **MARCH).text


def test_an_outage_lowers_what_was_honoured_and_overcommit_is_named(world):
    hours = {"entitled": 2, "received": 5, "borrowed": 3, "lent": 0, "outage": 6, "overcommit": 1}
    start, seconds = datetime(2020, 3, 1, tzinfo=UTC), {name: 3600 * n for name, n in hours.items()}
    ShareHour.objects.create(start=start, day=start.date(), pool="main", org="north", **seconds)
    (row,) = table_in(world.visit().get("fair-share.csv", **MARCH))
    shown = [float(row[f"{name}_slot_hours"]) for name in ("entitled", "outage", "overcommit")]
    assert (shown, row["honoured_percent"]) == ([8, 6, 1], "25.00")


def test_only_the_largest_are_shown_day_by_day_and_the_page_says_so(world, monkeypatch):
    monkeypatch.setattr(usage, "MAX_BY_DAY", 2)
    costs = {"key-large": 3, "key-middle": 2, "key-small": 1}
    store(record(f"2020-03-0{day}T12:00", key=key, cost=cost) for key, cost in costs.items() for day in "12")
    operator = world.visit()
    by_day, whole = (operator.get("usage", **MARCH, group="key", then=then) for then in ("day", "model"))
    assert [row["cost"] for row in by_day.context["rows"]] == [3, 3, 2, 2]
    assert by_day.context["totals"]["cost"] == 12 and "Only the 2 largest" in by_day.text
    assert [row["cost"] for row in whole.context["rows"]] == [6, 4, 2] and "Only the" not in whole.text
