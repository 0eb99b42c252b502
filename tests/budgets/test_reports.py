import csv
import io
import json
import random
from collections import Counter
from datetime import UTC, datetime

import orjson
import pytest
from django.core.management import CommandError, call_command
from django.db import OperationalError, connection
from django.test.utils import CaptureQueriesContext

from accounts.actor import Actor
from budgets.ledger import retention
from budgets.ledger.store import store
from budgets.models import UsageRecord
from budgets.money import nano
from budgets.periods import DAY, HOUR, as_datetime
from budgets.reports import download, formats, local_days, sums
from budgets.reports.ranges import Range, parse_range
from budgets.reports.rankings import largest
from budgets.reports.sources import Selection
from budgets.reports.spend import Report, report
from llmflow.core.db.queries import run_query
from tests.support.accounts import OPERATOR
from tests.support.billing import billed, billing
from tests.support.usage import at, record

OCTOBER = "from=2026-10-01&to=2026-11-01"


def costs(groups, period=("2026-10-01", "2026-11-01"), actor=OPERATOR):
    return {
        "/".join(row[: len(groups)]): nano(row[len(groups) + 4])
        for row in report(actor, parse_range(*period), groups).rows
    }


def export(*arguments):
    call_command(
        "export", "--from", "2026-10-01", "--to", "2026-11-01", *arguments, stdout=(out := io.StringIO())
    )
    return out.getvalue()


def test_any_range_sums_to_its_records(db):
    chance, origin = random.Random(4), at("2026-09-25T00:00")

    def moment():
        step = chance.choice([1, HOUR, DAY])
        return origin + chance.randrange(45 * DAY) // step * step

    records = [
        record(finished_at=moment(), cost=chance.randrange(10**9), key=f"key-{n % 3}") for n in range(400)
    ]
    store(records)
    for start, end in [(origin + 1, origin + 44 * DAY), *(sorted([moment(), moment()]) for _ in range(15))]:
        expected = sum(row.cost for row in records if start <= row.finished_at < end)
        for group in ("team", "key"):
            rows = report(OPERATOR, Range(as_datetime(start), as_datetime(end)), [group]).rows
            assert sum(nano(row[-2]) for row in rows) == expected


def test_any_local_days_sum_to_their_records(db, configure, time_machine):
    time_machine.move_to(datetime(2026, 11, 20, tzinfo=UTC))
    configure(billing(zone="Pacific/Auckland"))
    chance, origin = random.Random(5), at("2026-08-25T00:00")
    records = [billed(finished_at=origin + chance.randrange(87 * DAY), cost=1 + n) for n in range(200)]
    store(records)
    days = [f"{as_datetime(origin + n * DAY):%Y-%m-%d}" for n in range(105)]
    for ends in [("2026-10-03", "2026-10-30"), *(sorted(chance.sample(days, 2)) for _ in range(12))]:
        expected = sum(row.cost for row in records if ends[0] <= row.day < ends[1])
        ranked = largest(Selection(OPERATOR, parse_range(*ends)), ["team"], "cost", 5)
        assert sum(costs(["team"], ends).values()) == sum(row.amount for row in ranked) == expected


@pytest.mark.parametrize("offset", ["-05:30", "+05:30", "+14:00", "-12:00"])
def test_a_local_month_leaves_out_the_hours_of_the_utc_month_that_it_lacks(db, offset):
    edges = [
        at(day) + step * 1800 for day in ("2026-10-01T00:00", "2026-11-01T00:00") for step in range(-30, 30)
    ]
    store(record(finished_at=edge, cost=1 + n, key=f"key-{n}") for n, edge in enumerate(edges))
    period = (f"2026-10-01T00:00:00{offset}", f"2026-11-01T00:00:00{offset}")
    start, end = (moment.timestamp() for moment in parse_range(*period))
    expected = {f"key-{n}": 1 + n for n, edge in enumerate(edges) if start <= edge < end}
    assert (costs(["key"], period), costs(["org"], period)) == (expected, {"north": sum(expected.values())})


def test_local_days_are_half_open_and_sum_to_the_range(db):
    store(record(finished_at=at("2026-09-30T18:30") + hour * HOUR, cost=1) for hour in range(-1, 121))
    period = ("2026-10-01T00:00:00+05:30", "2026-10-06T00:00:00+05:30")
    assert costs(["day"], period) == {f"2026-10-0{day}": 24 for day in range(1, 6)}
    assert costs(["org"], period) == {"north": 120}


@pytest.mark.parametrize("offset", ["Z", "+05:30", "-03:00", "-09:30", "+14:00"])
def test_a_report_by_day_agrees_with_its_records_across_batches(cast, monkeypatch, offset):
    monkeypatch.setattr(local_days, "BATCH_ROLLUPS", 20)
    chance = random.Random(7)
    period = (f"2026-08-01T07:10:00{offset}", f"2026-10-20T20:00:00{offset}")
    start, end = parse_range(*period)
    midnight = start.replace(hour=0, minute=0).timestamp()
    records = [
        record(
            finished_at=midnight + chance.randrange(-1, 84) * DAY + chance.choice([-1e-4, 0, 1700, 40_000]),
            cost=1 + n,
            team=chance.choice(["nlp", "vision"]),
            user_id=chance.choice([0, cast.team_admin.pk]),
        )
        for n in range(150)
    ]
    store(records)
    expected = Counter()
    for row in records:
        if start.timestamp() <= row.finished_at < end.timestamp() and (row.team == "nlp" or row.user_id):
            expected[datetime.fromtimestamp(row.finished_at, start.tzinfo).date(), row.team] += row.cost
    assert list(costs(["team", "day"], period, Actor.for_user(cast.team_admin)).items()) == [
        (f"{team}/{day}", cost) for (day, team), cost in sorted(expected.items())
    ]


def test_a_year_by_day_takes_a_few_queries_however_many_of_its_days_have_usage(
    cast, django_assert_max_num_queries
):
    member, year = Actor.for_user(cast.member), ("2026-01-01T00:00:00+05:30", "2027-01-01T00:00:00+05:30")
    with django_assert_max_num_queries(14):
        assert not costs(["day", "team"], year, member)
    first = at("2026-01-01T10:00")
    store(record(finished_at=first + n * DAY, user_id=cast.member.pk) for n in range(0, 365, 2))
    with django_assert_max_num_queries(20):
        assert len(costs(["day", "team"], year, member)) == 183


@pytest.mark.parametrize("who", ["member", "team_admin"])
def test_a_member_or_a_teams_admin_reads_usage_by_the_indexes_of_person_and_team(cast, who):
    store([record("2026-10-02T10:00", user_id=getattr(cast, who).pk)])
    actor, period = Actor.for_user(getattr(cast, who)), ("2026-10-01T00:00:00+05:30", "2026-11-01")
    with CaptureQueriesContext(connection) as queries:
        for groups in (["user"], ["team"], ["day", "key"], ["day", "team"]):
            assert len(costs(groups, period, actor)) == 1
        sums.sum_usage(Selection(actor, parse_range("2026-10-01", "2026-10-09")), ["day"], ["cost"])
        list(UsageRecord.objects.visible_to(actor).filter(finished_at__gte=as_datetime(0))[:25])
    # PostgreSQL plans by the tables' statistics, so its plans for one row would say nothing.
    if connection.vendor == "sqlite":
        plans = [connection.cursor().execute(f"EXPLAIN QUERY PLAN {query['sql']}") for query in list(queries)]
        reads = [row[3] for plan in plans for row in plan if "rollup" in row[3] or "usagerecord" in row[3]]
        narrow = ("_of_user", "_of_team", "_with_audio")
        assert reads and not [step for step in reads if not any(index in step for index in narrow)]


def test_a_record_that_stands_for_many_counts_as_many_in_part_of_an_hour_too(db):
    store([record("2026-10-01T01:30", outcome="refused", count=40, pool="", model="made-up")])
    for period in (("2026-10-01", "2026-10-02"), ("2026-10-01T01:20:00Z", "2026-10-01T01:40:00Z")):
        found = sums.sum_usage(Selection(OPERATOR, parse_range(*period)), ["model"], ["refused_requests"])
        assert found == {("",): (40,)}


def test_a_request_counts_once_under_each_tag_and_a_refusal_not_at_all(db):
    when = "2026-10-02T10:00"
    store(
        [
            record(when, tags="a,b", cost=1),
            record(when, tags="b", cost=2),
            record(when, tags="c", outcome="refused"),
        ]
    )
    assert costs(["tag"]) == {"a": 1, "b": 3}


@pytest.mark.parametrize(
    "period", [("2026-10-01", "2026-11-01"), ("2026-10-02T10:01:00Z", "2026-10-02T10:09:00Z")]
)
def test_each_person_sees_only_their_part(cast, period):
    when, chem = "2026-10-02T10:05", {"org": "south", "team": "chem"}
    store([record(when, cost=1, user_id=cast.member.pk), record(when, cost=2, user_id=cast.team_admin.pk)])
    store([record(when, cost=4, team="vision"), record(when, cost=8, **chem)])
    store([record(when, cost=16, user_id=cast.team_admin.pk, **chem)])
    seen = {"member": 1, "team_admin": 19, "org_viewer": 7, "other_org_admin": 24, "other_member": 0}
    for person, cost in seen.items():
        actor = Actor.for_user(getattr(cast, person))
        assert [sum(costs([group], period, actor).values()) for group in ("team", "key")] == [cost, cost]
        assert sums.total_usage(Selection(actor, parse_range(*period)), ["cost"]) == {"cost": cost}
        month = Selection(actor, parse_range("2026-10-01", "2026-11-01"))
        assert sum(hourly for (hourly,) in sums.sum_usage(month, ["hour"], ["cost"]).values()) == cost
        for group in ("team", "key"):
            assert sum(row.amount for row in largest(month, [group], "cost", 5)) == cost
    assert costs(["user"], period) == {"": 12, "member": 1, "team_admin": 18}


def test_pauses_moves_and_lost_slot_time_come_last_when_asked_for(master):
    interrupted = {"pauses": 2, "moves": 1, "reclaimed_slot_ms": 1800, "price": 10**6, "currency": "EUR"}
    store([record(f"2026-10-02T{time}", cost=10**9, **interrupted) for time in ("09:00", "10:10")])
    text = master.get(f"/admin/spend?{OCTOBER}&format=csv&pauses=true").getvalue().decode()
    assert text == export("--pauses")
    header, row = text.splitlines()
    assert header.endswith(",amount,adjusted_amount,currency,pauses,moves,lost_slot_hours")
    assert row.endswith(",2.00,0.00,EUR,4,2,0.001000")
    # The last part of this range is read from the records.
    query = "from=2026-10-01&to=2026-10-02T10:30:00Z&group_by=day&format=csv&pauses=true"
    assert master.get(f"/admin/spend?{query}").getvalue().decode().endswith(",4,2,0.001000\n")


def test_a_request_with_more_attempts_than_their_column_holds_is_stored(db):
    assert store([record("2026-10-02T10:00", attempts=40_000, reclaims=39_999, pauses=39_999)]) == 1
    assert UsageRecord.objects.values_list("attempts", "reclaims", "pauses").get() == (32_767, 32_767, 39_999)


def test_the_api_and_the_command_write_the_same_in_every_format(master):
    store([record("2026-10-02T10:00", prompt_tokens=7, cost=10**17 + 1, estimated=True)])
    for format in formats.FORMATS:
        text = master.get(f"/admin/spend?{OCTOBER}&format={format}").getvalue().decode()
        assert text == export("--format", format)
        assert "100000000.000000001" in text
    assert json.loads(export("--format", "json"))["data"][0]["prompt_tokens"] == 7
    assert master.get(f"/admin/usage.csv?{OCTOBER}").getvalue().decode().splitlines() == [
        "team,pool,requests,prompt_tokens,completion_tokens,cached_tokens,gpu_hours,estimated_requests",
        "nlp,main,1,7,0,0,100000000.000000001,1",
    ]


def test_names_stay_text_and_only_a_spreadsheet_gets_a_byte_order_mark(rf):
    names = Report(["team"], [["=1+1"], ["a|b\n"], ["Équipe Génie"], ["ERC;=1+1;"]])
    plain = download.download(rf.get("/"), names, "parsable2").getvalue()
    assert plain.decode() == "team\n'=1+1\na%7Cb%0A\nÉquipe Génie\nERC;'=1+1;\n"
    assert (
        download.download(rf.get("/"), names, "csv", for_spreadsheet=True).getvalue()[:4] == b"\xef\xbb\xbft"
    )


def test_a_bad_query_is_refused_with_the_form_to_use(master):
    for query, advice in {
        "from=01/10/2026": "2026-10-01",
        "from=2026-10-01T08:00:00": "+02:00",
        "to=9999-12-31": "2026-10-01",
        "to=2026-09-01": "after the start",
        "group_by=colour": "org, team",
        "group_by=day&to=2100-01-01": "3660 days",
        "format=xml": "parsable2",
    }.items():
        reply = master.get(f"/admin/spend?{OCTOBER}&{query}")
        assert (reply.status_code, advice in reply.json()["error"]["message"]) == (400, True), query


async def test_a_report_streams_and_one_that_fails_part_way_says_so(gateway, monkeypatch):
    await run_query(store, [record(f"2026-10-0{day}T10:00", cost=1) for day in (1, 3)])

    def failing_after_the_second_day(*arguments):
        for days in local_days.batches_of(*arguments):
            if days[-1].start.day > 2:
                raise OperationalError("the database is down")
            yield days

    monkeypatch.setattr(sums, "batches_of", failing_after_the_second_day)
    monkeypatch.setattr(local_days, "BATCH_ROLLUPS", 1)
    monkeypatch.setattr(download, "ROWS_PER_PIECE", 2)
    reply = gateway.admin("GET", f"spend?{OCTOBER}&group_by=day&format=csv")
    with pytest.raises(OperationalError):
        await reply
    assert reply.body.decode().endswith(f"2026-10-01,1,0,0,0,0.000000001,0\n{formats.FAILURE_LINE}")
    assert (await gateway.admin("GET", "spend?from=2026-10-03&to=2026-10-04&group_by=day")).status == 503
    with pytest.raises(CommandError, match="incomplete"):
        await run_query(export, "--group-by", "day")


async def test_retention_leaves_the_rollups_whole_and_refuses_to_cut_an_old_hour(
    gateway, time_machine, monkeypatch
):
    time_machine.move_to(datetime(2026, 10, 20, tzinfo=UTC))
    monkeypatch.setattr(retention, "BATCH_SIZE", 2)
    await run_query(store, [record(f"2026-10-{day:02}T10:10", cost=1) for day in (1, 2, 3, 15)])
    await retention.prune(10 * DAY)
    assert (await gateway.record()).finished_at.day == 15
    assert await run_query(costs, ["org"], ("2026-10-01T10:00:00Z", "2026-10-15T10:30:00Z")) == {"north": 4}
    refused = await gateway.admin("GET", "spend?from=2026-10-01T10:05:00Z&to=2026-11-01")
    assert (refused.status, "2026-10-10T00:00:00Z" in refused.error["message"]) == (400, True)


def test_an_hour_is_summed_with_its_errors_and_refusals(db):
    store(
        record("2026-10-01T01:30", outcome=outcome)
        for outcome in ("completed", "failed", "partial", "refused")
    )
    day = Selection(OPERATOR, parse_range("2026-10-01", "2026-10-02"))
    counts = ["requests", "refused_requests", "failed_requests"]
    assert sums.sum_usage(day, ["hour"], counts) == {(as_datetime(at("2026-10-01T01:00")),): (3, 1, 2)}
    assert not sums.sum_usage(day.narrowed({"key": "key-2"}), ["hour"], counts)


def test_the_real_server_streams_what_the_command_exports_in_any_locale(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "latin-1")
    lines = [orjson.dumps(record("2026-10-02T10:00", key=f"clé-{n}", cost=n)) + b"\n" for n in range(1200)]
    (spool := tmp_path / "data/spool").mkdir(parents=True)
    (spool / "old.v1.spool").write_bytes(b"".join(lines))
    served = serve()
    reply = served.admin("GET", f"spend?{OCTOBER}&group_by=key&format=csv")
    assert reply.headers["transfer-encoding"] == "chunked"
    rows = list(csv.DictReader(io.StringIO(reply.text)))
    assert (len(rows), rows) == (1200, served.export("key"))


def test_projects_of_one_name_in_two_teams_get_a_row_each(master):
    store([record("2026-10-02T08:00", project="eval", team=team, cost=nano(1)) for team in ("nlp", "chem")])
    from_api = json.loads(b"".join(master.get(f"/admin/spend?{OCTOBER}&group_by=project")))["data"]
    for rows in (from_api, csv.DictReader(io.StringIO(export("--group-by", "project")))):
        found = [(row["project"], row["team"], float(row["gpu_hours"])) for row in rows]
        assert found == [("eval", "chem", 1), ("eval", "nlp", 1)]
